"""Deals tiles to a persistent program. Its first is the one with its own number.

One role draws each later tile. It tells the others where every tile lies, which keeps the divisions off their critical
path.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jaxattn.kernels.attention.records import Schedule
from jaxattn.kernels.attention.tiles import deal
from jaxattn.kernels.pipeline import Ring, await_free, await_full, make_ring, publish, release, stage


class Feed(NamedTuple):
    counter: gl.tensor
    """Counts the tiles drawn by all programs; or None, if each takes a fixed share."""
    ring: Ring
    places: gl.shared_memory_descriptor


@gluon.jit
def make_feed(counter: gl.tensor, READER_WARPS: gl.constexpr, DEALER_WARPS: gl.constexpr = 1) -> Feed:
    places = gl.allocate_shared_memory(gl.int32, [2, 2], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Feed(counter, make_ring(2, DEALER_WARPS, READER_WARPS), places)


@gluon.jit
def _layout() -> gl.constexpr:
    """Each thread holds both numbers."""
    return gl.BlockedLayout([2], [32], [gl.num_warps()], [0])


@gluon.jit
def uniform(x: gl.tensor, PURE: gl.constexpr = False) -> gl.tensor:
    """Tells ptxas that a warp's threads agree, so that all that follows from `x` can stay in uniform registers."""
    return gl.inline_asm("redux.sync.max.s32 $0, $1, -1;", "=r,r", [x], gl.int32, PURE)


@gluon.jit
def draw(feed: Feed, schedule: Schedule, done: gl.tensor) -> tuple:
    """The place of the tile that follows `done` others. After the last, its first number is -1."""
    programs = gl.num_programs(0)
    if feed.counter is None:  # There and back again, which evens out tiles that are sorted by weight.
        index = done * programs + gl.where(done & 1 == 0, gl.program_id(0), programs - 1 - gl.program_id(0))
    else:
        index = programs + uniform(gl.atomic_add(feed.counter, 1, sem="relaxed"))
    sequence, rank = deal(gl.minimum(index, schedule.total - 1), schedule)
    sequence = gl.where(index < schedule.total, sequence, -1)
    return sequence, rank


@gluon.jit
def announce(feed: Feed, done: gl.tensor, place: gl.tuple) -> None:
    await_free(feed.ring, done)
    stage(feed.places, done).store(gl.where(gl.arange(0, 2, _layout()) == 0, place[0], place[1]))
    publish(feed.ring, done)


@gluon.jit
def follow(feed: Feed, done: gl.tensor) -> tuple:
    """What was announced."""
    await_full(feed.ring, done)
    both, which = stage(feed.places, done).load(_layout()), gl.arange(0, 2, _layout())
    place = uniform(gl.sum(gl.where(which == 0, both, 0), 0)), uniform(gl.sum(gl.where(which == 1, both, 0), 0))
    release(feed.ring, done)
    return place
