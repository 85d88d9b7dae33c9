"""The loading warps of the kernels that own queries: the forward pass, and dQ.

Keys and values have a warp each, so that neither waits for a buffer of the other's. The warpgroups that multiply, one
for each 64 queries, are a single role: they run the same instructions, though not in step.
"""

from collections.abc import Sequence
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jaxattn.kernels.attention.hopper.feed import Feed, announce, follow, make_feed, next_place
from jaxattn.kernels.attention.hopper.fp8 import copy_transposed
from jaxattn.kernels.attention.hopper.matrices import allocate, copy, copy_bias, size_of
from jaxattn.kernels.attention.records import Params, Schedule, Tensor
from jaxattn.kernels.attention.scores import Block, load_bias
from jaxattn.kernels.attention.tiles import Tile, block_start, deal, locate
from jaxattn.kernels.hopper import product_layout
from jaxattn.kernels.pipeline import Ring, make_ring, reserve, stage, stages


class Depths(NamedTuple):
    """The stages of each queue."""

    own: int
    k: int
    v: int


class Inputs(NamedTuple):
    own: Sequence
    """The operands that have the queries' rows."""
    k: Tensor
    v: Tensor
    bias: Tensor
    k_scales: Tensor
    """Over `[examples * kv_heads, padded kv_size]` if q·k is taken in FP8. Otherwise it has no descriptor."""


class Queues(NamedTuple):
    own: Sequence
    own_ring: Ring
    k: Sequence
    bias: Sequence
    k_scales: Sequence
    """These two travel with the keys."""
    k_ring: Ring
    v: Sequence
    v_ring: Ring
    feed: Feed


@gluon.jit
def make_queues(inputs: Inputs, counter: gl.tensor, depths: gl.constexpr) -> Queues:
    vector: gl.constexpr = gl.NVMMASharedLayout(0, 32, rank=1)
    return Queues(
        [allocate(operand, depths.own) for operand in inputs.own],
        make_ring(depths.own, 1, gl.num_warps()),
        allocate(inputs.k, depths.k),
        allocate(inputs.bias, depths.k),
        [gl.allocate_shared_memory(gl.float32, [depths.k, x.block_shape[1]], vector) for x in inputs.k_scales.data],
        make_ring(depths.k, 1, gl.num_warps()),
        allocate(inputs.v, depths.v),
        make_ring(depths.v, 1, gl.num_warps()),
        make_feed(counter, gl.num_warps() + 1),
    )


@gluon.jit
def load(
    inputs: Inputs, queues: Queues, params: Params, schedule: Schedule, spec: gl.constexpr, tiling: gl.constexpr,
    KEYS: gl.constexpr,
) -> None:  # fmt: skip
    """Loads the values; or, if `KEYS`, everything else."""
    dealt, done, n = deal(gl.program_id(0), schedule) if KEYS else follow(queues.feed, 0), 0, 0
    while dealt[0] >= 0:
        tile, walk = locate(dealt, params, schedule, spec, tiling)
        kv_head = tile.head // (spec.q_heads // spec.kv_heads)
        if KEYS:
            barrier = reserve(queues.own_ring, done, size_of(*inputs.own))
            own_place = (tile.example, tile.head, tile.start, tile.own_length, params.q_size)
            for i in gl.static_range(len(inputs.own)):
                copy(inputs.own[i], stages(queues.own[i], done), barrier, *own_place)
        for step in range(walk.first, walk.stop):
            start = block_start(walk, step, tiling)
            place = (tile.example, kv_head, start, tile.other_length, params.kv_size)
            if KEYS:
                full = reserve(queues.k_ring, n, size_of(inputs.k, inputs.bias, inputs.k_scales))
                copy(inputs.k, stages(queues.k, n), full, *place)
                copy_bias(inputs.bias, stages(queues.bias, n), full, params, tile.example, tile.head, tile.start, start)
                if len(queues.k_scales) > 0:
                    row = tile.example * spec.kv_heads + kv_head
                    tma.async_load(inputs.k_scales.data[0], [row, start], full, stage(queues.k_scales[0], n))
                if n == 0:  # Only now, so that no values get ahead of the first queries and keys.
                    announce(queues.feed, done, dealt)
            elif queues.v[0].dtype.is_fp8():
                full = reserve(queues.v_ring, n, size_of(inputs.v))
                copy_transposed(inputs.v, stages(queues.v, n), full, tile.example, kv_head, start)
            else:
                copy(inputs.v, stages(queues.v, n), reserve(queues.v_ring, n, size_of(inputs.v)), *place)
            n += 1
        done += 1
        dealt = next_place(queues.feed, schedule, done, KEYS)


@gluon.jit
def bias_of(queues: Queues, n: gl.tensor, params: Params, tile: Tile, block: Block, tiling: gl.constexpr) -> gl.tensor:
    if len(queues.bias) > 0:
        bias = stage(queues.bias[0], n).load(product_layout(tiling.step))
    else:
        bias = load_bias(params, tile, block)
    return bias
