"""The product in plain Triton: one tile a program, for any shape, layout and mix of plain and FP8 operands."""

from typing import NamedTuple

import triton
import triton.language as tl

from jaxattn.kernels.batch import Batched, example_start
from jaxattn.kernels.chiplets import chiplet_order
from jaxattn.kernels.fp8 import decode
from jaxattn.kernels.gemm.epilogue import finished
from jaxattn.kernels.gemm.tiles import SCALE_BLOCK, Grid, Scales, locate, scale_pointers


class Plan(NamedTuple):
    block_m: int
    block_n: int
    """Columns of the result."""
    block_k: int
    slices: int
    """A step takes so many blocks of K side by side. That gives every warp work when a tile is too small to share."""
    whole_steps: bool
    transpose_a: bool
    transpose_b: bool
    a_fnuz: bool
    b_fnuz: bool
    dtype: tl.dtype
    """Of the operands as they are multiplied."""
    precision: str
    activation: str | None
    chiplets: int


@triton.jit
def _load(
    pointers: tl.tensor, inside: tl.tensor, in_depth: tl.tensor, FNUZ: tl.constexpr, plan: tl.constexpr
) -> tl.tensor:
    if not plan.whole_steps:
        inside &= in_depth
    x = tl.load(pointers, inside, other=0.0)
    if x.dtype == tl.uint8:
        x = decode(x, FNUZ)
    return x.to(plan.dtype)


@triton.jit
def _offsets(outer: tl.tensor, depth: tl.tensor, size: tl.tensor, k: tl.tensor, K_FIRST: tl.constexpr) -> tl.tensor:
    if K_FIRST:
        return depth.to(tl.int64) * size + outer
    else:
        return outer.to(tl.int64) * k + depth


@triton.jit
def _scales_at(scales: Scales, example: tl.tensor, index: tl.tensor, size: tl.tensor, block: tl.tensor) -> tl.tensor:
    return tl.load(scale_pointers(scales, example, index, size) + block.to(tl.int64) * scales.depth_stride)


@triton.jit
def gemm(
    a: Batched, b: Batched, a_scales: Scales, b_scales: Scales, bias: Batched, grid: Grid, out: tl.tensor,
    plan: tl.constexpr,
) -> None:  # fmt: skip
    HALVES: tl.constexpr = 2 if plan.activation == "swiglu" else 1
    STEP: tl.constexpr = plan.slices * plan.block_k
    tile = locate(chiplet_order(plan.chiplets), grid, plan.block_m, plan.block_n)
    rows = (tile.row + tl.arange(0, plan.block_m))[:, None]
    column_numbers = tile.column + tl.arange(0, plan.block_n)
    columns, width = column_numbers[None, :], HALVES * grid.n
    if plan.slices == 1:
        starts = 0
        zeros = tl.zeros([plan.block_m, plan.block_n], tl.float32)
    else:
        starts = (tl.arange(0, plan.slices) * plan.block_k)[:, None, None]
        zeros = tl.zeros([plan.slices, plan.block_m, plan.block_n], tl.float32)
    a_depth, b_depth = starts + tl.arange(0, plan.block_k)[None, :], starts + tl.arange(0, plan.block_k)[:, None]
    a_first = example_start(a, tile.example) + _offsets(rows, a_depth, grid.m, grid.k, plan.transpose_a)
    b_first = example_start(b, tile.example) + _offsets(columns, b_depth, width, grid.k, not plan.transpose_b)

    acc = (zeros,) * HALVES
    for step in range(tile.first, tile.stop):
        depth = step * STEP
        block = tl.minimum(depth + starts, grid.k - 1) // SCALE_BLOCK
        a_moved = _offsets(tl.cast(0, tl.int32), depth, grid.m, grid.k, plan.transpose_a)
        x = _load(a_first + a_moved, rows < grid.m, a_depth < grid.k - depth, plan.a_fnuz, plan)
        sums = ()
        for half in tl.static_range(HALVES):
            b_moved = _offsets(half * grid.n, depth, width, grid.k, not plan.transpose_b)
            w = _load(b_first + b_moved, columns < grid.n, b_depth < grid.k - depth, plan.b_fnuz, plan)
            if a_scales is None and b_scales is None:
                sums += (tl.dot(x, w, acc[half], input_precision=plan.precision),)
            else:
                # FP8 matrix units keep fewer bits than fp32 while they add, so each block is added to the sum here.
                product = tl.dot(x, w, input_precision=plan.precision)
                if a_scales is not None:
                    product *= _scales_at(a_scales, tile.example, rows, grid.m, block)
                if b_scales is not None:
                    product *= _scales_at(b_scales, tile.example, columns + half * grid.n, width, block)
                sums += (acc[half] + product,)
        acc = sums

    if plan.slices > 1:
        acc = [tl.sum(part, 0) for part in acc]
    result = finished(acc, bias, tile.example, column_numbers, grid.n, plan.activation)
    pointers = out + (tile.slab.to(tl.int64) * grid.m + rows) * grid.n + columns
    tl.store(pointers, result.to(out.dtype.element_ty), (rows < grid.m) & (columns < grid.n))
