"""Quantises a matrix to FP8 as it lies and transposed, from one read. FP8 matrix units want K as the last axis."""

from typing import NamedTuple

import triton
import triton.language as tl

from jaxattn.kernels import casts
from jaxattn.kernels.casts import SCALE_BLOCK


class Copy(NamedTuple):
    data: tl.tensor
    scales: tl.tensor


class Span(NamedTuple):
    """A square's place along one axis of the matrix."""

    block: tl.tensor
    indices: tl.tensor
    size: tl.tensor


@triton.jit
def _write(
    copy: Copy, matrix: tl.tensor, tile: tl.tensor, lines: Span, depths: Span, K_AXIS: tl.constexpr,
    LINES: tl.constexpr, FORMAT: tl.constexpr,
) -> None:  # fmt: skip
    """The tile's `K_AXIS` becomes the copy's last. A scale serves one line, or all `LINES` of the square."""
    sizes, blocks = casts.magnitude(tile), tl.cdiv(depths.size, SCALE_BLOCK)
    line, live = matrix * lines.size + lines.indices, lines.indices < lines.size
    if LINES == 1:
        amax = tl.max(sizes, K_AXIS, keep_dims=True)
        inverse = casts.store_scale(copy.scales + line * blocks + depths.block, amax, live, FORMAT)
    else:
        band = matrix * tl.cdiv(lines.size, SCALE_BLOCK) + lines.block
        inverse = casts.store_scale(copy.scales + band * blocks + depths.block, tl.max(sizes), None, FORMAT)
    mask = live & (depths.indices < depths.size)
    casts.store(copy.data + line * depths.size + depths.indices, tile * inverse, mask, FORMAT)


@triton.jit
def quantize_two_way(
    x: Copy, height: tl.tensor, width: tl.tensor, straight: Copy, transposed: Copy, STRAIGHT: tl.constexpr,
    TRANSPOSED: tl.constexpr, FORMAT: tl.constexpr,
) -> None:  # fmt: skip
    """`x` is `[matrices, height, width]`. Either copy may be None, and so may the scales of `x`."""
    across, down = tl.cdiv(width, SCALE_BLOCK), tl.cdiv(height, SCALE_BLOCK)
    band, column_block = tl.program_id(0) // across, tl.program_id(0) % across
    matrix, row_block = (band // down).to(tl.int64), band % down
    rows = Span(row_block, row_block * SCALE_BLOCK + tl.arange(0, SCALE_BLOCK)[:, None], height)
    columns = Span(column_block, column_block * SCALE_BLOCK + tl.arange(0, SCALE_BLOCK)[None, :], width)
    pointers = x.data + (matrix * height + rows.indices) * width + columns.indices
    tile = casts.widen(tl.load(pointers, (rows.indices < height) & (columns.indices < width), 0.0), FORMAT)
    tile = tile.to(tl.float32)
    if x.scales is not None:
        scales = x.scales + (matrix * height + rows.indices) * across + column_block
        tile *= casts.widen_scale(tl.load(scales, rows.indices < height, 0))
    if straight is not None:
        _write(straight, matrix, tile, rows, columns, 1, STRAIGHT, FORMAT)
    if transposed is not None:
        _write(transposed, matrix, tile, columns, rows, 0, TRANSPOSED, FORMAT)
