"""The portable decode kernel."""

import triton
import triton.language as tl

from jaxattn.kernels.attention.decode.cache import (
    at_head,
    load_block,
    load_piece,
    load_pieces,
    look_up,
    pages_of,
    store_pieces,
)
from jaxattn.kernels.attention.decode.merge import hand_over, take_tickets
from jaxattn.kernels.attention.decode.plan import (
    as_tile,
    at_edge,
    block_at,
    divide,
    example_of,
    place_of,
    query_starts,
    run_of,
    share_of,
    span_of,
    unpack,
)
from jaxattn.kernels.attention.decode.records import Caches, Plan, Results, Rows, Share, Span
from jaxattn.kernels.attention.decode.results import conclude_span, part_start, scaled, store_span_lse
from jaxattn.kernels.attention.portable.products import finite_part
from jaxattn.kernels.attention.portable.rows import padded
from jaxattn.kernels.attention.records import Params, Tensor
from jaxattn.kernels.attention.scores import dropped, hide, load_bias, scores, shown
from jaxattn.kernels.attention.softmax import advance
from jaxattn.kernels.casts import magnitude
from jaxattn.kernels.chiplets import chiplet_order
from jaxattn.kernels.pinning import pinned
from jaxattn.kernels.prefetch import into_l2


@triton.jit
def attention_decode(
    q: Tensor, caches: Caches, params: Params, plan: Plan, results: Results, spec: tl.constexpr, tiling: tl.constexpr,
    packing: tl.constexpr,
) -> None:  # fmt: skip
    if packing.by_tile and caches.table is not None and packing.keys.ptx:
        _prefetch_pages(caches, plan, packing)
    share = share_of(chiplet_order(tiling.chiplets), tl.arange(0, packing.searched), plan, spec, tiling, packing)
    parts, tickets = results.parts, take_tickets(share, results.parts, packing)
    for index in range(share.first_tile, share.stop_tile):
        span = span_of(index, share, plan, tiling, packing)
        rows = unpack(tl.arange(0, tiling.own), share.lane, span.run, spec, packing)
        starts = query_starts(q, rows, span, params, spec)
        acc, peak, weight = _walk(starts, rows, span, share, caches, params, spec, tiling, packing)
        lse, factor = conclude_span(peak, weight, rows, span, caches, params, spec, packing)
        out = ()
        for i in tl.static_range(len(acc)):
            out += (scaled(acc[i], factor),)

        if span.whole:
            target = place_of(rows, span.example, span.run, params.q_size, spec)
            store_pieces(out, results.out + target[:, None] * spec.value_dim, rows.real, packing.values_)
        elif parts is not None:
            part = part_start(share.number, span.opens, share.lane, packing) + rows.numbers
            store_pieces(out, parts.out + part[:, None] * spec.value_dim, rows.real, packing.values_)
        store_span_lse(lse, rows, span, share, results, params, spec, packing)
    hand_over(tickets, share, results, plan, params.q_size, spec, tiling, packing)


@triton.jit
def _prefetch_pages(caches: Caches, plan: Plan, packing: tl.constexpr) -> None:
    """A tile's programs each ask for a part of its row of the table, which then arrives while its length does."""
    tile, rank = divide(tl.program_id(0) // packing.lanes, plan.shares)
    entry = 8 * (rank * packing.lanes + tl.program_id(0) % packing.lanes) + tl.arange(0, 32)
    pages = pages_of(caches, example_of(tile, plan), run_of(tile, plan, packing))
    into_l2(pages + entry, (tl.arange(0, 32) == 0) & (entry < caches.width))


@triton.jit
def _walk(
    starts: tl.tensor, rows: Rows, span: Span, share: Share, caches: Caches, params: Params, spec: tl.constexpr,
    tiling: tl.constexpr, packing: tl.constexpr,
) -> tuple:  # fmt: skip
    """The rows' weighted sums of values, their largest scores, and their sums of weights."""
    DTYPE: tl.constexpr = starts.dtype.element_ty
    queries = load_pieces(starts, rows.asking, packing.keys, DTYPE)
    tile, run = as_tile(span.run, span.example, share.kv_head, params), span.run
    pages = pages_of(caches, tile.example, run)
    k = at_head(caches.k, tile.example, share.kv_head, caches.size, spec.kv_heads, packing.keys)
    if caches.v is not None:
        v = at_head(caches.v, tile.example, share.kv_head, caches.size, spec.kv_heads, packing.values_)

    # FP8 values and their weights are multiplied in fp16, once the peak has taken in the values' scales. It cannot
    # take in those of several groups, or any beside a huge bias. Then the product needs the range of bf16.
    SCALED: tl.constexpr = (caches.k.scales if caches.v is None else caches.v.scales) is not None
    SPREAD: tl.constexpr = packing.values_.pieces[-1].group > 0 or params.scores.bias is not None
    WIDE: tl.constexpr = SCALED and SPREAD and tl.float32 != DTYPE
    TERMS: tl.constexpr = 0 if not WIDE else 2 if tl.float16 == DTYPE else 1

    q_scales = None
    if caches.k.scales is not None and tl.bfloat16 == DTYPE:
        queries, q_scales = _narrowed(queries)

    columns = tl.arange(0, tiling.step)
    peak = tl.full([tiling.own], float("-inf"), tl.float32)
    # Where the keys lie across warps each sum over them costs a barrier, so it is put off until the end.
    weight = tl.zeros([tiling.own, 1 if packing.whole_rows else tiling.step], tl.float32)
    acc = ()
    for i in tl.static_range(len(packing.values_.pieces)):
        acc += (tl.zeros([tiling.own, padded(packing.values_.pieces[i].size)], tl.float32),)
    for number in tl.range(span.first_block, span.stop_block, disable_licm=tiling.reload):
        start = number * tiling.step
        slots, live = look_up(start, columns, pages, caches, run, packing.page_size)
        block = block_at(start, columns, rows, run)
        if params.visibility.mask_fn is not None:  # Keys that no row sees are not read.
            live &= tl.max(tl.broadcast(shown(params, tile, block), block.keys)[0].to(tl.int32), 0) != 0
        keys, key_scales = load_block(k, slots, live, spec.kv_heads, packing.keys, DTYPE)
        if caches.v is None:
            values, value_scales = keys, key_scales
        else:
            values, value_scales = load_block(v, slots, live, spec.kv_heads, packing.values_, DTYPE)
        if tiling.reload:
            k_starts = k.rows + slots.to(tl.int64)[:, None] * (spec.kv_heads * packing.keys.width)
            qk = _reloaded_products((starts, rows.asking), (k_starts, live), q_scales, key_scales, spec, packing.keys)
            if caches.v is None:  # Loaded before the products, all the keys would be transposed at once.
                values = load_pieces(k_starts, live, packing.values_, keys[0].dtype)
        else:
            qk = _products(queries, keys, key_scales, spec)
        if q_scales is not None:
            qk *= q_scales
        s, _slope = scores(qk, load_bias(params, tile, block), params, tile, block, spec)
        if not packing.branch or at_edge(start, run, params, tiling):
            s = hide(s, params, tile, block, tiling)
        if pages is not None:
            s = tl.where(live[None, :], s, float("-inf"))
        p, peak, decay = advance(s, peak, tile, spec, None if WIDE else _largest(value_scales))
        weight = weight * decay[:, None] + (tl.sum(p, 1)[:, None] if packing.whole_rows else p)
        p = dropped(p, params, tile, block, spec)
        acc = _accumulate(acc, decay, p, s, values, value_scales, spec, TERMS, tiling.reload)
    return acc, peak, tl.sum(weight, 1)


@triton.jit
def _narrowed(queries: tl.tuple) -> tuple:
    """bf16 rows as fp16, and the power of two that each was divided by to fit."""
    top = tl.zeros([queries[0].shape[0]], tl.int32)
    for i in tl.static_range(len(queries)):
        top = tl.maximum(top, tl.max(magnitude(queries[i]), 1))
    exponent, narrow = tl.maximum((top >> 23) - 14, 1), ()
    for i in tl.static_range(len(queries)):
        narrow += ((queries[i] * ((254 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]).to(tl.float16),)
    return narrow, (exponent << 23).to(tl.float32, bitcast=True)[:, None]


@triton.jit
def _products(queries: tl.tuple, keys: tl.tuple, scales: tl.tuple, spec: tl.constexpr) -> tl.tensor:
    qk = None
    for i in tl.static_range(len(keys)):
        qk = _plus_piece(qk, queries[i], keys[i], scales, i, spec)
    return qk


@triton.jit
def _reloaded_products(
    q_rows: tl.tuple, k_rows: tl.tuple, q_scales: tl.tensor, scales: tl.tuple, spec: tl.constexpr, form: tl.constexpr
) -> tl.tensor:
    """The same, where registers can hold only one piece at a time. Rows are their starts, and which are live."""
    qk = None
    for i in tl.static_range(len(form.pieces)):
        queries = load_piece(q_rows[0], q_rows[1], form.pieces[i], form)
        if q_scales is not None:
            queries = (queries * (1 / q_scales)).to(tl.float16)
        keys = load_piece(k_rows[0], k_rows[1], form.pieces[i], form).to(queries.dtype)
        qk = pinned(_plus_piece(qk, queries, keys, scales, i, spec))
    return qk


@triton.jit
def _plus_piece(
    qk: tl.tensor, queries: tl.tensor, keys: tl.tensor, scales: tl.tuple, i: tl.constexpr, spec: tl.constexpr
) -> tl.tensor:
    product = tl.dot(queries, keys.T, input_precision=spec.precision)
    scale = scales[i][None, :] if len(scales) > 0 else 1.0
    # Triton would turn a plain sum into one product feeding the next: see `Packing.branch`.
    return product * scale if i == 0 else tl.fma(product, scale, qk)


@triton.jit
def _largest(scales: tl.tuple) -> tl.tensor:
    top = None
    for i in tl.static_range(len(scales)):
        top = tl.abs(scales[i]) if i == 0 else tl.maximum(top, tl.abs(scales[i]))
    return top


@triton.jit
def _accumulate(
    acc: tl.tuple, decay: tl.tensor, p: tl.tensor, s: tl.tensor, values: tl.tuple, scales: tl.tuple,
    spec: tl.constexpr, BF16_TERMS: tl.constexpr, PINNED: tl.constexpr,
) -> tuple:  # fmt: skip
    """The weights are rounded to the values' type or, if `BF16_TERMS` is not 0, to a sum of so many bf16 numbers."""
    sums = ()
    for i in tl.static_range(len(acc)):
        weights = p * scales[i][None, :] if len(scales) > 0 else p
        rows, total = values[i].to(tl.bfloat16) if BF16_TERMS else values[i], acc[i] * decay[:, None]
        if spec.isolated:
            total, weights, rows = finite_part(total, weights, rows, s != float("-inf"))
        rounded = weights.to(rows.dtype)
        total = tl.dot(rounded, rows, total, input_precision=spec.precision)
        if BF16_TERMS == 2:
            total = tl.dot((weights - rounded.to(tl.float32)).to(tl.bfloat16), rows, total)
        sums += (pinned(total) if PINNED else total,)
    return sums
