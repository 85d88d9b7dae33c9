"""Checks that `ragged_dot` and `moe` share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.lowering.quantize.operands import Quantized
from jaxattn.ops import arguments, weights


def operands(**named: Any) -> list[Any]:
    """The first is a plain array, and the others are weights."""
    name, x = next(iter(named.items()))
    if isinstance(x, Quantized):
        raise TypeError(f"{name} must be a plain array, got a Quantized")
    return [weights.single(*each) for each in zip(named, weights.matrices(**named), strict=True)]


def stack(name: str, x: Any, transposed: bool) -> Any:
    """A matrix for each group, as the primitives take them. Groups that share their scales each get a copy."""
    if isinstance(x, Quantized):
        matrices = x if x.ndim == 3 else merged_like(name, x, 1 if transposed else 2)
        x = Quantized.tree_unflatten(weights.blocked(name, matrices, k_first=not transposed).block, jax.tree.leaves(x))
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (x.shape[0], *leaf.shape[1:])), x)


def merged_like(name: str, x: Quantized, axis: int) -> Quantized:
    """The shapes of `x`, if its axis of gate and up were one with the next."""
    x.check()
    block = (1,) * (x.ndim - len(x.block)) + x.block
    halves, size = block[axis : axis + 2]
    if (halves, size) != (None, None) and (halves != 1 or size is None or x.shape[axis + 1] % size):
        raise ValueError(
            f"{name} must have a block of 1 on its axis of gate and up, and one that divides F, or be whole on both;"
            f" got {x.block} for shape {x.shape}"
        )
    leaves = [
        jax.ShapeDtypeStruct((*y.shape[:axis], y.shape[axis] * y.shape[axis + 1], *y.shape[axis + 2 :]), y.dtype)
        for y in jax.tree.leaves(x)
    ]
    return Quantized.tree_unflatten((*block[:axis], *block[axis + 1 :]), leaves)


def indices(name: str, value: Any) -> jax.Array:
    """As int32. Those that it cannot hold saturate, and so stay out of range."""
    limits = np.iinfo(np.int32)
    if isinstance(value, np.ndarray) and np.issubdtype(value.dtype, np.integer) and value.itemsize == 8:
        value = value.clip(max(limits.min, np.iinfo(value.dtype).min), limits.max).astype(np.int32)
    x = arguments.array(name, value, "integer")
    if (own := jnp.iinfo(x.dtype)).max > limits.max:
        x = jnp.clip(x, max(limits.min, own.min), limits.max)
    return x.astype(jnp.int32)


def bias(name: str, value: Any, groups: int, *columns: int) -> jax.Array | None:
    if value is None:
        return None
    if (x := arguments.array(name, value, "floating")).shape != (groups, *columns):
        raise ValueError(f"{name} must be {[groups, *columns]}, a row for each matrix, got shape {x.shape}")
    return x if x.dtype in arguments.KERNEL_DTYPES else x.astype(jnp.float32)
