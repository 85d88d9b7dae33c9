"""dK, dV and, optionally, dQ, for head dims up to 128. Each of two warpgroups takes 64 keys of a tile.

dQ needs both groups' dS. Each group multiplies half of the *previous* turn's, so neither waits for the other, and one's
exponentials run beside the other's MMAs. The copy engine adds the 64 x 64 pieces up in fp32, in no fixed order.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from jaxattn.kernels.attention.hopper.feed import follow
from jaxattn.kernels.attention.hopper.key_major import (
    Inputs,
    Queues,
    block_weights,
    load,
    make_queues,
    per_query,
    place_of,
    store_dk,
    store_dv,
    turns,
)
from jaxattn.kernels.attention.hopper.matrices import (
    ROWS,
    as_operand,
    block_at,
    finish_outer,
    row_numbers,
    start_inner,
    start_outer,
    zeros,
)
from jaxattn.kernels.attention.portable.rows import head_start, store_rows
from jaxattn.kernels.attention.portable.statistics import row_block
from jaxattn.kernels.attention.records import Params, Schedule
from jaxattn.kernels.attention.scores import dropped, sloped
from jaxattn.kernels.attention.softmax import score_gradient
from jaxattn.kernels.attention.tiles import locate
from jaxattn.kernels.batch import of_example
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


class Plan(NamedTuple):
    own_stages: int
    stages: int


class Exchange(NamedTuple):
    """What it takes to add up dQ."""

    ds: gl.shared_memory_descriptor
    ring: Ring
    staging: gl.shared_memory_descriptor
    sums: tma.tensor_descriptor
    """Over `[examples * q_heads, pieces * 16, 256]`. A piece lies as the threads hold it: see `attention_dq_cast`."""


class Results(NamedTuple):
    dk: gl.tensor
    dv: gl.tensor
    exchange: Any
    """None if dQ is left to another kernel."""


@gluon.jit
def _half(buffers: gl.tuple, n: gl.tensor, HALF: gl.constexpr) -> list:
    return [part.slice(HALF * ROWS, ROWS) for part in stages(buffers, n)]


@gluon.jit
def _start_dq(exchange: Exchange, k: gl.shared_memory_descriptor, n: gl.tensor, GROUP: gl.constexpr) -> gl.tensor:
    ds = stage(exchange.ds, n)
    if ds.shape[1] > ROWS:
        a, b = ds.slice(GROUP * ROWS, ROWS, dim=1), k
    else:
        a, b = ds, k.slice(GROUP * ROWS, ROWS, dim=1)
    zero = gl.zeros([ROWS, ROWS], gl.float32, product_layout(ROWS))
    return warpgroup_mma(a.permute((1, 0)), b, zero, use_acc=False, is_async=True)


@gluon.jit
def _add_dq(
    dq: gl.tensor, exchange: Exchange, n: gl.tensor, sequence: gl.tensor, start: gl.tensor, GROUP: gl.constexpr
) -> None:
    release(exchange.ring, n)
    staging = exchange.staging.index(GROUP)
    tma.store_wait(0)
    staging.store(dq.reshape([4, 2, 8, 8, 4, 2]).permute((0, 3, 2, 4, 1, 5)).reshape([16, 256]))
    fence_async_shared()
    tma.async_atomic_add(exchange.sums, [sequence, (start // exchange.ds.shape[2] * 2 + GROUP) * 16, 0], staging)


@gluon.jit
def _accumulate(
    queues: Queues, results: Results, params: Params, schedule: Schedule,
    spec: gl.constexpr, tiling: gl.constexpr, plan: gl.constexpr, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    HALVES: gl.constexpr = tiling.step // ROWS
    exchange = results.exchange
    dealt, done, n = follow(queues.feed, 0), 0, 0
    while dealt[0] >= 0:
        tile, walk = locate(dealt, params, schedule, spec, tiling)
        rows = row_numbers(tile.start + GROUP * ROWS, ROWS)
        dk_acc, dv_acc = zeros(queues.k), zeros(queues.v)
        first, stop = turns(walk, tiling)
        last_sequence, last_start = 0, 0
        await_full(queues.own_ring, done)
        for turn in range(first, stop):
            all_keys = resident(queues.k, done, n)
            k = [part.slice(GROUP * ROWS, ROWS) for part in all_keys]
            v = [part.slice(GROUP * ROWS, ROWS) for part in resident(queues.v, done, n)]
            await_full(queues.ring, n)
            qk = start_inner(k, _half(queues.q, n, 0))
            dp = start_inner(v, _half(queues.d_out, n, 0))
            head, start, edge = place_of(turn, tile, walk, spec, tiling)
            # A turn of 128 queries goes in two halves, each one's exponentials beside the other's MMAs.
            halves, lefts = (), ()
            for half in gl.static_range(HALVES):
                q, d_out = _half(queues.q, n, half), _half(queues.d_out, n, half)
                block = block_at(head, rows, start + half * ROWS, tiling)
                if half + 1 < HALVES:
                    next_qk = start_inner(k, _half(queues.q, n, half + 1))
                s = warpgroup_mma_wait(len(v) + (2 if half else HALVES - 1), deps=[qk])
                p, slope = block_weights(s, queues, n, edge, params, tile, block, spec, tiling, GROUP, half)
                if half:
                    dv_acc, dk_acc = finish_outer(dv_acc, lefts[0], 0), finish_outer(dk_acc, lefts[1], 0)
                ds = warpgroup_mma_wait(HALVES - 1 - half, deps=[dp])
                delta = per_query(queues.statistics[0], n, half)
                ds = score_gradient(sloped(p, slope, params), ds, delta, params, tile, block, spec)
                ds = ds.to(q[0].dtype)
                lefts = as_operand(dropped(p, params, tile, block, spec), d_out), as_operand(ds, q)
                if half + 1 < HALVES:
                    qk, dp = next_qk, start_inner(v, _half(queues.d_out, n, half + 1))
                dv_acc = start_outer(dv_acc, lefts[0], d_out)
                if exchange is not None and half + 1 == HALVES:
                    # On a tile's first turn there is no dS yet: this multiplies stale data, which goes unread.
                    await_full(exchange.ring, n - 1, turn > first)
                    dq = _start_dq(exchange, all_keys[0], n - 1, GROUP)
                dk_acc = start_outer(dk_acc, lefts[1], q)
                halves += (ds,)
            if exchange is not None:
                await_free(exchange.ring, n)
                for half in gl.static_range(HALVES):
                    stage(exchange.ds, n).slice(GROUP * ROWS, ROWS).slice(half * ROWS, ROWS, dim=1).store(halves[half])
                fence_async_shared()
                publish(exchange.ring, n)
                dq = warpgroup_mma_wait(1, deps=[dq])
                if turn > first:
                    _add_dq(dq, exchange, n - 1, last_sequence, last_start, GROUP)
                last_sequence, last_start = tile.example * spec.q_heads + head, start
            dv_acc, dk_acc = finish_outer(dv_acc, lefts[0], 0), finish_outer(dk_acc, lefts[1], 0)
            release(queues.ring, n)
            n += 1
        if exchange is not None:
            await_full(exchange.ring, n - 1)
            last_dq = warpgroup_mma_wait(0, deps=[_start_dq(exchange, resident(queues.k, done, n)[0], n - 1, GROUP)])
        release(queues.own_ring, done)
        if exchange is not None:
            _add_dq(last_dq, exchange, n - 1, last_sequence, last_start, GROUP)
        store_dv(dv_acc, results.dv, tile.start + GROUP * ROWS, params, tile, walk, spec, tiling)
        store_dk(dk_acc, results.dk, tile.start + GROUP * ROWS, params, tile, walk, spec, tiling)
        done += 1
        dealt = follow(queues.feed, done)
    if exchange is not None:
        tma.store_wait(0)


@gluon.jit
def attention_backward_sm90(
    inputs: Inputs, dq_sums: tma.tensor_descriptor, params: Params, schedule: Schedule, dk: gl.tensor, dv: gl.tensor,
    counter: gl.tensor, spec: gl.constexpr, tiling: gl.constexpr, plan: gl.constexpr,
) -> None:  # fmt: skip
    queues = make_queues(inputs, counter, spec, tiling, plan.own_stages, plan.stages)
    exchange = None
    if dq_sums is not None:
        exchange = Exchange(
            gl.allocate_shared_memory(queues.q[0].dtype, [2, tiling.own, tiling.step], shared_layout(tiling.step)),
            make_ring(2, 2 * WARPGROUP, 2 * WARPGROUP),
            gl.allocate_shared_memory(gl.float32, [2, 16, 256], gl.NVMMASharedLayout(0, 32, rank=2)),
            dq_sums,
        )
    gl.warp_specialize(
        [
            (_accumulate, (queues, Results(dk, dv, exchange), params, schedule, spec, tiling, plan, 0)),
            (_accumulate, (queues, Results(dk, dv, exchange), params, schedule, spec, tiling, plan, 1)),
            (load, (inputs, queues, params, schedule, spec, tiling)),
        ],
        [4, 1],
        [240, 24],
    )


@triton.jit
def attention_dq_cast(
    sums: tl.tensor, scale: tl.tensor, q_size: tl.tensor, rows: tl.tensor, dq: tl.tensor, spec: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Puts the pieces of dQ back in order. They are summed in the order that costs no shared-memory bank conflicts."""
    example, head, start = row_block(tl.cdiv(q_size, ROWS), spec)
    sums += ((example.to(tl.int64) * spec.q_heads + head) * rows + start) * WIDTH
    pieces = tl.load(sums + tl.arange(0, ROWS * WIDTH)).reshape([WIDTH // ROWS, 4, 8, 8, 4, 2, 2])
    x = pieces.permute((1, 5, 3, 0, 2, 4, 6)).reshape([ROWS, WIDTH]) * of_example(scale, example, 1.0)
    dq = head_start(dq, example, q_size, head, spec.q_heads, spec.head_dim)
    store_rows((x,), dq, start, q_size, spec.q_heads, spec.head_dim)
