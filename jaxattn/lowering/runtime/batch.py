"""Flattens an op's batch axes into one, for a kernel or for plain JAX."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def flat(x: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    """`x` with its own batch axes merged, and nothing copied. Read it through `example_table`."""
    return x.reshape(math.prod(x.shape[: len(batch)]), *x.shape[len(batch) :])


def example_table(shape: tuple[int, ...], batch: tuple[int, ...]) -> np.ndarray | None:
    """For each example of the batch, its place in a `flat` operand of this shape. None if each has its own."""
    own = shape[: len(batch)]
    if own == batch:
        return None
    return np.broadcast_to(np.arange(math.prod(own), dtype=np.int32).reshape(own), batch).ravel()


def per_example(x: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    """`x` with one batch axis and a copy for each example. For small operands."""
    return flat(jnp.broadcast_to(x, (*batch, *x.shape[len(batch) :])), batch)


def each_example[T](function: Callable[[T], Any], operands: T, batch: tuple[int, ...]) -> Any:
    """Runs a function that knows no batch axes on one example after another."""
    count, rank = math.prod(batch), len(batch)

    def one(example: Any) -> Any:
        def own(x: jax.Array) -> jax.Array:
            if math.prod(x.shape[:rank]) == 1:
                return x.reshape(x.shape[rank:])
            table = example_table(x.shape, batch)
            return flat(x, batch)[example if table is None else jnp.asarray(table)[example]]

        return function(jax.tree.map(own, operands))

    if count == 1:
        return jax.tree.map(lambda x: x.reshape(batch + x.shape), one(0))
    if count == 0:
        like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[rank:], x.dtype), operands)
        return jax.tree.map(lambda x: jnp.zeros(batch + x.shape, x.dtype), jax.eval_shape(function, like))
    return jax.tree.map(lambda x: x.reshape(batch + x.shape[1:]), jax.lax.map(one, jnp.arange(count)))
