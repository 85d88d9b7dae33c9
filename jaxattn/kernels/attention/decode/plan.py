"""Finds a program's steps in the plan, and its rows in q."""

import triton
import triton.language as tl

from jaxattn.kernels.attention.decode.records import Plan, Rows, Run, Share, Span
from jaxattn.kernels.attention.records import Params, Tensor
from jaxattn.kernels.attention.scores import Block
from jaxattn.kernels.attention.tiles import LOG2E, Tile
from jaxattn.kernels.batch import of_example

SEARCHED = tl.constexpr(512)
"""The tiles that a program looks through at once. A bisection would wait for memory at each turn."""


@triton.jit
def share_size(plan: Plan) -> tuple:
    """The steps of one share, and of all."""
    total = tl.load(plan.table + plan.tiles - 1)
    return tl.maximum(tl.cdiv(total, plan.shares), plan.least), total


@triton.jit
def share_of(program: tl.tensor, searched: tl.tensor, plan: Plan, spec: tl.constexpr, packing: tl.constexpr) -> Share:
    """`searched` counts up to `SEARCHED`."""
    number, lane = program // packing.lanes, program % packing.lanes
    size, total = share_size(plan)
    start, stop = number * size, tl.minimum(number * size + size, total)
    # Summed inside the loop: after one sum at its end, Triton forgets that later pointers are aligned.
    before, within = 0, 1
    for first in range(0, plan.tiles, SEARCHED):
        tiles = first + searched
        ends = tl.load(plan.table + tiles, tiles < plan.tiles, 0x7FFFFFFF)
        before, within = before + tl.sum((ends <= start).to(tl.int32)), within + tl.sum((ends < stop).to(tl.int32))
    return Share(number, lane, lane // (packing.lanes // spec.kv_heads), start, stop, before, within)


@triton.jit
def run_of(tile: tl.tensor, plan: Plan) -> Run:
    x = ()
    for field in tl.static_range(1, 10):
        x += (tl.load(plan.table + field * plan.tiles + tile),)
    return Run(x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7], x[8])


@triton.jit
def span_of(tile: tl.tensor, share: Share, plan: Plan, tiling: tl.constexpr) -> Span:
    run, example = run_of(tile, plan), tl.cast(tile, tl.int32) // plan.tiles_each
    begin, end = tl.load(plan.table + tile - 1, tile > 0, 0), tl.load(plan.table + tile)
    first, stop = tl.maximum(share.start, begin), tl.minimum(share.stop, end)
    shift = run.first_key // tiling.step - begin
    return Span(example, run, first + shift, stop + shift, first == begin, (first == begin) & (stop == end))


@triton.jit
def as_tile(span: Span, share: Share, params: Params) -> Tile:
    """What scores and masks need to know."""
    run, scale = span.run, of_example(params.scores.scale, span.example, None)
    gain = of_example(params.scores.softcap, span.example, scale) * LOG2E
    return Tile(span.example, share.kv_head, run.query, run.q_stop, run.stop_key, run.lower, run.upper, scale, gain)


@triton.jit
def at_edge(start: tl.tensor, run: Run, params: Params, tiling: tl.constexpr) -> tl.tensor:
    """Whether some query of the tile may not see all of this block."""
    edge = True
    MASKED: tl.constexpr = params.visibility.mask is not None or params.visibility.mask_fn is not None
    if not MASKED and params.visibility.q_segments is None and params.visibility.first_key is None:
        stop = tl.minimum(run.query + run.upper + 1, run.stop_key)
        edge = (start < run.q_stop - 1 + run.lower) | (start + tiling.step > stop)
    return edge


@triton.jit
def unpack(numbers: tl.tensor, lane: tl.tensor, run: Run, spec: tl.constexpr, packing: tl.constexpr) -> Rows:
    GROUP: tl.constexpr = spec.q_heads // spec.kv_heads
    EACH: tl.constexpr = packing.lanes // spec.kv_heads
    tokens, member = numbers // packing.heads, lane % EACH * packing.heads + numbers % packing.heads
    real = (tokens < run.size) & (member < GROUP)
    tokens, heads = tl.where(real, tokens, 0), lane // EACH * GROUP + tl.where(real, member, 0)
    return Rows(numbers, tokens, heads, real, real & (run.query + tokens < run.q_stop))


@triton.jit
def block_at(start: tl.tensor, columns: tl.tensor, rows: Rows, run: Run) -> Block:
    """`columns` counts from 0."""
    queries, keys = run.query + rows.tokens, start + columns
    return Block(rows.heads[:, None], queries[:, None], keys[None, :], start, columns[None, :])


@triton.jit
def place_of(rows: Rows, example: tl.tensor, run: Run, q_size: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """In an array `[examples, q_size, q_heads]`."""
    return (example.to(tl.int64) * q_size + (run.token + rows.tokens)) * spec.q_heads + rows.heads


@triton.jit
def query_starts(q: Tensor, rows: Rows, span: Span, params: Params, spec: tl.constexpr) -> tl.tensor:
    """A column of pointers."""
    example = of_example(q.examples, span.example, span.example)
    return q.data + place_of(rows, example, span.run, params.q_size, spec)[:, None] * spec.head_dim
