"""Joins the projections of q, k and v into one."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxattn.flax.linear import Projection

_SETTINGS = "dtype", "precision", "preferred_element_type", "implementation", "batch_invariant", "use_bias"


def merged(**projections: Any) -> Projection:
    """Its result is `[Hkv, G + 2, D]`: each KV head's queries, key and value. So devices can divide it by heads."""
    query, key, _ = projections.values()
    for name, module in projections.items():
        if not _is_bare(module):
            raise ValueError(f"merge_qkv needs the layer's own {name}, with no adapter and not yet quantised")
        if differing := [each for each in _SETTINGS if getattr(module, each) != getattr(query, each)]:
            raise ValueError(f"merge_qkv needs {name} to have the {differing[0]} of query")
    heads, dim = key.out_features
    qkv: Projection = nnx.clone(query)
    for name in ("kernel", "bias") if query.use_bias else ("kernel",):
        parts = [getattr(module, name)[...] for module in projections.values()]
        grouped = [x.reshape(*x.shape[:-2], heads, x.shape[-2] // heads, dim) for x in parts]
        setattr(qkv, name, getattr(query, name).replace(jnp.concatenate(grouped, -2)))
    qkv.out_features, qkv.mergeable = qkv.kernel.shape[-3:], False
    return qkv


def _is_bare(module: Any) -> bool:
    """qwix adds its arrays to a layer, or puts its own in the place of the kernel."""
    if type(module) is not Projection or not isinstance(module.kernel, nnx.Param):
        return False
    return set(nnx.state(module)) <= {"kernel", "bias"} and isinstance(module.kernel.get_value(), jax.Array)
