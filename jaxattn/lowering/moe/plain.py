"""Routing and the weighted sum in plain JAX."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Routing(NamedTuple):
    """As the kernel's record of this name."""

    sizes: jax.Array
    tokens: jax.Array
    weights: jax.Array
    rows: jax.Array
    """`[T, top]`."""


def route(experts: jax.Array, weights: jax.Array, count: int) -> Routing:
    known = (experts >= 0) & (experts < count)
    keys = jnp.where(known, experts, count).ravel()
    slots = jnp.argsort(keys, stable=True).astype(jnp.int32)
    rows = jnp.argsort(slots).astype(jnp.int32).reshape(experts.shape)
    sizes = jnp.zeros(count, jnp.int32).at[keys].add(1, mode="drop")
    return Routing(sizes, slots // max(experts.shape[1], 1), weights.ravel()[slots], jnp.where(known, rows, -1))


def by_slot(x: jax.Array, rows: jax.Array) -> jax.Array:
    """What `x` has at each slot's row, or zeros."""
    return x.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def combine(results: jax.Array, rows: jax.Array, weights: jax.Array | None, dtype: Any) -> jax.Array:
    terms = by_slot(results, rows).astype(jnp.float32)
    return (terms if weights is None else terms * jnp.where(rows >= 0, weights, 0)[..., None]).sum(1).astype(dtype)
