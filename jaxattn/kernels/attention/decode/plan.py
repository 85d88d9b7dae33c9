"""Finds a program's steps in the plan, and its rows in q."""

import triton
import triton.language as tl

from jaxattn.kernels.attention.decode.records import Plan, Rows, Run, Share, Span
from jaxattn.kernels.attention.description import FAR
from jaxattn.kernels.attention.records import Params, Tensor
from jaxattn.kernels.attention.scores import Block
from jaxattn.kernels.attention.tiles import LOG2E, Tile
from jaxattn.kernels.batch import of_example

_FAR = tl.constexpr(FAR)


@triton.jit
def divide(x: tl.tensor, divisor: tl.tensor) -> tuple:
    """`divmod` without signs, which saves instructions that a short call would wait for."""
    quotient = (tl.cast(x, tl.uint32) // divisor.to(tl.uint32)).to(tl.int32)
    return quotient, x - quotient * divisor


@triton.jit
def _whereabouts(tile: tl.tensor, plan: Plan) -> tuple:
    """A tile's example, its run's number there and among all, and its own number within that run."""
    run, rank = (tile, 0) if plan.each is None else divide(tile, plan.each)
    example, sequence = (run * 0, run) if plan.count is None else divide(run, plan.count)
    return example, sequence, run, rank


@triton.jit
def run_of(tile: tl.tensor, plan: Plan, packing: tl.constexpr) -> Run:
    """A tile's queries, and no more keys than they see, as `runs.cut` gives them. `tile` may be a vector."""
    _example, sequence, n, rank = _whereabouts(tile, plan)
    runs, skipped = plan.runs, rank * packing.tokens
    sequence, size = of_example(runs.sequence, n, sequence), of_example(runs.size, n, None)
    token = of_example(runs.token, n, sequence * size)
    if plan.lengths is None:
        query, q_stop = of_example(runs.query, n, None), of_example(runs.q_stop, n, None)
        stop = of_example(runs.stop_key, n, None)
    else:
        q_stop = tl.minimum(tl.maximum(of_example(plan.lengths.keys, n, None), 0), _FAR)
        query = q_stop - tl.minimum(tl.maximum(of_example(plan.lengths.queries, n, size), 0), _FAR)
        stop = tl.minimum(q_stop, plan.lengths.capacity)
    lower, upper = of_example(runs.lower, n, None), of_example(runs.upper, n, None)

    size, query = tl.minimum(tl.maximum(size - skipped, 0), packing.tokens), query + skipped
    q_stop = tl.minimum(q_stop, query + size)
    first, stop = tl.maximum(of_example(runs.first_key, n, None), query + lower), tl.minimum(stop, q_stop + upper)
    seen = (query < q_stop) & (first < stop)
    first, stop = tl.where(seen, first, 0), tl.where(seen, stop, 0)
    return Run(sequence, token + skipped, size, query, q_stop, lower, upper, first, stop)


@triton.jit
def example_of(tile: tl.tensor, plan: Plan) -> tl.tensor:
    return _whereabouts(tile, plan)[0]


@triton.jit
def _steps(run: Run, tiling: tl.constexpr) -> tl.tensor:
    """A tile that sees nothing takes one step too, so that some program writes its zeros."""
    return tl.maximum(tl.cdiv(run.stop_key, tiling.step) - run.first_key // tiling.step, 1)


@triton.jit
def _steps_of_each(tiles: tl.tensor, plan: Plan, tiling: tl.constexpr, packing: tl.constexpr) -> tl.tensor:
    return tl.where(tiles < plan.tiles, _steps(run_of(tl.minimum(tiles, plan.tiles - 1), plan, packing), tiling), 0)


@triton.jit
def share_of(
    program: tl.tensor, searched: tl.tensor, plan: Plan, spec: tl.constexpr, tiling: tl.constexpr, packing: tl.constexpr
) -> Share:
    """`searched` counts up to `packing.searched`."""
    number, lane = program // packing.lanes, program % packing.lanes
    if packing.by_tile:
        tile, rank = divide(number, plan.shares)
        steps = _steps(run_of(tile, plan, packing), tiling)
        size = tl.maximum(divide(steps + plan.shares - 1, plan.shares)[0], plan.least)
        start = rank * size
        first_tile, stop_tile, stop = tile + (start >= steps).to(tl.int32), tile + 1, tl.minimum(start + size, steps)
    else:
        # Summed inside the loops: after one sum at their end, Triton forgets that later pointers are aligned.
        total = 0
        for first in range(0, plan.tiles, packing.searched):
            total += tl.sum(_steps_of_each(first + searched, plan, tiling, packing))
        size = tl.maximum(tl.cdiv(total, plan.shares), plan.least)
        low, high = number * size, tl.minimum(number * size + size, total)
        first_tile, stop_tile, start, stop, passed = 0, 1, low, high, 0
        for first in range(0, plan.tiles, packing.searched):
            each = _steps_of_each(first + searched, plan, tiling, packing)
            ends = passed + tl.cumsum(each, 0)
            before, within = tl.where(ends <= low, each, 0), tl.where(ends < high, each, 0)
            first_tile, stop_tile = (
                first_tile + tl.sum(tl.minimum(before, 1)),
                stop_tile + tl.sum(tl.minimum(within, 1)),
            )
            start, stop, passed = start - tl.sum(before), stop - tl.sum(within), passed + tl.sum(each)
    return Share(number, lane, lane // (packing.lanes // spec.kv_heads), size, first_tile, stop_tile, start, stop)


@triton.jit
def span_of(tile: tl.tensor, share: Share, plan: Plan, tiling: tl.constexpr, packing: tl.constexpr) -> Span:
    tile = share.stop_tile - 1 if packing.by_tile else tl.cast(tile, tl.int32)  # The compiler then sees a repetition.
    run = run_of(tile, plan, packing)
    steps, block = _steps(run, tiling), run.first_key // tiling.step
    start, stop = (
        tl.where(tile == share.first_tile, share.start, 0),
        tl.where(tile == share.stop_tile - 1, share.stop, steps),
    )
    first_share = share.number - tl.cdiv(start, share.size)
    stop_share = share.number + 1 + tl.cdiv(steps - stop, share.size)
    whole = stop - start == steps
    return Span(example_of(tile, plan), run, block + start, block + stop, start == 0, whole, first_share, stop_share)


@triton.jit
def as_tile(run: Run, example: tl.tensor, head: tl.tensor, params: Params) -> Tile:
    """What scores and masks need to know."""
    scale = of_example(params.scores.scale, example, None)
    gain = of_example(params.scores.softcap, example, scale) * LOG2E
    return Tile(example, head, run.query, run.q_stop, run.stop_key, run.lower, run.upper, scale, gain, run.sequence)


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
