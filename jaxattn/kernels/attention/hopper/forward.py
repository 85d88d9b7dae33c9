"""The forward pass. Each of two or three warpgroups takes 64 queries of a tile, and two more warps load for them."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma_wait

from jaxattn.kernels.attention.hopper.matrices import (
    ROWS, allocate, as_operand, as_rows, block_at, finish_outer, operand_layout, product_layout, row_numbers,
    start_inner, start_outer, store, zeros,
)  # fmt: skip
from jaxattn.kernels.attention.hopper.pipeline import await_full, last_or, next_tile, release, stages
from jaxattn.kernels.attention.hopper.query_major import Queues, load, make_queues
from jaxattn.kernels.attention.portable.rows import head_start
from jaxattn.kernels.attention.records import Operand, Scene, Schedule
from jaxattn.kernels.attention.scores import dropped, hide, scores
from jaxattn.kernels.attention.softmax import advance, conclude, within_length
from jaxattn.kernels.attention.tiles import Tile, Walk, block_start, locate


class Plan(NamedTuple):
    q_stages: int
    k_stages: int
    v_stages: int
    q_in_registers: bool
    take_turns: bool
    pin: bool


class Results(NamedTuple):
    out: gl.tensor
    """A pointer, or an `Operand` of descriptors."""
    staging: tuple
    """Buffers that the copy engine stores from, or None."""
    lse: gl.tensor


@gluon.constexpr_function
def _named_barrier(verb: str, group: int) -> str:
    return f"bar.{verb} {12 + group}, 256;"


@gluon.jit
def _start_tile(
    queues: Queues, share: gl.tensor, n: gl.tensor, live: gl.tensor, tiling: gl.constexpr, plan: gl.constexpr
) -> tuple:
    """A tile's queries, and their first product under way. After the last tile it multiplies stale data, unread."""
    await_full(queues.own_ring, share, live)
    q = stages(queues.own[0], share)
    if plan.q_in_registers:
        q = [part.load(operand_layout(tiling.step)) for part in q]
    await_full(queues.k_ring, n, live)
    return q, start_inner(q, stages(queues.k, n))


@gluon.jit
def _softmax(
    qk: gl.tensor, peak: gl.tensor, rows: gl.tensor, step: gl.tensor, scene: Scene, tile: Tile, walk: Walk,
    spec: gl.constexpr, tiling: gl.constexpr,
) -> tuple:  # fmt: skip
    """A block's weights, each thread's share of their row sums, the new maxima, and the decay."""
    block = block_at(tile.head, rows, block_start(walk, step, tiling), tiling)
    s, _slope = scores(qk, scene, tile, block, spec)
    if step < walk.edges:
        s = hide(s, scene, tile, block, tiling)
    p, peak, decay = advance(s, peak, tile, spec)
    # Four threads hold a row. They add up their shares once, at the end of the tile.
    sums = gl.sum(gl.sum(p.reshape([ROWS, tiling.step // 8, 4, 2]), 3), 1)
    return dropped(p, scene, tile, block, spec), sums, peak, decay


@gluon.jit
def _write(
    acc: gl.tuple, results: Results, scene: Scene, tile: Tile, walk: Walk, spec: gl.constexpr, GROUP: gl.constexpr
) -> None:
    start = tile.start + GROUP * ROWS
    if results.staging is None:
        head = head_start(results.out, walk.slot, scene.q_size, tile.head, spec.q_heads, spec.value_dim)
        store(acc, head, start, scene.q_size, spec.q_heads, spec.value_dim)
    else:
        staging = results.staging[0].index(GROUP)
        tma.store_wait(0)
        staging.store(acc[0].to(staging.dtype))
        fence_async_shared()
        tma.async_store(results.out.data[0], [walk.slot, tile.head, start, 0], staging)


@gluon.jit
def _attend(
    queues: Queues, results: Results, scene: Scene, schedule: Schedule, spec: gl.constexpr, tiling: gl.constexpr,
    plan: gl.constexpr, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    GROUPS: gl.constexpr = tiling.own // ROWS
    if plan.take_turns and GROUP == GROUPS - 1:
        gl.inline_asm(_named_barrier("arrive", 0))
    index, done, n = gl.program_id(0), 0, 0
    tile, walk = locate(index, scene, schedule, spec, tiling)
    q, started = _start_tile(queues, done + GROUP, n, True, tiling, plan)
    qk = warpgroup_mma_wait(0, deps=[started])
    while index < schedule.total:
        release(queues.k_ring, n)
        if plan.q_in_registers:
            release(queues.own_ring, done * GROUPS + GROUP)
        rows = row_numbers(tile.start + GROUP * ROWS, tiling.step)
        peak = gl.full([ROWS], float("-inf"), gl.float32, rows.type.layout)
        weights, sums, peak, decay = _softmax(qk, peak, rows, walk.first, scene, tile, walk, spec, tiling)
        p = as_operand(weights, queues.v)
        acc = zeros(queues.v)
        for step in range(walk.first + 1, walk.stop):
            # The softmax of this block runs while the tensor cores multiply the last block's weights by V.
            await_full(queues.k_ring, n + 1)
            if plan.take_turns:
                gl.inline_asm(_named_barrier("sync", GROUP))
            started = start_inner(q, stages(queues.k, n + 1))
            await_full(queues.v_ring, n)
            pv = start_outer(acc, p, stages(queues.v, n))
            if plan.take_turns:
                gl.inline_asm(_named_barrier("arrive", (GROUP + 1) % GROUPS))
            qk = warpgroup_mma_wait(len(pv), deps=[started])
            release(queues.k_ring, n + 1)
            weights, more, peak, decay = _softmax(qk, peak, rows, step, scene, tile, walk, spec, tiling)
            sums = sums * as_rows(decay, sums)[:, None] + more
            if plan.pin:
                await_full(queues.v_ring, n)
            acc = finish_outer(pv, p, 0)
            release(queues.v_ring, n)
            p = as_operand(weights, queues.v)
            acc = [part * as_rows(decay, part)[:, None] for part in acc]
            n += 1
        if not plan.q_in_registers:
            release(queues.own_ring, done * GROUPS + GROUP)

        # The next tile's first product runs while this tile is written out.
        await_full(queues.v_ring, n)
        pv = start_outer(acc, p, stages(queues.v, n))
        done += 1
        index = next_tile(queues.feed, done, False)
        total = gl.convert_layout(gl.sum(sums, 1), rows.type.layout)
        factor = conclude(peak, total, rows, results.lse, scene, tile, walk, spec)
        acc = finish_outer(pv, p, 0)
        release(queues.v_ring, n)
        n += 1
        if plan.q_in_registers or plan.q_stages > 1:
            q, started = _start_tile(queues, done * GROUPS + GROUP, n, index < schedule.total, tiling, plan)
        acc = [part * as_rows(factor, part)[:, None] for part in acc]
        acc = [within_length(part, as_rows(rows, part), tile.own_length, scene) for part in acc]
        _write(acc, results, scene, tile, walk, spec, GROUP)
        tile, walk = locate(last_or(index, schedule), scene, schedule, spec, tiling)
        if not plan.q_in_registers and plan.q_stages == 1:  # The queries have only now begun to load.
            q, started = _start_tile(queues, done * GROUPS + GROUP, n, index < schedule.total, tiling, plan)
        qk = warpgroup_mma_wait(0, deps=[started])
    if results.staging is not None:
        tma.store_wait(0)


@gluon.jit
def attention_forward_sm90(
    q: Operand, k: Operand, v: Operand, scene: Scene, schedule: Schedule, out: gl.tensor, lse: gl.tensor,
    counter: gl.tensor, spec: gl.constexpr, tiling: gl.constexpr, plan: gl.constexpr, STAGED: gl.constexpr,
) -> None:  # fmt: skip
    queues = make_queues((q,), k, v, counter, tiling, plan)
    results = Results(out, allocate(out, tiling.own // ROWS) if STAGED else None, lse)
    if tiling.own == 2 * ROWS:
        gl.warp_specialize(
            [
                (_attend, (queues, results, scene, schedule, spec, tiling, plan, 0)),
                (_attend, (queues, results, scene, schedule, spec, tiling, plan, 1)),
                (load, ((q,), k, queues, scene, schedule, spec, tiling)),
                (load, ((), v, queues, scene, schedule, spec, tiling)),
            ],
            [4, 1, 1],
            [232, 40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_attend, (queues, results, scene, schedule, spec, tiling, plan, 0)),
                (_attend, (queues, results, scene, schedule, spec, tiling, plan, 1)),
                (_attend, (queues, results, scene, schedule, spec, tiling, plan, 2)),
                (load, ((q,), k, queues, scene, schedule, spec, tiling)),
                (load, ((), v, queues, scene, schedule, spec, tiling)),
            ],
            [4, 4, 1, 1],
            [160, 160, 32, 32],
        )
