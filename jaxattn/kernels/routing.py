"""Sends tokens to their experts, and adds up what comes back. A *slot* is one of a token's choices of an expert."""

from typing import NamedTuple

import triton
import triton.language as tl


class Routing(NamedTuple):
    """Each slot whose expert exists has a *row*. Rows are in the order of their experts, and then of their slots."""

    sizes: tl.tensor
    """Each expert's number of rows."""
    tokens: tl.tensor
    weights: tl.tensor
    """Of each row. Past the last expert's they hold anything."""
    rows: tl.tensor
    """Of each slot, or -1."""


class Slots(NamedTuple):
    experts: tl.tensor
    count: int
    span: int
    """A program takes so many."""
    limit: int
    """The number of experts."""


@triton.jit
def _chosen(slots: Slots, numbers: tl.tensor) -> tuple:
    """The experts of some slots, with 0 for one that does not exist, and which do."""
    experts = tl.load(slots.experts + numbers, numbers < slots.count, -1)
    known = (experts >= 0) & (experts < slots.limit)
    return tl.where(known, experts, 0), known


@triton.jit
def count_slots(slots: Slots, counts: tl.tensor, BINS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """`counts` has a row for each program."""
    own = tl.zeros([BINS], tl.int32)
    for first in range(0, slots.span, BLOCK):
        experts, known = _chosen(slots, tl.program_id(0) * slots.span + first + tl.arange(0, BLOCK))
        own += tl.histogram(experts, BINS, known)
    tl.store(counts + tl.program_id(0) * BINS + tl.arange(0, BINS), own)


@triton.jit
def route(
    slots: Slots, weights: tl.tensor, counts: tl.tensor, routing: Routing, TOP: tl.constexpr, BINS: tl.constexpr,
    BLOCK: tl.constexpr, COUNTS: tl.constexpr,
) -> None:  # fmt: skip
    """A counting sort. It reads `COUNTS` rows of `counts` at a time, or without those counts up to so many slots."""
    bins, places = tl.arange(0, BINS), tl.arange(0, BLOCK)
    sizes, earlier = tl.zeros([BINS], tl.int32), tl.zeros([BINS], tl.int32)
    if counts is None:
        every, exist = _chosen(slots, tl.arange(0, COUNTS))
        sizes = tl.histogram(every, BINS, exist)
        earlier = tl.histogram(every, BINS, exist & (tl.arange(0, COUNTS) < tl.program_id(0) * slots.span))
    else:
        for first in range(0, tl.num_programs(0), COUNTS):
            programs = first + tl.arange(0, COUNTS)[:, None]
            theirs = tl.load(counts + programs * BINS + bins[None, :], programs < tl.num_programs(0), 0)
            sizes += tl.sum(theirs, 0)
            earlier += tl.sum(tl.where(programs < tl.program_id(0), theirs, 0), 0)
    tl.store(routing.sizes + bins, sizes, (bins < slots.limit) & (tl.program_id(0) == 0))
    free = tl.cumsum(sizes, 0) - sizes + earlier
    for first in range(0, slots.span, BLOCK):
        start = tl.program_id(0) * slots.span + first
        numbers = start + places
        experts, known = _chosen(slots, numbers)
        rows = tl.gather(free, experts, 0)
        for place in tl.range(0, tl.minimum(BLOCK, slots.count - start), loop_unroll_factor=16):
            rows += ((tl.load(slots.experts + start + place) == experts) & (place < places)).to(tl.int32)
        tl.store(routing.tokens + rows, numbers // TOP, known)
        tl.store(routing.weights + rows, tl.load(weights + numbers, known), known)
        tl.store(routing.rows + numbers, tl.where(known, rows, -1), numbers < slots.count)
        free += tl.histogram(experts, BINS, known)


@triton.jit
def combine(
    results: tl.tensor, rows: tl.tensor, weights: tl.tensor, experts: tl.tensor, tokens: tl.tensor, width: tl.tensor,
    out: tl.tensor, TOP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Each token adds up the `results` at its slots' `rows`, in fp32 and in their order. `weights` may be None.

    With a number of `experts`, `rows` holds those that were chosen, and each has a row of `results` for every token.
    """
    across = tl.cdiv(width, COLUMNS)
    token = (tl.program_id(0) // across * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for choice in tl.static_range(TOP):
        row = tl.load(rows + token * TOP + choice, token < tokens, -1)
        if experts is not None:
            row = tl.where((row >= 0) & (row < experts), row * tokens + token, -1)
        term = tl.load(results + row.to(tl.int64) * width + columns, (row >= 0) & (columns < width), 0.0).to(tl.float32)
        if weights is not None:
            term *= tl.where(row >= 0, tl.load(weights + token * TOP + choice, token < tokens), 0.0)
        total += term
    pointers = out + token.to(tl.int64) * width + columns
    tl.store(pointers, total.to(out.dtype.element_ty), (token < tokens) & (columns < width))
