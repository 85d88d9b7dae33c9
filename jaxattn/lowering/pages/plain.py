"""`write_pages` and `page_slots` in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.lowering.attention.operands import Cache
from jaxattn.lowering.pages.operands import WriteOperands
from jaxattn.lowering.quantize.operands import Scheme
from jaxattn.lowering.quantize.plain import quantize


def write(operands: WriteOperands, group: int) -> Cache:
    """For operands with no batch axes. `group` channels share a scale."""
    pages, x, slots, fixed = operands
    count, page_size, heads, _ = pages.rows.shape
    if pages.rows.size == 0 or slots.size == 0:
        return pages
    x, slots = jax.tree.map(lambda a: a.reshape(slots.size, *a.shape[-2:]), x), slots.ravel()
    if x.rows.dtype != pages.rows.dtype:
        scales = None if fixed is None else jnp.broadcast_to(fixed[0], (slots.size, heads, fixed.shape[-1]))
        scheme = Scheme((group,), pages.rows.dtype, (pages.scales if fixed is None else fixed).dtype)
        quantised = quantize(x.rows, scheme, scales)
        x = Cache(quantised.values, quantised.scales if fixed is None else None)
    place = jnp.where(slots < 0, count, slots // page_size), slots % page_size

    def store(old: jax.Array, new: jax.Array) -> jax.Array:
        return jax.lax.platform_dependent(
            old, new, *place, default=_scatter, cpu=_row_by_row if old.dtype.itemsize == 1 else _scatter
        )

    return jax.tree.map(store, pages, x)


def find_slots(
    count: int, page_size: int, table: jax.Array, positions: jax.Array, bounds: jax.Array | None
) -> jax.Array:
    """In a cache of `count` pages. `bounds` are those of packed sequences."""
    if table.size == 0 or page_size == 0:
        return jnp.full_like(positions, -1)
    sequence = jax.lax.broadcasted_iota(jnp.int32, positions.shape, 0)
    if bounds is not None:
        sequence = jnp.searchsorted(jax.lax.cummax(bounds), sequence, side="right", method="compare_all") - 1
    page = table.at[sequence, positions // page_size].get(mode="fill", fill_value=-1, wrap_negative_indices=False)
    return jnp.where((page >= 0) & (page < count), page * page_size + positions % page_size, -1)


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
