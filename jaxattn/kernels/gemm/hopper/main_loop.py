"""One warpgroup's sums for one tile, from whatever the loader has put in the queue."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from jaxattn.kernels.casts import SCALE_BLOCK
from jaxattn.kernels.gemm.epilogue import cut
from jaxattn.kernels.gemm.hopper.records import (
    ROWS,
    BothScales,
    Queue,
    column_scale_pointers,
    first_column,
    first_row,
    numbers,
    part_scale_pointer,
)
from jaxattn.kernels.gemm.scales import Scales, scale_pointers
from jaxattn.kernels.gemm.scheduler import Grid, Tile
from jaxattn.kernels.hopper import product_layout
from jaxattn.kernels.pipeline import await_full, release, stage


@gluon.jit
def _zeros(queue: Queue, PART: gl.constexpr, plan: gl.constexpr) -> gl.tensor:
    WIDTH: gl.constexpr = (
        plan.widths[PART % len(plan.widths)] * (2 if plan.side_by_side else 1) // (1 + PART // len(queue.b))
    )
    return gl.zeros([ROWS, WIDTH], gl.float32, product_layout(WIDTH, queue.b[0].dtype.primitive_bitwidth))


@gluon.jit
def _operands(queue: Queue, n: gl.tensor, BAND: gl.constexpr, PART: gl.constexpr, plan: gl.constexpr) -> tuple:
    if len(queue.b) > PART:
        x, w = stage(queue.a[BAND], n), stage(queue.b[PART], n)
        if plan.ends_in_half and plan.block_n < w.shape[0 if plan.transpose_b else 1]:
            w = w.slice(0, plan.block_n, dim=0 if plan.transpose_b else 1)
    else:  # The warpgroups share a third band, by halves of its columns.
        x, w = stage(queue.a[2], n), stage(queue.b[0], n)
        w = w.slice(BAND * plan.block_n // 2, plan.block_n // 2, dim=0 if plan.transpose_b else 1)
    if plan.transpose_a:
        x = x.permute((1, 0))
    if plan.transpose_b:
        w = w.permute((1, 0))
    return x, w


@gluon.jit
def _product(queue: Queue, n: gl.tensor, tile: Tile, BAND: gl.constexpr, plan: gl.constexpr) -> tuple:
    """One step's MMAs are always queued behind the last's, so the tensor cores never wait for this warpgroup."""
    PARTS: gl.constexpr = len(queue.b) + len(queue.a) // 3
    # A wait must name some tensor, and the accumulators are still in flight.
    nothing = gl.zeros([ROWS, 8], gl.float32, product_layout(8, 16))
    await_full(queue.ring, n)
    acc = ()
    for part in gl.static_range(PARTS):
        x, w = _operands(queue, n, BAND, part, plan)
        acc += (warpgroup_mma(x, w, _zeros(queue, part, plan), use_acc=False, is_async=True),)
    for _ in range(tile.first + 1, tile.stop):
        await_full(queue.ring, n + 1)
        started = ()
        for part in gl.static_range(PARTS):
            x, w = _operands(queue, n + 1, BAND, part, plan)
            started += (warpgroup_mma(x, w, acc[part], is_async=True),)
        acc = started
        warpgroup_mma_wait(PARTS, deps=[nothing])
        release(queue.ring, n)
        n += 1
    sums = warpgroup_mma_wait(0, deps=acc + (nothing,))[:PARTS]
    release(queue.ring, n)
    if plan.side_by_side:
        sums = cut(sums[0], plan.block_n)
    return sums


@gluon.jit
def _step_scales(pointers: gl.tensor, scales: Scales, step: gl.tensor, grid: Grid, plan: gl.constexpr) -> tuple:
    """One for each block of a step. Past the end of K they repeat the last, which then multiplies zeros."""
    BLOCKS: gl.constexpr = plan.block_k // SCALE_BLOCK
    loaded = ()
    for block in gl.static_range(BLOCKS):
        index = gl.minimum(step * BLOCKS + block, (grid.k - 1) // SCALE_BLOCK)
        loaded += (gl.load(pointers + index * scales.depth_stride),)
    return loaded


@gluon.jit
def _start_block(
    queue: Queue, n: gl.tensor, BAND: gl.constexpr, PART: gl.constexpr, BLOCK: gl.constexpr, plan: gl.constexpr
) -> gl.tensor:
    x = stage(queue.a[BAND], n).slice(BLOCK * SCALE_BLOCK, SCALE_BLOCK, dim=1)
    w = stage(queue.b[PART], n).slice(BLOCK * SCALE_BLOCK, SCALE_BLOCK, dim=1)
    return warpgroup_mma(x, w.permute((1, 0)), _zeros(queue, PART, plan), use_acc=False, is_async=True)


@gluon.jit
def _scaled_step(
    queue: Queue, n: gl.tensor, acc: gl.tuple, a_scales: gl.tuple, b_scales: gl.tuple, BAND: gl.constexpr,
    plan: gl.constexpr,
) -> tuple:  # fmt: skip
    """FP8 MMAs keep fewer bits than fp32 while they add. So each block starts from zero, and is added here."""
    PARTS: gl.constexpr = len(acc)
    BLOCKS: gl.constexpr = len(a_scales)
    sums = ()
    for first in gl.static_range(0, PARTS, plan.together):
        # Each time, because ptxas moves nothing across a wait. It would start these products early, and spill.
        await_full(queue.ring, n)
        started = ()
        for i in gl.static_range(plan.together * BLOCKS):
            started += (_start_block(queue, n, BAND, first + i // BLOCKS, i % BLOCKS, plan),)
        products = warpgroup_mma_wait(0, deps=started + (a_scales[0],))
        if first + plan.together == PARTS:
            release(queue.ring, n)
        for part in gl.static_range(first, first + plan.together):
            total = acc[part]
            for block in gl.static_range(BLOCKS):
                scale = a_scales[block] if plan.column_scales else a_scales[block] * b_scales[part][block]
                scale = gl.convert_layout(scale, gl.SliceLayout(1, total.type.layout), assert_trivial=True)
                total += products[(part - first) * BLOCKS + block] * scale[:, None]
            sums += (warpgroup_mma_wait(0, deps=[total]),)  # And this keeps LLVM from putting off the sum.
    return sums


@gluon.jit
def _scaled_product(
    queue: Queue, n: gl.tensor, tile: Tile, scales: BothScales, grid: Grid, BAND: gl.constexpr, plan: gl.constexpr
) -> tuple:
    """Scales are loaded one step ahead of their use."""
    PARTS: gl.constexpr = len(queue.b)
    acc, b_pointers = (), ()
    for part in gl.static_range(PARTS):
        acc += (_zeros(queue, part, plan),)
        b_pointers += (part_scale_pointer(scales, tile, grid, part, plan),)
    a_pointers = scale_pointers(scales.a, tile.example, numbers(first_row(tile, BAND, plan), acc[0], 0), grid.m)
    a_next = _step_scales(a_pointers, scales.a, tile.first, grid, plan)
    b_next = [_step_scales(pointer, scales.b[0], tile.first, grid, plan) for pointer in b_pointers]  # type: ignore[var-annotated]
    for step in range(tile.first, tile.stop):
        a_scales, b_scales = a_next, b_next
        a_next = _step_scales(a_pointers, scales.a, step + 1, grid, plan)
        b_next = [_step_scales(pointer, scales.b[0], step + 1, grid, plan) for pointer in b_pointers]  # type: ignore[var-annotated]
        acc = _scaled_step(queue, n + step - tile.first, acc, a_scales, b_scales, BAND, plan)
    if plan.column_scales:
        sums = ()
        for part in gl.static_range(PARTS):
            columns = numbers(first_column(tile, grid, part, plan), acc[part], 1)
            sums += (acc[part] * gl.load(column_scale_pointers(scales, tile, columns, grid, part, plan))[None, :],)
        acc = sums
    return acc


@gluon.jit
def main_loop(
    queue: Queue, n: gl.tensor, tile: Tile, scales: BothScales, grid: Grid, BAND: gl.constexpr, plan: gl.constexpr
) -> tuple:
    """A sum for each part. The tile's first step is item `n` of the queue."""
    if scales.a is None:
        return _product(queue, n, tile, BAND, plan)
    else:
        return _scaled_product(queue, n, tile, scales, grid, BAND, plan)
