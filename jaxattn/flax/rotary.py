"""RoPE's frequencies, and its tables for one call of a layer."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.flax.arguments import size
from jaxattn.ops.arguments import array


def frequencies(rope: Any, rope_dim: int | None, head_dim: int) -> tuple[float, ...]:
    given = np.asarray(rope, np.float64)
    if given.ndim:
        if rope_dim is not None:
            raise ValueError("rope_dim goes with a base: frequencies turn two channels each")
        if given.ndim > 1 or not 0 < given.size <= head_dim // 2 or not np.isfinite(given).all():
            raise ValueError(f"rope must hold 1 to {head_dim // 2} finite frequencies, got shape {given.shape}")
        return tuple(given.tolist())
    if isinstance(rope, bool) or not 0 < given < np.inf:
        raise ValueError(f"rope must be a positive base such as 10000, a list of frequencies or None, got {rope!r}")
    if (turned := size("rope_dim", rope_dim, default=head_dim)) % 2 or turned > head_dim:
        raise ValueError(f"rope_dim must be even and at most the head dim, {head_dim}, got {turned}")
    return tuple((given ** (-np.arange(0, turned, 2) / turned)).tolist())


def checked(positions: Any, tokens: tuple[int, ...]) -> jax.Array:
    positions = array("positions", positions, "integer")
    if positions.shape not in (tokens, tokens[-1:]):
        raise ValueError(f"positions must have shape {tokens} or {tokens[-1:]}, got {positions.shape}")
    return positions


def turn(
    op: Callable[..., Any], q: jax.Array, k: jax.Array, positions: Any, frequencies: tuple[float, ...]
) -> tuple[jax.Array, jax.Array]:
    """Calls `op(q, k, cos, sin)`. The tables have a row for each token, so no position is too large for them."""
    positions = jnp.arange(q.shape[-3]) if positions is None else checked(positions, q.shape[:-2])
    if positions.ndim > 1:
        positions += jnp.zeros_like(q.sum((-2, -1)), positions.dtype)  # `vmap` needs them sharded alike.
        for _ in positions.shape[:-1]:
            op = jax.vmap(op)
    radians = np.array(frequencies or (0,), np.float32, ndmin=positions.ndim + 1)  # The op turns at least one pair.
    angles = positions[..., None].astype(jnp.float32) * radians
    return op(q, k, jnp.cos(angles), jnp.sin(angles))
