"""The loading warps of the kernels that own queries: the forward pass, and dQ.

Keys and values have a warp each, so that neither waits for a buffer of the other's.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jaxattn.kernels.attention.hopper.matrices import ROWS, allocate, copy, size_of
from jaxattn.kernels.attention.hopper.pipeline import (
    WARPGROUP,
    Feed,
    Ring,
    make_feed,
    make_ring,
    next_tile,
    reserve,
    stages,
)
from jaxattn.kernels.attention.records import Operand, Scene, Schedule
from jaxattn.kernels.attention.tiles import block_start, locate


class Queues(NamedTuple):
    own: tuple
    """Buffers for each operand that has the queries' rows. An item is one warpgroup's share of a tile."""
    own_ring: Ring
    k: tuple
    k_ring: Ring
    v: tuple
    v_ring: Ring
    feed: Feed


@gluon.jit
def make_queues(
    own: gl.tuple, k: Operand, v: Operand, counter: gl.tensor, tiling: gl.constexpr, plan: gl.constexpr
) -> Queues:
    GROUPS: gl.constexpr = tiling.own // ROWS
    return Queues(
        [allocate(operand, GROUPS * plan.q_stages) for operand in own],
        make_ring(GROUPS * plan.q_stages, 1, WARPGROUP),
        allocate(k, plan.k_stages),
        make_ring(plan.k_stages, 1, GROUPS * WARPGROUP),
        allocate(v, plan.v_stages),
        make_ring(plan.v_stages, 1, GROUPS * WARPGROUP),
        make_feed(counter, GROUPS * WARPGROUP + 1),
    )


@gluon.jit
def load(
    own: gl.tuple, operand: Operand, queues: Queues, scene: Scene, schedule: Schedule, spec: gl.constexpr,
    tiling: gl.constexpr,
) -> None:  # fmt: skip
    """With `own` operands, loads those and the keys. With none, loads the values."""
    GROUPS: gl.constexpr = tiling.own // ROWS
    KEYS: gl.constexpr = len(own) > 0
    buffers, ring = (queues.k, queues.k_ring) if KEYS else (queues.v, queues.v_ring)
    index, done, n = gl.program_id(0), 0, 0
    while index < schedule.total:
        tile, walk = locate(index, scene, schedule, spec, tiling)
        if KEYS:
            for group in gl.static_range(GROUPS):
                share, row = done * GROUPS + group, tile.start + group * ROWS
                barrier = reserve(queues.own_ring, share, size_of(*own))
                for i in gl.static_range(len(own)):
                    parts = stages(queues.own[i], share)
                    copy(own[i], parts, barrier, tile.example, tile.head, row, tile.own_length, scene.q_size)
        kv_head = tile.head // (spec.q_heads // spec.kv_heads)
        for step in range(walk.first, walk.stop):
            start = block_start(walk, step, tiling)
            barrier = reserve(ring, n, size_of(operand))
            copy(operand, stages(buffers, n), barrier, tile.example, kv_head, start, tile.other_length, scene.kv_size)
            n += 1
        done += 1
        index = next_tile(queues.feed, done, KEYS)
