"""Quantises an array."""

from typing import NamedTuple

import triton
import triton.language as tl

from jaxattn.kernels import casts


class Tile(NamedTuple):
    """A thread block's share of a matrix. Each field but `block` is a power of two."""

    rows: int
    blocks: int
    """Side by side."""
    block: int
    """Columns in a block,"""
    pitch: int
    """and that number rounded up."""


class Axis(NamedTuple):
    """An axis before the last. Steps count rows, and are 0 in an operand that `vmap` does not map."""

    size: int
    block: int
    x_step: int
    scale_step: int


@triton.jit
def quantize_blocks(
    x: tl.tensor,
    height: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    TILE: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    """Reads a stack of `[height, WIDTH]` matrices once. A tile holds whole blocks: of one row, or of all its rows."""
    BLOCKS: tl.constexpr = (WIDTH + TILE.block - 1) // TILE.block
    ACROSS: tl.constexpr = (BLOCKS + TILE.blocks - 1) // TILE.blocks
    ROWS: tl.constexpr = TILE.rows if BLOCK_ROWS == 1 else BLOCK_ROWS
    band = (tl.program_id(0) // ACROSS).to(tl.int64)
    bands = tl.cdiv(height, ROWS)
    matrix = tl.program_id(0) // ACROSS // bands if BLOCK_ROWS > 1 else 0
    top = (band - matrix * bands) * ROWS

    row = tl.arange(0, TILE.rows)[:, None, None]
    block = tl.program_id(0) % ACROSS * TILE.blocks + tl.arange(0, TILE.blocks)[None, :, None]
    within = tl.arange(0, TILE.pitch)[None, None, :]
    column = block * TILE.block + within
    live = row < tl.minimum(height - top, ROWS).to(tl.int32)
    mask = live & (within < TILE.block) & (column < WIDTH)
    offsets = (tl.cast(matrix, tl.int64) * height + top + row) * WIDTH + column

    tile = tl.load(x + offsets, mask, 0.0).to(tl.float32)
    amax = tl.max(casts.magnitude(tile), 2, keep_dims=True)
    if BLOCK_ROWS == 1:
        inverse = casts.store_scale(scales + (top + row) * BLOCKS + block, amax, live & (block < BLOCKS), FORMAT)
    else:
        amax = tl.max(amax, 0, keep_dims=True)
        inverse = casts.store_scale(scales + band * BLOCKS + block, amax, block < BLOCKS, FORMAT)
    casts.store(values + offsets, tile * inverse, mask, FORMAT)


@triton.jit
def quantize_scaled(
    x: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    axes: tl.tuple,
    height: tl.tensor,
    values: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    """Divides by known fp32 scales, in blocks of any shape. Each of `axes` is an `Axis`, innermost first."""
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // ACROSS).to(height.dtype) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = (row >= 0) & (row < height)  # The last tile's rows may wrap around.
    mask = live & (column < WIDTH)

    rest, x_row, scale_row = row, tl.zeros_like(row), tl.zeros_like(row)
    for i in tl.static_range(len(axes)):
        index = rest % axes[i].size
        rest //= axes[i].size
        x_row += index * axes[i].x_step
        scale_row += index // axes[i].block * axes[i].scale_step

    tile = tl.load(x + x_row.to(tl.int64) * WIDTH + column, mask).to(tl.float32)
    if BLOCKS == 1:
        blocks, present = scale_row, live
    else:
        blocks, present = scale_row.to(tl.int64) * BLOCKS + column // BLOCK, mask
    tile /= tl.load(scales + blocks, present, 1.0)
    if zero_points is not None:
        tile = tl.maximum(casts.nearest_integer(tile) + tl.load(zero_points + blocks, present).to(tl.float32), 0.0)
    tile = casts.saturate(tile, FORMAT)
    casts.store(values + row.to(tl.int64) * WIDTH + column, tile, mask, FORMAT)
