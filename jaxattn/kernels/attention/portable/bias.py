"""The gradient of a bias. A program owns one block of it, and sums over some of what shares that block."""

import triton
import triton.language as tl

from jaxattn.kernels.attention.portable.block import Inputs, block_gradient
from jaxattn.kernels.attention.records import Pairwise, Params
from jaxattn.kernels.attention.scores import block_of, load_bias
from jaxattn.kernels.attention.tiles import pairwise_start, tile_at
from jaxattn.kernels.batch import of_example


@triton.jit
def _block_gradient(
    inputs: Inputs, params: Params, sequence: tl.tensor, row: tl.tensor, column: tl.tensor, bias: tl.tensor,
    spec: tl.constexpr, tiling: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    tile = tile_at(params, sequence // spec.q_heads, sequence % spec.q_heads, row, tiling)
    block = block_of(tile.head, row + tl.arange(0, tiling.own), column, tl.arange(0, tiling.step), tiling)
    return block_gradient(inputs, bias, column, block, tile, params, spec, tiling).d_bias


@triton.jit
def attention_dbias(
    inputs: Inputs, params: Params, sharers: tl.tensor, count: tl.tensor, splits: tl.tensor, seen: Pairwise,
    d_bias: tl.tensor, spec: tl.constexpr, tiling: tl.constexpr,
) -> None:  # fmt: skip
    """`sharers [planes, count]` lists the (example, head) pairs of each plane of the bias.

    Each list is cut into `splits` parts, and `d_bias [planes, splits, rows, columns]` gets the sum over each.
    `seen` tells which blocks have a visible pair, or is None if all do.
    """
    height, width = of_example(params.scores.bias.rows, None, 1), of_example(params.scores.bias.columns, None, 1)
    down, across = tl.cdiv(height, tiling.own), tl.cdiv(width, tiling.step)
    part, index = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    each = tl.cdiv(count, splits)
    sharers += part // splits * count + part % splits * each
    count = tl.minimum(each, count - part % splits * each)
    # Along an axis that the bias lacks, this program covers every block.
    row_blocks = tl.cdiv(params.q_size, tiling.own) if params.scores.bias.rows is None else 1
    column_blocks = tl.cdiv(params.kv_size, tiling.step) if params.scores.bias.columns is None else 1

    sharer = tl.load(sharers)
    tile = tile_at(params, sharer // spec.q_heads, sharer % spec.q_heads, index // across * tiling.own, tiling)
    own, left = tile.start + tl.arange(0, tiling.own), index % across * tiling.step
    bias = load_bias(params, tile, block_of(tile.head, own, left, tl.arange(0, tiling.step), tiling))

    acc = tl.zeros([tiling.own, tiling.step], tl.float32)
    for turn in range(count * row_blocks * column_blocks):
        sequence = tl.load(sharers + turn % count)
        i = index // across + turn // count // column_blocks
        j = index % across + turn // count % column_blocks
        row, column = i * tiling.own, j * tiling.step
        if seen is None:
            acc += _block_gradient(inputs, params, sequence, row, column, bias, spec, tiling)
        else:
            flags = pairwise_start(seen, sequence // spec.q_heads, sequence % spec.q_heads)
            if tl.load(flags + i.to(tl.int64) * of_example(seen.columns, None, 1) + j) != 0:
                acc += _block_gradient(inputs, params, sequence, row, column, bias, spec, tiling)

    if params.scores.bias.rows is None:
        acc = tl.sum(acc, 0, keep_dims=True)
    if params.scores.bias.columns is None:
        acc = tl.sum(acc, 1, keep_dims=True)
    rows = tile.start + tl.arange(0, acc.shape[0])[:, None]
    columns = left + tl.arange(0, acc.shape[1])[None, :]
    pointers = d_bias + (part.to(tl.int64) * height + rows) * width + columns
    tl.store(pointers, acc.to(d_bias.dtype.element_ty), mask=(rows < height) & (columns < width))
