"""The sm90 kernel: its shared memory, and its warps' roles in each schedule."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jaxattn.kernels.gemm.epilogue import cut
from jaxattn.kernels.gemm.hopper.loader import feed_in_turns, load
from jaxattn.kernels.gemm.hopper.main_loop import main_loop, product
from jaxattn.kernels.gemm.hopper.records import PIECE, ROWS, BothScales, Feed, Queue, Sources
from jaxattn.kernels.gemm.hopper.results import Outlet, finish_band
from jaxattn.kernels.gemm.scheduler import Grid, locate
from jaxattn.kernels.hopper import shared_layout
from jaxattn.kernels.pipeline import WARPGROUP, Ring, await_full, make_ring


@gluon.jit
def _allocate(
    dtype: gl.constexpr, COUNT: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr
) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(dtype, [COUNT, HEIGHT, WIDTH], shared_layout(WIDTH, 2, dtype.primitive_bitwidth))


@gluon.jit
def _allocate_operand(
    dtype: gl.constexpr, LINES: gl.constexpr, K_FIRST: gl.constexpr, plan: gl.constexpr
) -> gl.shared_memory_descriptor:
    return _allocate(dtype, plan.stages, plan.block_k if K_FIRST else LINES, LINES if K_FIRST else plan.block_k)


@gluon.jit
def _cooperate(
    queue: Queue, scales: BothScales, inputs: gl.tuple, sources: Sources, feed: Feed, grid: Grid, out: gl.tuple,
    staging: gl.tuple, EPILOGUE: gl.constexpr, FUNCTION: gl.constexpr, GROUP: gl.constexpr, plan: gl.constexpr,
) -> None:  # fmt: skip
    own = Feed(feed.ring, feed.buffers[GROUP : GROUP + 1])
    outlet = Outlet(inputs, sources.pointers, own, out, staging[GROUP : GROUP + 1])
    n, stored = 0, 0
    for index in range(gl.program_id(0), grid.total, gl.num_programs(0)):
        tile = locate(index, grid, plan.block_m, plan.block_n)
        sums = main_loop(queue, n, tile, scales, grid, GROUP, plan)
        n += tile.stop - tile.first
        n, stored = finish_band(sums, tile, GROUP, outlet, n, stored, grid, EPILOGUE, FUNCTION, plan)
    if plan.staged:
        tma.store_wait(0)


@gluon.jit
def _take_turns(
    queue: Queue, turns: Ring, outlet: Outlet, grid: Grid, EPILOGUE: gl.constexpr, FUNCTION: gl.constexpr,
    GROUP: gl.constexpr, plan: gl.constexpr,
) -> None:  # fmt: skip
    """A program's tiles are its turns. K is not split, so each has the same number of steps.

    A warpgroup skips the other's items of the queue. A barrier tells only odd phases from even ones, so that is safe
    only because it waits for the turn before, in which the other has seen all of those arrive.
    """
    turn, fed, stored = gl.cast(GROUP, gl.int32), 0, 0
    for index in range(gl.program_id(0) + GROUP * gl.num_programs(0), grid.total, 2 * gl.num_programs(0)):
        tile = locate(index, grid, plan.block_m, plan.block_n)
        await_full(turns, turn - 1, turn > 0)
        sums = product(queue, turn * grid.steps, tile, 0, len(queue.a), turns, turn, plan)
        for band in gl.static_range(len(sums)):
            halves = cut(sums[band], plan.block_n)
            fed, stored = finish_band(halves, tile, band, outlet, fed, stored, grid, EPILOGUE, FUNCTION, plan)
        turn += 2
    if plan.staged:
        tma.store_wait(0)


@gluon.jit
def gemm_sm90(
    a: tma.tensor_descriptor, b: gl.tuple, scales: BothScales, inputs: gl.tuple, sources: Sources, grid: Grid,
    out: gl.tuple, EPILOGUE: gl.constexpr, FUNCTION: gl.constexpr, plan: gl.constexpr,
) -> None:  # fmt: skip
    BANDS: gl.constexpr = (plan.block_m + ROWS - 1) // ROWS
    a_buffers, staging = (), ()
    for _ in gl.static_range(BANDS):
        a_buffers += (_allocate_operand(a.dtype, ROWS, plan.transpose_a, plan),)
        if plan.staged:
            staging += (_allocate(out[0].dtype, 2, ROWS, out[0].block_shape[2]),)
    b_buffers = [_allocate(part.dtype, plan.stages, part.block_shape[0], part.block_shape[1]) for part in b]
    queue = Queue(make_ring(plan.stages, 1, WARPGROUP * BANDS), a_buffers, b_buffers)
    lent = ()
    for band in gl.static_range(BANDS if len(sources.descriptors) else 0):
        lent += (
            a_buffers[band].reinterpret(sources.descriptors[0].dtype, [plan.stages, ROWS, PIECE], shared_layout(PIECE)),
        )
    feed = Feed(queue.ring, lent)
    if BANDS == 1:
        gl.warp_specialize(
            [
                (_cooperate, (queue, scales, inputs, sources, feed, grid, out, staging, EPILOGUE, FUNCTION, 0, plan)),
                (load, (a, b, queue, scales, sources, feed, grid, plan)),
            ],
            [1],
            [40],
        )
    else:
        gl.warp_specialize(
            [
                (_cooperate, (queue, scales, inputs, sources, feed, grid, out, staging, EPILOGUE, FUNCTION, 0, plan)),
                (_cooperate, (queue, scales, inputs, sources, feed, grid, out, staging, EPILOGUE, FUNCTION, 1, plan)),
                (load, (a, b, queue, scales, sources, feed, grid, plan)),
            ],
            [4, 1],
            [232, 40],
        )


@gluon.jit
def gemm_sm90_ping_pong(
    a: tma.tensor_descriptor, b: gl.tuple, scales: BothScales, inputs: gl.tuple, sources: Sources, grid: Grid,
    out: gl.tuple, EPILOGUE: gl.constexpr, FUNCTION: gl.constexpr, plan: gl.constexpr,
) -> None:  # fmt: skip
    a_buffers, staging, feeds = (), (), ()
    for _ in gl.static_range(plan.block_m // ROWS):
        a_buffers += (_allocate_operand(a.dtype, ROWS, plan.transpose_a, plan),)
    b_buffer = _allocate_operand(a.dtype, plan.halves * plan.block_n, not plan.transpose_b, plan)
    for _ in gl.static_range(2):
        if plan.staged:
            staging += (_allocate(out[0].dtype, 2, ROWS, out[0].block_shape[2]),)
        if len(sources.descriptors):
            buffer = _allocate(sources.descriptors[0].dtype, plan.feed_stages, ROWS, PIECE)
            feeds += (Feed(make_ring(plan.feed_stages, 1, WARPGROUP), (buffer,)),)
    queue, turns = Queue(make_ring(plan.stages, 1, WARPGROUP), a_buffers, (b_buffer,)), make_ring(2, WARPGROUP, 1)
    unfed = Feed(queue.ring, ())
    even = Outlet(inputs, sources.pointers, feeds[0] if len(feeds) else unfed, out, staging[:1])
    odd = Outlet(inputs, sources.pointers, feeds[1] if len(feeds) else unfed, out, staging[1:])
    gl.warp_specialize(
        [
            (_take_turns, (queue, turns, even, grid, EPILOGUE, FUNCTION, 0, plan)),
            (_take_turns, (queue, turns, odd, grid, EPILOGUE, FUNCTION, 1, plan)),
            (load, (a, b, queue, scales, sources, unfed, grid, plan)),
            (feed_in_turns, (sources.descriptors, feeds, grid, plan)),
        ],
        [4, 1, 1],
        [232, 40, 40],
    )
