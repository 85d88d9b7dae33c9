"""Loads and stores rows of one head of an array `[examples, size, HEADS, WIDTH]`."""

import triton
import triton.language as tl

from jaxattn.kernels.attention.records import Tensor
from jaxattn.kernels.batch import of_example


@triton.constexpr_function
def padded(width: int) -> int:
    """Triton's tensors have power-of-two sides, and its dot needs 16."""
    return max(16, 1 << (width - 1).bit_length())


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
    head: tl.tensor, start: tl.tensor, length: tl.tensor, ROWS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr
) -> tuple:
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, padded(WIDTH))[None, :]
    inside = columns < WIDTH
    if length is not None:
        inside &= rows < length - start
    return head + tl.cast(start, tl.int64) * (HEADS * WIDTH) + (rows * (HEADS * WIDTH) + columns), inside


@triton.jit
def load_rows(
    head: tl.tensor, start: tl.tensor, length: tl.tensor, ROWS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Rows from `length` on read as zeros. With None for it, all rows must exist."""
    pointers, inside = _addresses(head, start, length, ROWS, HEADS, WIDTH)
    if length is None and padded(WIDTH) == WIDTH:
        x = tl.load(pointers)
    else:
        x = tl.load(pointers, mask=inside, other=0.0)
    return x


@triton.jit
def store_rows(
    x: tl.tensor, head: tl.tensor, start: tl.tensor, size: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    pointers, inside = _addresses(head, start, size, x.shape[0], HEADS, WIDTH)
    tl.store(pointers, x.to(head.dtype.element_ty), mask=inside)
