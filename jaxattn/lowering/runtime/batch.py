"""Flattens an op's batch axes into one, for a kernel or for plain JAX."""

import math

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
