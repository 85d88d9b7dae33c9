"""One thread block's sums, and the copies that feed them. The copy engine fills what lies past an edge with zeros."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from jaxattn.kernels.casts import widen_scale
from jaxattn.kernels.gemm.scales import Scales, scale_offsets
from jaxattn.kernels.gemm.scheduler import Grid, Tile
from jaxattn.kernels.gemm.serving import weights
from jaxattn.kernels.gemm.serving.records import Operands
from jaxattn.kernels.hopper import product_layout
from jaxattn.kernels.pipeline import Ring, await_full, barriers, stage


class Queue(NamedTuple):
    sources: Operands
    buffers: Operands
    ring: Ring
    """Nothing waits for a slot to be free: the warps that have just read one fill it again."""


class Factors(NamedTuple):
    """A group's, as they were loaded, for each row of the sums. Either may be None."""

    scale: gl.tensor
    zero_point: gl.tensor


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
    buffers = Operands(_buffers_for(sources.a, plan), b, _buffers_for(sources.norm_weight, plan))
    return Queue(sources, buffers, Ring(barriers(plan.stages, 1), None))


@gluon.constexpr_function
def _step_bytes(a: tma.tensor_descriptor, b: tuple, norm_weight: tma.tensor_descriptor | None) -> int:
    return sum(source.block_type.nbytes for source in (a, *b, norm_weight) if source is not None)


@gluon.jit
def _first_column(tile: Tile, grid: Grid, HALF: gl.constexpr, plan: gl.constexpr) -> gl.tensor:
    return tile.column + (0 if plan.apart else HALF) * grid.n


@gluon.jit
def _place(source: tma.tensor_descriptor, tile: Tile, row: gl.tensor, column: gl.tensor) -> tuple:
    """`source` is one matrix, or has one for each example."""
    return (row, column) if len(source.block_shape) == 2 else (tile.example, row, column)


@gluon.jit
def fetch(queue: Queue, n: gl.tensor, tile: Tile, scales: gl.tuple, grid: Grid, plan: gl.constexpr) -> None:
    """Starts the copies of the tile's step `n`, if it has one, and brings its scales into L2."""
    PACKED: gl.constexpr = 2 if plan.format.bits == 4 else 1
    sources, buffers, step = queue.sources, queue.buffers, tile.first + n
    if step < tile.stop:
        barrier, depth = stage(queue.ring.full, n), step * plan.block_k
        mbarrier.expect(barrier, _step_bytes(sources.a, sources.b, sources.norm_weight))
        for half in gl.static_range(plan.halves):
            column = _first_column(tile, grid, half, plan)
            row, column = (column, depth) if plan.transpose_b else (depth, column)
            place = _place(sources.b[half], tile, row, column // PACKED)
            tma.async_load(sources.b[half], place, barrier, stage(buffers.b[half], n))
        tma.async_load(sources.a, _place(sources.a, tile, tile.row, depth), barrier, stage(buffers.a, n))
        if sources.norm_weight is not None:
            tma.async_load(sources.norm_weight, [0, depth], barrier, stage(buffers.norm_weight, n))
        if plan.scaling == "sums":
            columns = gl.arange(0, plan.block_n, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
            for half in gl.static_range(plan.halves):
                for group in gl.static_range(1 if plan.transpose_b else plan.block_k // plan.group):
                    offsets = _offsets(scales, columns, depth + group * plan.group, tile, grid, half, plan)
                    _prefetch(scales[half].array.data + offsets)
                    if scales[half].zero_points is not None:
                        _prefetch(scales[half].zero_points.data + offsets)


@gluon.jit
def _prefetch(pointers: gl.tensor) -> None:
    gl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], gl.int32, False, 1)


@gluon.jit
def _offsets(
    scales: gl.tuple, columns: gl.tensor, depth: gl.tensor, tile: Tile, grid: Grid, HALF: gl.constexpr,
    plan: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Past the end of K the scales repeat the last, which then multiply zeros."""
    own: Scales = scales[HALF]
    width = grid.n if plan.apart else plan.halves * grid.n
    group = gl.minimum(depth, grid.k - 1) >> own.depth_shift
    return (
        scale_offsets(own, _first_column(tile, grid, HALF, plan) + columns, width).to(gl.int32)
        + group * own.depth_stride
    )


@gluon.jit
def _factors(scales: gl.tuple, step: gl.tensor, tile: Tile, grid: Grid, plan: gl.constexpr) -> tuple:
    """For each half, and in it each group of a step."""
    halves = ()
    for half in gl.static_range(plan.halves):
        own, groups = scales[half], ()
        for group in gl.static_range(plan.block_k // plan.group):
            if own is None:
                groups += (Factors(None, None),)
            else:
                depth = step * plan.block_k + group * plan.group
                offsets = _offsets(scales, weights.column_numbers(plan), depth, tile, grid, half, plan)
                zero_point = None if own.zero_points is None else gl.load(own.zero_points.data + offsets)
                groups += (Factors(gl.load(own.array.data + offsets), zero_point),)
        halves += (groups,)
    return halves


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
    fence_async_shared()
    gl.barrier()
    return _squares(x)


@gluon.jit
def _squares(x: gl.tensor) -> gl.tensor:
    return gl.sum((x * x).reshape([x.shape[0], x.shape[1] // 8, 8]), 2)


@gluon.jit
def _start(
    buffers: Operands, n: gl.tensor, HALF: gl.constexpr, total: gl.tensor, factors: gl.tuple, plan: gl.constexpr
) -> tuple:
    """Starts a step's MMAs onto `total`, or each group's from zero. A chunk is widened while the last is multiplied."""
    CHUNKS: gl.constexpr = plan.group // plan.chunk
    rows, buffer = stage(buffers.a, n), stage(buffers.b[HALF], n)
    if plan.scaling is None:
        w = buffer if plan.transpose_b else buffer.permute((1, 0))
        return (warpgroup_mma(w, rows.permute((1, 0)), total, is_async=True),)
    else:
        words, started = weights.read(buffer, plan), ()
        for i in gl.static_range(len(words)):
            w = weights.operand(words[i], factors[i // CHUNKS].scale, factors[i // CHUNKS].zero_point, rows.dtype, plan)
            x = rows.slice(i * plan.chunk, plan.chunk, dim=1).permute((1, 0))
            if plan.scaling == "sums" and i % CHUNKS == 0:
                started += (warpgroup_mma(w, x, gl.zeros_like(total), use_acc=False, is_async=True),)
            else:
                started = started[:-1] + (warpgroup_mma(w, x, ((total,) + started)[-1], is_async=True),)
        return started


@gluon.jit
def _multiply(buffers: Operands, n: gl.tensor, sums: gl.tuple, factors: gl.tuple, plan: gl.constexpr) -> tuple:
    """Adds one step."""
    started = ()
    for half in gl.static_range(plan.halves):
        started += _start(buffers, n, half, sums[half], factors[half], plan)
    nothing = gl.zeros([plan.block_n, 8], gl.float32, product_layout(8))  # With it, a wait always gives a tuple.
    products = warpgroup_mma_wait(0, deps=started + (nothing,))[: len(started)]
    if plan.scaling == "sums":
        GROUPS: gl.constexpr = plan.block_k // plan.group
        totals = ()
        for half in gl.static_range(plan.halves):
            total = sums[half]
            for group in gl.static_range(GROUPS):
                total = gl.fma(products[half * GROUPS + group], widen_scale(factors[half][group].scale)[:, None], total)
            totals += (total,)
        return totals
    else:
        return products


@gluon.jit
def main_loop(queue: Queue, tile: Tile, scales: gl.tuple, grid: Grid, plan: gl.constexpr) -> tuple:
    """Each half's scaled sums, and for a norm each row's sum of squares. The first `stages` steps are on their way."""
    sums = (gl.zeros([plan.block_n, plan.block_m], gl.float32, product_layout(plan.block_m)),) * plan.halves
    squares = _squares(gl.zeros([plan.block_m, plan.block_k], gl.float32, _row_layout(plan)))
    coming = _factors(scales, tile.first, tile, grid, plan)
    for n in range(tile.stop - tile.first):
        factors = coming
        if plan.scaling == "sums" or plan.scaling == "weights":
            coming = _factors(scales, tile.first + n + 1, tile, grid, plan)
        await_full(queue.ring, n)
        if queue.buffers.norm_weight is not None:
            squares += _weigh(queue.buffers, n, plan)
        sums = _multiply(queue.buffers, n, sums, factors, plan)
        gl.barrier()
        fetch(queue, n + plan.stages, tile, scales, grid, plan)
    if plan.scaling == "result":
        for half in gl.static_range(plan.halves):
            sums = sums[1:] + (sums[0] * widen_scale(coming[half][0].scale)[:, None],)
    return sums, gl.sum(squares, 1)
