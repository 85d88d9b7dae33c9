"""The sm90 kernel: its shared memory, and its warps' roles."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jaxattn.kernels.gemm.hopper.loader import load
from jaxattn.kernels.gemm.hopper.main_loop import main_loop
from jaxattn.kernels.gemm.hopper.records import PIECE, ROWS, BothScales, Feed, Queue, Sources
from jaxattn.kernels.gemm.hopper.results import Outlet, finish_band
from jaxattn.kernels.gemm.scheduler import Grid, locate
from jaxattn.kernels.hopper import shared_layout
from jaxattn.kernels.pipeline import WARPGROUP, make_ring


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
def _multiply(
    queue: Queue, scales: BothScales, inputs: gl.tuple, sources: Sources, feed: Feed, grid: Grid, out: gl.tuple,
    staging: gl.tuple, EPILOGUE: gl.constexpr, FUNCTION: gl.constexpr, GROUP: gl.constexpr, plan: gl.constexpr,
) -> None:  # fmt: skip
    own = Feed(feed.ring, feed.buffers[GROUP : GROUP + 1])
    RESULTS: gl.constexpr = len(out) - plan.narrowed
    outlet = Outlet(inputs, sources.pointers, own, out[:RESULTS], staging[GROUP : GROUP + 1], out[RESULTS:])
    n, stored = 0, 0
    for index in range(gl.program_id(0), grid.total, gl.num_programs(0)):
        tile = locate(index, grid, plan.block_m, plan.block_n)
        sums = main_loop(queue, n, tile, scales, grid, GROUP, plan)
        n += tile.stop - tile.first
        n, stored = finish_band(sums, tile, GROUP, outlet, n, stored, grid, EPILOGUE, FUNCTION, plan)
    if plan.staged:
        tma.store_wait(0)


@gluon.jit
def make_buffers(
    a: tma.tensor_descriptor, b: gl.tuple, sources: Sources, out: gl.tuple, ARRIVALS: gl.constexpr, plan: gl.constexpr
) -> tuple:
    """The queue, whose items are full after so many arrivals, the feed, and each band's staging buffer."""
    BANDS: gl.constexpr = (plan.block_m + ROWS - 1) // ROWS
    a_buffers, staging = (), ()
    for band in gl.static_range(BANDS):
        a_buffers += (_allocate_operand(a.dtype, ROWS, plan.transpose_a, plan),)
        if plan.staged and band < 2:
            staging += (_allocate(out[0].dtype, 2, ROWS, out[0].block_shape[-1]),)
    if plan.side_by_side or plan.ends_in_half:
        b_buffers = [_allocate_operand(a.dtype, plan.halves * plan.block_n, not plan.transpose_b, plan)]
    else:
        b_buffers = [_allocate(part.dtype, plan.stages, part.block_shape[-2], part.block_shape[-1]) for part in b]
    queue = Queue(make_ring(plan.stages, ARRIVALS, WARPGROUP * min(BANDS, 2)), a_buffers, b_buffers)
    lent = ()
    for band in gl.static_range(BANDS if len(sources.descriptors) else 0):
        lent += (
            a_buffers[band].reinterpret(sources.descriptors[0].dtype, [plan.stages, ROWS, PIECE], shared_layout(PIECE)),
        )
    return queue, Feed(queue.ring, lent), staging


@gluon.jit
def gemm_sm90(
    a: tma.tensor_descriptor, b: gl.tuple, scales: BothScales, inputs: gl.tuple, sources: Sources, grid: Grid,
    out: gl.tuple, EPILOGUE: gl.constexpr, FUNCTION: gl.constexpr, plan: gl.constexpr,
) -> None:  # fmt: skip
    queue, feed, staging = make_buffers(a, b, sources, out, 1, plan)
    if len(queue.a) == 1:
        gl.warp_specialize(
            [
                (_multiply, (queue, scales, inputs, sources, feed, grid, out, staging, EPILOGUE, FUNCTION, 0, plan)),
                (load, (a, b, queue, scales, sources, feed, grid, plan)),
            ],
            [1],
            [40],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (queue, scales, inputs, sources, feed, grid, out, staging, EPILOGUE, FUNCTION, 0, plan)),
                (_multiply, (queue, scales, inputs, sources, feed, grid, out, staging, EPILOGUE, FUNCTION, 1, plan)),
                (load, (a, b, queue, scales, sources, feed, grid, plan)),
            ],
            [4, 1],
            [232, 40],
        )
