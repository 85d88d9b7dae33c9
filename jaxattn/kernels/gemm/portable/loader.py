"""Reads one tile's blocks of an operand: plain or FP8, with K as either axis."""

from typing import NamedTuple

import triton
import triton.language as tl

from jaxattn.kernels.batch import Batched, example_start
from jaxattn.kernels.casts import SCALE_BLOCK, widen
from jaxattn.kernels.gemm.scales import Scales, scale_pointers


class Matrix(NamedTuple):
    """An operand. Its *lines* are the rows of `a`, or the columns of `b`."""

    array: Batched
    scales: Scales | None
    """None unless it is quantised."""


class Cursor(NamedTuple):
    """A tile's place in a matrix, at depth 0."""

    pointers: tl.tensor
    lines: tl.tensor
    depths: tl.tensor
    inside: tl.tensor
    """Which of the lines to read."""
    size: tl.tensor
    """The matrix has so many lines."""
    k: tl.tensor
    example: tl.tensor
    scales: Scales | None


@triton.jit
def _offsets(line: tl.tensor, depth: tl.tensor, size: tl.tensor, k: tl.tensor, K_FIRST: tl.constexpr) -> tl.tensor:
    if K_FIRST:
        return depth.to(tl.int64) * size + line
    else:
        return line.to(tl.int64) * k + depth


@triton.jit
def open_at(
    matrix: Matrix, example: tl.tensor, lines: tl.tensor, stop: tl.tensor, depths: tl.tensor, size: tl.tensor,
    k: tl.tensor, K_FIRST: tl.constexpr,
) -> Cursor:  # fmt: skip
    pointers = example_start(matrix.array, example) + _offsets(lines, depths, size, k, K_FIRST)
    return Cursor(pointers, lines, depths, lines < stop, size, k, example, matrix.scales)


@triton.jit
def load(
    cursor: Cursor, shift: tl.tensor, depth: tl.tensor, K_FIRST: tl.constexpr, FORMAT: tl.constexpr, plan: tl.constexpr
) -> tl.tensor:
    """The block that is `shift` lines and `depth` elements of K further on, in the type that is multiplied."""
    inside = cursor.inside
    if not plan.whole_steps:
        inside &= cursor.depths < cursor.k - depth
    pointers = cursor.pointers + _offsets(tl.cast(shift, tl.int32), depth, cursor.size, cursor.k, K_FIRST)
    return widen(tl.load(pointers, inside, other=0.0), FORMAT).to(plan.dtype)


@triton.jit
def scaled(product: tl.tensor, cursor: Cursor, shift: tl.tensor, depth: tl.tensor) -> tl.tensor:
    """The product of such a block, times its scales. A block past the end of K repeats the last."""
    if cursor.scales is not None:
        block = (tl.minimum(depth, cursor.k - 1) // SCALE_BLOCK).to(tl.int64)
        pointers = scale_pointers(cursor.scales, cursor.example, cursor.lines + shift, cursor.size)
        product *= tl.load(pointers + block * cursor.scales.depth_stride)
    return product
