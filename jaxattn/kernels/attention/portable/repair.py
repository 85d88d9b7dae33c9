"""Keeps an inf or a NaN in one packed sequence or segment out of the others' results.

The fast kernels multiply whole blocks, so such a number spoils every row of each tile that meets it, even at a weight
of 0. These run after them. They look at a sample of the rows, which is all that they cost when the inputs are finite,
and work out the spoilt numbers again.
"""

import triton
import triton.language as tl

from jaxattn.kernels.attention.portable.block import Inputs, block_gradient, key_rows, query_rows
from jaxattn.kernels.attention.portable.products import add_product, finite_part, is_finite, row_products
from jaxattn.kernels.attention.portable.rows import head_start, load_rows, padded, read, store_rows, zero_rows
from jaxattn.kernels.attention.records import Params
from jaxattn.kernels.attention.scores import (
    Block,
    block_of,
    dropout_gain,
    dropped,
    hide,
    key_scales,
    load_bias,
    query_scales,
    scores,
)
from jaxattn.kernels.attention.softmax import advance, conclude
from jaxattn.kernels.attention.tiles import Tile, tile_at

SAMPLES = tl.constexpr(64)
"""The rows that a program looks at. They lie `STRIDE` apart, and it mends all between them."""


@triton.jit
def attention_repair(
    inputs: Inputs, params: Params, out: tl.tensor, spec: tl.constexpr, tiling: tl.constexpr, STRIDE: tl.constexpr
) -> None:
    example, head, first, stop = _share(tl.program_id(0), params.q_size, spec.q_heads, STRIDE)
    out = head_start(out, example, params.q_size, head, spec.q_heads, spec.value_dim)
    if _spoilt(out, first, stop, spec.q_heads, spec.value_dim, STRIDE):
        for start in range(first, stop, tiling.own):
            result = _attend(inputs, tile_at(params, example, head, start, tiling), params, spec, tiling)
            _mend(result, out, start, stop, spec.q_heads, spec.value_dim)


@triton.jit
def attention_repair_grad(
    inputs: Inputs, params: Params, q_programs: tl.tensor, dq: tl.tensor, dk: tl.tensor, dv: tl.tensor,
    spec: tl.constexpr, tiling: tl.constexpr, STRIDE: tl.constexpr, SCALED: tl.constexpr,
) -> None:  # fmt: skip
    """The first `q_programs` take dQ, which lacks its factor of `scale` unless `SCALED`. The rest take dK and dV."""
    if tl.program_id(0) < q_programs:
        _repair_dq(inputs, params, dq, spec, tiling, STRIDE, SCALED)
    else:
        _repair_dkdv(tl.program_id(0) - q_programs, inputs, params, dk, dv, spec, tiling, STRIDE)


@triton.jit
def _attend(inputs: Inputs, tile: Tile, params: Params, spec: tl.constexpr, tiling: tl.constexpr) -> list:
    rows = tile.start + tl.arange(0, tiling.own)
    peak, total = tl.full([tiling.own], float("-inf"), tl.float32), tl.zeros([tiling.own], tl.float32)
    acc = zero_rows(inputs.v, tiling.own, spec.value_dim, tiling.part)
    for column in range(0, tile.other_length, tiling.step):
        block = _block(column, tile, tiling)
        if _sees(block, tile, params, tiling):
            queries = query_rows(inputs.q, spec.head_dim, tile, params, spec, tiling)
            qk = row_products(queries, key_rows(inputs.k, spec.head_dim, column, tile, params, spec, tiling), spec)
            if params.scales is not None:
                qk = qk * key_scales(block.keys, params, tile, spec) * query_scales(rows, params, tile, spec)[:, None]
            s, _slope = scores(qk, load_bias(params, tile, block), params, tile, block, spec)
            s = hide(s, params, tile, block, tiling)
            p, peak, decay = advance(s, peak, tile, spec)
            total = total * decay + tl.sum(p, 1)
            values = key_rows(inputs.v, spec.value_dim, column, tile, params, spec, tiling)
            acc = [part * decay[:, None] for part in acc]
            acc = _add(acc, dropped(p, params, tile, block, spec), values, s != float("-inf"), spec)
    factor = conclude(peak, total, rows, (), params, tile, tile.example, spec)[:, None]
    return [part * factor for part in acc]


@triton.jit
def _repair_dq(
    inputs: Inputs, params: Params, dq: tl.tensor, spec: tl.constexpr, tiling: tl.constexpr, STRIDE: tl.constexpr,
    SCALED: tl.constexpr,
) -> None:  # fmt: skip
    example, head, first, stop = _share(tl.program_id(0), params.q_size, spec.q_heads, STRIDE)
    dq = head_start(dq, example, params.q_size, head, spec.q_heads, spec.head_dim)
    if _spoilt(dq, first, stop, spec.q_heads, spec.head_dim, STRIDE):
        for start in range(first, stop, tiling.own):
            tile = tile_at(params, example, head, start, tiling)
            acc = zero_rows(inputs.k, tiling.own, spec.head_dim, tiling.part)
            for column in range(0, tile.other_length, tiling.step):
                block = _block(column, tile, tiling)
                if _sees(block, tile, params, tiling):
                    x = block_gradient(
                        inputs, load_bias(params, tile, block), column, block, tile, params, spec, tiling
                    )
                    keys = key_rows(inputs.k, spec.head_dim, column, tile, params, spec, tiling)
                    acc = _add(acc, x.d_product, keys, x.visible, spec)
            if SCALED:
                acc = [part * tile.scale for part in acc]
            _mend(acc, dq, start, stop, spec.q_heads, spec.head_dim)


@triton.jit
def _repair_dkdv(
    program: tl.tensor, inputs: Inputs, params: Params, dk: tl.tensor, dv: tl.tensor, spec: tl.constexpr,
    tiling: tl.constexpr, STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    GROUP: tl.constexpr = spec.q_heads // spec.kv_heads
    example, kv_head, first, stop = _share(program, params.kv_size, spec.kv_heads, STRIDE)
    dk = head_start(dk, example, params.kv_size, kv_head, spec.kv_heads, spec.head_dim)
    dv = head_start(dv, example, params.kv_size, kv_head, spec.kv_heads, spec.value_dim)
    spoilt = _spoilt(dk, first, stop, spec.kv_heads, spec.head_dim, STRIDE)
    if spoilt | _spoilt(dv, first, stop, spec.kv_heads, spec.value_dim, STRIDE):
        for column in range(first, stop, tiling.step):
            dk_acc = zero_rows(inputs.q, tiling.step, spec.head_dim, tiling.part)
            dv_acc = zero_rows(inputs.d_out, tiling.step, spec.value_dim, tiling.part)
            for turn in range(tl.cdiv(params.q_size, tiling.own) * GROUP):
                tile = tile_at(params, example, kv_head * GROUP + turn % GROUP, turn // GROUP * tiling.own, tiling)
                block = _block(column, tile, tiling)
                if _sees(block, tile, params, tiling):
                    x = block_gradient(
                        inputs, load_bias(params, tile, block), column, block, tile, params, spec, tiling
                    )
                    kept = dropout_gain(dropped(x.p, params, tile, block, spec), params)
                    d_outs = query_rows(inputs.d_out, spec.value_dim, tile, params, spec, tiling)
                    dv_acc = _add(dv_acc, kept.T, d_outs, x.visible.T, spec)
                    queries = query_rows(inputs.q, spec.head_dim, tile, params, spec, tiling)
                    dk_acc = _add(dk_acc, x.d_product.T, queries, x.visible.T, spec)
            scale = tile_at(params, example, kv_head, column, tiling).scale
            _mend([part * scale for part in dk_acc], dk, column, stop, spec.kv_heads, spec.head_dim)
            _mend(dv_acc, dv, column, stop, spec.kv_heads, spec.value_dim)


@triton.jit
def _share(program: tl.tensor, size: tl.tensor, HEADS: tl.constexpr, STRIDE: tl.constexpr) -> tuple:
    """A program's example, head, and range of rows."""
    shares = tl.cdiv(size, SAMPLES * STRIDE)
    first = program // HEADS % shares * (SAMPLES * STRIDE)
    return program // HEADS // shares, program % HEADS, first, tl.minimum(first + SAMPLES * STRIDE, size)


@triton.jit
def _spoilt(
    head: tl.tensor, first: tl.tensor, stop: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tensor:
    rows, columns = first + STRIDE * tl.arange(0, SAMPLES)[:, None], tl.arange(0, padded(WIDTH))[None, :]
    x = tl.load(head + rows.to(tl.int64) * (HEADS * WIDTH) + columns, (rows < stop) & (columns < WIDTH), 0.0)
    return tl.min(is_finite(x).to(tl.int32)) == 0


@triton.jit
def _block(column: tl.tensor, tile: Tile, tiling: tl.constexpr) -> Block:
    return block_of(tile.head, tile.start + tl.arange(0, tiling.own), column, tl.arange(0, tiling.step), tiling)


@triton.jit
def _sees(block: Block, tile: Tile, params: Params, tiling: tl.constexpr) -> tl.tensor:
    return tl.max(hide(tl.zeros([tiling.own, tiling.step], tl.float32), params, tile, block, tiling)) == 0


@triton.jit
def _add(acc: tl.tuple, weights: tl.tensor, rows: tl.tuple, visible: tl.tensor, spec: tl.constexpr) -> tuple:
    sums = ()
    for i in tl.static_range(len(rows)):
        so_far, seen, finite = finite_part(acc[i], weights, read(rows[i]), visible)
        sums += add_product((so_far,), seen, (finite,), spec)
    return sums


@triton.jit
def _mend(
    x: tl.tuple, head: tl.tensor, start: tl.tensor, stop: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """Numbers that were not spoilt keep their bits."""
    old = load_rows(head, start, stop, x[0].shape[0], HEADS, WIDTH, x[0].shape[1])
    mended = ()
    for i in tl.static_range(len(x)):
        mended += (tl.where(is_finite(old[i]), old[i].to(tl.float32), x[i]),)
    store_rows(mended, head, start, stop, HEADS, WIDTH)
