"""Loads and stores rows of one head of an array `[examples, size, HEADS, WIDTH]`.

Triton's tensors have power-of-two sides, so a block of rows is a tuple of *parts*, side by side: 192 is 128 + 64.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from jaxattn.kernels.attention.records import Tensor
from jaxattn.kernels.attention.tiles import Tile
from jaxattn.kernels.batch import of_example


class Place(NamedTuple):
    """Where a part lies. It may stand in for the part, which is then loaded each time that it is used."""

    first_row: tl.tensor
    rows: tl.tensor
    columns: tl.tensor
    """Offsets from `first_row`."""
    rows_inside: tl.tensor | None
    columns_inside: tl.tensor | None
    """None if all are."""


@triton.constexpr_function
def padded(width: int) -> int:
    """The width of one tensor that holds whole rows. Triton's dot needs 16."""
    return max(16, 1 << (width - 1).bit_length())


@triton.constexpr_function
def _part_widths(width: int, element: tl.dtype, widest: int) -> tuple[int, ...]:
    """The widest first. A matrix instruction takes 16 channels at a time, or 32 in FP8, so the last may overhang."""
    least = 32 if element.primitive_bitwidth == 8 else 16
    width += -width % least
    rest = (1 << bit for bit in reversed(range(widest.bit_length() - 1)) if width >> bit & 1)
    return (widest,) * (width // widest) + tuple(rest)


@triton.constexpr_function
def _part_start(widths: tuple[int, ...], part: int) -> int:
    return sum(widths[:part])


@triton.jit
def head_start(
    data: tl.tensor, example: tl.tensor, size: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    return data + (example.to(tl.int64) * size * HEADS + head) * WIDTH


@triton.jit
def tensor_start(
    operand: Tensor, example: tl.tensor, size: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    return head_start(operand.data, of_example(operand.examples, example, example), size, head, HEADS, WIDTH)


@triton.jit
def _place(
    head: tl.tensor, start: tl.tensor, length: tl.tensor, ROWS: tl.constexpr, FIRST: tl.constexpr,
    COLUMNS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
) -> Place:  # fmt: skip
    rows, columns = tl.arange(0, ROWS), FIRST + tl.arange(0, COLUMNS)
    return Place(
        head + tl.cast(start, tl.int64) * (HEADS * WIDTH),
        rows * (HEADS * WIDTH),
        columns,
        None if length is None else rows < length - start,
        None if FIRST + COLUMNS <= WIDTH else columns < WIDTH,
    )


@triton.jit
def _addresses(place: Place, TRANSPOSED: tl.constexpr) -> tuple:
    """Pointers and a mask."""
    ACROSS: tl.constexpr = 0 if TRANSPOSED else 1
    inside = True
    if place.rows_inside is not None:
        inside &= place.rows_inside.expand_dims(ACROSS)
    if place.columns_inside is not None:
        inside &= place.columns_inside.expand_dims(1 - ACROSS)
    return place.first_row + (place.rows.expand_dims(ACROSS) + place.columns.expand_dims(1 - ACROSS)), inside


@triton.jit
def read(part: tl.tensor, TRANSPOSED: tl.constexpr = False) -> tl.tensor:
    """A part, from itself or its `Place`. To transpose it as it loads saves AMD's chips several trips through LDS."""
    if isinstance(part, tl.tensor):
        return part.T if TRANSPOSED else part
    else:
        pointers, inside = _addresses(part, TRANSPOSED)
        return tl.load(pointers, mask=inside, other=0.0)


@triton.jit
def load_rows(
    head: tl.tensor, start: tl.tensor, length: tl.tensor, ROWS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    WIDEST: tl.constexpr = 256, LATER: tl.constexpr = False,
) -> tuple:  # fmt: skip
    """Rows from `length` on read as zeros. With None for it, all rows must exist. `LATER` gives each part's `Place`."""
    WIDTHS: tl.constexpr = _part_widths(WIDTH, head.dtype.element_ty, WIDEST)
    parts = ()
    for i in tl.static_range(len(WIDTHS)):
        place = _place(head, start, length, ROWS, _part_start(WIDTHS, i), WIDTHS[i], HEADS, WIDTH)
        parts += (place if LATER else read(place),)
    return parts


@triton.jit
def own_rows(head: tl.tensor, tile: Tile, HEADS: tl.constexpr, WIDTH: tl.constexpr, tiling: tl.constexpr) -> tuple:
    """The rows that a tile keeps through its walk."""
    return load_rows(head, tile.start, tile.own_length, tiling.own, HEADS, WIDTH, tiling.part, tiling.reload)


@triton.jit
def step_rows(
    head: tl.tensor, start: tl.tensor, length: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    tiling: tl.constexpr, USES: tl.constexpr = 1,
) -> tuple:  # fmt: skip
    """The rows of one step of the walk, for so many products."""
    return load_rows(head, start, length, tiling.step, HEADS, WIDTH, tiling.part, USES == 1 or tiling.reload)


@triton.jit
def zero_rows(x: Tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr, WIDEST: tl.constexpr = 256) -> tuple:
    """To hold weighted sums of the rows of `x`."""
    WIDTHS: tl.constexpr = _part_widths(WIDTH, x.data.dtype.element_ty, WIDEST)
    parts = ()
    for i in tl.static_range(len(WIDTHS)):
        parts += (tl.zeros([ROWS, WIDTHS[i]], tl.float32),)
    return parts


@triton.jit
def store_rows(
    x: tl.tuple, head: tl.tensor, start: tl.tensor, size: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    WIDTHS: tl.constexpr = [part.shape[1] for part in x]
    for i in tl.static_range(len(x)):
        place = _place(head, start, size, x[i].shape[0], _part_start(WIDTHS, i), WIDTHS[i], HEADS, WIDTH)
        pointers, inside = _addresses(place, False)
        tl.store(pointers, x[i].to(head.dtype.element_ty), mask=inside)
