"""The portable kernel and its main loop. A program takes one tile."""

from typing import NamedTuple

import triton
import triton.language as tl

from jaxattn.formats import Format
from jaxattn.kernels.chiplets import chiplet_order
from jaxattn.kernels.gemm.epilogue import Block, cut, fetched, store
from jaxattn.kernels.gemm.portable.loader import (
    Cursor,
    Matrix,
    add_groups,
    load,
    open_at,
    open_weights,
    scaled,
    slice_starts,
)
from jaxattn.kernels.gemm.scheduler import Grid, Tile, locate


class Plan(NamedTuple):
    block_m: int
    block_n: int
    """Columns of the result."""
    block_k: int
    slices: int
    """A step takes so many blocks of K side by side. That gives every warp work when a tile is too small to share."""
    halves: int
    """Of the weights, for each column of the result: 2 in a gated product, and otherwise 1."""
    piece: int
    """The epilogue takes so many columns at a time."""
    whole_steps: bool
    transpose_a: bool
    transpose_b: bool
    a_format: Format
    b_format: Format
    dtype: tl.dtype
    """Of the operands as they are multiplied."""
    precision: str
    chiplets: int
    groups: int = 1
    """Of the weights' scales, in a block of K."""
    microscaled: bool = False
    """Whether those are MXFP4's, and the chip applies them."""
    pinned: bool = False
    """Whether operands are widened before they take a matrix instruction's layout."""


@triton.jit
def _add_block(
    acc: tl.tensor, x: tl.tensor, a: Cursor, weights: Cursor, shift: tl.tensor, depth: tl.tensor, plan: tl.constexpr
) -> tl.tensor:
    w = load(weights, shift, depth, not plan.transpose_b, plan.b_format, plan)
    if a.scales is None and weights.scales is None:
        return tl.dot(x, w, acc, input_precision=plan.precision)
    else:
        # FP8 matrix units keep fewer bits than fp32 while they add, so each block is added to the sum here.
        product = scaled(tl.dot(x, w, input_precision=plan.precision), a, 0, depth + slice_starts(plan))
        return acc + scaled(product, weights, shift, depth + slice_starts(plan))


@triton.jit
def _main_loop(a: Cursor, b: tl.tuple, tile: Tile, n: tl.tensor, plan: tl.constexpr) -> tuple:
    if plan.slices == 1:
        acc = (tl.zeros([plan.block_m, plan.block_n], tl.float32),) * plan.halves
    else:
        acc = (tl.zeros([plan.slices, plan.block_m, plan.block_n], tl.float32),) * plan.halves
    for step in range(tile.first, tile.stop):
        depth = tl.cast(step, tl.int32) * (plan.slices * plan.block_k)
        x = load(a, 0, depth, plan.transpose_a, plan.a_format, plan)
        sums = ()
        for half in tl.static_range(plan.halves):
            weights, shift = b[half % len(b)], half // len(b) * n
            if plan.groups == 1:
                sums += (_add_block(acc[half], x, a, weights, shift, depth, plan),)
            elif a.scales is None:
                sums += (add_groups(acc[half], x, weights, shift, depth, plan),)
            else:
                product = add_groups(tl.zeros_like(acc[half]), x, weights, shift, depth, plan)
                sums += (acc[half] + scaled(product, a, 0, depth),)
        acc = sums
    if plan.slices > 1:
        acc = [tl.sum(part, 0) for part in acc]
    return acc


@triton.jit
def product(
    a: Matrix, b: tl.tuple, tile: Tile, rows: tl.tensor, height: tl.tensor, grid: Grid, plan: tl.constexpr
) -> tuple:
    """The sums of the tile's columns, for some `rows` of `a`. It has `height`, and any others give zeros."""
    depths, width = slice_starts(plan) + tl.arange(0, plan.block_k)[None, :], plan.halves // len(b) * grid.n
    x = open_at(a, tile.example, rows[:, None], height, depths, height, grid.k, plan.transpose_a)
    w = [open_weights(y, tile.example, tile.column, grid.n, width, grid.k, plan) for y in b]
    return _main_loop(x, w, tile, grid.n, plan)


@triton.jit
def finish(
    sums: tl.tuple, tile: Tile, rows: tl.tensor, inputs: tl.tuple, sources: tl.tuple, m: tl.tensor, n: tl.tensor,
    out: tl.tuple, EPILOGUE: tl.constexpr, FUNCTION: tl.constexpr, plan: tl.constexpr,
) -> None:  # fmt: skip
    """Runs the epilogue, and stores its results. The matrices of `sources` and `out` lie `m` rows apart."""
    pieces = [cut(half, plan.piece) for half in sums]
    for piece in tl.static_range(len(pieces[0])):
        columns = tile.column + piece * plan.piece + tl.arange(0, plan.piece)
        block = fetched(Block(tile.example, rows, columns, tile.row_stop, n, ()), sources, m)
        results = EPILOGUE([half[piece] for half in pieces], block, inputs, FUNCTION)
        for i in tl.static_range(len(results)):
            store(out, results, i, block, tile.slab, m)


@triton.jit
def gemm(
    a: Matrix, b: tl.tuple, inputs: tl.tuple, sources: tl.tuple, grid: Grid, out: tl.tuple, EPILOGUE: tl.constexpr,
    FUNCTION: tl.constexpr, plan: tl.constexpr,
) -> None:  # fmt: skip
    """`b` has one `Matrix`, or one for each half."""
    tile = locate(chiplet_order(plan.chiplets), grid, plan.block_m, plan.block_n)
    rows = tile.row + tl.arange(0, plan.block_m)
    sums = product(a, b, tile, rows, grid.m, grid, plan)
    finish(sums, tile, rows, inputs, sources, grid.m, grid.n, out, EPILOGUE, FUNCTION, plan)
