"""What the kernels that own keys share: their loading warp, and the steps that do not depend on the division of work.

Scores are transposed, keys by queries, so that P and dS feed dV and dK straight from registers. A program sums over all
the query heads of its KV head: each *turn* is one block of queries of one head.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jaxattn.kernels.attention.hopper.matrices import allocate, copy, product_layout, size_of, store
from jaxattn.kernels.attention.hopper.pipeline import (
    WARPGROUP, Feed, Ring, make_feed, make_ring, next_tile, reserve, stage, stages,
)  # fmt: skip
from jaxattn.kernels.attention.portable.rows import head_start
from jaxattn.kernels.attention.records import Operand, Scene, Schedule
from jaxattn.kernels.attention.scores import Block, dropout_gain, hide, scores
from jaxattn.kernels.attention.softmax import weights
from jaxattn.kernels.attention.tiles import Tile, Walk, block_start, locate


class Inputs(NamedTuple):
    q: Operand
    k: Operand
    v: Operand
    d_out: Operand
    statistics: tma.tensor_descriptor
    """Over `[examples * q_heads * 2, padded rows]`."""


class Queues(NamedTuple):
    k: tuple
    v: tuple
    own_ring: Ring
    q: tuple
    d_out: tuple
    shift: gl.shared_memory_descriptor
    delta: gl.shared_memory_descriptor
    ring: Ring
    feed: Feed


@gluon.jit
def make_queues(
    inputs: Inputs, counter: gl.tensor, tiling: gl.constexpr, OWN_STAGES: gl.constexpr, STAGES: gl.constexpr
) -> Queues:
    vector: gl.constexpr = gl.NVMMASharedLayout(0, 32, rank=1)
    return Queues(
        allocate(inputs.k, OWN_STAGES),
        allocate(inputs.v, OWN_STAGES),
        make_ring(OWN_STAGES, 1, 2 * WARPGROUP),
        allocate(inputs.q, STAGES),
        allocate(inputs.d_out, STAGES),
        gl.allocate_shared_memory(gl.float32, [STAGES, tiling.step], vector),
        gl.allocate_shared_memory(gl.float32, [STAGES, tiling.step], vector),
        make_ring(STAGES, 1, 2 * WARPGROUP),
        make_feed(counter, 2 * WARPGROUP),
    )


@gluon.jit
def turns(walk: Walk, spec: gl.constexpr) -> tuple:
    return walk.first * (spec.q_heads // spec.kv_heads), walk.stop * (spec.q_heads // spec.kv_heads)


@gluon.jit
def place_of(turn: gl.tensor, tile: Tile, walk: Walk, spec: gl.constexpr, tiling: gl.constexpr) -> tuple:
    """A turn's query head, its first query, and whether it needs a mask."""
    GROUP: gl.constexpr = spec.q_heads // spec.kv_heads
    step = (gl.cast(turn, gl.uint32) // GROUP).to(gl.int32)
    return (tile.head - step) * GROUP + turn, block_start(walk, step, tiling), step < walk.edges


@gluon.jit
def load(
    inputs: Inputs, queues: Queues, scene: Scene, schedule: Schedule, spec: gl.constexpr, tiling: gl.constexpr
) -> None:
    index, done, n = gl.program_id(0), 0, 0
    while index < schedule.total:
        tile, walk = locate(index, scene, schedule, spec, tiling)
        first, stop = turns(walk, spec)
        for turn in range(first, stop):
            head, start, _edge = place_of(turn, tile, walk, spec, tiling)
            barrier = reserve(queues.ring, n, size_of(inputs.q, inputs.d_out) + 8 * tiling.step)
            place = (tile.example, head, start, tile.other_length, scene.q_size)
            copy(inputs.q, stages(queues.q, n), barrier, *place)
            copy(inputs.d_out, stages(queues.d_out, n), barrier, *place)
            row = 2 * (tile.example * spec.q_heads + head)
            tma.async_load(inputs.statistics, [row, start], barrier, stage(queues.shift, n))
            tma.async_load(inputs.statistics, [row + 1, start], barrier, stage(queues.delta, n))
            n += 1
            if turn == first:  # After the first queries, whose buffer comes free sooner.
                barrier = reserve(queues.own_ring, done, size_of(inputs.k, inputs.v))
                place = (tile.example, tile.head, tile.start, tile.own_length, scene.kv_size)
                copy(inputs.k, stages(queues.k, done), barrier, *place)
                copy(inputs.v, stages(queues.v, done), barrier, *place)
        done += 1
        index = next_tile(queues.feed, done, True)


@gluon.jit
def per_query(buffer: gl.shared_memory_descriptor, n: gl.tensor) -> gl.tensor:
    return stage(buffer, n).load(gl.SliceLayout(0, product_layout(buffer.shape[1])))[None, :]


@gluon.jit
def block_weights(
    qk: gl.tensor, shift: gl.tensor, edge: gl.tensor, scene: Scene, tile: Tile, block: Block, spec: gl.constexpr,
    tiling: gl.constexpr,
) -> tuple:  # fmt: skip
    s, slope = scores(qk, scene, tile, block, spec)
    if edge:
        s = hide(s, scene, tile, block, tiling)
    return weights(s, shift, tile, spec), slope


@gluon.jit
def store_dk(
    acc: gl.tuple, dk: gl.tensor, start: gl.tensor, scene: Scene, tile: Tile, walk: Walk, spec: gl.constexpr
) -> None:
    head = head_start(dk, walk.slot, scene.kv_size, tile.head, spec.kv_heads, spec.head_dim)
    store([part * tile.scale for part in acc], head, start, scene.kv_size, spec.kv_heads, spec.head_dim)


@gluon.jit
def store_dv(
    acc: gl.tuple, dv: gl.tensor, start: gl.tensor, scene: Scene, tile: Tile, walk: Walk, spec: gl.constexpr
) -> None:
    head = head_start(dv, walk.slot, scene.kv_size, tile.head, spec.kv_heads, spec.value_dim)
    store([dropout_gain(part, scene) for part in acc], head, start, scene.kv_size, spec.kv_heads, spec.value_dim)
