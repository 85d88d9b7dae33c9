"""The sm90 kernel of ragged products: the dense one's main loop and epilogue, on tiles that its loader draws."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jaxattn.kernels.gemm.groups import locate_in_tail, tail_count
from jaxattn.kernels.gemm.hopper.kernel import make_buffers
from jaxattn.kernels.gemm.hopper.main_loop import main_loop
from jaxattn.kernels.gemm.hopper.ragged_loader import Operands, announced, as_tile, is_half, load
from jaxattn.kernels.gemm.hopper.records import PIECE, ROWS, BothScales, Feed, Queue, Sources
from jaxattn.kernels.gemm.hopper.results import Outlet, finish_band
from jaxattn.kernels.gemm.ragged_epilogues import repeated
from jaxattn.kernels.gemm.scheduler import Grid, Tile
from jaxattn.kernels.hopper import product_layout
from jaxattn.kernels.mailbox import make_mailbox
from jaxattn.kernels.pipeline import WARPGROUP, await_full, release


@gluon.jit
def _clear_tail(
    outlet: Outlet, stored: gl.tensor, table: gl.tensor, grid: Grid, BAND: gl.constexpr, plan: gl.constexpr
) -> None:
    bare, zeros = Outlet((), (), Feed(outlet.feed.ring, ()), outlet.out, outlet.staging), ()
    for part in gl.static_range(len(plan.widths)):
        zeros += (gl.zeros([ROWS, plan.widths[part]], gl.float32, product_layout(plan.widths[part])),)
    for index in range(gl.program_id(0), tail_count(table, grid, plan), gl.num_programs(0)):
        tile = locate_in_tail(index, table, grid, plan)
        for band in gl.static_range(BAND, (plan.block_m + ROWS - 1) // ROWS, 2):
            stored = finish_band(zeros, tile, band, bare, 0, stored, grid, repeated, len(outlet.out), plan)[1]


@gluon.jit
def _take(
    tile: Tile, queue: Queue, scales: BothScales, outlet: Outlet, n: gl.tensor, stored: gl.tensor, grid: Grid,
    EPILOGUE: gl.constexpr, FUNCTION: gl.constexpr, BAND: gl.constexpr, plan: gl.constexpr,
) -> tuple:  # fmt: skip
    """This warpgroup's share of a tile. Returns the counts of the queue's items and of the staged chunks, moved on."""
    if len(queue.a) == 3 and tile.row + 2 * ROWS < tile.row_stop:
        tall = main_loop(queue, n, tile, scales, grid, BAND, plan)
        column = tile.column + BAND * plan.block_n // 2
        half = Tile(tile.example, tile.slab, tile.row, tile.row_stop, column, tile.first, tile.stop)
        n, stored = finish_band(tall[1:], half, 2, outlet, n + tile.stop, stored, grid, EPILOGUE, FUNCTION, plan.half)
        n, stored = finish_band(tall[:1], tile, BAND, outlet, n, stored, grid, EPILOGUE, FUNCTION, plan)
    elif BAND == 0 or tile.row + BAND * ROWS < tile.row_stop:
        sums = main_loop(Queue(queue.ring, queue.a[:2], queue.b), n, tile, scales, grid, BAND, plan)
        n, stored = finish_band(sums, tile, BAND, outlet, n + tile.stop, stored, grid, EPILOGUE, FUNCTION, plan)
    else:  # The group has ended, so the other band has the tensor cores to itself.
        for _ in range(tile.stop + len(outlet.feed.buffers) * len(outlet.sources) * (plan.block_n // PIECE)):
            await_full(queue.ring, n)
            release(queue.ring, n)
            n += 1
    return n, stored


@gluon.jit
def _multiply(
    shared: gl.tuple, EPILOGUE: gl.constexpr, FUNCTION: gl.constexpr, CLEAR: gl.constexpr, BAND: gl.constexpr,
    plan: gl.constexpr,
) -> None:  # fmt: skip
    queue, mailbox, scales, inputs, sources, feed, table, grid, out, staging = shared
    own = Feed(feed.ring, feed.buffers[BAND : BAND + 1])
    outlet = Outlet(inputs, sources.pointers, own, out, staging[BAND : BAND + 1])
    n, stored, done = 0, 0, 0
    numbers = announced(mailbox, done)
    while numbers[0] >= 0:
        tile = as_tile(numbers, plan)
        if plan.ends_in_half and is_half(tile, grid, plan):
            n, stored = _take(tile, queue, scales, outlet, n, stored, grid, EPILOGUE, FUNCTION, BAND, plan.half)
        else:
            n, stored = _take(tile, queue, scales, outlet, n, stored, grid, EPILOGUE, FUNCTION, BAND, plan)
        done += 1
        numbers = announced(mailbox, done)
    if CLEAR:
        _clear_tail(outlet, stored, table, grid, BAND, plan)
    if plan.staged:
        tma.store_wait(0)


@gluon.jit
def ragged_sm90(
    operands: Operands, scales: BothScales, table: gl.tensor, sources: Sources, grid: Grid, inputs: gl.tuple,
    out: gl.tuple, counter: gl.tensor, EPILOGUE: gl.constexpr, FUNCTION: gl.constexpr, CLEAR: gl.constexpr,
    plan: gl.constexpr,
) -> None:  # fmt: skip
    """`plan.transpose_a` stands for ragged K. With `CLEAR` it zeroes the rows past the last group."""
    GATHERS: gl.constexpr = operands.picked_a is not None or operands.picked_b is not None
    WARPS: gl.constexpr = WARPGROUP if GATHERS else 1
    queue, feed, staging = make_buffers(operands.a, operands.b, sources, out, 1 + GATHERS * 32 * WARPS, plan)
    mailbox = make_mailbox(8, WARPS, WARPGROUP * min(len(queue.a), 2))
    shared = (queue, mailbox, scales, inputs, sources, feed, table, grid, out, staging)
    if len(queue.a) == 1:
        gl.warp_specialize(
            [
                (_multiply, (shared, EPILOGUE, FUNCTION, CLEAR, 0, plan)),
                (load, (operands, queue, sources, feed, mailbox, table, counter, grid, plan)),
            ],
            [WARPS],
            [96],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (shared, EPILOGUE, FUNCTION, CLEAR, 0, plan)),
                (_multiply, (shared, EPILOGUE, FUNCTION, CLEAR, 1, plan)),
                (load, (operands, queue, sources, feed, mailbox, table, counter, grid, plan)),
            ],
            [WARPGROUP, WARPS],
            [224 if GATHERS else 232, 56 if GATHERS else 40],
        )
