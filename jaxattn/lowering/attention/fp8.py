"""FP8 operands of dense attention."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.lowering.attention.operands import Operands, Options


def result_dtype(operands: Operands, options: Options) -> Any:
    return jnp.dtype(options.dtype or operands.q.dtype)


def widened(x: jax.Array, scales: jax.Array, group: int) -> jax.Array:
    """In fp32. `group` channels share a scale, and the other axes broadcast."""
    return x.astype(jnp.float32) * jnp.repeat(scales.astype(jnp.float32), group, -1)[..., : x.shape[-1]]


def dequantized(operands: Operands, options: Options, names: str = "qkv") -> Operands:
    """With those of the named operands that are FP8 in the result's dtype."""
    changed: dict[str, Any] = {}
    for name, group in zip("qkv", options.groups, strict=True):
        x, scales = getattr(operands, name), getattr(operands, f"{name}_scales")
        if name in names and scales is not None:
            changed |= {name: widened(x, scales, group).astype(options.dtype), f"{name}_scales": None}
    return operands._replace(**changed)


def shared_flavour(operands: Operands) -> str:
    """The dtype of q and k, if a chip that has it can multiply them as they are."""
    whole = all(x is not None and x.shape[-1] == 1 for x in (operands.q_scales, operands.k_scales))
    # FP8 matrix instructions take 32 channels at a time.
    usable = whole and operands.q.dtype == operands.k.dtype and operands.q.shape[-1] > 16
    return operands.q.dtype.name if usable else ""
