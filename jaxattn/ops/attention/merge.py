"""Combines attention over disjoint sets of keys."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxattn.lowering.attention import plain
from jaxattn.lowering.primitive import own_rules
from jaxattn.ops.arguments import array, float_operands


@own_rules()
def merge_attention(outs: Sequence[ArrayLike], lses: Sequence[ArrayLike]) -> tuple[jax.Array, jax.Array]:
    """`(out, lse)` over all the keys, from results of `return_lse=True` over disjoint sets of them.

    At most one of the results may have had sinks. This is plain JAX, with every kind of derivative.
    """
    if len(outs) != len(lses) or not len(outs):
        raise ValueError(f"outs and lses must have one length of at least 1, got {len(outs)} and {len(lses)}")
    parts = float_operands(**{f"outs[{i}]": out for i, out in enumerate(outs)})
    logs = [array(f"lses[{i}]", lse, "floating").astype(jnp.float32) for i, lse in enumerate(lses)]
    shape = parts[0].shape
    for i, (out, lse) in enumerate(zip(parts, logs, strict=True)):
        if out.shape != shape:
            raise ValueError(f"outs[{i}] must have the shape of outs[0], {shape}, got {out.shape}")
        if not shape or lse.shape != shape[:-1]:
            raise ValueError(f"lses[{i}] must have shape {shape[:-1]} to match outs {shape}, got {lse.shape}")
    out, [lse] = plain.merge(jnp.stack(parts), [jnp.stack(logs)])
    return out.astype(parts[0].dtype), lse
