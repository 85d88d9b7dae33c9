"""Turns a span's sums into results, and finds their place."""

import triton
import triton.language as tl

from jaxattn.kernels.attention.decode.cache import on_no_page
from jaxattn.kernels.attention.decode.plan import place_of
from jaxattn.kernels.attention.decode.records import Caches, Results, Rows, Share, Span
from jaxattn.kernels.attention.records import Params
from jaxattn.kernels.attention.softmax import normalise, past_the_keys, store_lse


@triton.jit
def conclude_span(
    peak: tl.tensor, weight: tl.tensor, rows: Rows, span: Span, caches: Caches, params: Params, spec: tl.constexpr,
    packing: tl.constexpr,
) -> tuple:  # fmt: skip
    """The terms of the rows' lse, and the factor for their sums of values."""
    queries = span.run.query + rows.tokens
    if caches.table is not None and params.visibility.upper is not None:  # Causal, so a query is one of the keys.
        lost = on_no_page(queries, caches, span.example, span.run, packing.page_size)
    else:
        lost = past_the_keys(queries, span.example, params)
    return normalise(peak, weight, rows.heads, span.opens, rows.asking, lost, span.example, params, spec)


@triton.jit
def scaled(acc: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """An empty row gives zeros, even if it has picked up NaN."""
    return tl.where(factor[:, None] == 0, 0.0, acc * factor[:, None])


@triton.jit
def part_start(share: tl.tensor, opens: tl.tensor, lane: tl.tensor, packing: tl.constexpr) -> tl.tensor:
    """The first row of a slot in `Parts`."""
    slot = share if packing.by_tile else 2 * share + opens
    return (slot.to(tl.int64) * packing.lanes + lane) * (packing.tokens * packing.heads)


@triton.jit
def store_span_lse(
    lse: tl.tuple, rows: Rows, span: Span, share: Share, results: Results, params: Params, spec: tl.constexpr,
    packing: tl.constexpr,
) -> None:  # fmt: skip
    if span.whole:
        store_lse(results.lse, place_of(rows, span.example, span.run, params.q_size, spec), lse, rows.real)
    elif results.parts is not None:
        first = part_start(share.number, span.opens, share.lane, packing)
        store_lse(results.parts.lse, first + rows.numbers, lse, rows.real)
