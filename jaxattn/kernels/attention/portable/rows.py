"""Loads and stores rows of one head of an array `[examples, size, HEADS, WIDTH]`.

Triton's tensors have power-of-two sides, so a block of rows is a tuple of *parts*, side by side: 192 is 128 + 64.
"""

import triton
import triton.language as tl

from jaxattn.kernels.attention.records import Tensor
from jaxattn.kernels.batch import of_example


@triton.constexpr_function
def padded(width: int) -> int:
    """The width of one tensor that holds whole rows. Triton's dot needs 16."""
    return max(16, 1 << (width - 1).bit_length())


@triton.constexpr_function
def _part_widths(width: int, element: tl.dtype) -> tuple[int, ...]:
    """The widest first. A matrix instruction takes 16 channels at a time, or 32 in FP8, so the last may overhang."""
    least = 32 if element.primitive_bitwidth == 8 else 16
    width += -width % least
    return tuple(1 << bit for bit in reversed(range(width.bit_length())) if width >> bit & 1)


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
def _addresses(
    head: tl.tensor, start: tl.tensor, length: tl.tensor, ROWS: tl.constexpr, FIRST: tl.constexpr,
    COLUMNS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
) -> tuple:  # fmt: skip
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = columns < WIDTH - FIRST
    if length is not None:
        inside &= rows < length - start
    return head + tl.cast(start, tl.int64) * (HEADS * WIDTH) + (rows * (HEADS * WIDTH) + columns + FIRST), inside


@triton.jit
def _load_part(
    head: tl.tensor, start: tl.tensor, length: tl.tensor, ROWS: tl.constexpr, FIRST: tl.constexpr,
    COLUMNS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    pointers, inside = _addresses(head, start, length, ROWS, FIRST, COLUMNS, HEADS, WIDTH)
    if length is None and FIRST + COLUMNS <= WIDTH:
        x = tl.load(pointers)
    else:
        x = tl.load(pointers, mask=inside, other=0.0)
    return x


@triton.jit
def load_rows(
    head: tl.tensor, start: tl.tensor, length: tl.tensor, ROWS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr
) -> tuple:
    """Rows from `length` on read as zeros. With None for it, all rows must exist."""
    WIDTHS: tl.constexpr = _part_widths(WIDTH, head.dtype.element_ty)
    parts = ()
    for i in tl.static_range(len(WIDTHS)):
        parts += (_load_part(head, start, length, ROWS, _part_start(WIDTHS, i), WIDTHS[i], HEADS, WIDTH),)
    return parts


@triton.jit
def zero_rows(x: Tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple:
    """To hold weighted sums of the rows of `x`."""
    WIDTHS: tl.constexpr = _part_widths(WIDTH, x.data.dtype.element_ty)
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
        pointers, inside = _addresses(head, start, size, x[i].shape[0], _part_start(WIDTHS, i), WIDTHS[i], HEADS, WIDTH)
        tl.store(pointers, x[i].to(head.dtype.element_ty), mask=inside)
