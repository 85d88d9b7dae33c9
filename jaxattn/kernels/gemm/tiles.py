"""Which tile a program takes, and where its operands lie."""

from typing import NamedTuple

import triton
import triton.language as tl

from jaxattn.kernels.batch import Batched, example_start

SCALE_BLOCK = tl.constexpr(128)


class Grid(NamedTuple):
    """All known only at run time, so that one binary serves every shape."""

    m: int
    n: int
    """Columns of the result. A gated product's weights have twice as many."""
    k: int
    row_tiles: int
    column_tiles: int
    band: int
    """So many row tiles are walked side by side, to share their weights in L2."""
    steps: int
    splits: int
    total: int


class Tile(NamedTuple):
    example: tl.tensor
    slab: tl.tensor
    """Its matrix in the output, which has one for each example and split."""
    row: tl.tensor
    column: tl.tensor
    first: tl.tensor
    stop: tl.tensor
    """It takes the steps along K from `first` to before `stop`: at least one."""


class Scales(NamedTuple):
    """The scale of row (or column) `i` at depth `k` is at `(i >> shift) * stride + k // 128 * depth_stride`."""

    array: Batched
    shift: int
    stride: int
    depth_stride: int


@triton.jit
def locate(index: tl.tensor, grid: Grid, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> Tile:
    tiles = grid.row_tiles * grid.column_tiles
    slab, tile = index // tiles, index % tiles
    top = tile // (grid.band * grid.column_tiles) * grid.band
    height = tl.minimum(grid.band, grid.row_tiles - top)
    tile -= top * grid.column_tiles
    split = slab % grid.splits
    first, stop = split * grid.steps // grid.splits, (split + 1) * grid.steps // grid.splits
    return Tile(slab // grid.splits, slab, (top + tile % height) * BLOCK_M, tile // height * BLOCK_N, first, stop)


@triton.jit
def scale_pointers(scales: Scales, example: tl.tensor, index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """At depth 0. An index past `size` reads the last scale, so that no load needs a mask."""
    first = example_start(scales.array, example)
    return first + (tl.minimum(index, size - 1) >> scales.shift).to(tl.int64) * scales.stride
