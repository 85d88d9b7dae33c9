"""dK and dV for head dims over 128, where one warpgroup's registers cannot hold both.

Two warpgroups share 64 keys. One computes the weights and dV, and hands the weights to the other, which computes dK.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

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
    as_operand,
    block_at,
    finish_outer,
    row_numbers,
    start_inner,
    start_outer,
    zeros,
)
from jaxattn.kernels.attention.records import Params, Schedule
from jaxattn.kernels.attention.scores import dropped, sloped
from jaxattn.kernels.attention.softmax import score_gradient
from jaxattn.kernels.attention.tiles import locate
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


@gluon.jit
def _accumulate(
    queues: Queues, handed: gl.shared_memory_descriptor, ring: Ring, out: gl.tensor, params: Params, schedule: Schedule,
    spec: gl.constexpr, tiling: gl.constexpr, VALUES: gl.constexpr,
) -> None:  # fmt: skip
    """Into `out`: dV if `VALUES`, else dK."""
    own, inner, outer = (queues.k, queues.q, queues.d_out) if VALUES else (queues.v, queues.d_out, queues.q)
    dealt, done, n = follow(queues.feed, 0), 0, 0
    while dealt[0] >= 0:
        tile, walk = locate(dealt, params, schedule, spec, tiling)
        rows = row_numbers(tile.start, tiling.step)
        acc = zeros(outer)
        first, stop = turns(walk, tiling)
        await_full(queues.own_ring, done)
        for turn in range(first, stop):
            await_full(queues.ring, n)
            started = start_inner(resident(own, done, n), stages(inner, n))
            head, start, edge = place_of(turn, tile, walk, spec, tiling)
            block = block_at(head, rows, start, tiling)
            if VALUES:
                qk = warpgroup_mma_wait(0, deps=[started])
                p, slope = block_weights(qk, queues, n, edge, params, tile, block, spec, tiling, 0, 0)
                await_free(ring, n)
                stage(handed, n).store(sloped(p, slope, params))
                publish(ring, n)
                left = as_operand(dropped(p, params, tile, block, spec), outer)
            else:
                delta = per_query(queues.statistics[0], n, 0)
                dp = warpgroup_mma_wait(0, deps=[started])
                await_full(ring, n)
                p = stage(handed, n).load(dp.type.layout)
                left = as_operand(score_gradient(p, dp, delta, params, tile, block, spec), outer)
            started_outer = start_outer(acc, left, stages(outer, n))
            if not VALUES:
                release(ring, n)
            acc = finish_outer(started_outer, left, 0)
            release(queues.ring, n)
            n += 1
        release(queues.own_ring, done)
        if VALUES:
            store_dv(acc, out, tile.start, params, tile, walk, spec, tiling)
        else:
            store_dk(acc, out, tile.start, params, tile, walk, spec, tiling)
        done += 1
        dealt = follow(queues.feed, done)


@gluon.jit
def attention_dkdv_wide_sm90(
    inputs: Inputs, params: Params, schedule: Schedule, dk: gl.tensor, dv: gl.tensor, counter: gl.tensor,
    spec: gl.constexpr, tiling: gl.constexpr, plan: gl.constexpr,
) -> None:  # fmt: skip
    queues = make_queues(inputs, counter, spec, tiling, plan.own_stages, plan.stages)
    layout: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 4, [1, 0])
    handed = gl.allocate_shared_memory(gl.float32, [2, tiling.own, tiling.step], layout)
    ring = make_ring(2, WARPGROUP, WARPGROUP)
    gl.warp_specialize(
        [
            (_accumulate, (queues, handed, ring, dv, params, schedule, spec, tiling, True)),
            (_accumulate, (queues, handed, ring, dk, params, schedule, spec, tiling, False)),
            (load, (inputs, queues, params, schedule, spec, tiling)),
        ],
        [4, 1],
        [232, 40],
    )
