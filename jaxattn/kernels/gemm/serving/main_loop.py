"""One thread block's sums, and the copies that feed them. The copy engine fills what lies past an edge with zeros."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    CachePolicy,
    FractionalEvictionPolicy,
    fence_async_shared,
    mbarrier,
    mma_v2,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from jaxattn.kernels.casts import widen_scale
from jaxattn.kernels.gemm.scheduler import Grid, Tile
from jaxattn.kernels.gemm.serving import factors, weights
from jaxattn.kernels.gemm.serving.factors import Factors
from jaxattn.kernels.gemm.serving.records import Operands
from jaxattn.kernels.hopper import product_layout
from jaxattn.kernels.pipeline import NO_BARRIERS, barriers, stage


class Queue(NamedTuple):
    sources: Operands
    buffers: Operands
    full: gl.shared_memory_descriptor
    """Nothing waits for a slot to be free: the warps that have just read one fill it again."""


@gluon.constexpr_function
def _of_matrix(layout: gl.NVMMASharedLayout) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(layout.swizzle_byte_width, layout.element_bitwidth, rank=2)


@gluon.jit
def _buffers_for(source: tma.tensor_descriptor, plan: gl.constexpr) -> gl.shared_memory_descriptor:
    if source is not None:
        shape: gl.constexpr = source.block_shape
        return gl.allocate_shared_memory(source.dtype, [plan.stages, shape[-2], shape[-1]], _of_matrix(source.layout))


@gluon.jit
def make_queue(sources: Operands, plan: gl.constexpr) -> Queue:
    b = [_buffers_for(half, plan) for half in sources.b]
    a, norm_weight = _buffers_for(sources.a, plan), _buffers_for(sources.norm_weight, plan)
    scales = [_buffers_for(half, plan) for half in sources.scales]
    zero_points = [_buffers_for(half, plan) for half in sources.zero_points]
    return Queue(sources, Operands(a, b, norm_weight, scales, zero_points), barriers(plan.stages, 1))


@gluon.constexpr_function
def _step_bytes(sources: Operands) -> int:
    every = sources.a, sources.norm_weight, *sources.b, *sources.scales, *sources.zero_points
    return sum(source.block_type.nbytes for source in every if source is not None)


@gluon.constexpr_function
def _policy(once: bool) -> CachePolicy | None:
    return CachePolicy(l2=FractionalEvictionPolicy("evict_first", 1.0)) if once else None


@gluon.jit
def _place(source: tma.tensor_descriptor, tile: Tile, row: gl.tensor, column: gl.tensor) -> tuple:
    """`source` is one matrix, or has one for each example."""
    return (row, column) if len(source.block_shape) == 2 else (tile.example, row, column)


@gluon.jit
def _mark(TEXT: gl.constexpr, plan: gl.constexpr) -> None:
    """Only warps that multiply on their own gain from fewer barriers."""
    if plan.synchronous:
        gl.inline_asm(TEXT, "~{memory}")


@gluon.jit
def fetch(queue: Queue, n: gl.tensor, tile: Tile, halves: gl.tuple, grid: Grid, plan: gl.constexpr) -> None:
    """Starts the copies of the tile's step `n`. Scales that the queue lacks are brought into L2.

    A barrier must lie between this and the last use of the step's slot.
    """
    PACKED: gl.constexpr = 2 if plan.format.bits == 4 else 1
    POLICY: gl.constexpr = _policy(plan.one_row_tile)
    sources, buffers, barrier = queue.sources, queue.buffers, stage(queue.full, n)
    depth = (tile.first + n) * plan.block_k
    _mark(NO_BARRIERS[0], plan)
    mbarrier.expect(barrier, _step_bytes(sources))
    for half in gl.static_range(plan.halves):
        row, column = (halves[half].first, depth) if plan.transpose_b else (depth, halves[half].first)
        place = _place(sources.b[half], tile, row, column // PACKED)
        tma.async_load(sources.b[half], place, barrier, stage(buffers.b[half], n), cache_policy=POLICY)
    tma.async_load(sources.a, _place(sources.a, tile, tile.row, depth), barrier, stage(buffers.a, n))
    if sources.norm_weight is not None:
        tma.async_load(sources.norm_weight, [0, depth], barrier, stage(buffers.norm_weight, n))
    for half in gl.static_range(len(sources.scales)):
        place = _place(sources.scales[half], tile, depth // plan.scale_depth, halves[half].first)
        tma.async_load(sources.scales[half], place, barrier, stage(buffers.scales[half], n), cache_policy=POLICY)
        if len(sources.zero_points):
            zero_points = stage(buffers.zero_points[half], n)
            tma.async_load(sources.zero_points[half], place, barrier, zero_points, cache_policy=POLICY)
    _mark(NO_BARRIERS[1], plan)
    if plan.block_m <= 64 and halves[0].scales is not None and plan.scaling != "result":
        for half in gl.static_range(plan.halves):
            factors.prefetch(halves[half], depth, grid.k, plan)


@gluon.jit
def _row_layout(plan: gl.constexpr) -> gl.constexpr:
    return gl.BlockedLayout(
        [1, 8], [4, 8], [2, gl.num_warps() // 2] if plan.block_m == 8 else [4, gl.num_warps() // 4], [1, 0]
    )


@gluon.jit
def _weigh(buffers: Operands, n: gl.tensor, plan: gl.constexpr) -> gl.tensor:
    """Multiplies a step's rows by the norm's weight, in place. Returns sums of their squares, eight at a time."""
    rows = stage(buffers.a, n)
    x = rows.load(_row_layout(plan)).to(gl.float32)
    rows.store((x * stage(buffers.norm_weight, n).load(_row_layout(plan)).to(gl.float32)).to(rows.dtype))
    if not plan.synchronous:
        fence_async_shared()
    gl.barrier()
    return _squares(x)


@gluon.jit
def _squares(x: gl.tensor) -> gl.tensor:
    return gl.sum((x * x).reshape([x.shape[0], x.shape[1] // 8, 8]), 2)


@gluon.jit
def _add(
    rows: gl.shared_memory_descriptor, buffer: gl.shared_memory_descriptor, total: gl.tensor, own: Factors,
    plan: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Adds one half's step to `total`, warp by warp."""
    CHUNKS: gl.constexpr = plan.group // plan.chunk
    words = weights.read(buffer, plan)
    for group in gl.static_range(plan.block_k // plan.group):
        product = gl.zeros_like(total) if plan.scaling == "sums" else total
        for i in gl.static_range(group * CHUNKS, (group + 1) * CHUNKS):
            x = weights.inputs(rows.slice(i * plan.chunk, plan.chunk, dim=1), plan)
            product = mma_v2(weights.operand(words[i], own, group, rows.dtype, plan), x, product)
        total = gl.fma(product, widen_scale(own.scales[group])[:, None], total) if plan.scaling == "sums" else product
    return total


@gluon.jit
def _start(
    rows: gl.shared_memory_descriptor, buffer: gl.shared_memory_descriptor, total: gl.tensor, own: Factors,
    plan: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Queues one half's step onto `total`. All of the last step is done when this returns, and one MMA is in flight."""
    if plan.scaling is None:
        w = buffer if plan.transpose_b else buffer.permute((1, 0))
        total = warpgroup_mma(w, rows.permute((1, 0)), total, is_async=True)
        _wait_for_all_but_one(plan)
    else:
        words = weights.read(buffer, plan)
        for i in gl.static_range(len(words)):
            w = weights.operand(words[i], own, i * plan.chunk // plan.group, rows.dtype, plan)
            x = rows.slice(i * plan.chunk, plan.chunk, dim=1).permute((1, 0))
            total = warpgroup_mma(w, x, total, is_async=True)
            _wait_for_all_but_one(plan)  # That frees registers for the next chunk, which is widened meanwhile.
    return total


@gluon.jit
def _nothing(plan: gl.constexpr) -> gl.tensor:
    """A wait must name some tensor, and gives a tuple only if it names several."""
    return gl.zeros([plan.block_n, 8], gl.float32, product_layout(8))


@gluon.jit
def _wait_for_all_but_one(plan: gl.constexpr) -> None:
    warpgroup_mma_wait(1, deps=[_nothing(plan)])


@gluon.jit
def main_loop(queue: Queue, tile: Tile, halves: gl.tuple, grid: Grid, plan: gl.constexpr) -> tuple:
    """Each half's scaled sums, and for a norm each row's sum of squares."""
    AHEAD: gl.constexpr = plan.stages if plan.synchronous else plan.stages - 1
    buffers, zeros = queue.buffers, gl.zeros([plan.block_n, plan.block_m], gl.float32, weights.sums_layout(plan))
    sums = (zeros if plan.synchronous else warpgroup_mma_init(zeros),) * plan.halves
    squares = _squares(gl.zeros([plan.block_m, plan.block_k], gl.float32, _row_layout(plan)))
    coming = [factors.load(each, tile.first * plan.block_k, grid.k, plan) for each in halves]
    # With a way round the loop, ptxas would make every MMA synchronous.
    for n in range(gl.maximum(tile.stop - tile.first, 1)):
        loaded = coming
        _mark(NO_BARRIERS[0], plan)
        mbarrier.wait(stage(queue.full, n), (gl.cast(n, gl.uint32) // plan.stages & 1).to(gl.int32))
        _mark(NO_BARRIERS[1], plan)
        if buffers.norm_weight is not None:
            squares += _weigh(buffers, n, plan)
        if plan.scaling == "sums" or plan.scaling == "weights":
            coming = [factors.load(each, (tile.first + n + 1) * plan.block_k, grid.k, plan) for each in halves]
        for half in gl.static_range(plan.halves):
            own = factors.read(buffers, half, n, plan) if len(buffers.scales) else loaded[half]
            if plan.synchronous:
                total = _add(stage(buffers.a, n), stage(buffers.b[half], n), sums[0], own, plan)
            else:
                total = _start(stage(buffers.a, n), stage(buffers.b[half], n), sums[0], own, plan)
            sums = sums[1:] + (total,)
        if tile.first + n + AHEAD < tile.stop:
            gl.barrier()
            fetch(queue, n + AHEAD, tile, halves, grid, plan)
    if not plan.synchronous:
        sums = warpgroup_mma_wait(0, deps=sums + (_nothing(plan),))[: plan.halves]
    gl.barrier()  # The epilogue takes the queue's memory.
    if plan.scaling == "result":
        for half in gl.static_range(plan.halves):
            sums = sums[1:] + (sums[0] * widen_scale(coming[half].scales[0])[:, None],)
    return sums, gl.sum(squares, 1)
