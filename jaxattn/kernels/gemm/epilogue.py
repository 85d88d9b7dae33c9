"""What follows a product, in fp32. Every kernel takes its epilogue as an argument, and stores what that gives.

An epilogue is a function of:
    sums: the product at the block's columns and, if it is gated, at those of the second half of the weights.
    block: which rows and columns of the result these are, and what the kernel's `sources` hold there.
    inputs: whatever arrays and numbers it needs, in a record of its own.
    FUNCTION: a user's function, or None.
It gives a tile for each output. If it gives one more, the first output is *joined*: it has twice the columns, and takes
the first two tiles in its halves. An epilogue serves Gluon too, so it makes tensors only from those that it is given.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from jaxattn.kernels.batch import Batched, example_start
from jaxattn.kernels.functions import evaluate


class Block(NamedTuple):
    example: tl.tensor
    rows: tl.tensor
    columns: tl.tensor
    """Both have one axis, and may run past the ends."""
    row_stop: tl.tensor
    n: tl.tensor
    """Columns of the result."""
    tiles: tl.tuple
    """In fp32, one from each source. A source is an array in the shape of the result."""


class ActivationInputs(NamedTuple):
    bias: Batched | None
    arrays: tuple[Batched, ...]
    """Those that the activation closes over."""


@triton.jit
def inside(block: Block) -> tl.tensor:
    return (block.rows < block.row_stop)[:, None] & (block.columns < block.n)[None, :]


@triton.jit
def cut(x: tl.tensor, WIDTH: tl.constexpr) -> tuple:
    """Runs of at most `WIDTH` columns. In the layout of sm90's products no number leaves its register."""
    if x.shape[1] <= WIDTH:
        return (x,)
    else:
        left, right = x.reshape([x.shape[0], 2, x.shape[1] // 2]).permute(0, 2, 1).split()
        return cut(left, WIDTH) + cut(right, WIDTH)


@triton.jit
def with_tiles(block: Block, tiles: tl.tuple) -> Block:
    return Block(block.example, block.rows, block.columns, block.row_stop, block.n, tiles)


@triton.jit
def fetched(block: Block, sources: tl.tuple, m: tl.tensor) -> Block:
    """With a tile from each of `sources`, which are `[examples, m, n]`."""
    tiles = ()
    for i in tl.static_range(len(sources)):
        rows = sources[i] + (block.example.to(tl.int64) * m + block.rows[:, None]) * block.n
        tiles += (tl.load(rows + block.columns[None, :], inside(block), 0.0).to(tl.float32),)
    return with_tiles(block, tiles)


@triton.jit
def store(out: tl.tuple, results: tl.tuple, RESULT: tl.constexpr, block: Block, slab: tl.tensor, m: tl.tensor) -> None:
    """Rounds one of the results into its place in its output, which is `[slabs, m, n]` unless it is joined."""
    JOINED: tl.constexpr = len(results) - len(out)
    rows = slab.to(tl.int64) * m + block.rows[:, None]
    if JOINED and RESULT < 2:
        pointers = out[0] + (2 * rows + RESULT) * block.n + block.columns[None, :]
    else:
        pointers = out[RESULT - JOINED] + rows * block.n + block.columns[None, :]
    tl.store(pointers, results[RESULT].to(pointers.dtype.element_ty), inside(block))


@triton.jit
def biased(sums: tl.tuple, block: Block, bias: Batched, FUNCTION: tl.constexpr) -> tuple:
    halves = ()
    for half in tl.static_range(len(sums)):
        x = sums[half]
        if bias is not None:
            pointers = example_start(bias, block.example) + (block.columns + half * block.n)
            x += tl.load(pointers, block.columns < block.n, other=0.0).to(tl.float32)[None, :]
        halves += (x,)
    return halves


@triton.jit
def activated(sums: tl.tuple, block: Block, inputs: ActivationInputs, FUNCTION: tl.constexpr) -> tuple:
    """The function takes the sums and then the tiles. It may give several outputs, such as its own derivatives."""
    arrays = [example_start(array, block.example) for array in inputs.arrays]
    return evaluate(FUNCTION, biased(sums, block, inputs.bias, None) + block.tiles, arrays)
