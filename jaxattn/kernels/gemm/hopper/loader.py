"""The warp that fills the queue. The copy engine fills whatever lies past an edge with zeros."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma

from jaxattn.kernels.gemm.hopper.records import (
    PIECE,
    ROWS,
    BothScales,
    Feed,
    Queue,
    Sources,
    first_column,
    first_row,
    part_scale_pointer,
)
from jaxattn.kernels.gemm.scheduler import Grid, Tile, locate
from jaxattn.kernels.pipeline import reserve, stage

_PREFETCHED_ROWS = gl.constexpr(8)
"""In each of a tile's last steps. Any earlier L2 might drop them, and all at once they would delay the operands."""
_PREFETCH = gl.constexpr("{ .reg .pred p; elect.sync _|p, -1; @p cp.async.bulk.prefetch.L2.global [$0], $1; }")
_PREFETCH_BY_FIRST_WARP = gl.constexpr(
    "{ .reg .pred p; .reg .b32 t; elect.sync _|p, -1; mov.b32 t, %tid.x; and.b32 t, t, 96; setp.eq.and.b32 p, t, 0, p;"
    " @p cp.async.bulk.prefetch.L2.global [$0], $1; }"
)


@gluon.constexpr_function
def _step_bytes(a: tma.tensor_descriptor, b: tuple, bands: int) -> int:
    return bands * a.block_type.nbytes + sum(part.block_type.nbytes for part in b)


@gluon.jit
def part_buffer(queue: Queue, n: gl.tensor, PART: gl.constexpr, plan: gl.constexpr) -> gl.shared_memory_descriptor:
    if plan.side_by_side:
        return stage(queue.b[0], n).slice(PART * plan.block_n, plan.block_n, dim=0 if plan.transpose_b else 1)
    else:
        return stage(queue.b[PART], n)


@gluon.jit
def prefetch(sources: gl.tuple, tile: Tile, step: gl.tensor, grid: Grid, plan: gl.constexpr) -> None:
    first = tile.row + (tile.stop - 1 - step) * _PREFETCHED_ROWS
    stop = gl.minimum(first + _PREFETCHED_ROWS, gl.minimum(tile.row + plan.block_m, tile.row_stop))
    size = gl.minimum(plan.block_n, grid.n - tile.column) * (sources[0].dtype.element_ty.primitive_bitwidth // 8)
    for row in range(first, stop):
        for i in gl.static_range(len(sources)):
            start = sources[i] + (gl.cast(row, gl.int64) * grid.n + tile.column)
            gl.inline_asm(_PREFETCH if gl.num_warps() == 1 else _PREFETCH_BY_FIRST_WARP, "l,r", [start, size])


@gluon.jit
def feed_rows(sources: gl.tuple, feed: Feed, n: gl.tensor, tile: Tile, grid: Grid, plan: gl.constexpr) -> gl.tensor:
    """A band for each of the feed's buffers, in the order of the epilogue. Returns the number of the next item."""
    for part in gl.static_range(len(plan.widths)):
        for piece in range(plan.widths[part] // PIECE):
            column = first_column(tile, grid, part, plan) + piece * PIECE
            for i in gl.static_range(len(sources)):
                barrier = reserve(feed.ring, n, len(feed.buffers) * sources[i].block_type.nbytes)
                for band in gl.static_range(len(feed.buffers)):
                    tma.async_load(
                        sources[i], [first_row(tile, band, plan), column], barrier, stage(feed.buffers[band], n)
                    )
                if gl.num_warps() > 1:  # The threads of a loader that gathers all sign for each item.
                    async_copy.mbarrier_arrive(barrier, increment_count=False)
                n += 1
    return n


@gluon.jit
def load(
    a: tma.tensor_descriptor, b: gl.tuple, queue: Queue, scales: BothScales, sources: Sources, feed: Feed, grid: Grid,
    plan: gl.constexpr,
) -> None:  # fmt: skip
    """The operands, and after each tile's the epilogue's tiles if the `feed`, which shares the queue, has buffers."""
    n = 0
    for index in range(gl.program_id(0), grid.total, gl.num_programs(0)):
        tile = locate(index, grid, plan.block_m, plan.block_n)
        if scales.a is not None:  # Or each tile would begin by waiting for memory.
            for part in gl.static_range(len(b)):
                gl.inline_asm("prefetch.global.L1 [$0];", "l", [part_scale_pointer(scales, tile, grid, part, plan)])
        for step in range(tile.first, tile.stop):
            depth = step * plan.block_k
            barrier = reserve(queue.ring, n, _step_bytes(a, b, len(queue.a)))
            for part in gl.static_range(len(b)):
                column = first_column(tile, grid, part, plan)
                place = [column, depth] if plan.transpose_b else [depth, column]
                tma.async_load(b[part], place, barrier, part_buffer(queue, n, part, plan))
            for band in gl.static_range(len(queue.a)):
                row, buffer = first_row(tile, band, plan), stage(queue.a[band], n)
                if plan.block_m < ROWS:  # The other rows hold anything. Their products are never stored.
                    buffer = buffer.slice(0, plan.block_m)
                tma.async_load(a, [depth, row] if plan.transpose_a else [row, depth], barrier, buffer)
            if plan.prefetch:
                prefetch(sources.pointers, tile, step, grid, plan)
            n += 1
        if len(feed.buffers):
            n = feed_rows(sources.descriptors, feed, n, tile, grid, plan)
