"""What the loader and the warpgroups of a program share."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jaxattn.formats import E4M3, Format
from jaxattn.kernels.gemm.scales import scale_pointers
from jaxattn.kernels.gemm.scheduler import Grid, Tile
from jaxattn.kernels.pipeline import Ring

ROWS = gl.constexpr(64)
"""Of a band."""
PIECE = gl.constexpr(64)
"""Columns of a tile that is fed to the epilogue."""
RAGGED_ROWS = gl.constexpr(2**30)
"""The height of a ragged descriptor: see `coordinates`."""


class Plan(NamedTuple):
    block_m: int
    block_n: int
    """Columns of the result: the sum of `widths`."""
    block_k: int
    widths: tuple[int, ...]
    halves: int
    """Of the weights, for each column of the result: 2 in a gated product, and otherwise 1."""
    apart: bool
    """Each half is a matrix of its own."""
    stages: int
    side_by_side: bool
    """Both halves lie in one buffer and are one product, which reads `a` from shared memory once and not twice."""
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
    prefetch: bool
    """Whether the loader brings a tile's sources into L2 during its main loop."""
    narrowed: int = 0
    """The first so many outputs are FP8. Their scales are the last so many."""
    narrow_format: Format = E4M3
    overlapping: bool = False
    """A band that would overhang the last row moves back, and repeats some rows. Filling with zeros is slower."""
    half: Any = None
    """The plan for half the columns: of a third band, or of a half tile."""
    ends_in_half: bool = False
    """Whether a row ends in a half tile. The weights are then loaded in two parts, or only the first."""


class Queue(NamedTuple):
    ring: Ring
    a: gl.tuple
    """For each band."""
    b: gl.tuple
    """For each part."""


class Feed(NamedTuple):
    """A queue of the epilogue's tiles, each a band by a `PIECE`.

    There is no shared memory to spare, and nothing to multiply meanwhile. So they follow each tile's steps through the
    `Queue`, in the buffers of `a`.
    """

    ring: Ring
    buffers: gl.tuple
    """An item fills a slot of each. With none, the epilogue reads its sources itself."""


class Sources(NamedTuple):
    pointers: gl.tuple
    descriptors: gl.tuple
    """For the same arrays, if they come through a `Feed`."""


class BothScales(NamedTuple):
    a: Any
    b: gl.tuple
    """One for each matrix. All are `Scales` for FP8, and otherwise None."""


@gluon.jit
def numbers(start: gl.tensor, like: gl.tensor, AXIS: gl.constexpr) -> gl.tensor:
    """Counts along one axis of a product, in its layout."""
    return start + gl.arange(0, like.shape[AXIS], gl.SliceLayout(1 - AXIS, like.type.layout))


@gluon.jit
def coordinates(
    matrices: tma.tensor_descriptor, slab: gl.tensor, row: gl.tensor, row_stop: gl.tensor, column: gl.tensor
) -> tuple:
    """Of a block, in a descriptor that is `[slabs, rows, columns]` or *ragged*.

    A ragged one is entered so that `row_stop` is its edge, where the copy engine stops storing, or loads zeros.
    Two more axes move the address back: the first by -RAGGED_ROWS rows, wrapping at 64 bits.
    """
    if len(matrices.block_shape) == 3:
        return slab, row, column
    else:
        return RAGGED_ROWS, row_stop, slab, RAGGED_ROWS - row_stop + row, column


@gluon.jit
def first_row(tile: Tile, BAND: gl.constexpr, plan: gl.constexpr) -> gl.tensor:
    row = tile.row + BAND * ROWS
    if plan.overlapping:
        row = gl.minimum(row, gl.maximum(tile.row_stop - min(plan.block_m, ROWS), 0))
    return row


@gluon.jit
def first_column(tile: Tile, grid: Grid, PART: gl.constexpr, plan: gl.constexpr) -> gl.tensor:
    column = tile.column + (0 if plan.apart else PART // len(plan.widths)) * grid.n
    if len(plan.widths) == 2:
        # The narrow part goes first where that keeps the wide one inside one block of scales.
        swapped = tile.column % plan.widths[0] != 0
        column += gl.where(swapped, plan.widths[1], 0) if PART % 2 == 0 else gl.where(swapped, 0, plan.widths[0])
    return column


@gluon.jit
def column_scale_pointers(
    scales: BothScales, tile: Tile, columns: gl.tensor, grid: Grid, PART: gl.constexpr, plan: gl.constexpr
) -> gl.tensor:
    matrix = scales.b[PART // len(plan.widths) % len(scales.b)]
    return scale_pointers(matrix, tile.example, columns, plan.halves // len(scales.b) * grid.n)


@gluon.jit
def part_scale_pointer(scales: BothScales, tile: Tile, grid: Grid, PART: gl.constexpr, plan: gl.constexpr) -> gl.tensor:
    return column_scale_pointers(scales, tile, first_column(tile, grid, PART, plan), grid, PART, plan)
