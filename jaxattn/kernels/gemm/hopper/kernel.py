"""The sm90 kernel: its shared memory, its warps' roles, and how results leave."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from jaxattn.kernels.gemm.epilogue import Block, cut, store
from jaxattn.kernels.gemm.hopper.loader import load
from jaxattn.kernels.gemm.hopper.main_loop import main_loop
from jaxattn.kernels.gemm.hopper.records import ROWS, BothScales, Queue, first_column, numbers
from jaxattn.kernels.gemm.scheduler import Grid, Tile, locate
from jaxattn.kernels.hopper import shared_layout
from jaxattn.kernels.pipeline import make_ring, stage


@gluon.jit
def _allocate(
    dtype: gl.constexpr, COUNT: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr
) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(dtype, [COUNT, HEIGHT, WIDTH], shared_layout(WIDTH, 2, dtype.primitive_bitwidth))


@gluon.jit
def _store_staged(
    x: gl.tensor, out: tma.tensor_descriptor, staging: gl.shared_memory_descriptor, place: gl.tuple, stored: gl.tensor
) -> gl.tensor:
    chunks = cut(x.to(staging.dtype), staging.shape[2])
    for i in gl.static_range(len(chunks)):
        buffer = stage(staging, stored + i)
        tma.store_wait(staging.shape[0] - 1)
        buffer.store(chunks[i])
        fence_async_shared()
        tma.async_store(out, [place[0], place[1], place[2] + i * staging.shape[2]], buffer)
    return stored + len(chunks)


@gluon.jit
def _block(tile: Tile, row: gl.tensor, column: gl.tensor, like: gl.tensor, grid: Grid, plan: gl.constexpr) -> Block:
    row_stop = gl.minimum(tile.row_stop, tile.row + plan.block_m)  # A tile may be shorter than a product.
    return Block(tile.example, numbers(row, like, 0), numbers(column, like, 1), row_stop, grid.n)


@gluon.jit
def _multiply(
    queue: Queue, scales: BothScales, inputs: gl.tuple, grid: Grid, out: gl.tuple, staging: gl.tuple,
    EPILOGUE: gl.constexpr, FUNCTION: gl.constexpr, GROUP: gl.constexpr, plan: gl.constexpr,
) -> None:  # fmt: skip
    n, stored = 0, 0
    for index in range(gl.program_id(0), grid.total, gl.num_programs(0)):
        tile = locate(index, grid, plan.block_m, plan.block_n)
        sums = main_loop(queue, n, tile, scales, grid, GROUP, plan)
        n += tile.stop - tile.first
        for part in gl.static_range(len(plan.widths)):
            pieces = [cut(x, plan.piece) for x in sums[part :: len(plan.widths)]]
            for piece in gl.static_range(len(pieces[0])):
                row, column = tile.row + GROUP * ROWS, first_column(tile, grid, part, plan) + piece * plan.piece
                block = _block(tile, row, column, pieces[0][piece], grid, plan)
                results = EPILOGUE([half[piece] for half in pieces], block, inputs, FUNCTION)
                for i in gl.static_range(len(out)):
                    if i < plan.staged:
                        stored = _store_staged(results[i], out[i], staging[GROUP], (tile.slab, row, column), stored)
                    else:
                        store(out[i], results[i], block, tile.slab, grid.m)
    if plan.staged:
        tma.store_wait(0)


@gluon.jit
def gemm_sm90(
    a: tma.tensor_descriptor, b: gl.tuple, scales: BothScales, inputs: gl.tuple, grid: Grid, out: gl.tuple,
    EPILOGUE: gl.constexpr, FUNCTION: gl.constexpr, plan: gl.constexpr,
) -> None:  # fmt: skip
    GROUPS: gl.constexpr = (plan.block_m + ROWS - 1) // ROWS
    a_buffers, staging = (), ()
    for _ in gl.static_range(GROUPS):
        if plan.transpose_a:
            a_buffers += (_allocate(a.dtype, plan.stages, plan.block_k, ROWS),)
        else:
            a_buffers += (_allocate(a.dtype, plan.stages, ROWS, plan.block_k),)
        if plan.staged:
            staging += (_allocate(out[0].dtype, 2, ROWS, out[0].block_shape[2]),)
    b_buffers = [_allocate(part.dtype, plan.stages, part.block_shape[0], part.block_shape[1]) for part in b]
    queue = Queue(make_ring(plan.stages, 1, 4 * GROUPS), a_buffers, b_buffers)
    if GROUPS == 1:
        gl.warp_specialize(
            [
                (_multiply, (queue, scales, inputs, grid, out, staging, EPILOGUE, FUNCTION, 0, plan)),
                (load, (a, b, queue, scales, grid, plan)),
            ],
            [1],
            [40],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (queue, scales, inputs, grid, out, staging, EPILOGUE, FUNCTION, 0, plan)),
                (_multiply, (queue, scales, inputs, grid, out, staging, EPILOGUE, FUNCTION, 1, plan)),
                (load, (a, b, queue, scales, grid, plan)),
            ],
            [4, 1],
            [232, 40],
        )
