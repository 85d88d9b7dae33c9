"""What the loader and the warpgroups of a program share."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jaxattn.kernels.gemm.scales import scale_pointers
from jaxattn.kernels.gemm.scheduler import Grid, Tile
from jaxattn.kernels.pipeline import Ring

ROWS = gl.constexpr(64)
"""Of a warpgroup's product."""


class Plan(NamedTuple):
    block_m: int
    block_n: int
    """Columns of the result: the sum of `widths`."""
    block_k: int
    widths: tuple[int, ...]
    halves: int
    """Of the weights, for each column of the result: 2 in a gated product, and otherwise 1."""
    stages: int
    transpose_a: bool
    transpose_b: bool
    column_scales: bool
    """Each column of the weights has one scale. Otherwise each part has one for every step."""
    together: int
    """For FP8: so many parts' products fit the registers at once."""
    piece: int
    """The epilogue takes at most so many columns at a time."""
    staged: int
    """The first so many outputs are descriptors, and leave through shared memory. The rest are pointers."""


class Queue(NamedTuple):
    ring: Ring
    a: gl.tuple
    """For each warpgroup."""
    b: gl.tuple
    """For each part."""


class BothScales(NamedTuple):
    a: Any
    b: Any
    """`Scales` for FP8, and otherwise None."""


@gluon.jit
def numbers(start: gl.tensor, like: gl.tensor, AXIS: gl.constexpr) -> gl.tensor:
    """Counts along one axis of a product, in its layout."""
    return start + gl.arange(0, like.shape[AXIS], gl.SliceLayout(1 - AXIS, like.type.layout))


@gluon.jit
def first_column(tile: Tile, grid: Grid, PART: gl.constexpr, plan: gl.constexpr) -> gl.tensor:
    column = tile.column + PART // len(plan.widths) * grid.n
    if len(plan.widths) == 2:
        # The narrow part goes first where that keeps the wide one inside one block of scales.
        swapped = tile.column % plan.widths[0] != 0
        column += gl.where(swapped, plan.widths[1], 0) if PART % 2 == 0 else gl.where(swapped, 0, plan.widths[0])
    return column


@gluon.jit
def part_scale_pointer(scales: BothScales, tile: Tile, grid: Grid, PART: gl.constexpr, plan: gl.constexpr) -> gl.tensor:
    return scale_pointers(scales.b, tile.example, first_column(tile, grid, PART, plan), plan.halves * grid.n)
