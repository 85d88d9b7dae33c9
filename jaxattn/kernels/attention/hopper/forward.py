"""The forward pass.

Each round starts one block's q·k and the *previous* block's p·v, and does the softmax while the second is under way.
The previous block may belong to the previous tile, so the pipeline stays full from one tile to the next.
"""

from collections.abc import Sequence
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jaxattn.kernels.attention.hopper import fp8
from jaxattn.kernels.attention.hopper.feed import follow
from jaxattn.kernels.attention.hopper.lazy_softmax import any_positive, exponents, lazy_advance, thread_sums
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
    tile_rows,
    zeros,
)
from jaxattn.kernels.attention.hopper.pages import hide_holes, locate_run, write_run
from jaxattn.kernels.attention.hopper.query_major import Inputs, Queues, bias_of, load, make_queues
from jaxattn.kernels.attention.portable.rows import head_start
from jaxattn.kernels.attention.records import Params, Schedule
from jaxattn.kernels.attention.scores import Block, dropped, hide, query_scales, scores
from jaxattn.kernels.attention.softmax import advance, conclude, decay_of, within_length
from jaxattn.kernels.attention.tiles import Tile, Walk, block_start, locate
from jaxattn.kernels.hopper import pinned, product_layout
from jaxattn.kernels.pipeline import await_full, release, stages

# Warpgroup g waits for its turn at named barrier 12 + g. Triton's own have lower numbers.
_GROUP = "{ .reg .u32 g; .reg .pred p; mov.u32 g, %tid.x; shr.u32 g, g, 7; "
FIRST_TURN = gl.constexpr(_GROUP + "setp.eq.u32 p, g, 1; @p bar.arrive 12, 256; }")
AWAIT_TURN = gl.constexpr(_GROUP + "add.u32 g, g, 12; bar.sync g, 256; }")
PASS_TURN = gl.constexpr(_GROUP + "sub.u32 g, 13, g; bar.arrive g, 256; }")


class Overlap(NamedTuple):
    """How the softmax hides behind the MMAs. `HopperAttention` describes both."""

    take_turns: bool
    lazy_softmax: bool


class Work(NamedTuple):
    """A tile, its walk, and its queries in shared memory."""

    tile: Tile
    walk: Walk
    q: Sequence
    q_scales: Sequence
    """One vector if the queries are FP8, or else empty."""


class Progress(NamedTuple):
    """A tile's output so far, which lacks the latest block; that block's weights; and the softmax's state."""

    acc: Sequence
    p: gl.tensor
    peak: gl.tensor
    sums: gl.tensor
    wary: gl.tensor
    narrow: Sequence
    """Empty, unless the values are FP8. Then it has the latest block's decay and the rows' maxima; `acc` and `sums`
    lack both that block and its decay; and `p` holds the weights' exponents."""


@gluon.jit
def _work(
    dealt: gl.tuple, queues: Queues, done: gl.tensor, params: Params, schedule: Schedule, spec: gl.constexpr,
    tiling: gl.constexpr,
) -> Work:  # fmt: skip
    if params.pages is None:
        tile, walk = locate(dealt, params, schedule, spec, tiling)
    else:
        tile, walk = locate_run(dealt, params, tiling)
    scales = ()
    if params.scales is not None:
        scales = (query_scales(row_numbers(tile.start, tiling.step), params, tile, spec),)
    return Work(tile, walk, stages(queues.own[0], done), scales)


@gluon.jit
def _masked_and_scaled(
    s: gl.tensor, edge: gl.tensor, work: Work, params: Params, block: Block, tiling: gl.constexpr
) -> tuple:
    """The scores times the signs of the queries' FP8 scales; and a positive gain, which has the rest of those."""
    gain = work.q_scales[0] * work.tile.gain
    odd = gl.where(gain > 0, 0.0, 1.0)
    if edge | any_positive(odd, odd, True):  # A scale may be 0 or negative, so a mask must come after it.
        sign = gl.where(gain == 0, 0.0, gl.where(gain < 0, -1.0, 1.0))
        s = hide(s * sign[:, None], params, work.tile, block, tiling)
    return s, gl.where(gain == 0, 1.0, gl.abs(gain))


@gluon.jit
def _start_values(so_far: Progress, values: gl.tuple) -> tuple:
    """The latest block's p·v, and the sums of all the weights so far."""
    if len(so_far.narrow) > 0:
        p, sums = fp8.weigh(so_far.p, values)
        return fp8.start_block(p, values), so_far.sums * as_rows(so_far.narrow[0], sums)[:, None] + sums
    else:
        return start_outer(so_far.acc, so_far.p, values), so_far.sums


@gluon.jit
def _finish_values(started: gl.tuple, so_far: Progress) -> list:
    if len(so_far.narrow) > 0:
        return fp8.add_block(so_far.acc, so_far.narrow[0], started)
    else:
        return finish_outer(started, so_far.p, 0)


@gluon.jit
def _round(
    so_far: Progress, work: Work, step: gl.tensor, queues: Queues, n: gl.tensor, params: Params, spec: gl.constexpr,
    tiling: gl.constexpr, overlap: gl.constexpr, FIRST: gl.constexpr,
) -> tuple:  # fmt: skip
    """Takes in block `n`. For a tile's `FIRST`, also returns the finished accumulator and sums of the tile before."""
    NARROW: gl.constexpr = len(so_far.narrow) > 0
    LAZY: gl.constexpr = overlap.lazy_softmax and not FIRST and not NARROW
    # Whether the queries' FP8 scales go into the gain, where they cost nothing.
    LATE: gl.constexpr = (LAZY or NARROW) and spec.folded and len(work.q_scales) > 0 and params.scores.softcap is None
    # Whether p·v must give up its registers before the keys' scales can have any.
    CROWDED: gl.constexpr = NARROW and len(queues.k_scales) > 0
    tile, walk = work.tile, work.walk
    # A program's very first round has no previous block: its p·v multiplies stale data, which goes unread.
    begun = n > 0 if FIRST else True
    await_full(queues.k_ring, n)
    if overlap.take_turns:
        gl.inline_asm(AWAIT_TURN)
    qk = start_inner(work.q, stages(queues.k, n))
    await_full(queues.v_ring, n - 1, begun)
    pv, earlier = _start_values(so_far, stages(queues.v, n - 1))
    if overlap.take_turns:
        gl.inline_asm(PASS_TURN)

    heads, rows = tile_rows(tile, tiling)
    block = block_at(heads if tiling.sharing == 1 else heads[:, None], rows, block_start(walk, step, tiling), tiling)
    bias = bias_of(queues, n, params, tile, block, tiling)
    qk = gl.convert_layout(finish(len(pv), deps=[qk]), product_layout(tiling.step), assert_trivial=True)
    if CROWDED:
        acc = _finish_values(pv, so_far)
    if len(queues.k_scales) > 0:
        qk *= stages(queues.k_scales, n)[0].load(gl.SliceLayout(0, product_layout(tiling.step)))[None, :]
    if len(work.q_scales) > 0 and not LATE:
        qk *= work.q_scales[0][:, None]
    s, _slope = scores(qk, bias, params, tile, block, spec)
    release(queues.k_ring, n)
    gain, wary, narrow = tile.gain, so_far.wary, ()
    if LATE:
        s, gain = _masked_and_scaled(s, step < walk.edges, work, params, block, tiling)
    elif step < walk.edges:
        s = hide_holes(hide(s, params, tile, block, tiling), params, walk, step, block, tiling)
    old = gl.full_like(so_far.peak, float("-inf")) if FIRST else so_far.peak
    if LAZY:
        second = step == walk.first + 1
        p, sums, peak, moved, wary = lazy_advance(s, gain, old, wary, second, queues.v, params, tile, block, spec)
    elif NARROW:
        peak, top = fp8.block_shift(s, gain, old if FIRST else so_far.narrow[1], spec)
    else:
        weights, peak, decay = advance(s, old, tile, spec)
        sums, moved = thread_sums(weights), True
        weights = dropped(weights, params, tile, block, spec)

    # Long since true. Its branch keeps ptxas from waiting for p·v ahead of the work above.
    await_full(queues.v_ring, n - 1, begun)
    if not CROWDED:
        acc = _finish_values(pv, so_far)
    if begun:
        release(queues.v_ring, n - 1)
    if NARROW:
        p, sums = exponents(s, gain, peak, spec, fp8.LIFT), gl.zeros_like(earlier)
        narrow = (decay_of(old, peak, spec), top)
    elif not LAZY:
        p = as_operand(weights, queues.v)
    if FIRST:
        result = Progress([gl.zeros_like(part) for part in acc], p, peak, sums, wary, narrow), acc, earlier
    elif NARROW:
        result = Progress(acc, p, peak, earlier, wary, narrow)
    else:
        if moved:
            if LAZY:
                decay = decay_of(old, peak, spec)
            earlier *= as_rows(decay, earlier)[:, None]
            acc = [part * as_rows(decay, part)[:, None] for part in acc]
        result = Progress(acc, p, peak, earlier + sums, wary, narrow)
    return result


@gluon.jit
def _write(
    acc: gl.tuple, sums: gl.tensor, so_far: Progress, work: Work, results: gl.tuple, params: Params,
    spec: gl.constexpr, tiling: gl.constexpr,
) -> None:  # fmt: skip
    out, lse = results
    tile, rows = work.tile, row_numbers(work.tile.start, tiling.step)
    total = gl.convert_layout(gl.sum(sums, 1), rows.type.layout)
    if params.pages is None:
        factor = conclude(so_far.peak, total, rows, lse, params, tile, work.walk.slot, spec)
        if len(so_far.narrow) > 0:
            factor *= gl.load(params.scales.v + tile.example * spec.q_heads + tile.head) * 2.0**-fp8.LIFT
        acc = [part * as_rows(factor, part)[:, None] for part in acc]
        acc = [within_length(part, as_rows(rows, part), tile.own_length, params) for part in acc]
        head = head_start(out, work.walk.slot, params.q_size, tile.head, spec.q_heads, spec.value_dim)
        store(acc, head, tile.start, params.q_size, spec.q_heads, spec.value_dim)
    else:
        write_run(acc, so_far.peak, total, tile, work.walk, results, params, spec, tiling)


@gluon.jit
def attend(
    queues: Queues, results: gl.tuple, params: Params, schedule: Schedule, spec: gl.constexpr, tiling: gl.constexpr,
    overlap: gl.constexpr,
) -> None:  # fmt: skip
    dealt, done, n = follow(queues.feed, 0), 0, 0
    work = _work(dealt, queues, done, params, schedule, spec, tiling)
    nothing = gl.zeros([tiling.own, tiling.step], gl.float32, product_layout(tiling.step))
    peak = gl.zeros([tiling.own], gl.float32, gl.SliceLayout(1, nothing.type.layout))
    if queues.v[0].dtype.is_fp8():
        blank, p, narrow = fp8.blank_sums(queues.v), nothing, (peak, peak)
    else:
        # Known zeros would be carried round the loop as single halves, and repacking those serialises the MMAs.
        blank, p, narrow = zeros(queues.v), pinned(as_operand(nothing, queues.v)), ()
    so_far = Progress(blank, p, peak, thread_sums(nothing), gl.to_tensor(0), narrow)
    if overlap.take_turns:
        gl.inline_asm(FIRST_TURN)

    while dealt[0] >= 0:
        last_work, last = work, so_far
        work = _work(dealt, queues, done, params, schedule, spec, tiling)
        await_full(queues.own_ring, done)
        so_far, acc, sums = _round(last, work, work.walk.first, queues, n, params, spec, tiling, overlap, True)
        if n > 0:
            _write(acc, sums, last, last_work, results, params, spec, tiling)
        n += 1
        for step in range(work.walk.first + 1, work.walk.stop):
            so_far = _round(so_far, work, step, queues, n, params, spec, tiling, overlap, False)
            n += 1
        release(queues.own_ring, done)
        done += 1
        dealt = follow(queues.feed, done)

    await_full(queues.v_ring, n - 1)
    pv, sums = _start_values(so_far, stages(queues.v, n - 1))
    _write(_finish_values(pv, so_far), sums, so_far, work, results, params, spec, tiling)


@gluon.jit
def attention_forward_sm90(
    inputs: Inputs, params: Params, schedule: Schedule, out: gl.tensor, lse: gl.tuple, counter: gl.tensor,
    spec: gl.constexpr, tiling: gl.constexpr, depths: gl.constexpr, overlap: gl.constexpr,
) -> None:  # fmt: skip
    queues = make_queues(inputs, counter, depths)
    gl.warp_specialize(
        [
            (attend, (queues, (out, lse), params, schedule, spec, tiling, overlap)),
            (load, (inputs, queues, params, schedule, spec, tiling, True)),
            (load, (inputs, queues, params, schedule, spec, tiling, False)),
        ],
        [1, 1],
        [24, 24],
    )
