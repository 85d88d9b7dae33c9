"""The product on sm90. Programs are persistent: one warp feeds the copy engine, and each warpgroup multiplies 64 rows.

Gluon's shapes are powers of two, so a tile's columns are a tuple of *parts*: 192 are 128 and 64. With swiglu the parts
come twice, once from each half of the weights. The copy engine fills whatever lies past an edge with zeros.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from jaxattn.kernels.gemm.epilogue import finished
from jaxattn.kernels.gemm.tiles import SCALE_BLOCK, Grid, Scales, Tile, locate, scale_pointers
from jaxattn.kernels.hopper import product_layout, shared_layout
from jaxattn.kernels.pipeline import Ring, await_full, make_ring, release, reserve, stage

ROWS = gl.constexpr(64)
"""Of a warpgroup's product."""


class Plan(NamedTuple):
    block_m: int
    block_n: int
    """Columns of the result: the sum of `widths`."""
    block_k: int
    widths: tuple[int, ...]
    stages: int
    transpose_a: bool
    transpose_b: bool
    column_scales: bool
    """Each column of the weights has one scale. Otherwise each part has one for every step."""
    together: int
    """For FP8: so many parts' products fit the registers at once."""
    activation: str | None
    staged: bool
    """`out` is a descriptor, and results leave through shared memory. Otherwise it is a pointer."""


class Queue(NamedTuple):
    ring: Ring
    a: gl.tuple
    """For each warpgroup."""
    b: gl.tuple
    """For each part."""


class Extras(NamedTuple):
    a_scales: Any
    b_scales: Any
    """`Scales` for FP8, and otherwise None."""
    bias: Any
    """`Batched`, or None."""


@gluon.constexpr_function
def _step_bytes(a: tma.tensor_descriptor, b: tuple, groups: int) -> int:
    return groups * a.block_type.nbytes + sum(part.block_type.nbytes for part in b)


@gluon.jit
def _allocate(
    dtype: gl.constexpr, COUNT: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr
) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(dtype, [COUNT, HEIGHT, WIDTH], shared_layout(WIDTH, 2, dtype.primitive_bitwidth))


@gluon.jit
def _first_column(tile: Tile, grid: Grid, PART: gl.constexpr, plan: gl.constexpr) -> gl.tensor:
    column = tile.column + PART // len(plan.widths) * grid.n
    if len(plan.widths) == 2:
        # The narrow part goes first where that keeps the wide one inside one block of scales.
        swapped = tile.column % plan.widths[0] != 0
        column += gl.where(swapped, plan.widths[1], 0) if PART % 2 == 0 else gl.where(swapped, 0, plan.widths[0])
    return column


@gluon.jit
def _b_scale_pointer(
    extras: Extras, tile: Tile, grid: Grid, PART: gl.constexpr, PARTS: gl.constexpr, plan: gl.constexpr
) -> gl.tensor:
    width = PARTS // len(plan.widths) * grid.n
    return scale_pointers(extras.b_scales, tile.example, _first_column(tile, grid, PART, plan), width)


@gluon.jit
def _load(a: tma.tensor_descriptor, b: gl.tuple, queue: Queue, extras: Extras, grid: Grid, plan: gl.constexpr) -> None:
    n = 0
    for index in range(gl.program_id(0), grid.total, gl.num_programs(0)):
        tile = locate(index, grid, plan.block_m, plan.block_n)
        if extras.b_scales is not None:  # Or each tile would begin by waiting for memory.
            for part in gl.static_range(len(b)):
                gl.inline_asm(
                    "prefetch.global.L1 [$0];", "l", [_b_scale_pointer(extras, tile, grid, part, len(b), plan)]
                )
        for step in range(tile.first, tile.stop):
            depth = step * plan.block_k
            barrier = reserve(queue.ring, n, _step_bytes(a, b, len(queue.a)))
            for part in gl.static_range(len(b)):
                column = _first_column(tile, grid, part, plan)
                place = [column, depth] if plan.transpose_b else [depth, column]
                tma.async_load(b[part], place, barrier, stage(queue.b[part], n))
            for group in gl.static_range(len(queue.a)):
                row, buffer = tile.row + group * ROWS, stage(queue.a[group], n)
                if plan.block_m < ROWS:  # The other rows hold anything. Their products are never stored.
                    buffer = buffer.slice(0, plan.block_m)
                tma.async_load(a, [depth, row] if plan.transpose_a else [row, depth], barrier, buffer)
            n += 1


@gluon.jit
def _zeros(queue: Queue, PART: gl.constexpr, plan: gl.constexpr) -> gl.tensor:
    WIDTH: gl.constexpr = plan.widths[PART % len(plan.widths)]
    return gl.zeros([ROWS, WIDTH], gl.float32, product_layout(WIDTH, queue.b[0].dtype.primitive_bitwidth))


@gluon.jit
def _operands(queue: Queue, n: gl.tensor, GROUP: gl.constexpr, PART: gl.constexpr, plan: gl.constexpr) -> tuple:
    x, w = stage(queue.a[GROUP], n), stage(queue.b[PART], n)
    if plan.transpose_a:
        x = x.permute((1, 0))
    if plan.transpose_b:
        w = w.permute((1, 0))
    return x, w


@gluon.jit
def _product(queue: Queue, n: gl.tensor, tile: Tile, GROUP: gl.constexpr, plan: gl.constexpr) -> tuple:
    """One step's MMAs are always queued behind the last's, so the tensor cores never wait for this warpgroup."""
    PARTS: gl.constexpr = len(queue.b)
    # A wait must name some tensor, and the accumulators are still in flight.
    nothing = gl.zeros([ROWS, 8], gl.float32, product_layout(8, 16))
    await_full(queue.ring, n)
    acc = ()
    for part in gl.static_range(PARTS):
        x, w = _operands(queue, n, GROUP, part, plan)
        acc += (warpgroup_mma(x, w, _zeros(queue, part, plan), use_acc=False, is_async=True),)
    for _ in range(tile.first + 1, tile.stop):
        await_full(queue.ring, n + 1)
        started = ()
        for part in gl.static_range(PARTS):
            x, w = _operands(queue, n + 1, GROUP, part, plan)
            started += (warpgroup_mma(x, w, acc[part], is_async=True),)
        acc = started
        warpgroup_mma_wait(PARTS, deps=[nothing])
        release(queue.ring, n)
        n += 1
    sums = warpgroup_mma_wait(0, deps=acc + (nothing,))[:PARTS]
    release(queue.ring, n)
    return sums


@gluon.jit
def _numbers(start: gl.tensor, like: gl.tensor, AXIS: gl.constexpr) -> gl.tensor:
    return start + gl.arange(0, like.shape[AXIS], gl.SliceLayout(1 - AXIS, like.type.layout))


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
    queue: Queue, n: gl.tensor, GROUP: gl.constexpr, PART: gl.constexpr, BLOCK: gl.constexpr, plan: gl.constexpr
) -> gl.tensor:
    x = stage(queue.a[GROUP], n).slice(BLOCK * SCALE_BLOCK, SCALE_BLOCK, dim=1)
    w = stage(queue.b[PART], n).slice(BLOCK * SCALE_BLOCK, SCALE_BLOCK, dim=1)
    return warpgroup_mma(x, w.permute((1, 0)), _zeros(queue, PART, plan), use_acc=False, is_async=True)


@gluon.jit
def _scaled_step(
    queue: Queue, n: gl.tensor, acc: gl.tuple, a_scales: gl.tuple, b_scales: gl.tuple, GROUP: gl.constexpr,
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
            started += (_start_block(queue, n, GROUP, first + i // BLOCKS, i % BLOCKS, plan),)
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
    queue: Queue, n: gl.tensor, tile: Tile, extras: Extras, grid: Grid, GROUP: gl.constexpr, plan: gl.constexpr
) -> tuple:
    """Scales are loaded one step ahead of their use."""
    PARTS: gl.constexpr = len(queue.b)
    width = PARTS // len(plan.widths) * grid.n
    acc, b_pointers = (), ()
    for part in gl.static_range(PARTS):
        acc += (_zeros(queue, part, plan),)
        b_pointers += (_b_scale_pointer(extras, tile, grid, part, PARTS, plan),)
    a_pointers = scale_pointers(extras.a_scales, tile.example, _numbers(tile.row + GROUP * ROWS, acc[0], 0), grid.m)
    a_next = _step_scales(a_pointers, extras.a_scales, tile.first, grid, plan)
    b_next = [_step_scales(pointer, extras.b_scales, tile.first, grid, plan) for pointer in b_pointers]  # type: ignore[var-annotated]
    for step in range(tile.first, tile.stop):
        a_scales, b_scales = a_next, b_next
        a_next = _step_scales(a_pointers, extras.a_scales, step + 1, grid, plan)
        b_next = [_step_scales(pointer, extras.b_scales, step + 1, grid, plan) for pointer in b_pointers]  # type: ignore[var-annotated]
        acc = _scaled_step(queue, n + step - tile.first, acc, a_scales, b_scales, GROUP, plan)
    if plan.column_scales:
        sums = ()
        for part in gl.static_range(PARTS):
            columns = _numbers(_first_column(tile, grid, part, plan), acc[part], 1)
            sums += (acc[part] * gl.load(scale_pointers(extras.b_scales, tile.example, columns, width))[None, :],)
        acc = sums
    return acc


@gluon.jit
def _chunks(x: gl.tensor, WIDTH: gl.constexpr) -> tuple:
    """Cuts `x` into runs of `WIDTH` columns. No number leaves its register."""
    if x.shape[1] == WIDTH:
        return (x,)
    else:
        left, right = x.reshape([ROWS, 2, x.shape[1] // 2]).permute(0, 2, 1).split()
        return _chunks(left, WIDTH) + _chunks(right, WIDTH)


@gluon.jit
def _store_staged(
    x: gl.tensor, out: tma.tensor_descriptor, staging: gl.shared_memory_descriptor, place: gl.tuple, stored: gl.tensor
) -> gl.tensor:
    chunks = _chunks(x.to(staging.dtype), staging.shape[2])
    for i in gl.static_range(len(chunks)):
        buffer = stage(staging, stored + i)
        tma.store_wait(staging.shape[0] - 1)
        buffer.store(chunks[i])
        fence_async_shared()
        tma.async_store(out, [place[0], place[1], place[2] + i * staging.shape[2]], buffer)
    return stored + len(chunks)


@gluon.jit
def _multiply(
    queue: Queue, extras: Extras, grid: Grid, out: gl.tensor, staging: gl.tuple, GROUP: gl.constexpr,
    plan: gl.constexpr,
) -> None:  # fmt: skip
    n, stored = 0, 0
    for index in range(gl.program_id(0), grid.total, gl.num_programs(0)):
        tile = locate(index, grid, plan.block_m, plan.block_n)
        if extras.a_scales is None:
            acc = _product(queue, n, tile, GROUP, plan)
        else:
            acc = _scaled_product(queue, n, tile, extras, grid, GROUP, plan)
        n += tile.stop - tile.first
        for part in gl.static_range(len(plan.widths)):
            row, column = tile.row + GROUP * ROWS, _first_column(tile, grid, part, plan)
            columns = _numbers(column, acc[part], 1)
            x = finished(acc[part :: len(plan.widths)], extras.bias, tile.example, columns, grid.n, plan.activation)
            if plan.staged:
                stored = _store_staged(x, out, staging[GROUP], (tile.slab, row, column), stored)
            else:
                rows = _numbers(row, x, 0)[:, None]
                pointers = out + (tile.slab.to(gl.int64) * grid.m + rows) * grid.n + columns[None, :]
                inside = (rows < gl.minimum(grid.m, tile.row + plan.block_m)) & (columns < grid.n)[None, :]
                gl.store(pointers, x.to(out.dtype.element_ty), inside)
    if plan.staged:
        tma.store_wait(0)


@gluon.jit
def gemm_sm90(
    a: tma.tensor_descriptor, b: gl.tuple, extras: Extras, grid: Grid, out: gl.tensor, plan: gl.constexpr
) -> None:
    GROUPS: gl.constexpr = (plan.block_m + ROWS - 1) // ROWS
    a_buffers, staging = (), ()
    for _ in gl.static_range(GROUPS):
        if plan.transpose_a:
            a_buffers += (_allocate(a.dtype, plan.stages, plan.block_k, ROWS),)
        else:
            a_buffers += (_allocate(a.dtype, plan.stages, ROWS, plan.block_k),)
        if plan.staged:
            staging += (_allocate(out.dtype, 2, ROWS, out.block_shape[2]),)
    b_buffers = [_allocate(part.dtype, plan.stages, part.block_shape[0], part.block_shape[1]) for part in b]
    queue = Queue(make_ring(plan.stages, 1, 4 * GROUPS), a_buffers, b_buffers)
    if GROUPS == 1:
        gl.warp_specialize(
            [(_multiply, (queue, extras, grid, out, staging, 0, plan)), (_load, (a, b, queue, extras, grid, plan))],
            [1],
            [40],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (queue, extras, grid, out, staging, 0, plan)),
                (_multiply, (queue, extras, grid, out, staging, 1, plan)),
                (_load, (a, b, queue, extras, grid, plan)),
            ],
            [4, 1],
            [232, 40],
        )
