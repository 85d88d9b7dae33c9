"""Which tiles there are, and in what order. Loaders, main loops and epilogues know their work only as a `Tile`."""

from typing import NamedTuple

import triton
import triton.language as tl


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
    row_stop: tl.tensor
    """Rows from here on are not its own."""
    column: tl.tensor
    first: tl.tensor
    stop: tl.tensor
    """It takes the steps along K from `first` to before `stop`: at least one."""


@triton.jit
def locate(index: tl.tensor, grid: Grid, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> Tile:
    """Dense products, whose K may be split."""
    tiles = grid.row_tiles * grid.column_tiles
    slab, tile = index // tiles, index % tiles
    top = tile // (grid.band * grid.column_tiles) * grid.band
    height = tl.minimum(grid.band, grid.row_tiles - top)
    tile -= top * grid.column_tiles
    split = slab % grid.splits
    first, stop = split * grid.steps // grid.splits, (split + 1) * grid.steps // grid.splits
    example, row, column = slab // grid.splits, (top + tile % height) * BLOCK_M, tile // height * BLOCK_N
    return Tile(example, slab, row, grid.m, column, first, stop)
