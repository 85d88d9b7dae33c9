"""Deals tiles to a persistent program. Its first is the one with its own number.

One role draws each later tile. It tells the others where every tile lies, which keeps the divisions off their critical
path.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jaxattn.kernels.attention.records import Schedule
from jaxattn.kernels.attention.tiles import deal
from jaxattn.kernels.mailbox import Mailbox, make_mailbox, receive, send, uniform


class Feed(NamedTuple):
    counter: gl.tensor
    """Counts the tiles drawn by all programs; or None, if each takes a fixed share."""
    mailbox: Mailbox


@gluon.jit
def make_feed(counter: gl.tensor, READER_WARPS: gl.constexpr, DEALER_WARPS: gl.constexpr = 1) -> Feed:
    return Feed(counter, make_mailbox(2, DEALER_WARPS, READER_WARPS))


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
    send(feed.mailbox, done, place)


@gluon.jit
def follow(feed: Feed, done: gl.tensor) -> tuple:
    """What was announced."""
    return receive(feed.mailbox, done, 2)


@gluon.jit
def next_place(feed: Feed, schedule: Schedule, done: gl.tensor, DEALER: gl.constexpr) -> tuple:
    if DEALER:
        place = draw(feed, schedule, done)
        announce(feed, done, place)
    else:
        place = follow(feed, done)
    return place
