"""What the kernels that own keys share: their loading warp, and the steps that do not depend on the division of work.

Scores are transposed, keys by queries, so that P and dS feed dV and dK straight from registers. A program sums over all
the query heads of its KV head: each *turn* is one block of queries of one head.
"""

from collections.abc import Sequence
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jaxattn.kernels.attention.hopper.feed import Feed, announce, draw, make_feed
from jaxattn.kernels.attention.hopper.matrices import ROWS, allocate, copy, copy_bias, size_of, store
from jaxattn.kernels.attention.portable.rows import head_start
from jaxattn.kernels.attention.records import Params, Schedule, Tensor
from jaxattn.kernels.attention.scores import Block, dropout_gain, hide, load_bias, scores
from jaxattn.kernels.attention.softmax import rebuilt_weights
from jaxattn.kernels.attention.tiles import Tile, Walk, block_start, deal, locate
from jaxattn.kernels.hopper import product_layout
from jaxattn.kernels.pipeline import WARPGROUP, Ring, make_ring, reserve, stage, stages


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    d_out: Tensor
    bias: Tensor
    statistics: tma.tensor_descriptor
    """Over `[examples * q_heads * statistics, padded rows]`."""


class Queues(NamedTuple):
    k: Sequence
    v: Sequence
    own_ring: Ring
    q: Sequence
    d_out: Sequence
    bias: Sequence
    statistics: Sequence
    """Delta, and then the shifts."""
    ring: Ring
    feed: Feed


@gluon.jit
def make_queues(
    inputs: Inputs, counter: gl.tensor, spec: gl.constexpr, tiling: gl.constexpr, OWN_STAGES: gl.constexpr,
    STAGES: gl.constexpr,
) -> Queues:  # fmt: skip
    vector: gl.constexpr = gl.NVMMASharedLayout(0, 32, rank=1)
    statistics = ()
    for _ in gl.static_range(1 + spec.lse_terms):
        statistics += (gl.allocate_shared_memory(gl.float32, [STAGES, tiling.step], vector),)
    return Queues(
        allocate(inputs.k, OWN_STAGES),
        allocate(inputs.v, OWN_STAGES),
        make_ring(OWN_STAGES, 1, 2 * WARPGROUP),
        allocate(inputs.q, STAGES),
        allocate(inputs.d_out, STAGES),
        allocate(inputs.bias, STAGES),
        statistics,
        make_ring(STAGES, 1, 2 * WARPGROUP),
        make_feed(counter, 2 * WARPGROUP),
    )


@gluon.jit
def turns(walk: Walk, tiling: gl.constexpr) -> tuple:
    return walk.first * tiling.sharing, walk.stop * tiling.sharing


@gluon.jit
def place_of(turn: gl.tensor, tile: Tile, walk: Walk, spec: gl.constexpr, tiling: gl.constexpr) -> tuple:
    """A turn's query head, its first query, and whether it needs a mask."""
    GROUP: gl.constexpr = tiling.sharing
    # Head by head, so that programs which share queries pass over them at nearly the same time, and find them in L2.
    member, step = 0, turn
    if GROUP > 1:
        member = (turn - walk.first * GROUP) // (walk.stop - walk.first)
        step = turn - walk.first * (GROUP - 1) - member * (walk.stop - walk.first)
    return tile.head * GROUP + member, block_start(walk, step, tiling), step < walk.edges


@gluon.jit
def load(
    inputs: Inputs, queues: Queues, params: Params, schedule: Schedule, spec: gl.constexpr, tiling: gl.constexpr
) -> None:
    COUNT: gl.constexpr = len(queues.statistics)
    dealt, done, n = deal(gl.program_id(0), schedule), 0, 0
    announce(queues.feed, done, dealt)
    while dealt[0] >= 0:
        tile, walk = locate(dealt, params, schedule, spec, tiling)
        first, stop = turns(walk, tiling)
        for turn in range(first, stop):
            head, start, _edge = place_of(turn, tile, walk, spec, tiling)
            barrier = reserve(queues.ring, n, size_of(inputs.q, inputs.d_out, inputs.bias) + 4 * COUNT * tiling.step)
            copy_bias(inputs.bias, stages(queues.bias, n), barrier, params, tile.example, head, start, tile.start)
            place = (tile.example, head, start, tile.other_length, params.q_size)
            copy(inputs.q, stages(queues.q, n), barrier, *place)
            copy(inputs.d_out, stages(queues.d_out, n), barrier, *place)
            row = COUNT * (tile.example * spec.q_heads + head)
            for i in gl.static_range(COUNT):
                tma.async_load(inputs.statistics, [row + i, start], barrier, stage(queues.statistics[i], n))
            n += 1
            if turn == first:  # After the first queries, whose buffer comes free sooner.
                barrier = reserve(queues.own_ring, done, size_of(inputs.k, inputs.v))
                place = (
                    tile.example,
                    head // (spec.q_heads // spec.kv_heads),
                    tile.start,
                    tile.own_length,
                    params.kv_size,
                )
                copy(inputs.k, stages(queues.k, done), barrier, *place)
                copy(inputs.v, stages(queues.v, done), barrier, *place)
        done += 1
        dealt = draw(queues.feed, schedule, done)
        announce(queues.feed, done, dealt)


@gluon.jit
def per_query(buffer: gl.shared_memory_descriptor, n: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    """A statistic for 64 of the turn's queries."""
    return stage(buffer, n).slice(HALF * ROWS, ROWS).load(gl.SliceLayout(0, product_layout(ROWS)))[None, :]


@gluon.jit
def block_weights(
    qk: gl.tensor, queues: Queues, n: gl.tensor, edge: gl.tensor, params: Params, tile: Tile, block: Block,
    spec: gl.constexpr, tiling: gl.constexpr, GROUP: gl.constexpr, HALF: gl.constexpr,
) -> tuple:  # fmt: skip
    """For one warpgroup's 64 keys, and 64 of the turn's queries."""
    if len(queues.bias) > 0:
        staged = stage(queues.bias[0], n).slice(HALF * ROWS, ROWS).slice(GROUP * ROWS, ROWS, dim=1)
        bias = staged.permute((1, 0)).load(qk.type.layout)
    else:
        bias = load_bias(params, tile, block)
    s, slope = scores(qk, bias, params, tile, block, spec)
    if edge:
        s = hide(s, params, tile, block, tiling)
    return rebuilt_weights(s, [per_query(x, n, HALF) for x in queues.statistics[1:]], tile, spec), slope


@gluon.jit
def store_dk(
    acc: gl.tuple, dk: gl.tensor, start: gl.tensor, params: Params, tile: Tile, walk: Walk, spec: gl.constexpr,
    tiling: gl.constexpr,
) -> None:  # fmt: skip
    HEADS: gl.constexpr = spec.q_heads // tiling.sharing
    head = head_start(dk, walk.slot, params.kv_size, tile.head, HEADS, spec.head_dim)
    store([part * tile.scale for part in acc], head, start, params.kv_size, HEADS, spec.head_dim)


@gluon.jit
def store_dv(
    acc: gl.tuple, dv: gl.tensor, start: gl.tensor, params: Params, tile: Tile, walk: Walk, spec: gl.constexpr,
    tiling: gl.constexpr,
) -> None:  # fmt: skip
    HEADS: gl.constexpr = spec.q_heads // tiling.sharing
    head = head_start(dv, walk.slot, params.kv_size, tile.head, HEADS, spec.value_dim)
    store([dropout_gain(part, params) for part in acc], head, start, params.kv_size, HEADS, spec.value_dim)
