"""What follows a product, in fp32. Every kernel takes its epilogue as an argument, and stores what that gives.

An epilogue is a function of:
    sums: the product at the block's columns and, if it is gated, at those of the second half of the weights.
    block: which rows and columns of the result these are.
    inputs: whatever arrays and numbers it needs, in a record of its own.
    FUNCTION: a user's function, or None.
It gives a tile for each output. It serves Gluon too, so it makes tensors only from those that it is given.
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
def store(out: tl.tensor, x: tl.tensor, block: Block, slab: tl.tensor, m: tl.tensor) -> None:
    """Rounds `x` into its place in `out [slabs, m, n]`."""
    pointers = out + (slab.to(tl.int64) * m + block.rows[:, None]) * block.n + block.columns[None, :]
    tl.store(pointers, x.to(out.dtype.element_ty), inside(block))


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
    """Under differentiation the function also gives its derivatives, which are further outputs."""
    arrays = [example_start(array, block.example) for array in inputs.arrays]
    return evaluate(FUNCTION, biased(sums, block, inputs.bias, None), arrays)
