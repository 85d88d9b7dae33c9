"""Reads one tile's blocks of an operand: plain or quantised, with K as either axis."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from jaxattn.kernels.batch import Batched, example_start
from jaxattn.kernels.casts import nibbles, widen, widen_scale
from jaxattn.kernels.gemm.scales import Scales, scale_offsets
from jaxattn.kernels.pinning import pinned


class Matrix(NamedTuple):
    """An operand. Its *lines* are the rows of `a`, or the columns of `b`."""

    array: Batched
    """Bytes, if its values have 4 bits."""
    scales: Scales | None
    """None unless it is quantised."""


class Cursor(NamedTuple):
    """A tile's place in a matrix, at depth 0."""

    pointers: tl.tensor
    lines: tl.tensor
    depths: tl.tensor
    """Of the pointers. They count bytes where K is packed."""
    inside: tl.tensor
    """Which of the lines to read."""
    size: tl.tensor
    """The matrix has so many lines."""
    k: tl.tensor
    example: tl.tensor
    scales: Any
    """The matrix's."""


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
def slice_starts(plan: tl.constexpr) -> tl.tensor:
    """The depths at which a step's blocks begin."""
    if plan.slices == 1:
        return 0
    else:
        return (tl.arange(0, plan.slices) * plan.block_k)[:, None, None]


@triton.jit
def open_weights(
    matrix: Matrix, example: tl.tensor, column: tl.tensor, stop: tl.tensor, size: tl.tensor, k: tl.tensor,
    plan: tl.constexpr,
) -> Cursor:  # fmt: skip
    """`plan.block_n` columns from `column` on, in any format."""
    ACROSS: tl.constexpr = 2 if plan.b_format.bits == 4 and not plan.transpose_b else 1
    ALONG: tl.constexpr = 2 if plan.b_format.bits == 4 and plan.transpose_b else 1
    lines = column // ACROSS + tl.arange(0, plan.block_n // ACROSS)[None, :]
    depths = slice_starts(plan) // ALONG + tl.arange(0, plan.block_k // ALONG)[:, None]
    stored = open_at(matrix, example, lines, stop // ACROSS, depths, size // ACROSS, k // ALONG, not plan.transpose_b)
    columns = column + tl.arange(0, plan.block_n)[None, :]
    return Cursor(stored.pointers, columns, stored.depths, stored.inside, size, k, example, matrix.scales)


@triton.jit
def load_stored(
    cursor: Cursor, shift: tl.tensor, depth: tl.tensor, K_FIRST: tl.constexpr, FORMAT: tl.constexpr, plan: tl.constexpr
) -> tl.tensor:
    """The block that is `shift` lines and `depth` elements of K further on. Only weights may have 4 bits."""
    ACROSS: tl.constexpr = 2 if FORMAT.bits == 4 and K_FIRST else 1
    ALONG: tl.constexpr = 2 if FORMAT.bits == 4 and not K_FIRST else 1
    inside, shift = cursor.inside, tl.cast(shift, tl.int32)
    if not plan.whole_steps:
        inside &= cursor.depths < (cursor.k - depth) // ALONG
    offsets = _offsets(shift // ACROSS, depth // ALONG, cursor.size // ACROSS, cursor.k // ALONG, K_FIRST)
    return tl.load(cursor.pointers + offsets, inside, other=0.0)


@triton.jit
def _widened(x: tl.tensor, K_FIRST: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT.bits == 4:
        x = nibbles(x, -1 if K_FIRST else -2)
    return widen(x, FORMAT)


@triton.jit
def _operand(widened: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    return pinned(widened.to(plan.dtype)) if plan.pinned else widened.to(plan.dtype)


@triton.jit
def load(
    cursor: Cursor, shift: tl.tensor, depth: tl.tensor, K_FIRST: tl.constexpr, FORMAT: tl.constexpr, plan: tl.constexpr
) -> tl.tensor:
    """Such a block in the type that is multiplied. Zero points are taken off, and scales are left for `scaled`."""
    x = _widened(load_stored(cursor, shift, depth, K_FIRST, FORMAT, plan), K_FIRST, FORMAT)
    if cursor.scales is not None and cursor.scales.zero_points is not None:
        x -= _of_block(cursor.scales.zero_points, cursor, shift, depth + slice_starts(plan)).to(tl.float32)
    return _operand(x, plan) if FORMAT.bits <= 8 else x.to(plan.dtype)


@triton.jit
def add_groups(
    acc: tl.tensor, x: tl.tensor, weights: Cursor, shift: tl.tensor, depth: tl.tensor, plan: tl.constexpr
) -> tl.tensor:
    """`acc + x @ w`, for a block of weights that spans several groups, and so is scaled before it is multiplied."""
    GROUP: tl.constexpr = plan.block_k // plan.groups
    w = load_stored(weights, shift, depth, not plan.transpose_b, plan.b_format, plan)
    depths = depth + GROUP * tl.arange(0, plan.groups)[:, None]
    scales = _of_block(weights.scales.array, weights, shift, depths)
    if plan.microscaled:
        KIND: tl.constexpr = "bf16" if x.dtype.is_bf16() else "e4m3"
        return tl.dot_scaled(x, None, KIND, w, scales.T, "e2m1", acc, rhs_k_pack=plan.transpose_b)
    else:
        w = _widened(w, not plan.transpose_b, plan.b_format).to(tl.float32).reshape(plan.groups, GROUP, plan.block_n)
        if weights.scales.zero_points is not None:
            w -= _of_block(weights.scales.zero_points, weights, shift, depths).to(tl.float32)[:, None, :]
        w *= widen_scale(scales)[:, None, :]
        return tl.dot(x, _operand(w.reshape(plan.block_k, plan.block_n), plan), acc)


@triton.jit
def _of_block(array: Batched, cursor: Cursor, shift: tl.tensor, depth: tl.tensor) -> tl.tensor:
    """A block past the end of K repeats the last."""
    block = (tl.minimum(depth, cursor.k - 1) >> cursor.scales.depth_shift).to(tl.int64)
    pointers = example_start(array, cursor.example) + scale_offsets(cursor.scales, cursor.lines + shift, cursor.size)
    return tl.load(pointers + block * cursor.scales.depth_stride)


@triton.jit
def scaled(product: tl.tensor, cursor: Cursor, shift: tl.tensor, depth: tl.tensor) -> tl.tensor:
    """The product of such a block, times its scales."""
    if cursor.scales is not None:
        product *= widen_scale(_of_block(cursor.scales.array, cursor, shift, depth))
    return product
