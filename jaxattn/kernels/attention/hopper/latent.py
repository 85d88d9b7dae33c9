"""Decoding from rows that are keys and values at once: latent and sparse attention.

The work is divided as in the portable decode kernel. A tile's sums of values fill the registers of two warpgroups,
which keep half of the channels each. The *leader* also takes q·k and the softmax, and hands the weights to the
*helper*. A third warpgroup gathers rows with plain asynchronous copies, which serve any page size and zero unused rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, warpgroup_mma

from jaxattn.kernels.attention.decode.cache import at_head, look_up, pages_of
from jaxattn.kernels.attention.decode.merge import hand_over
from jaxattn.kernels.attention.decode.plan import (
    as_tile,
    at_edge,
    block_at,
    place_of,
    query_starts,
    share_of,
    span_of,
    unpack,
)
from jaxattn.kernels.attention.decode.records import Caches, Plan, Results, Share, Span
from jaxattn.kernels.attention.decode.results import conclude_span, part_start, scaled, store_span_lse
from jaxattn.kernels.attention.hopper.matrices import (
    ROWS,
    as_operand,
    as_rows,
    finish,
    finish_outer,
    row_numbers,
    start_inner,
    start_outer,
    storable,
    zeros,
)
from jaxattn.kernels.attention.records import Params, Tensor
from jaxattn.kernels.attention.scores import hide, scores
from jaxattn.kernels.attention.softmax import advance
from jaxattn.kernels.hopper import product_layout, shared_layout
from jaxattn.kernels.pipeline import (
    WARPGROUP,
    Ring,
    await_free,
    await_full,
    make_ring,
    publish,
    release,
    resident,
    stage,
    stages,
)


class Queues(NamedTuple):
    """Queries and keys have a buffer for each half of the values, and one for any channels after those."""

    q: Sequence
    q_ring: Ring
    k: Sequence
    k_ring: Ring
    weights: gl.shared_memory_descriptor
    factors: gl.shared_memory_descriptor
    """What the helper must multiply its rows by: before each block, and once more after a span's last."""
    relay: Ring


@gluon.jit
def _gather(starts: gl.tensor, live: gl.tensor, buffers: gl.tuple, ring: Ring, n: gl.tensor) -> None:
    await_free(ring, n)
    for part in gl.static_range(len(buffers)):
        columns = gl.arange(0, buffers[part].shape[2], gl.SliceLayout(0, starts.type.layout))
        pointers = starts + (columns + part * buffers[0].shape[2])[None, :]
        async_copy.async_load(stage(buffers[part], n), pointers, live[:, None], cache_modifier=".cg")
    async_copy.mbarrier_arrive(stage(ring.full, n), increment_count=False)


@gluon.jit
def _load(
    q: Tensor, caches: Caches, queues: Queues, share: Share, params: Params, plan: Plan, spec: gl.constexpr,
    tiling: gl.constexpr, packing: gl.constexpr,
) -> None:  # fmt: skip
    LAYOUT: gl.constexpr = gl.SliceLayout(1, gl.BlockedLayout([1, 8], [4, 8], [WARPGROUP, 1], [1, 0]))
    n, columns = 0, gl.arange(0, tiling.step, LAYOUT)
    for index in range(share.first_tile, share.stop_tile):
        span = span_of(index, share, plan, tiling, packing)
        rows = unpack(gl.arange(0, ROWS, LAYOUT), share.lane, span.run, spec, packing)
        starts = query_starts(q, rows, span, params, spec)
        _gather(starts, rows.asking, queues.q, queues.q_ring, index - share.first_tile)
        pages = pages_of(caches, span.example, span.run)
        k = at_head(caches.k, span.example, share.kv_head, caches.size, spec.kv_heads, packing.keys)
        for number in range(span.first_block, span.stop_block):
            slots, live = look_up(number * tiling.step, columns, pages, caches, span.run, packing.page_size)
            _gather(
                k.rows + slots.to(gl.int64)[:, None] * (spec.kv_heads * spec.head_dim), live, queues.k, queues.k_ring, n
            )
            n += 1
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _write(
    acc: gl.tensor, factor: gl.tensor, HALF: gl.constexpr, span: Span, share: Share, results: Results,
    params: Params, spec: gl.constexpr, packing: gl.constexpr,
) -> None:  # fmt: skip
    out = scaled(acc, as_rows(factor, acc))
    if span.whole:
        x, numbers, columns = storable(out, results.out)
        rows = unpack(numbers, share.lane, span.run, spec, packing)
        starts = results.out + place_of(rows, span.example, span.run, params.q_size, spec) * spec.value_dim
        gl.store(starts[:, None] + (columns + HALF * x.shape[1])[None, :], x, rows.real[:, None])
    elif results.parts is not None:
        _write_part(out, HALF, span, share, results.parts.out, spec, packing)


@gluon.jit
def _write_part(
    out: gl.tensor, HALF: gl.constexpr, span: Span, share: Share, parts: gl.tensor, spec: gl.constexpr,
    packing: gl.constexpr,
) -> None:  # fmt: skip
    x, numbers, columns = storable(out, parts)
    starts = parts + (part_start(share.number, span.opens, share.lane, packing) + numbers) * spec.value_dim
    real = unpack(numbers, share.lane, span.run, spec, packing).real
    gl.store(starts[:, None] + (columns + HALF * x.shape[1])[None, :], x, real[:, None])


@gluon.jit
def _lead(
    caches: Caches, queues: Queues, share: Share, results: Results, params: Params, plan: Plan, spec: gl.constexpr,
    tiling: gl.constexpr, packing: gl.constexpr,
) -> None:  # fmt: skip
    columns = gl.arange(0, tiling.step, gl.SliceLayout(0, product_layout(tiling.step)))
    n = 0
    for index in range(share.first_tile, share.stop_tile):
        done, span = index - share.first_tile, span_of(index, share, plan, tiling, packing)
        tile, run = as_tile(span.run, span.example, share.kv_head, params), span.run
        rows, pages = (
            unpack(row_numbers(0, tiling.step), share.lane, run, spec, packing),
            pages_of(caches, tile.example, run),
        )
        acc = zeros(queues.k[:1])[0]
        peak = gl.full([ROWS], float("-inf"), gl.float32, rows.numbers.type.layout)
        weight = gl.full_like(peak, 0)
        await_full(queues.q_ring, done)
        for number in range(span.first_block, span.stop_block):
            start = number * tiling.step
            await_full(queues.k_ring, n)
            fence_async_shared()
            started = start_inner(resident(queues.q, 0, n), stages(queues.k, n))
            _slots, live = look_up(start, columns, pages, caches, run, packing.page_size)
            qk = finish(0, deps=[started])
            if number == span.stop_block - 1:
                release(queues.q_ring, done)
            block = block_at(start, columns, rows, run)
            s, _slope = scores(qk, None, params, tile, block, spec)
            if at_edge(start, run, params, tiling):
                s = hide(s, params, tile, block, tiling)
            weights, peak, decay = advance(gl.where(live[None, :], s, float("-inf")), peak, tile, spec)

            await_free(queues.relay, n + done)
            queues.weights.store(weights.to(queues.weights.dtype))
            queues.factors.store(decay)
            fence_async_shared()
            publish(queues.relay, n + done)

            p, values = as_operand(weights, queues.k[:1]), stages(queues.k[:1], n)
            pv = start_outer([acc * as_rows(decay, acc)[:, None]], p, values)
            weight = weight * decay + gl.sum(weights, 1)
            acc = finish_outer(pv, p, 0)[0]
            release(queues.k_ring, n)
            n += 1

        lse, factor = conclude_span(peak, weight, rows, span, caches, params, spec, packing)
        await_free(queues.relay, n + done)
        queues.factors.store(factor)
        publish(queues.relay, n + done)
        _write(acc, factor, 0, span, share, results, params, spec, packing)
        store_span_lse(lse, rows, span, share, results, params, spec, packing)
    hand_over(None, share, results, plan, params.q_size, spec, tiling, packing)


@gluon.jit
def _help(
    queues: Queues, share: Share, results: Results, params: Params, plan: Plan, spec: gl.constexpr,
    tiling: gl.constexpr, packing: gl.constexpr,
) -> None:  # fmt: skip
    LAYOUT: gl.constexpr = gl.SliceLayout(1, product_layout(queues.k[1].shape[2]))
    n = 0
    for index in range(share.first_tile, share.stop_tile):
        done, span = index - share.first_tile, span_of(index, share, plan, tiling, packing)
        acc = zeros(queues.k[1:2])[0]
        for _ in range(span.first_block, span.stop_block):
            await_full(queues.relay, n + done)  # So the rows have come too.
            acc *= queues.factors.load(LAYOUT)[:, None]
            acc = finish(0, deps=[warpgroup_mma(queues.weights, stage(queues.k[1], n), acc, is_async=True)])
            release(queues.relay, n + done)
            release(queues.k_ring, n)
            n += 1
        await_full(queues.relay, n + done)
        factor = queues.factors.load(LAYOUT)
        release(queues.relay, n + done)
        _write(acc, factor, 1, span, share, results, params, spec, packing)


@gluon.jit
def _allocate(dtype: gl.constexpr, COUNT: gl.constexpr, HEIGHT: gl.constexpr, spec: gl.constexpr) -> tuple:
    HALF: gl.constexpr = spec.value_dim // 2
    REST: gl.constexpr = spec.head_dim - spec.value_dim
    buffers = ()
    for _ in gl.static_range(2):
        buffers += (gl.allocate_shared_memory(dtype, [COUNT, HEIGHT, HALF], shared_layout(HALF)),)
    if REST > 0:
        buffers += (gl.allocate_shared_memory(dtype, [COUNT, HEIGHT, REST], shared_layout(REST)),)
    return buffers


@gluon.jit
def attention_latent_sm90(
    q: Tensor, caches: Caches, params: Params, plan: Plan, results: Results, spec: gl.constexpr, tiling: gl.constexpr,
    packing: gl.constexpr, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    DTYPE: gl.constexpr = q.data.dtype.element_ty
    THREADS: gl.constexpr = 32 * WARPGROUP  # Each one that copies arrives for itself.
    queues = Queues(
        _allocate(DTYPE, 1, ROWS, spec),
        make_ring(1, THREADS, WARPGROUP),
        _allocate(DTYPE, STAGES, tiling.step, spec),
        make_ring(STAGES, THREADS, 2 * WARPGROUP),
        gl.allocate_shared_memory(DTYPE, [ROWS, tiling.step], shared_layout(tiling.step)),
        gl.allocate_shared_memory(gl.float32, [ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        make_ring(1, WARPGROUP, WARPGROUP),
    )
    searched = gl.arange(0, packing.searched, gl.BlockedLayout([1], [32], [WARPGROUP], [0]))
    share = share_of(gl.program_id(0), searched, plan, spec, tiling, packing)
    gl.warp_specialize(
        [
            (_lead, (caches, queues, share, results, params, plan, spec, tiling, packing)),
            (_help, (queues, share, results, params, plan, spec, tiling, packing)),
            (_load, (q, caches, queues, share, params, plan, spec, tiling, packing)),
        ],
        [WARPGROUP, WARPGROUP],
        [184, 80],
    )
