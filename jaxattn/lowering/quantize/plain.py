"""Quantisation in plain JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn import formats
from jaxattn.lowering.quantize.operands import (
    FP8_DTYPES,
    UNSIGNED_DTYPES,
    Block,
    Quantized,
    QuantizeOperands,
    Scheme,
    split_shape,
    spread,
)


def quantize(x: jax.Array, scheme: Scheme, scales: jax.Array | None = None, zero_points: Any = None) -> Quantized:
    given, record = scales is not None, formats.of(scheme.dtype)
    scales, zero_points = with_scales(QuantizeOperands(x, scales, zero_points), scheme)[1:]
    assert scales is not None
    quotient = x.astype(jnp.float32) / spread(scales, x.shape, scheme.block)
    if record.integer:
        quotient = jnp.round(quotient)
    if zero_points is not None:
        quotient += spread(zero_points, x.shape, scheme.block)
    values = jnp.clip(quotient, -record.largest if zero_points is None else 0, record.largest)
    if given:  # A scale that is found from an infinity is no number itself.
        values = jnp.where(jnp.isinf(quotient), jnp.nan, values)
    return Quantized(_rounded(values, scheme.dtype), scales, scheme.block, zero_points)


def _rounded(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """On a GPU, XLA would drop a bare rounding if the same program widened the values again."""
    return jax.lax.optimization_barrier(x.astype(dtype))


def with_scales(operands: QuantizeOperands, scheme: Scheme, mesh_axes: tuple[Any, ...] = ()) -> QuantizeOperands:
    """Finds them, and the zero points of unsigned values. Blocks continue on the other devices along `mesh_axes`."""
    x, given = operands.x, operands.scales
    if given is not None:
        if scheme.dtype in FP8_DTYPES:
            return operands
        # These values have no NaN, so a block's scale stands for any NaN or infinity in it.
        finite = jnp.isfinite(_amax(x, scheme.block, mesh_axes))
        return operands._replace(scales=jnp.where(finite, given.astype(jnp.float32), jnp.nan).astype(given.dtype))
    if scheme.dtype not in UNSIGNED_DTYPES:
        return QuantizeOperands(x, _scales_for(_amax(x, scheme.block, mesh_axes), scheme))
    below, above = (_amax(side(x, 0), scheme.block, mesh_axes) for side in (jnp.minimum, jnp.maximum))
    scales = _scales_for(below + above, scheme)
    steps = jnp.minimum(jnp.round(below / scales.astype(jnp.float32)), formats.of(scheme.dtype).largest)
    return QuantizeOperands(x, scales, steps.astype(jnp.uint8))


def _amax(x: jax.Array, block: Block, mesh_axes: tuple[Any, ...] = ()) -> jax.Array:
    amax = jnp.abs(_in_blocks(x, block)).max(range(1, 2 * x.ndim, 2), initial=0).astype(jnp.float32)
    if mesh_axes:  # As integers, whose maximum keeps a NaN on every backend.
        amax = jax.lax.pmax(jnp.abs(amax).view(jnp.int32), mesh_axes).view(jnp.float32)
    return amax


def _scales_for(amax: jax.Array, scheme: Scheme) -> jax.Array:
    amax, largest = jnp.maximum(amax, formats.SMALLEST_AMAX), np.float32(formats.of(scheme.dtype).largest)
    if scheme.scale_dtype == jnp.float32:
        return amax / largest
    if scheme.scale_dtype != formats.E8M0.dtype:
        # A subnormal scale is rounded up. It has so few bits that rounding down would leave values far out of range.
        scales, limits = amax / largest, jnp.finfo(jnp.float16)
        if scheme.scale_dtype == jnp.float16:
            step = float(limits.smallest_subnormal)
            scales = jnp.where(scales < float(limits.smallest_normal), jnp.ceil(scales / step) * step, scales)
        return _rounded(scales, scheme.scale_dtype)
    # ceil(log2(amax / largest)), in integers: a rounded quotient could land on the power of two below.
    exponent = (amax.view(jnp.int32) - largest.view(np.int32) + 0x7FFFFF) >> 23
    return jnp.where(jnp.isfinite(amax), 127 + exponent, 0xFF).astype(jnp.uint8).view(scheme.scale_dtype)


def _in_blocks(x: jax.Array, block: Block) -> jax.Array:
    """Splits each axis in two, padding its last block with zeros."""
    split = split_shape(x.shape, block)
    padded = jnp.pad(x, [(0, count * size - n) for (count, size), n in zip(split, x.shape, strict=True)])
    return padded.reshape([n for pair in split for n in pair])
