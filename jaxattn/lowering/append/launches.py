"""The launch of `rope_append`."""

import jax
import jax.numpy as jnp

from jaxattn import formats
from jaxattn.configs.append import AppendConfig, AppendProblem
from jaxattn.configs.architectures import Architecture
from jaxattn.configs.tiles import cdiv
from jaxattn.kernels.append import Extent, Pages, Rotary, Shape, Table, Tokens, rope_append
from jaxattn.kernels.batch import Batched
from jaxattn.lowering.append.operands import AppendOperands, AppendOptions, query_like
from jaxattn.lowering.runtime.launch import launch
from jaxattn.lowering.runtime.records import Output, Updated


def append(
    operands: AppendOperands,
    options: AppendOptions,
    batch: tuple[int, ...],
    problem: AppendProblem,
    config: AppendConfig,
    arch: Architecture,
) -> list[jax.Array]:
    operands = jax.tree.map(lambda x: jnp.broadcast_to(x, (*batch, *x.shape[len(batch) :])), operands)
    held, like = operands.held, query_like(operands)
    q, k, v = operands.qkv if len(operands.qkv) == 3 else (operands.qkv[0], None, None)
    count, page_size = held.keys.rows.shape[-4:-2]
    tiling = config.tiling(problem)._replace(output=formats.of(held.keys.rows.dtype))
    each = cdiv(problem.length, tiling.tokens) * cdiv(problem.kv_heads, tiling.heads)
    # In a loop, XLA would copy new lengths over the old ones, with a launch of its own.
    extent, in_place = Extent(held.lengths, held.oldest), each == 1
    shared = operands.frequencies, *(operands.weights or (None, None))
    frequencies, q_weight, k_weight = (None if x is None else Batched(x, 1, None) for x in shared)
    sequences, width = operands.table.shape[-2:]
    q, *written = launch(
        rope_append,
        problem.sequences * each,
        arch,
        {"num_warps": config.warps},
        x=Tokens(q, k, v, operands.positions, operands.counts, problem.length),
        rotary=Rotary(frequencies, q_weight, k_weight, options.eps),
        table=Table(operands.table, sequences, width, count, options.room, options.left, options.ring),
        keys=Pages(*jax.tree.map(Updated, held.keys)),
        value_pages=Pages(*jax.tree.map(Updated, held.values)),
        extent=jax.tree.map(Updated, extent) if in_place else extent,
        q_out=Output((*batch, *like.shape), like.dtype),
        grown=None if in_place else jax.tree.map(lambda x: Output(x.shape, x.dtype), extent),
        HEAD=problem.layout,
        TILING=tiling,
        SHAPE=Shape(problem.q_heads, problem.group, page_size, arch.platform == "cuda" and problem.itemsize == 2),
    )
    fresh = 0 if in_place else len(jax.tree.leaves(extent))
    return [q, *written[fresh:], *written[:fresh]]
