"""The scales and zero points of a step's weights.

Where the copy engine can take them they come through the queue, with their weights. Others go straight to registers,
one step ahead of their use. That is slower, because the fence before a step's copies waits for such loads.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jaxattn.kernels.gemm.epilogue import cut
from jaxattn.kernels.gemm.scales import Scales, scale_offsets
from jaxattn.kernels.gemm.serving.records import Operands
from jaxattn.kernels.gemm.serving.weights import as_rows, columns_layout
from jaxattn.kernels.pipeline import stage
from jaxattn.kernels.prefetch import into_l2


class Factors(NamedTuple):
    """For each group of a step, what each row of the sums has, as it was loaded. Without any, a tuple is empty."""

    scales: gl.tuple
    zero_points: gl.tuple


class Columns(NamedTuple):
    """One half of a tile."""

    scales: Scales
    """None if there are none, or the queue has them."""
    first: gl.tensor
    width: gl.tensor
    """Of its matrix."""


@gluon.jit
def _read(buffer: gl.shared_memory_descriptor, plan: gl.constexpr) -> gl.tuple:
    tile = buffer.permute((1, 0)).load(columns_layout(plan.block_n, buffer.shape[0], gl.num_warps(), plan.interleaved))
    return [as_rows(x.reshape([plan.block_n]), plan) for x in cut(tile, 1)]


@gluon.jit
def read(buffers: Operands, HALF: gl.constexpr, n: gl.tensor, plan: gl.constexpr) -> Factors:
    zero_points = _read(stage(buffers.zero_points[HALF], n), plan) if len(buffers.zero_points) else ()
    return Factors(_read(stage(buffers.scales[HALF], n), plan), zero_points)


@gluon.jit
def _offsets(half: Columns, columns: gl.tensor, depth: gl.tensor, k: gl.tensor) -> gl.tensor:
    """Past the end of K the scales repeat the last, which then multiply zeros."""
    at = scale_offsets(half.scales, half.first + columns, half.width).to(gl.int32)
    return at + (gl.minimum(depth, k - 1) >> half.scales.depth_shift) * half.scales.depth_stride


@gluon.jit
def _load(array: gl.tensor, half: Columns, depth: gl.tensor, k: gl.tensor, plan: gl.constexpr) -> gl.tuple:
    GROUPS: gl.constexpr = plan.block_k // plan.group
    RUN: gl.constexpr = plan.scale_run
    if RUN:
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
        into_l2(half.scales.array.data + offsets, True)
        if half.scales.zero_points is not None:
            into_l2(half.scales.zero_points.data + offsets, True)
