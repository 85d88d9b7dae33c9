"""The forward pass."""

import triton
import triton.language as tl

from jaxattn.kernels.attention.portable.order import at_edge, first_place, next_start, partner, phase_steps, turns
from jaxattn.kernels.attention.portable.products import add_product, row_products
from jaxattn.kernels.attention.portable.rows import head_start, own_rows, step_rows, store_rows, tensor_start, zero_rows
from jaxattn.kernels.attention.records import Params, Schedule, Tensor
from jaxattn.kernels.attention.scores import block_of, dropped, hide, key_scales, load_bias, query_scales, scores
from jaxattn.kernels.attention.softmax import advance, conclude, within_length
from jaxattn.kernels.attention.tiles import locate


@triton.jit
def attention_forward(
    q: Tensor, k: Tensor, v: Tensor, params: Params, schedule: Schedule, out: tl.tensor, lse: tl.tuple,
    spec: tl.constexpr, tiling: tl.constexpr,
) -> None:  # fmt: skip
    place = first_place(schedule, tiling)
    for _ in tl.range(turns(place, schedule, tiling), disable_licm=True):
        _attend(place, q, k, v, params, schedule, out, lse, spec, tiling)
        place = partner(place, schedule)


@triton.jit
def _attend(
    place: tl.tuple, q: Tensor, k: Tensor, v: Tensor, params: Params, schedule: Schedule, out: tl.tensor,
    lse: tl.tuple, spec: tl.constexpr, tiling: tl.constexpr,
) -> None:  # fmt: skip
    tile, walk = locate(place, params, schedule, spec, tiling)
    kv_head = tile.head // (spec.q_heads // spec.kv_heads)
    q_start = tensor_start(q, tile.example, params.q_size, tile.head, spec.q_heads, spec.head_dim)
    k_start = tensor_start(k, tile.example, params.kv_size, kv_head, spec.kv_heads, spec.head_dim)
    v_start = tensor_start(v, tile.example, params.kv_size, kv_head, spec.kv_heads, spec.value_dim)
    queries = own_rows(q_start, tile, spec.q_heads, spec.head_dim, tiling)
    rows = tile.start + tl.arange(0, tiling.own)
    if params.scales is not None:
        q_scales = query_scales(rows, params, tile, spec)

    peak = tl.full([tiling.own], float("-inf"), tl.float32)
    total = tl.zeros([tiling.own], tl.float32)
    acc = zero_rows(v, tiling.own, spec.value_dim, tiling.part)
    for phase in tl.static_range(tiling.phases):
        first, stop = phase_steps(walk, at_edge(phase, tiling), tiling)
        for step in tl.range(first, stop, disable_licm=tiling.reload):
            start = next_start(walk, step, first, stop, tiling)
            length = tile.other_length if at_edge(phase, tiling) else None
            block = block_of(tile.head, rows, start, tl.arange(0, tiling.step), tiling)
            keys = step_rows(k_start, start, length, spec.kv_heads, spec.head_dim, tiling)
            qk = row_products(queries, keys, spec)
            if params.scales is not None:
                qk = qk * key_scales(block.keys, params, tile, spec) * q_scales[:, None]
            s, _slope = scores(qk, load_bias(params, tile, block), params, tile, block, spec)
            if at_edge(phase, tiling):
                s = hide(s, params, tile, block, tiling)
            p, peak, decay = advance(s, peak, tile, spec)
            total = total * decay + tl.sum(p, 1)
            values = step_rows(v_start, start, length, spec.kv_heads, spec.value_dim, tiling)
            p = dropped(p, params, tile, block, spec)
            acc = add_product([part * decay[:, None] for part in acc], p, values, spec)

    factor = conclude(peak, total, rows, lse, params, tile, walk.slot, spec)[:, None]
    out = head_start(out, walk.slot, params.q_size, tile.head, spec.q_heads, spec.value_dim)
    acc = [within_length(part * factor, rows, tile.own_length, params) for part in acc]
    store_rows(acc, out, tile.start, params.q_size, spec.q_heads, spec.value_dim)
