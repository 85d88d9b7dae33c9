"""The gradient of a bias. A program owns one block of it, and sums over everything that shares that block."""

import triton
import triton.language as tl

from jaxattn.kernels.attention.portable.products import row_products
from jaxattn.kernels.attention.portable.rows import load_rows, operand_start
from jaxattn.kernels.attention.portable.statistics import Statistics, load_statistics
from jaxattn.kernels.attention.records import Operand, Plane, Scene
from jaxattn.kernels.attention.scores import block_of, hide, load_bias, scores
from jaxattn.kernels.attention.softmax import score_gradient, weights
from jaxattn.kernels.attention.tiles import of_example, plane_start, tile_at


@triton.jit
def _block_gradient(
    q: Operand, k: Operand, v: Operand, d_out: Operand, statistics: Statistics, scene: Scene, sequence: tl.tensor,
    row: tl.tensor, column: tl.tensor, bias: tl.tensor, spec: tl.constexpr, tiling: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    example, head = sequence // spec.q_heads, sequence % spec.q_heads
    kv_head = head // (spec.q_heads // spec.kv_heads)
    tile = tile_at(scene, example, head, row, tiling)
    q_start = operand_start(q, example, scene.q_size, head, spec.q_heads, spec.head_dim)
    k_start = operand_start(k, example, scene.kv_size, kv_head, spec.kv_heads, spec.head_dim)
    v_start = operand_start(v, example, scene.kv_size, kv_head, spec.kv_heads, spec.value_dim)
    do_start = operand_start(d_out, example, scene.q_size, head, spec.q_heads, spec.value_dim)
    queries = load_rows(q_start, row, tile.own_length, tiling.own, spec.q_heads, spec.head_dim)
    keys = load_rows(k_start, column, tile.other_length, tiling.step, spec.kv_heads, spec.head_dim)
    values = load_rows(v_start, column, tile.other_length, tiling.step, spec.kv_heads, spec.value_dim)
    d_outs = load_rows(do_start, row, tile.own_length, tiling.own, spec.q_heads, spec.value_dim)
    rows = row + tl.arange(0, tiling.own)
    shift, delta = load_statistics(statistics, example, head, rows, spec)
    block = block_of(head, rows, column, tl.arange(0, tiling.step), tiling)
    qk = row_products(queries, keys, spec)
    dp = row_products(d_outs, values, spec)
    s, _slope = scores(qk, bias, scene, tile, block, spec)
    p = weights(hide(s, scene, tile, block, tiling), shift[:, None], tile, spec)
    return score_gradient(p, dp, delta[:, None], scene, tile, block, spec)


@triton.jit
def attention_dbias(
    q: Operand, k: Operand, v: Operand, d_out: Operand, statistics: Statistics, scene: Scene, sharers: tl.tensor,
    count: tl.tensor, seen: Plane, d_bias: tl.tensor, spec: tl.constexpr, tiling: tl.constexpr,
) -> None:  # fmt: skip
    """`sharers [planes, count]` lists the (example, head) pairs of each plane of `d_bias`.

    `seen` tells which blocks have a visible pair, or is None if all do.
    """
    height, width = of_example(scene.bias.rows, None, 1), of_example(scene.bias.columns, None, 1)
    down, across = tl.cdiv(height, tiling.own), tl.cdiv(width, tiling.step)
    plane, index = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    # Along an axis that the bias lacks, this program covers every block.
    row_blocks = tl.cdiv(scene.q_size, tiling.own) if scene.bias.rows is None else 1
    column_blocks = tl.cdiv(scene.kv_size, tiling.step) if scene.bias.columns is None else 1

    sharer = tl.load(sharers + plane * count)
    tile = tile_at(scene, sharer // spec.q_heads, sharer % spec.q_heads, index // across * tiling.own, tiling)
    own, left = tile.start + tl.arange(0, tiling.own), index % across * tiling.step
    bias = load_bias(scene, tile, block_of(tile.head, own, left, tl.arange(0, tiling.step), tiling))

    acc = tl.zeros([tiling.own, tiling.step], tl.float32)
    for turn in range(count * row_blocks * column_blocks):
        sequence = tl.load(sharers + plane * count + turn % count)
        i = index // across + turn // count // column_blocks
        j = index % across + turn // count % column_blocks
        row, column = i * tiling.own, j * tiling.step
        if seen is None:
            acc += _block_gradient(q, k, v, d_out, statistics, scene, sequence, row, column, bias, spec, tiling)
        else:
            flags = plane_start(seen, sequence // spec.q_heads, sequence % spec.q_heads)
            if tl.load(flags + i.to(tl.int64) * of_example(seen.columns, None, 1) + j) != 0:
                acc += _block_gradient(q, k, v, d_out, statistics, scene, sequence, row, column, bias, spec, tiling)

    if scene.bias.rows is None:
        acc = tl.sum(acc, 0, keep_dims=True)
    if scene.bias.columns is None:
        acc = tl.sum(acc, 1, keep_dims=True)
    rows = tile.start + tl.arange(0, acc.shape[0])[:, None]
    columns = left + tl.arange(0, acc.shape[1])[None, :]
    pointers = d_bias + (plane.to(tl.int64) * height + rows) * width + columns
    tl.store(pointers, acc.to(d_bias.dtype.element_ty), mask=(rows < height) & (columns < width))
