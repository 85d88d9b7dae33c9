"""The launch of `write_pages`."""

import jax
import jax.numpy as jnp

from jaxattn import formats
from jaxattn.configs.architectures import Architecture
from jaxattn.configs.pages import WritePagesConfig, WriteProblem
from jaxattn.configs.tiles import cdiv, power_of_two
from jaxattn.kernels.pages import Shape, Source, write_rows
from jaxattn.lowering.attention.operands import Cache
from jaxattn.lowering.pages.operands import WriteOperands
from jaxattn.lowering.runtime.batch import per_example
from jaxattn.lowering.runtime.launch import launch
from jaxattn.lowering.runtime.records import Updated


def write(
    operands: WriteOperands, batch: tuple[int, ...], problem: WriteProblem, config: WritePagesConfig, arch: Architecture
) -> Cache:
    pages, fixed = operands.pages, operands.fixed_scales
    count, page_size, heads, width = pages.rows.shape[-4:]
    groups = cdiv(width, problem.group)
    (rows, scales), slots = jax.tree.map(lambda x: per_example(x, batch), (operands.x, operands.slots))
    if fixed is not None:
        fixed = jnp.broadcast_to(fixed.astype(jnp.float32), (*batch, 1, 1, heads, groups))
    written = launch(
        write_rows,
        cdiv(problem.rows, config.rows),
        arch,
        {"num_warps": config.warps},
        source=Source(rows, scales, fixed, slots, slots.size, slots.size // len(slots)),
        capacity=count * page_size,
        pages=Updated(pages.rows),
        scales=None if pages.scales is None else Updated(pages.scales),
        shape=Shape(config.rows, heads, width, problem.group, power_of_two(groups), power_of_two(problem.group)),
        FORMAT=formats.of(pages.rows.dtype),
    )
    return Cache(*written)
