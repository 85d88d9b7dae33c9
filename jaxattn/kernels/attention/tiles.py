"""Which tile a program owns, and which blocks it visits.

An *edge* block is partly hidden and needs a mask. A walk takes its edge blocks first, then the wholly visible ones.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from jaxattn.kernels.attention.records import Pairwise, Params, Schedule
from jaxattn.kernels.batch import of_example

LOG2E = tl.constexpr(1.4426950408889634)


class Tile(NamedTuple):
    """Own index `a` sees the other axis from `a + lower` to `a + upper`, within both lengths."""

    example: tl.tensor
    head: tl.tensor
    start: tl.tensor
    own_length: tl.tensor
    other_length: tl.tensor
    lower: tl.tensor
    upper: tl.tensor
    scale: tl.tensor
    gain: tl.tensor
    """From a folded score to an exponent of 2."""
    sequence: tl.tensor
    """Over pages, its number within the example."""


class Walk(NamedTuple):
    """Steps `first` to `stop`, of which those below `edges` need a mask."""

    slot: tl.tensor
    """The tile's example in the output: each part of a split walk has a whole batch of its own."""
    first: tl.tensor
    stop: tl.tensor
    edges: tl.tensor
    blocks: Sequence
    """What `block_start` needs."""


@triton.jit
def pairwise_start(x: Pairwise, example: tl.tensor, head: tl.tensor) -> tl.tensor:
    offset = of_example(x.examples, example, example).to(tl.int64)
    if x.heads is not None:
        offset = offset * x.heads + head
    if x.rows is not None:
        offset *= x.rows
    if x.columns is not None:
        offset *= x.columns
    return x.data + offset


@triton.jit
def tile_at(params: Params, example: tl.tensor, head: tl.tensor, start: tl.tensor, tiling: tl.constexpr) -> Tile:
    q_length = of_example(params.visibility.q_length, example, params.q_size)
    kv_length = of_example(params.visibility.kv_length, example, params.kv_size)
    lower = of_example(params.visibility.lower, example, -params.q_size)
    upper = of_example(params.visibility.upper, example, params.kv_size)
    scale = of_example(params.scores.scale, example, None)
    gain = of_example(params.scores.softcap, example, scale) * LOG2E
    if tiling.key_major:
        tile = Tile(example, head, start, kv_length, q_length, -upper, -lower, scale, gain, 0)
    else:
        tile = Tile(example, head, start, q_length, kv_length, lower, upper, scale, gain, 0)
    return tile


@triton.jit
def reach(tile: Tile, tiling: tl.constexpr) -> tuple:
    """Blocks `begin` to `end` hold all that the band and the lengths let a tile see; those inside need no mask."""
    last = tl.minimum(tile.start + tiling.own, tile.own_length) - 1
    low = tl.maximum(tile.start + tile.lower, 0)
    high = tl.minimum(last + tile.upper + 1, tile.other_length)
    seen = (last >= tile.start) & (high > low) & (tile.lower <= tile.upper)
    begin, end = tl.where(seen, low // tiling.step, 0), tl.where(seen, (high + tiling.step - 1) // tiling.step, 0)
    inside_begin = tl.minimum((tl.maximum(last + tile.lower, 0) + tiling.step - 1) // tiling.step, end)
    inside_end = tl.minimum(tile.start + tile.upper + 1, tile.other_length) // tiling.step
    if tiling.key_major:  # Queries past the length harm only their own rows; keys past it would reach dQ.
        inside_end = tl.where(tile.start + tiling.own > tile.own_length, 0, inside_end)
    return begin, inside_begin, tl.minimum(tl.maximum(inside_end, inside_begin), end), end


@triton.jit
def banded(begin: tl.tensor, inside_begin: tl.tensor, inside_end: tl.tensor, end: tl.tensor) -> tuple:
    """The `stop`, `edges` and `blocks` of a walk over a tile's `reach`."""
    edges, low_edges = end - begin - (inside_end - inside_begin), inside_begin - begin
    return end - begin, edges, (low_edges, begin, inside_end - low_edges, inside_begin - edges)


@triton.jit
def visits_of(visits: Pairwise, tile: Tile, tiling: tl.constexpr) -> tl.tensor:
    row = pairwise_start(visits, tile.example, tile.head)
    return row + (tile.start // tiling.own).to(tl.int64) * visits.columns


@triton.jit
def deal(index: tl.tensor, schedule: Schedule, PAIRED: tl.constexpr = False) -> tuple:
    """Where tile number `index` lies: which head of which example, as one number, and its rank there by weight."""
    # Counted from the end, so that the group that is short of heads comes first and the last is well balanced.
    to_go = (schedule.total - 1 - index).to(tl.uint32)
    tiles, group = schedule.tiles.to(tl.uint32), schedule.group.to(tl.uint32)
    if PAIRED:  # Only the lighter half is dealt.
        tiles = (tiles + 1) // 2
    first_head = to_go // (group * tiles) * group
    width = tl.minimum(group, schedule.heads.to(tl.uint32) - first_head)
    within = to_go - first_head * tiles
    return (first_head + within % width).to(tl.int32), (within // width).to(tl.int32)


@triton.jit
def locate(place: tl.tuple, params: Params, schedule: Schedule, spec: tl.constexpr, tiling: tl.constexpr) -> tuple:
    """The `Tile` and `Walk` at a place from `deal`."""
    HEADS: tl.constexpr = spec.q_heads // tiling.sharing
    sequence, rank = tl.maximum(place[0], 0), place[1]
    slot, head = sequence // HEADS, sequence % HEADS
    # Under a causal mask the last queries and the first keys have the most work.
    if tiling.key_major:
        rank = schedule.tiles - 1 - rank
    example = slot
    if schedule.splits is not None:
        example = slot % schedule.examples
    if tiling.paired and schedule.visits is not None:
        ranks = pairwise_start(schedule.visits, example, head) + schedule.visits.columns - 1
        rank = tl.load(ranks + place[1].to(tl.int64) * schedule.visits.columns)
    tile = tile_at(params, example, head, rank * tiling.own, tiling)

    if schedule.visits is None:
        stop, edges, blocks = banded(*reach(tile, tiling))
    else:
        row = visits_of(schedule.visits, tile, tiling)
        edges, stop = tl.load(row), tl.load(row + 1)
        blocks = (row + 2,)
    part = 0 if schedule.splits is None else slot // schedule.examples
    return part_of(tile, Walk(slot, stop * 0, stop, edges, blocks), part, schedule.splits, tiling)


@triton.jit
def part_of(tile: Tile, whole: Walk, part: tl.tensor, splits: tl.tensor, tiling: tl.constexpr) -> tuple:
    """The `Tile` and `Walk` of one of so many `splits` of a walk; or of all of it, if that is None."""
    slot, first, stop, edges, blocks = whole
    if splits is not None:
        share = (stop + splits - 1) // splits
        first = tl.minimum(part * share, stop)
        stop = tl.minimum(first + share, stop)
    if tiling.never_empty:
        empty = first >= stop
        first, stop, edges = tl.where(empty, 0, first), tl.where(empty, 1, stop), tl.where(empty, 1, edges)
        tile = Tile(*(tile[:4] + (tl.where(empty, 0, tile.other_length),) + tile[5:]))
    return tile, Walk(slot, first, stop, edges, blocks)


@triton.jit
def block_start(walk: Walk, step: tl.tensor, tiling: tl.constexpr) -> tl.tensor:
    """The first row of the block that a walk visits at `step`."""
    if len(walk.blocks) == 1:
        block = tl.load(walk.blocks[0] + step)
    else:
        low_edges, low, high, inside = walk.blocks
        block = step + tl.where(step < low_edges, low, tl.where(step < walk.edges, high, inside))
    return block * tiling.step


@triton.jit
def steps(walk: Walk, EDGE: tl.constexpr) -> tuple:
    """The range of a walk's steps that need a mask, or of those that do not."""
    middle = tl.minimum(tl.maximum(walk.edges, walk.first), walk.stop)
    if EDGE:
        span = (walk.first, middle)
    else:
        span = (middle, walk.stop)
    return span
