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


@triton.jit
def route(
    experts: tl.tensor, weights: tl.tensor, slots: tl.tensor, routing: Routing, TOP: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """A counting sort, with a program for each expert. None waits for another, since each reads every slot."""
    expert, before = tl.program_id(0), tl.zeros([BLOCK], tl.int32)
    for first in range(0, slots, BLOCK):
        numbers = first + tl.arange(0, BLOCK)
        chosen = tl.load(experts + numbers, numbers < slots, -1)
        before += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
    start, size = tl.sum(before), tl.cast(0, tl.int32)
    for first in range(0, slots, BLOCK):
        numbers = first + tl.arange(0, BLOCK)
        chosen = tl.load(experts + numbers, numbers < slots, -1)
        own = chosen == expert
        rows = start + size - 1 + tl.cumsum(own.to(tl.int32), 0)
        tl.store(routing.tokens + rows, numbers // TOP, own)
        tl.store(routing.weights + rows, tl.load(weights + numbers, numbers < slots), own)
        stray = (expert == 0) & (numbers < slots) & ((chosen < 0) | (chosen >= tl.num_programs(0)))
        tl.store(routing.rows + numbers, tl.where(own, rows, -1), own | stray)
        size += tl.sum(own.to(tl.int32))
    tl.store(routing.sizes + expert, size)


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
