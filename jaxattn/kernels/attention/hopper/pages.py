"""What the forward kernel does differently over pages: where a tile lies, which keys are missing, and its results."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jaxattn.kernels.attention.decode.cache import on_no_page
from jaxattn.kernels.attention.decode.plan import as_tile
from jaxattn.kernels.attention.decode.records import Caches, Run
from jaxattn.kernels.attention.decode.results import scaled
from jaxattn.kernels.attention.hopper.matrices import as_rows, store, tile_rows
from jaxattn.kernels.attention.portable.rows import head_start
from jaxattn.kernels.attention.records import Params
from jaxattn.kernels.attention.scores import Block
from jaxattn.kernels.attention.softmax import normalise, store_lse
from jaxattn.kernels.attention.tiles import Tile, Walk, banded, block_start, pairwise_start, part_of, reach
from jaxattn.kernels.batch import of_example
from jaxattn.kernels.mailbox import uniform


class Pages(NamedTuple):
    caches: Caches
    tiles: gl.tensor
    """`[tiles, 11]`: the fields of a `Run`, its example, and whether it may see a key that lies on no page."""
    visits: Any
    """With `mask_fn`, as in `Schedule`, for the tiles of each example. Otherwise None."""
    splits: Any
    """As in `Schedule`. A tile's parts follow one another, and so do an example's outputs."""


@gluon.jit
def _tile_and_part(params: Params, rank: gl.tensor) -> tuple:
    if params.pages.splits is None:
        return rank, 0
    else:
        return rank // params.pages.splits, rank % params.pages.splits


@gluon.jit
def listed(params: Params, rank: gl.tensor) -> tuple:
    """A row of `Pages.tiles`. What goes unused is not read."""
    x, row = (), params.pages.tiles + _tile_and_part(params, rank)[0] * 11
    for field in gl.static_range(11):
        x += (uniform(gl.load(row + field), PURE=True),)
    return Run(x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7], x[8]), x[9], x[10] != 0


@gluon.jit
def locate_run(place: gl.tuple, params: Params, tiling: gl.constexpr) -> tuple:
    """As `locate`. The tile's `head` is its first, and the walk's `slot` is its rank."""
    (run, example, holes), (index, part) = listed(params, place[1]), _tile_and_part(params, place[1])
    heads = gl.maximum(place[0], 0)
    tile = as_tile(run, example, heads * tiling.sharing, params)
    if params.pages.visits is None:
        begin, inside_begin, inside_end, end = reach(tile, tiling)
        stop, edges, blocks = banded(begin, inside_begin, gl.where(holes, inside_begin, inside_end), end)
    else:
        number = (index % of_example(params.pages.visits.rows, None, 1)).to(gl.int64)
        row = pairwise_start(params.pages.visits, example, heads) + number * params.pages.visits.columns
        stop, blocks = gl.load(row + 1), (row + 2,)
        edges = gl.where(holes, stop, gl.load(row))
    return part_of(tile, Walk(place[1], stop * 0, stop, edges, blocks), part, params.pages.splits, tiling)


@gluon.jit
def hide_holes(
    s: gl.tensor, params: Params, walk: Walk, step: gl.tensor, block: Block, tiling: gl.constexpr
) -> gl.tensor:
    """A warp looks up 32 keys at once. If each thread looked up all its own, the kernel would spill."""
    if params.pages is not None:
        run, example, holes = listed(params, walk.slot)
        if holes:
            lanes, start = (
                gl.arange(0, 32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])),
                block_start(walk, step, tiling),
            )
            for word in range(tiling.step // 32):
                missing = on_no_page(start + 32 * word + lanes, params.pages.caches, example, run, tiling.page_size)
                bits = gl.sum(missing.to(gl.int32) << lanes, 0) >> (block.keys & 31)
                s = gl.where((block.offsets >> 5 == word) & (bits & 1 != 0), float("-inf"), s)
    return s


@gluon.jit
def write_run(
    acc: gl.tuple, peak: gl.tensor, total: gl.tensor, tile: Tile, walk: Walk, results: gl.tuple, params: Params,
    spec: gl.constexpr, tiling: gl.constexpr,
) -> None:  # fmt: skip
    """In the decode kernel's layout."""
    (out, lse), (run, _example, holes), (heads, rows) = results, listed(params, walk.slot), tile_rows(tile, tiling)
    part = _tile_and_part(params, walk.slot)[1]
    slot = tile.example * of_example(params.pages.splits, None, 1) + part
    lost = rows < tile.start
    if holes:
        lost = on_no_page(rows, params.pages.caches, tile.example, run, tiling.page_size)
    asking, tokens = rows < tile.own_length, rows - tile.start
    terms, factor = normalise(peak, total, heads, part == 0, asking, lost, tile.example, params, spec)
    first = (slot.to(gl.int64) * params.q_size + run.token) * spec.q_heads
    store_lse([term + first for term in lse], tokens * spec.q_heads + heads, terms, tokens < run.size)
    head = head_start(out, slot, params.q_size, tile.head, spec.q_heads, spec.value_dim)
    acc = [scaled(x, as_rows(factor, x)) for x in acc]
    store(acc, head, run.token, run.token + run.size, spec.q_heads, spec.value_dim, tiling.sharing)
