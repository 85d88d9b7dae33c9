"""Quantisation in plain JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn import formats
from jaxattn.lowering.quantize.operands import Block, Quantized, Scheme, split_shape, spread


def quantize(x: jax.Array, scheme: Scheme, scales: jax.Array | None = None) -> Quantized:
    given, largest = scales is not None, formats.of(scheme.dtype).largest
    scales = find_scales(x, scheme) if scales is None else scales
    quotient = x.astype(jnp.float32) / spread(scales, x.shape, scheme.block)
    values = jnp.clip(quotient, -largest, largest)
    if given:  # A scale that is found from an infinity is no number itself.
        values = jnp.where(jnp.isinf(quotient), jnp.nan, values)
    # On a GPU, XLA would drop this rounding if the same program widened the values again.
    return Quantized(jax.lax.optimization_barrier(values.astype(scheme.dtype)), scales, scheme.block)


def find_scales(x: jax.Array, scheme: Scheme, mesh_axes: tuple[Any, ...] = ()) -> jax.Array:
    """For blocks that continue on the other devices along `mesh_axes`."""
    amax = jnp.abs(_in_blocks(x, scheme.block)).max(range(1, 2 * x.ndim, 2), initial=0).astype(jnp.float32)
    if mesh_axes:  # As integers, whose maximum keeps a NaN on every backend.
        amax = jax.lax.pmax(jnp.abs(amax).view(jnp.int32), mesh_axes).view(jnp.float32)
    amax, largest = jnp.maximum(amax, formats.SMALLEST_AMAX), np.float32(formats.of(scheme.dtype).largest)
    if scheme.scale_dtype != formats.E8M0.dtype:
        return amax / largest
    # ceil(log2(amax / largest)), in integers: a rounded quotient could land on the power of two below.
    exponent = (amax.view(jnp.int32) - largest.view(np.int32) + 0x7FFFFF) >> 23
    return jnp.where(jnp.isfinite(amax), 127 + exponent, 0xFF).astype(jnp.uint8).view(scheme.scale_dtype)


def _in_blocks(x: jax.Array, block: Block) -> jax.Array:
    """Splits each axis in two, padding its last block with zeros."""
    split = split_shape(x.shape, block)
    padded = jnp.pad(x, [(0, count * size - n) for (count, size), n in zip(split, x.shape, strict=True)])
    return padded.reshape([n for pair in split for n in pair])
