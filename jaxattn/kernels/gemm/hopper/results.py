"""From a band's sums to memory: the epilogue, a piece at a time, with its tiles coming in and its results going out."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from jaxattn.kernels.casts import SCALE_BLOCK, magnitude, store_scale
from jaxattn.kernels.gemm.epilogue import Block, cut, fetched, store, with_tiles
from jaxattn.kernels.gemm.hopper.records import ROWS, Feed, coordinates, first_column, first_row, numbers
from jaxattn.kernels.gemm.scheduler import Grid, Tile
from jaxattn.kernels.hopper import pinned, product_layout, shared_layout
from jaxattn.kernels.pipeline import await_full, release, stage

_NEVER_LOOPS = gl.constexpr("{ .reg .pred p; never: setp.lt.s32 p, $0, 0; @p nanosleep.u32 0; @p bra.uni never; }")
"""ptxas moves nothing across a loop. It would start on the next piece early, and spill."""


class Outlet(NamedTuple):
    """What one warpgroup's epilogue reads and writes."""

    inputs: gl.tuple
    sources: gl.tuple
    feed: Feed
    """With this warpgroup's buffer alone."""
    out: gl.tuple
    staging: gl.tuple
    """One buffer, if any output is staged."""
    scales: gl.tuple = ()
    """Of the first outputs, if they are FP8: e8m0, `[slabs, m, columns / 128]`."""


@gluon.jit
def _block(tile: Tile, row: gl.tensor, column: gl.tensor, like: gl.tensor, grid: Grid, plan: gl.constexpr) -> Block:
    row_stop = gl.minimum(tile.row_stop, tile.row + plan.block_m)  # A tile may be shorter than a product.
    return Block(tile.example, numbers(row, like, 0), numbers(column, like, 1), row_stop, grid.n, ())


@gluon.jit
def _received(feed: Feed, n: gl.tensor, like: gl.tensor, COUNT: gl.constexpr) -> tuple:
    tiles = ()
    for i in gl.static_range(COUNT):
        await_full(feed.ring, n + i)
        tiles += (stage(feed.buffers[0], n + i).load(like.type.layout).to(gl.float32),)
    fence_async_shared()  # Or the copy engine might overtake those reads.
    for i in gl.static_range(COUNT):
        release(feed.ring, n + i)
    return tiles


@gluon.jit
def _store_staged(
    x: gl.tensor, out: tma.tensor_descriptor, staging: gl.shared_memory_descriptor, place: gl.tuple, stored: gl.tensor
) -> gl.tensor:
    if out.dtype != staging.dtype:  # Its rows have as many bytes.
        WIDTH: gl.constexpr = out.block_shape[-1]
        staging = staging.reinterpret(out.dtype, [2, ROWS, WIDTH], shared_layout(WIDTH))
    chunks = cut(x.to(staging.dtype), staging.shape[2])
    for i in gl.static_range(len(chunks)):
        buffer = stage(staging, stored + i)
        tma.store_wait(staging.shape[0] - 1)
        buffer.store(chunks[i])
        fence_async_shared()
        tma.async_store(out, place[:-1] + (place[-1] + i * staging.shape[2],), buffer)
    return stored + len(chunks)


@gluon.jit
def _store(
    results: gl.tuple, FIRST: gl.constexpr, STOP: gl.constexpr, outlet: Outlet, block: Block, place: gl.tuple,
    stored: gl.tensor, grid: Grid, plan: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Those from `FIRST` to `STOP`. The descriptor of a joined output has its halves for slabs."""
    JOINED: gl.constexpr = len(results) - len(outlet.out)
    for i in gl.static_range(FIRST, STOP):
        if plan.staged == 0 or i - JOINED >= plan.staged:
            store(outlet.out, results, i, block, place[0], grid.m)
        else:
            out = outlet.out[0 if JOINED and i < 2 else i - JOINED]
            at = coordinates(out, i if JOINED and i < 2 else place[0], place[1], block.row_stop, place[2])
            stored = _store_staged(results[i], out, outlet.staging[0], at, stored)
    return stored


@gluon.jit
def _store_narrowed(
    left: gl.tuple, right: gl.tuple, COUNT: gl.constexpr, outlet: Outlet, block: Block, place: gl.tuple,
    stored: gl.tensor, grid: Grid, plan: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Two pieces share a scale in each row. `place` is that of the left one, and `COUNT` the number of all results."""
    JOINED: gl.constexpr = COUNT - len(outlet.out)
    for i in gl.static_range(len(left)):
        gl.inline_asm(_NEVER_LOOPS, "r,~{memory}", [stored])
        x = gl.join(left[i], right[i]).permute(0, 2, 1).reshape([ROWS, SCALE_BLOCK])
        x = gl.convert_layout(x, product_layout(SCALE_BLOCK, 8), assert_trivial=True).to(gl.float32)
        rows, blocks = numbers(0, x, 0), grid.n // SCALE_BLOCK
        first = ((place[0].to(gl.int64) * grid.m + place[1]) * (1 + JOINED) + i * JOINED) * blocks
        pointers = outlet.scales[0 if JOINED else i] + (first + place[2] // SCALE_BLOCK) + rows * (1 + JOINED) * blocks
        inside = rows < gl.where(place[2] < grid.n, block.row_stop - place[1], 0)
        x *= store_scale(pointers, gl.max(magnitude(x), 1), inside, plan.narrow_format)[:, None]
        stored = _store((x,) * COUNT, i, i + 1, outlet, block, place, stored, grid, plan)
    return stored


@gluon.jit
def finish_band(
    sums: gl.tuple, tile: Tile, BAND: gl.constexpr, outlet: Outlet, fed: gl.tensor, stored: gl.tensor, grid: Grid,
    EPILOGUE: gl.constexpr, FUNCTION: gl.constexpr, plan: gl.constexpr,
) -> tuple:  # fmt: skip
    """`fed` counts the items of the feed and `stored` the staged chunks. Returns both, moved on."""
    for part in gl.static_range(len(plan.widths)):
        pieces = [cut(x, plan.piece) for x in sums[part :: len(plan.widths)]]
        for piece in gl.static_range(len(pieces[0])):
            row, column = first_row(tile, BAND, plan), first_column(tile, grid, part, plan) + piece * plan.piece
            block = _block(tile, row, column, pieces[0][piece], grid, plan)
            if len(outlet.feed.buffers) == 0:
                block = fetched(block, outlet.sources, 0)  # Each source is one matrix.
            else:
                block = with_tiles(block, _received(outlet.feed, fed, pieces[0][piece], len(outlet.sources)))
                fed += len(outlet.sources)
            if plan.narrowed and part + piece > 0:
                gl.inline_asm(_NEVER_LOOPS, "r,~{memory}", [stored])
            results = EPILOGUE([half[piece] for half in pieces], block, outlet.inputs, FUNCTION)
            narrow = results[: plan.narrowed and plan.narrowed + len(results) - len(outlet.out)]
            narrow = [pinned(x.to(gl.bfloat16)) for x in narrow]
            if piece % 2 == 0:
                left = narrow
            else:
                place = (tile.slab, row, column - plan.piece)
                stored = _store_narrowed(left, narrow, len(results), outlet, block, place, stored, grid, plan)
            place = (tile.slab, row, column)
            stored = _store(results, len(narrow), len(results), outlet, block, place, stored, grid, plan)
    return fed, stored
