"""The kernel: its tile, and the way from the sums to memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jaxattn.kernels import cluster
from jaxattn.kernels.gemm.epilogue import Block, cut, fetched, store
from jaxattn.kernels.gemm.scheduler import Grid, Tile, locate
from jaxattn.kernels.gemm.serving.factors import Columns
from jaxattn.kernels.gemm.serving.main_loop import fetch, main_loop, make_queue
from jaxattn.kernels.gemm.serving.records import Operands
from jaxattn.kernels.gemm.serving.weights import in_order
from jaxattn.kernels.norm import inverse_rms


@gluon.constexpr_function
def _result_layout(rows: int, columns: int, warps: int) -> gl.BlockedLayout:
    each = max(min(rows * columns // (32 * warps), 8), 1)
    across = min(columns // each, 32)
    return gl.BlockedLayout([1, each], [32 // across, across], [warps, 1], [1, 0])


@gluon.jit
def _own_tile(grid: Grid, plan: gl.constexpr) -> Tile:
    split, index = gl.program_id(0) % plan.splits, gl.program_id(0) // plan.splits
    if plan.one_row_tile:  # The scheduler's divisions would take half a microsecond.
        row, column = gl.to_tensor(0), index * plan.block_n
    else:
        tile = locate(index, grid, plan.block_m, plan.block_n)
        row, column = tile.row, tile.column
    first, stop = split * grid.steps // plan.splits, (split + 1) * grid.steps // plan.splits
    return Tile(gl.to_tensor(0), split, row, grid.m, column, first, stop)


@gluon.jit
def _halves(tile: Tile, scales: gl.tuple, grid: Grid, plan: gl.constexpr) -> tuple:
    halves = ()
    for half in gl.static_range(plan.halves):
        if plan.apart:
            halves += (Columns(scales[half], tile.column, grid.n),)
        else:
            halves += (Columns(scales[half], tile.column + half * grid.n, plan.halves * grid.n),)
    return halves


@gluon.jit
def _block(tile: Tile, PIECE: gl.constexpr, sources: gl.tuple, grid: Grid, plan: gl.constexpr) -> Block:
    """A cluster's owners each finish some of their tile's columns."""
    WIDTH: gl.constexpr = plan.block_n // cluster.owners(plan.splits)
    layout: gl.constexpr = _result_layout(plan.piece, WIDTH, gl.num_warps())
    rows = tile.row + PIECE * plan.piece + gl.arange(0, plan.piece, gl.SliceLayout(1, layout))
    columns = tile.column + tile.slab * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, layout))
    row_stop = gl.where(tile.slab < cluster.owners(plan.splits), tile.row_stop, 0)
    return fetched(Block(tile.example, rows, columns, row_stop, grid.n, ()), sources, grid.m)


@gluon.jit
def _open_mailboxes(NORMED: gl.constexpr, plan: gl.constexpr) -> tuple:
    mailboxes = ()
    for _ in gl.static_range(plan.halves):
        mailboxes += (cluster.open_mailbox(plan.splits, plan.block_m * plan.block_n // cluster.owners(plan.splits)),)
    if NORMED:
        mailboxes += (cluster.open_mailbox(plan.splits, plan.block_m),)
    cluster.opened()
    return mailboxes


@gluon.jit
def _post(mailboxes: gl.tuple, sums: gl.tuple, squares: gl.tensor, plan: gl.constexpr) -> tuple:
    OWNERS: gl.constexpr = cluster.owners(plan.splits)
    WIDTH: gl.constexpr = plan.block_n // OWNERS
    tiles = ()
    for half in gl.static_range(plan.halves):
        shares = in_order(sums[half], plan).reshape([plan.block_m, OWNERS, WIDTH]).permute(1, 0, 2)
        tiles += (shares.reshape([OWNERS, plan.block_m * WIDTH]),)
    if len(mailboxes) > plan.halves:
        tiles += (squares.reshape([1, plan.block_m]).broadcast_to([OWNERS, plan.block_m]),)
    return cluster.post(mailboxes, tiles)


@gluon.jit
def multiply(
    tile: Tile, operands: Operands, scales: gl.tuple, inputs: gl.tuple, sources: gl.tuple, eps: gl.tensor, grid: Grid,
    out: gl.tuple, EPILOGUE: gl.constexpr, FUNCTION: gl.constexpr, plan: gl.constexpr,
) -> None:  # fmt: skip
    """`scales` has a `Scales` or None for each half. A norm's weight goes into `a`, and its factor into the sums."""
    NORMED: gl.constexpr = operands.norm_weight is not None
    WIDTH: gl.constexpr = plan.block_n // cluster.owners(plan.splits)
    layout: gl.constexpr = _result_layout(plan.piece, WIDTH, gl.num_warps())
    queue, parts = make_queue(operands, plan), _halves(tile, scales, grid, plan)
    if plan.synchronous:  # Its `fetch` has no barrier, and one thread has only just set up the queue.
        gl.barrier()
    for n in range(gl.minimum(tile.stop - tile.first, plan.stages - (0 if plan.synchronous else 1))):
        fetch(queue, n, tile, parts, grid, plan)
    if plan.splits > 1:
        mailboxes = _open_mailboxes(NORMED, plan)
    if plan.piece == plan.block_m:
        block = _block(tile, 0, sources, grid, plan)

    sums, squares = main_loop(queue, tile, parts, grid, plan)
    if plan.splits > 1:
        outboxes = _post(mailboxes, sums, squares, plan)
        totals = cluster.collect(mailboxes, outboxes, plan.splits)
        pieces, squares = [(x.reshape([plan.block_m, WIDTH]),) for x in totals[: plan.halves]], totals[-1]
    else:
        pieces = [[in_order(x, plan) for x in cut(half, plan.piece)] for half in sums]

    for piece in gl.static_range(plan.block_m // plan.piece):
        if plan.piece < plan.block_m:
            block = _block(tile, piece, sources, grid, plan)
        halves = [gl.convert_layout(half[piece], layout) for half in pieces]
        if NORMED:
            factor = gl.convert_layout(inverse_rms(squares, eps, grid.k), gl.SliceLayout(1, layout))
            halves = [x * factor[:, None] for x in halves]
        results = EPILOGUE(halves, block, inputs, FUNCTION)
        for i in gl.static_range(len(results)):
            store(out, results, i, block, tile.example, grid.m)
    if plan.splits > 1:
        cluster.leave(outboxes)


@gluon.jit
def gemm_serving_sm90(
    operands: Operands, scales: gl.tuple, inputs: gl.tuple, sources: gl.tuple, eps: gl.tensor, grid: Grid,
    out: gl.tuple, EPILOGUE: gl.constexpr, FUNCTION: gl.constexpr, plan: gl.constexpr,
) -> None:  # fmt: skip
    multiply(_own_tile(grid, plan), operands, scales, inputs, sources, eps, grid, out, EPILOGUE, FUNCTION, plan)
