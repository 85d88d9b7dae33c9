"""dQ on its own, for when it must be deterministic, or the key-major kernel has no room to add it up."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jaxattn.kernels.attention.hopper.feed import follow
from jaxattn.kernels.attention.hopper.matrices import (
    as_operand,
    as_rows,
    block_at,
    finish,
    finish_outer,
    row_numbers,
    start_inner,
    start_outer,
    store,
    zeros,
)
from jaxattn.kernels.attention.hopper.query_major import Inputs, Queues, bias_of, load, make_queues
from jaxattn.kernels.attention.portable.rows import head_start
from jaxattn.kernels.attention.portable.statistics import Statistics, load_statistics
from jaxattn.kernels.attention.records import Params, Schedule
from jaxattn.kernels.attention.scores import hide, scores, sloped
from jaxattn.kernels.attention.softmax import rebuilt_weights, score_gradient, within_length
from jaxattn.kernels.attention.tiles import block_start, locate
from jaxattn.kernels.pipeline import await_full, release, resident, stages


@gluon.jit
def _accumulate(
    queues: Queues, statistics: Statistics, dq: gl.tensor, params: Params, schedule: Schedule, spec: gl.constexpr,
    tiling: gl.constexpr, SCALED: gl.constexpr,
) -> None:  # fmt: skip
    dealt, done, n = follow(queues.feed, 0), 0, 0
    while dealt[0] >= 0:
        tile, walk = locate(dealt, params, schedule, spec, tiling)
        rows = row_numbers(tile.start, tiling.step)
        shifts, delta = load_statistics(statistics, tile.example, tile.head, rows, spec)
        acc = zeros(queues.k)
        await_full(queues.own_ring, done)
        for step in range(walk.first, walk.stop):
            await_full(queues.k_ring, n)
            qk = start_inner(resident(queues.own[0], done, n), stages(queues.k, n))
            await_full(queues.v_ring, n)
            dp = start_inner(resident(queues.own[1], done, n), stages(queues.v, n))
            block = block_at(tile.head, rows, block_start(walk, step, tiling), tiling)
            bias = bias_of(queues, n, params, tile, block, tiling)
            s, slope = scores(finish(len(queues.v), deps=[qk]), bias, params, tile, block, spec)
            if step < walk.edges:
                s = hide(s, params, tile, block, tiling)
            p = sloped(rebuilt_weights(s, [x[:, None] for x in shifts], tile, spec), slope, params)
            await_full(queues.v_ring, n)  # Long since true: its branch keeps ptxas from waiting ahead of the weights.
            dp = finish(0, deps=[dp])
            release(queues.v_ring, n)
            ds = as_operand(score_gradient(p, dp, delta[:, None], params, tile, block, spec), queues.k)
            acc = finish_outer(start_outer(acc, ds, stages(queues.k, n)), ds, 0)
            release(queues.k_ring, n)
            n += 1
        release(queues.own_ring, done)
        if SCALED:
            acc = [part * tile.scale for part in acc]
        acc = [within_length(part, as_rows(rows, part), tile.own_length, params) for part in acc]
        head = head_start(dq, walk.slot, params.q_size, tile.head, spec.q_heads, spec.head_dim)
        store(acc, head, tile.start, params.q_size, spec.q_heads, spec.head_dim)
        done += 1
        dealt = follow(queues.feed, done)


@gluon.jit
def attention_dq_sm90(
    inputs: Inputs, statistics: Statistics, params: Params, schedule: Schedule, dq: gl.tensor, counter: gl.tensor,
    spec: gl.constexpr, tiling: gl.constexpr, depths: gl.constexpr, SCALED: gl.constexpr,
) -> None:  # fmt: skip
    """`inputs.own` is q and d_out. Unless `SCALED`, dQ lacks its factor of `scale`."""
    queues = make_queues(inputs, counter, depths)
    gl.warp_specialize(
        [
            (_accumulate, (queues, statistics, dq, params, schedule, spec, tiling, SCALED)),
            (load, (inputs, queues, params, schedule, spec, tiling, True)),
            (load, (inputs, queues, params, schedule, spec, tiling, False)),
        ],
        [1, 1],
        [40, 40],
    )
