"""The `write_pages` primitive."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.pages import WritePagesConfig, WriteProblem, rule
from jaxattn.configs.selection import Family, Registry
from jaxattn.configs.tiles import cdiv, power_of_two
from jaxattn.lowering.primitive import Call
from jaxattn.lowering.quantize.operands import E4M3_FNUZ, Scheme
from jaxattn.lowering.runtime.batch import per_example
from jaxattn.lowering.runtime.launch import launch
from jaxattn.lowering.runtime.records import Updated
from jaxattn.lowering.serving.operands import Cache, readable
from jaxattn.lowering.serving.primitives import PAGES, ServingOp, for_each_example
from jaxattn.lowering.sharding.division import Axes


class Operands(NamedTuple):
    """Shapes are given after the batch axes."""

    pages: Cache
    """What is written: it has scales only if each token has its own."""
    x: Cache
    """`[..., Hkv, D]`, with scales if it is quantised already."""
    slots: jax.Array
    fixed_scales: Any = None
    """`[1, 1, Hkv or 1, groups]`, of the whole cache."""


def write(operands: Operands, group: int) -> Cache:
    """In plain JAX, for operands with no batch axes. `group` channels share a scale."""
    pages, x, slots, fixed = operands
    count, page_size, heads, _ = pages.rows.shape
    if pages.rows.size == 0:
        return pages
    x, slots = jax.tree.map(lambda a: a.reshape(slots.size, *a.shape[-2:]), x), slots.ravel()
    if x.rows.dtype != pages.rows.dtype:
        scales = None if fixed is None else jnp.broadcast_to(fixed[0], (slots.size, heads, fixed.shape[-1]))
        scheme = Scheme((group,), pages.rows.dtype, (pages.scales if fixed is None else fixed).dtype)
        quantised = scheme.apply(x.rows, scales)
        x = Cache(quantised.values, quantised.scales if fixed is None else None)
    place = jnp.where(slots < 0, count, slots // page_size), slots % page_size

    def store(old: jax.Array, new: jax.Array) -> jax.Array:
        return jax.lax.platform_dependent(
            old, new, *place, default=_scatter, cpu=_row_by_row if old.dtype.itemsize == 1 else _scatter
        )

    return jax.tree.map(store, pages, x)


def _scatter(old: jax.Array, new: jax.Array, page: jax.Array, row: jax.Array) -> jax.Array:
    return old.at[page, row].set(new, mode="drop")


def _row_by_row(old: jax.Array, new: jax.Array, page: jax.Array, row: jax.Array) -> jax.Array:
    """To scatter FP8, XLA on a CPU widens the whole array."""
    order = jnp.argsort(page >= len(old))

    def one(i: jax.Array, old: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice(
            old, new[order[i]][None, None], (page[order[i]], row[order[i]], *np.zeros(2, np.int32))
        )

    return jax.lax.fori_loop(0, (page < len(old)).sum(), one, old)


class _Write(ServingOp):
    """Its option is the number of channels that share a scale."""

    name = "write_pages"
    registry = Registry([Family(WritePagesConfig, rule, "jaxattn.lowering.pages.launches")])

    def results(self, operands: Operands, call: Call) -> Cache:
        if any(x.shape[: call.batch_rank] != call.batch(operands) for x in jax.tree.leaves(operands.pages)):
            raise ValueError(
                "write_pages cannot write to pages that the examples of a vmap share: "
                "map the pages too, or make one call with x [B, ..., Hkv, D] and slots [B, ...]"
            )
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands.pages)

    def problem(self, operands: Operands, call: Call) -> WriteProblem:
        x = operands.x.rows
        rows = math.prod((*call.batch(operands), *x.shape[call.batch_rank : -1]))
        return WriteProblem(rows, x.shape[-1], call.options, x.dtype.itemsize, x.dtype != operands.pages.rows.dtype)

    def axes(self, operands: Operands, call: Call) -> tuple[Any, Any]:
        tokens = operands.slots.ndim - call.batch_rank
        return Operands._make([PAGES, Axes((*[None] * tokens, "heads")), Axes(), PAGES]), PAGES

    def plain(self, operands: Operands, call: Call) -> Cache:
        return for_each_example(lambda one: write(one, call.options), operands, call.batch_rank)

    def kernels(self, operands: Operands, call: Call, config: WritePagesConfig, arch: Architecture) -> Cache:
        from jaxattn.kernels.pages import Shape, Source, write_rows

        pages, batch, problem = operands.pages, call.batch(operands), self.problem(operands, call)
        count, page_size, heads, width = pages.rows.shape[-4:]
        groups = cdiv(width, problem.group)
        (rows, scales), slots = jax.tree.map(lambda x: per_example(x, batch), (operands.x, operands.slots))
        fixed = operands.fixed_scales
        if fixed is not None:
            fixed = jnp.broadcast_to(fixed.astype(jnp.float32), (*batch, 1, 1, heads, groups))
        written = launch(
            *(write_rows, cdiv(problem.rows, config.rows), arch, {"num_warps": config.warps}),
            source=Source(
                readable(rows, arch), readable(scales, arch), fixed, slots, slots.size, slots.size // len(slots)
            ),
            capacity=count * page_size,
            pages=readable(Updated(pages.rows), arch),
            scales=None if pages.scales is None else readable(Updated(pages.scales), arch),
            shape=Shape(config.rows, heads, width, problem.group, power_of_two(groups), power_of_two(problem.group)),
            FNUZ=pages.rows.dtype == E4M3_FNUZ,
        )
        return Cache(*written)


write_op = _Write()
