"""The scales and zero points of a step's weights. They go straight to registers, one step ahead of their use."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jaxattn.kernels.gemm.epilogue import cut
from jaxattn.kernels.gemm.scales import Scales, scale_offsets
from jaxattn.kernels.gemm.serving.weights import as_rows, columns_layout


class Factors(NamedTuple):
    """For each group of a step, what each row of the sums has, as it was loaded. Without any, a tuple is empty."""

    scales: gl.tuple
    zero_points: gl.tuple


class Columns(NamedTuple):
    """One half of a tile."""

    scales: Scales
    first: gl.tensor
    width: gl.tensor
    """Of its matrix."""


@gluon.jit
def _group(scales: Scales, depth: gl.tensor, k: gl.tensor) -> gl.tensor:
    """Past the end of K the scales repeat the last, which then multiply zeros."""
    return gl.minimum(depth, k - 1) >> scales.depth_shift


@gluon.jit
def _offsets(half: Columns, columns: gl.tensor, depth: gl.tensor, k: gl.tensor) -> gl.tensor:
    at = scale_offsets(half.scales, half.first + columns, half.width).to(gl.int32)
    return at + _group(half.scales, depth, k) * half.scales.depth_stride


@gluon.jit
def _load(array: gl.tensor, half: Columns, depth: gl.tensor, k: gl.tensor, plan: gl.constexpr) -> gl.tuple:
    GROUPS: gl.constexpr = plan.block_k // plan.group
    RUN: gl.constexpr = plan.scale_run
    if RUN and plan.transpose_b:
        layout: gl.constexpr = columns_layout(plan.block_n, RUN, gl.num_warps(), plan.interleaved)
        columns, groups = gl.arange(0, plan.block_n, gl.SliceLayout(1, layout)), ()
        for first in gl.static_range(0, GROUPS, RUN):
            starts = _offsets(half, columns, gl.minimum(depth + first * plan.group, k - RUN * plan.group), k)
            run = gl.arange(0, RUN, gl.SliceLayout(0, layout))
            tile = gl.load(array + gl.multiple_of(starts[:, None], [RUN, RUN]) + run[None, :])
            for piece in gl.static_range(RUN):
                groups += (cut(tile, 1)[piece].reshape([plan.block_n]),)
    else:
        columns = gl.arange(0, plan.block_n, columns_layout(plan.block_n, None, gl.num_warps(), plan.interleaved))
        groups = ()
        for group in gl.static_range(GROUPS):
            if RUN:
                row = array + _group(half.scales, depth + group * plan.group, k) * half.width + half.first
                groups += (gl.load(row + columns, columns < half.width - half.first),)
            else:
                groups += (gl.load(array + _offsets(half, columns, depth + group * plan.group, k)),)
    return [as_rows(x, plan) for x in groups]  # type: ignore[var-annotated]


@gluon.jit
def load(half: Columns, depth: gl.tensor, k: gl.tensor, plan: gl.constexpr) -> Factors:
    scales, zero_points = (), ()
    if half.scales is not None:
        scales = _load(half.scales.array.data, half, depth, k, plan)
        if half.scales.zero_points is not None:
            zero_points = _load(half.scales.zero_points.data, half, depth, k, plan)
    return Factors(scales, zero_points)


@gluon.jit
def prefetch(half: Columns, depth: gl.tensor, k: gl.tensor, plan: gl.constexpr) -> None:
    """Into L2. A step of a few rows is over too soon to hide a load from memory."""
    columns = gl.arange(0, plan.block_n, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    for group in gl.static_range(1 if plan.transpose_b else plan.block_k // plan.group):
        offsets = _offsets(half, columns, depth + group * plan.group, k)
        _prefetch(half.scales.array.data + offsets)
        if half.scales.zero_points is not None:
            _prefetch(half.scales.zero_points.data + offsets)


@gluon.jit
def _prefetch(pointers: gl.tensor) -> None:
    gl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], gl.int32, False, 1)
