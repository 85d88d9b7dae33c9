"""Merges the parts of the tiles that lie in several shares, in the order of those shares.

Where a tile's parts are small, the last program to finish it does that. Otherwise a second kernel spreads the work.
"""

import triton
import triton.language as tl

from jaxattn.kernels.arrivals import expect, last_to_arrive
from jaxattn.kernels.attention.decode.plan import example_of, place_of, run_of, span_of, unpack
from jaxattn.kernels.attention.decode.records import Parts, Plan, Results, Share
from jaxattn.kernels.attention.decode.results import part_start
from jaxattn.kernels.attention.portable.rows import padded
from jaxattn.kernels.attention.softmax import finite, lse_terms, store_lse


@triton.jit
def _merge(
    tile: tl.tensor, shares: tl.tuple, lane: tl.tensor, first_row: tl.tensor, results: Results, plan: Plan,
    q_size: tl.tensor, spec: tl.constexpr, packing: tl.constexpr,
) -> None:  # fmt: skip
    ROWS: tl.constexpr = packing.merged_rows
    parts, run, (opener, stop) = results.parts, run_of(tile, plan, packing), shares
    rows = unpack(first_row + tl.arange(0, ROWS), lane, run, spec, packing)
    columns, real = tl.arange(0, padded(spec.value_dim))[None, :], rows.real[:, None]
    inside = real & (columns < spec.value_dim)
    peak, total = tl.full([ROWS, 1], float("-inf"), tl.float32), tl.zeros([ROWS, 1], tl.float32)
    acc = tl.zeros([ROWS, padded(spec.value_dim)], tl.float32)
    for first in tl.range(opener, stop, packing.merged_parts, num_stages=1):
        # One by one. As an axis, the parts would lie across warps, and each sum over them would take barriers.
        loaded, top = (), peak
        for i in tl.static_range(packing.merged_parts):
            part = part_start(first + i, first + i == opener, lane, packing) + rows.numbers[:, None]
            lse = tl.load(parts.lse[0] + part, real & (first + i < stop), float("-inf"), cache_modifier=".cg")
            rest = 0.0
            if spec.lse_terms == 2:
                rest = tl.load(parts.lse[1] + part, real & (first + i < stop), 0.0, cache_modifier=".cg")
            pointers = parts.out + part * spec.value_dim + columns
            loaded += ((lse, rest, tl.load(pointers, inside & (first + i < stop), 0.0, cache_modifier=".cg")),)
            top = tl.maximum(top, lse)
        decay = tl.exp(peak - finite(top))
        peak, total, acc = top, total * decay, acc * decay
        for i in tl.static_range(packing.merged_parts):
            weight = tl.exp(loaded[i][0] - finite(top) + loaded[i][1])
            total, acc = total + weight, acc + loaded[i][2] * weight
    out, target = results.out, place_of(rows, example_of(tile, plan), run, q_size, spec)[:, None]
    acc *= tl.where(total == 0, 0.0, 1 / total)
    tl.store(out + target * spec.value_dim + columns, acc.to(out.dtype.element_ty), inside)
    store_lse(results.lse, target, lse_terms(peak, total, total == 0, spec), real)


@triton.jit
def take_tickets(share: Share, parts: Parts, packing: tl.constexpr) -> tuple | None:
    """For a share's first and last tile. No other can have parts."""
    tickets = None
    if parts is not None and parts.counters is not None:
        last = share.stop_tile - 1
        first = tl.minimum(share.first_tile, last)
        tickets = (
            expect(parts.counters, first * packing.lanes + share.lane),
            expect(parts.counters, last * packing.lanes + share.lane),
        )
    return tickets


@triton.jit
def hand_over(
    tickets: tl.tuple, share: Share, results: Results, plan: Plan, q_size: tl.tensor, spec: tl.constexpr,
    tiling: tl.constexpr, packing: tl.constexpr,
) -> None:  # fmt: skip
    """Ends a share: merges the tiles that it is the last to finish, or leaves a note for the second kernel."""
    last = share.stop_tile - 1
    if tickets is not None:
        for tile in range(share.first_tile, share.stop_tile, tl.maximum(last - share.first_tile, 1)):
            span, ticket = span_of(tile, share, plan, tiling, packing), tickets[0]
            if tile == last:
                ticket = tickets[1]
            if not span.whole:
                if last_to_arrive(ticket, span.stop_share - span.first_share):
                    shares, index = (span.first_share, span.stop_share), tl.cast(tile, tl.int32)
                    for row in range(0, span.run.size * packing.heads, packing.merged_rows):
                        _merge(index, shares, share.lane, row, results, plan, q_size, spec, packing)
    elif results.parts is not None:
        span, note = span_of(last, share, plan, tiling, packing), results.parts.unfinished + 2 * share.number
        tl.store(note, tl.where((share.first_tile <= last) & span.opens & ~span.whole, last, -1), share.lane == 0)
        tl.store(note + 1, span.stop_share, share.lane == 0)


@triton.jit
def attention_decode_merge(
    parts: Parts, plan: Plan, q_size: tl.tensor, out: tl.tensor, lse: tl.tuple, spec: tl.constexpr,
    packing: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a band of the rows of one lane, of the tile that a share left unfinished."""
    BANDS: tl.constexpr = (packing.tokens * packing.heads + packing.merged_rows - 1) // packing.merged_rows
    share, lane = tl.program_id(0) // BANDS // packing.lanes, tl.program_id(0) // BANDS % packing.lanes
    if packing.by_tile:  # That is the first of the tile's own.
        share *= plan.shares
    tile, stop = tl.load(parts.unfinished + 2 * share), tl.load(parts.unfinished + 2 * share + 1)
    if tile >= 0:
        row = tl.program_id(0) % BANDS * packing.merged_rows
        _merge(tile, (share, stop), lane, row, Results(out, lse, parts), plan, q_size, spec, packing)
