"""Finds a program's steps in the plan, and its rows in q."""

import triton
import triton.language as tl

from jaxattn.kernels.attention.decode.records import Plan, Run

_SEARCHED = tl.constexpr(512)


@triton.jit
def share_size(plan: Plan) -> tuple:
    """The steps of one share, and of all."""
    total = tl.load(plan.ends + plan.tiles - 1)
    return tl.maximum(tl.cdiv(total, plan.shares), plan.least), total


@triton.jit
def tiles_between(start: tl.tensor, stop: tl.tensor, plan: Plan) -> tuple:
    """The range of tiles that have any of these steps. A bisection would wait for memory at each turn."""
    # Summed inside the loop: after one sum at its end, Triton forgets that later pointers are aligned.
    before, within = 0, 1
    for first in range(0, plan.tiles, _SEARCHED):
        tiles = first + tl.arange(0, _SEARCHED)
        ends = tl.load(plan.ends + tiles, tiles < plan.tiles, 0x7FFFFFFF)
        before, within = before + tl.sum((ends <= start).to(tl.int32)), within + tl.sum((ends < stop).to(tl.int32))
    return before, within


@triton.jit
def run_of(tile: tl.tensor, plan: Plan) -> Run:
    x = ()
    for field in tl.static_range(9):
        x += (tl.load(plan.runs + field * plan.tiles + tile),)
    return Run(x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7], x[8])


@triton.jit
def unpack(rows: tl.tensor, lane: tl.tensor, run: Run, spec: tl.constexpr, packing: tl.constexpr) -> tuple:
    """The rows' tokens, counted from the tile's first; their query heads; and which of them exist."""
    GROUP: tl.constexpr = spec.q_heads // spec.kv_heads
    EACH: tl.constexpr = packing.lanes // spec.kv_heads
    tokens, member = rows // packing.heads, lane % EACH * packing.heads + rows % packing.heads
    real = (tokens < run.size) & (member < GROUP)
    return tl.where(real, tokens, 0), lane // EACH * GROUP + tl.where(real, member, 0), real


@triton.jit
def place_of(
    example: tl.tensor, tokens: tl.tensor, heads: tl.tensor, q_size: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """In an array `[examples, q_size, q_heads]`."""
    return (example.to(tl.int64) * q_size + tokens) * spec.q_heads + heads
