"""The decode kernel."""

import triton
import triton.language as tl

from jaxattn.kernels.attention.decode.cache import at_head, load_block, load_pieces, look_up, pages_of, store_pieces
from jaxattn.kernels.attention.decode.plan import place_of, run_of, share_size, tiles_between, unpack
from jaxattn.kernels.attention.decode.records import Caches, Parts, Plan, Run
from jaxattn.kernels.attention.portable.rows import padded
from jaxattn.kernels.attention.records import Operand, Scene
from jaxattn.kernels.attention.scores import Block, dropout_gain, dropped, hide, load_bias, scores
from jaxattn.kernels.attention.softmax import LN2, advance, with_sink
from jaxattn.kernels.attention.tiles import LOG2E, Tile, of_example
from jaxattn.kernels.chiplets import chiplet_order
from jaxattn.kernels.fp8 import magnitude


@triton.jit
def attention_decode(
    q: Operand, caches: Caches, scene: Scene, plan: Plan, out: tl.tensor, lse: tl.tensor, parts: Parts,
    spec: tl.constexpr, tiling: tl.constexpr, packing: tl.constexpr,
) -> None:  # fmt: skip
    """`parts` is None if no tile lies in two shares."""
    share, lane = chiplet_order(tiling.chiplets) // packing.lanes, chiplet_order(tiling.chiplets) % packing.lanes
    size, total = share_size(plan)
    start, stop = share * size, tl.minimum(share * size + size, total)
    first_tile, stop_tile = tiles_between(start, stop, plan)
    rows, unfinished = tl.arange(0, tiling.own), -1
    for index in range(first_tile, stop_tile):
        run, example = run_of(index, plan), tl.cast(index, tl.int32) // plan.tiles_each
        begin, end = tl.load(plan.ends + index - 1, index > 0, 0), tl.load(plan.ends + index)
        step = tl.maximum(start, begin)
        tokens, heads, real = unpack(rows, lane, run, spec, packing)
        asking = real & (run.query + tokens < run.q_stop)
        source = place_of(of_example(q.examples, example, example), run.token + tokens, heads, scene.q_size, spec)
        queries = load_pieces(q.data + source[:, None] * spec.head_dim, asking, packing.keys, q.data.dtype.element_ty)

        shift = run.first_key // tiling.step - begin
        blocks, kv_head = (step + shift, tl.minimum(end, stop) + shift), lane // (packing.lanes // spec.kv_heads)
        acc, peak, weight = _walk(
            queries, tokens, heads, blocks, example, kv_head, run, caches, scene, spec, tiling, packing
        )

        kept = 1.0
        if scene.sinks is not None:  # Only a tile's first part has it.
            sink = tl.where(step == begin, tl.load(scene.sinks + example * spec.q_heads + heads), float("-inf"))
            peak, weight, kept = with_sink(peak, weight, sink)
        empty = (weight == 0) | ~asking
        row_lse, factor, result = (
            tl.where(empty, float("-inf"), peak + tl.log(weight)),
            dropout_gain(kept / weight, scene),
            (),
        )
        for i in tl.static_range(len(acc)):
            result += (tl.where(empty[:, None], 0.0, acc[i] * factor[:, None]),)

        whole = (step == begin) & (end <= stop)
        if whole:
            target = place_of(example, run.token + tokens, heads, scene.q_size, spec)
            store_pieces(result, out + target[:, None] * spec.value_dim, real, packing.values_)
            tl.store(lse + target, row_lse, real)
        elif parts is not None:
            slot = (2 * share + (step == begin)).to(tl.int64) * packing.lanes + lane
            part = slot * (packing.tokens * packing.heads) + rows
            store_pieces(result, parts.out + part[:, None] * spec.value_dim, real, packing.values_)
            tl.store(parts.lse + part, row_lse, real)
            unfinished = tl.where(step == begin, index, unfinished)
    if parts is not None:
        tl.store(parts.unfinished + share, unfinished, lane == 0)


@triton.jit
def _walk(
    queries: tl.tuple, tokens: tl.tensor, heads: tl.tensor, blocks: tl.tuple, example: tl.tensor, kv_head: tl.tensor,
    run: Run, caches: Caches, scene: Scene, spec: tl.constexpr, tiling: tl.constexpr, packing: tl.constexpr,
) -> tuple:  # fmt: skip
    """The rows' weighted sums of values, their largest scores, and their sums of weights."""
    DTYPE: tl.constexpr = queries[0].dtype
    scale = of_example(scene.scale, example, None)
    gain = of_example(scene.softcap, example, scale) * LOG2E
    tile = Tile(example, kv_head, run.query, run.q_stop, run.stop_key, run.lower, run.upper, scale, gain)
    pages = pages_of(caches, example, run)
    k = at_head(caches.k, example, kv_head, caches.size, spec.kv_heads, packing.keys)
    if caches.v is not None:
        v = at_head(caches.v, example, kv_head, caches.size, spec.kv_heads, packing.values_)

    q_scales = None
    if caches.k.scales is not None and tl.bfloat16 == DTYPE:
        queries, q_scales = _narrowed(queries)

    columns = tl.arange(0, tiling.step)
    peak = tl.full([tiling.own], float("-inf"), tl.float32)
    # Summed over the keys only at the end: their axis lies across warps, so each sum costs a barrier.
    weight = tl.zeros([tiling.own, tiling.step], tl.float32)
    acc = ()
    for i in tl.static_range(len(packing.values_.pieces)):
        acc += (tl.zeros([tiling.own, padded(packing.values_.pieces[i].size)], tl.float32),)
    for number in range(blocks[0], blocks[1]):
        start = number * tiling.step
        rows, live = look_up(start, pages, caches, run, tiling.step, packing.page_size)
        keys, key_scales = load_block(k, rows, live, spec.kv_heads, packing.keys, DTYPE)
        if caches.v is None:
            values, value_scales = keys, key_scales
        else:
            values, value_scales = load_block(v, rows, live, spec.kv_heads, packing.values_, DTYPE)
        block = Block(
            heads[:, None], (run.query + tokens)[:, None], (start + columns)[None, :], start, columns[None, :]
        )
        qk = _products(queries, keys, key_scales, spec)
        if q_scales is not None:
            qk *= q_scales
        s, _slope = scores(qk, load_bias(scene, tile, block), scene, tile, block, spec)
        if not packing.branch or _at_edge(start, run, scene, tiling):
            s = hide(s, scene, tile, block, tiling)
        if pages is not None:
            s = tl.where(live[None, :], s, float("-inf"))
        p, peak, decay = advance(s, peak, tile, spec, 0, _largest(value_scales))
        weight = weight * decay[:, None] + p
        acc = _accumulate(acc, decay, dropped(p, scene, tile, block, spec), values, value_scales, spec)
    if spec.folded:
        peak *= LN2
    return acc, peak, tl.sum(weight, 1)


@triton.jit
def _at_edge(start: tl.tensor, run: Run, scene: Scene, tiling: tl.constexpr) -> tl.tensor:
    """Whether some query of the tile may not see all of this block."""
    edge = True
    if scene.mask is None and scene.q_segments is None and scene.first_key is None:
        stop = tl.minimum(run.query + run.upper + 1, run.stop_key)
        edge = (start < run.q_stop - 1 + run.lower) | (start + tiling.step > stop)
    return edge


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
        product = tl.dot(queries[i], keys[i].T, input_precision=spec.precision)
        scale = scales[i][None, :] if len(scales) > 0 else 1.0
        # Triton would turn a plain sum into one product feeding the next: see `Packing.branch`.
        qk = product * scale if i == 0 else tl.fma(product, scale, qk)
    return qk


@triton.jit
def _largest(scales: tl.tuple) -> tl.tensor:
    top = None
    for i in tl.static_range(len(scales)):
        top = tl.abs(scales[i]) if i == 0 else tl.maximum(top, tl.abs(scales[i]))
    return top


@triton.jit
def _accumulate(
    acc: tl.tuple, decay: tl.tensor, p: tl.tensor, values: tl.tuple, scales: tl.tuple, spec: tl.constexpr
) -> tuple:
    sums = ()
    for i in tl.static_range(len(acc)):
        weights = (p * scales[i][None, :] if len(scales) > 0 else p).to(values[i].dtype)
        sums += (tl.dot(weights, values[i], acc[i] * decay[:, None], input_precision=spec.precision),)
    return sums
