"""The backward pass, as one kernel for dQ and one for dK and dV. Neither uses atomics, so both are deterministic."""

import triton
import triton.language as tl

from jaxattn.kernels.attention.portable.order import at_edge, first_place, next_start, partner, phase_steps, turns
from jaxattn.kernels.attention.portable.products import add_product, row_products
from jaxattn.kernels.attention.portable.rows import head_start, own_rows, step_rows, store_rows, tensor_start, zero_rows
from jaxattn.kernels.attention.portable.statistics import Statistics, load_statistics
from jaxattn.kernels.attention.records import Params, Schedule, Tensor
from jaxattn.kernels.attention.scores import block_of, dropout_gain, dropped, hide, load_bias, scores, sloped
from jaxattn.kernels.attention.softmax import rebuilt_weights, score_gradient, within_length
from jaxattn.kernels.attention.tiles import block_start, locate


@triton.jit
def attention_dq(
    q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, statistics: Statistics, params: Params, schedule: Schedule,
    dq: tl.tensor, spec: tl.constexpr, tiling: tl.constexpr, SCALED: tl.constexpr,
) -> None:  # fmt: skip
    """Unless `SCALED`, dQ lacks its factor of `scale`."""
    place = first_place(schedule, tiling)
    for _ in tl.range(turns(place, schedule, tiling), disable_licm=True):
        _dq(place, q, k, v, d_out, statistics, params, schedule, dq, spec, tiling, SCALED)
        place = partner(place, schedule)


@triton.jit
def _dq(
    place: tl.tuple, q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, statistics: Statistics, params: Params,
    schedule: Schedule, dq: tl.tensor, spec: tl.constexpr, tiling: tl.constexpr, SCALED: tl.constexpr,
) -> None:  # fmt: skip
    tile, walk = locate(place, params, schedule, spec, tiling)
    kv_head = tile.head // (spec.q_heads // spec.kv_heads)
    q_start = tensor_start(q, tile.example, params.q_size, tile.head, spec.q_heads, spec.head_dim)
    k_start = tensor_start(k, tile.example, params.kv_size, kv_head, spec.kv_heads, spec.head_dim)
    v_start = tensor_start(v, tile.example, params.kv_size, kv_head, spec.kv_heads, spec.value_dim)
    do_start = tensor_start(d_out, tile.example, params.q_size, tile.head, spec.q_heads, spec.value_dim)
    queries = own_rows(q_start, tile, spec.q_heads, spec.head_dim, tiling)
    d_outs = own_rows(do_start, tile, spec.q_heads, spec.value_dim, tiling)
    rows = tile.start + tl.arange(0, tiling.own)
    shifts, delta = load_statistics(statistics, tile.example, tile.head, rows, spec)

    acc = zero_rows(k, tiling.own, spec.head_dim, tiling.part)
    for phase in tl.static_range(tiling.phases):
        first, stop = phase_steps(walk, at_edge(phase, tiling), tiling)
        for step in tl.range(first, stop, disable_licm=tiling.reload):
            start = next_start(walk, step, first, stop, tiling)
            length = tile.other_length if at_edge(phase, tiling) else None
            block = block_of(tile.head, rows, start, tl.arange(0, tiling.step), tiling)
            keys = step_rows(k_start, start, length, spec.kv_heads, spec.head_dim, tiling, USES=2)
            values = step_rows(v_start, start, length, spec.kv_heads, spec.value_dim, tiling)
            qk = row_products(queries, keys, spec)
            dp = row_products(d_outs, values, spec)
            s, slope = scores(qk, load_bias(params, tile, block), params, tile, block, spec)
            if at_edge(phase, tiling):
                s = hide(s, params, tile, block, tiling)
            p = sloped(rebuilt_weights(s, [x[:, None] for x in shifts], tile, spec), slope, params)
            ds = score_gradient(p, dp, delta[:, None], params, tile, block, spec)
            acc = add_product(acc, ds, keys, spec)

    if SCALED:
        acc = [part * tile.scale for part in acc]
    dq = head_start(dq, walk.slot, params.q_size, tile.head, spec.q_heads, spec.head_dim)
    acc = [within_length(part, rows, tile.own_length, params) for part in acc]
    store_rows(acc, dq, tile.start, params.q_size, spec.q_heads, spec.head_dim)


@triton.jit
def attention_dkdv(
    q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, statistics: Statistics, params: Params, schedule: Schedule,
    dk: tl.tensor, dv: tl.tensor, spec: tl.constexpr, tiling: tl.constexpr,
) -> None:  # fmt: skip
    """Scores are transposed here, keys by queries. One program sums over all the query heads of its KV head.

    If `dk` or `dv` is None, the compiler drops the work that only it needs.
    """
    place = first_place(schedule, tiling)
    for _ in tl.range(turns(place, schedule, tiling), disable_licm=True):
        _dkdv(place, q, k, v, d_out, statistics, params, schedule, dk, dv, spec, tiling)
        place = partner(place, schedule)


@triton.jit
def _dkdv(
    place: tl.tuple, q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, statistics: Statistics, params: Params,
    schedule: Schedule, dk: tl.tensor, dv: tl.tensor, spec: tl.constexpr, tiling: tl.constexpr,
) -> None:  # fmt: skip
    GROUP: tl.constexpr = spec.q_heads // spec.kv_heads
    tile, walk = locate(place, params, schedule, spec, tiling)
    k_start = tensor_start(k, tile.example, params.kv_size, tile.head, spec.kv_heads, spec.head_dim)
    v_start = tensor_start(v, tile.example, params.kv_size, tile.head, spec.kv_heads, spec.value_dim)
    q_start = tensor_start(q, tile.example, params.q_size, 0, spec.q_heads, spec.head_dim)
    do_start = tensor_start(d_out, tile.example, params.q_size, 0, spec.q_heads, spec.value_dim)
    keys = own_rows(k_start, tile, spec.kv_heads, spec.head_dim, tiling)
    values = own_rows(v_start, tile, spec.kv_heads, spec.value_dim, tiling)
    rows = tile.start + tl.arange(0, tiling.own)

    dk_acc = zero_rows(q, tiling.own, spec.head_dim, tiling.part)
    dv_acc = zero_rows(d_out, tiling.own, spec.value_dim, tiling.part)
    for phase in tl.static_range(tiling.phases):
        first, stop = phase_steps(walk, at_edge(phase, tiling), tiling)
        for turn in tl.range(first * GROUP, stop * GROUP, disable_licm=tiling.reload):
            start, head = block_start(walk, turn // GROUP, tiling), tile.head * GROUP + turn % GROUP
            length = tile.other_length if at_edge(phase, tiling) else None
            columns = start + tl.arange(0, tiling.step)
            block = block_of(head, rows, start, tl.arange(0, tiling.step), tiling)
            queries = step_rows(
                q_start + head * spec.head_dim, start, length, spec.q_heads, spec.head_dim, tiling, USES=2
            )
            d_outs = step_rows(
                do_start + head * spec.value_dim, start, length, spec.q_heads, spec.value_dim, tiling, USES=2
            )
            shifts, delta = load_statistics(statistics, tile.example, head, columns, spec)
            qk = row_products(keys, queries, spec)
            dp = row_products(values, d_outs, spec)
            s, slope = scores(qk, load_bias(params, tile, block), params, tile, block, spec)
            if at_edge(phase, tiling):
                s = hide(s, params, tile, block, tiling)
            p = rebuilt_weights(s, [x[None, :] for x in shifts], tile, spec)
            kept = dropped(p, params, tile, block, spec)
            dv_acc = add_product(dv_acc, kept, d_outs, spec)
            ds = score_gradient(sloped(p, slope, params), dp, delta[None, :], params, tile, block, spec)
            dk_acc = add_product(dk_acc, ds, queries, spec)

    if dk is not None:
        dk = head_start(dk, walk.slot, params.kv_size, tile.head, spec.kv_heads, spec.head_dim)
        store_rows([part * tile.scale for part in dk_acc], dk, tile.start, params.kv_size, spec.kv_heads, spec.head_dim)
    if dv is not None:
        dv = head_start(dv, walk.slot, params.kv_size, tile.head, spec.kv_heads, spec.value_dim)
        dv_acc = [dropout_gain(part, params) for part in dv_acc]
        store_rows(dv_acc, dv, tile.start, params.kv_size, spec.kv_heads, spec.value_dim)
