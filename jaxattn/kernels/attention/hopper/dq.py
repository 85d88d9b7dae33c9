"""dQ on its own, for when it must be deterministic, or the key-major kernel has no room to add it up."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from jaxattn.kernels.attention.hopper.matrices import (
    ROWS, as_operand, as_rows, block_at, finish_outer, row_numbers, start_inner, start_outer, store, zeros,
)  # fmt: skip
from jaxattn.kernels.attention.hopper.pipeline import await_full, next_tile, release, resident, stages
from jaxattn.kernels.attention.hopper.query_major import Queues, load, make_queues
from jaxattn.kernels.attention.portable.rows import head_start
from jaxattn.kernels.attention.portable.statistics import Statistics, load_statistics
from jaxattn.kernels.attention.records import Operand, Scene, Schedule
from jaxattn.kernels.attention.scores import hide, scores
from jaxattn.kernels.attention.softmax import score_gradient, weights, within_length
from jaxattn.kernels.attention.tiles import block_start, locate


class Plan(NamedTuple):
    q_stages: int
    k_stages: int
    v_stages: int
    scaled: bool
    """If not, dQ lacks its factor of `scale`."""


@gluon.jit
def _accumulate(
    queues: Queues, statistics: Statistics, dq: gl.tensor, scene: Scene, schedule: Schedule, spec: gl.constexpr,
    tiling: gl.constexpr, plan: gl.constexpr, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    index, done, n = gl.program_id(0), 0, 0
    while index < schedule.total:
        tile, walk = locate(index, scene, schedule, spec, tiling)
        share, start = 2 * done + GROUP, tile.start + GROUP * ROWS
        rows = row_numbers(start, tiling.step)
        shift, delta = load_statistics(statistics, tile.example, tile.head, rows, spec)
        acc = zeros(queues.k)
        await_full(queues.own_ring, share)
        for step in range(walk.first, walk.stop):
            q, d_out = resident(queues.own[0], share, n), resident(queues.own[1], share, n)
            await_full(queues.k_ring, n)
            qk = start_inner(q, stages(queues.k, n))
            await_full(queues.v_ring, n)
            dp = start_inner(d_out, stages(queues.v, n))
            block = block_at(tile.head, rows, block_start(walk, step, tiling), tiling)
            s, slope = scores(warpgroup_mma_wait(len(d_out), deps=[qk]), scene, tile, block, spec)
            if step < walk.edges:
                s = hide(s, scene, tile, block, tiling)
            p = weights(s, shift[:, None], tile, spec) * slope
            await_full(
                queues.v_ring, n
            )  # Long since true: its branch keeps ptxas from waiting before the exponentials.
            dp = warpgroup_mma_wait(0, deps=[dp])
            release(queues.v_ring, n)
            ds = as_operand(score_gradient(p, dp, delta[:, None], scene, tile, block, spec), queues.k)
            acc = finish_outer(start_outer(acc, ds, stages(queues.k, n)), ds, 0)
            release(queues.k_ring, n)
            n += 1
        release(queues.own_ring, share)
        if plan.scaled:
            acc = [part * tile.scale for part in acc]
        acc = [within_length(part, as_rows(rows, part), tile.own_length, scene) for part in acc]
        head = head_start(dq, walk.slot, scene.q_size, tile.head, spec.q_heads, spec.head_dim)
        store(acc, head, start, scene.q_size, spec.q_heads, spec.head_dim)
        done += 1
        index = next_tile(queues.feed, done, False)


@gluon.jit
def attention_dq_sm90(
    q: Operand, k: Operand, v: Operand, d_out: Operand, statistics: Statistics, scene: Scene, schedule: Schedule,
    dq: gl.tensor, counter: gl.tensor, spec: gl.constexpr, tiling: gl.constexpr, plan: gl.constexpr,
) -> None:  # fmt: skip
    queues = make_queues((q, d_out), k, v, counter, tiling, plan)
    gl.warp_specialize(
        [
            (_accumulate, (queues, statistics, dq, scene, schedule, spec, tiling, plan, 0)),
            (_accumulate, (queues, statistics, dq, scene, schedule, spec, tiling, plan, 1)),
            (load, ((q, d_out), k, queues, scene, schedule, spec, tiling)),
            (load, ((), v, queues, scene, schedule, spec, tiling)),
        ],
        [4, 1, 1],
        [232, 40, 40],
    )
