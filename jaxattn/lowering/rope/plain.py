"""The RoPE ops in plain JAX."""

import jax
import jax.numpy as jnp

from jaxattn.lowering.quantize.operands import Quantized
from jaxattn.lowering.quantize.plain import quantize
from jaxattn.lowering.rope.operands import Angles, RopeOperands, RopeOptions


def forward(operands: RopeOperands, options: RopeOptions) -> list[jax.Array | Quantized]:
    results: list[jax.Array | Quantized] = []
    for (x, weight, _), scheme in zip(operands.streams, options.schemes, strict=True):
        assert x is not None
        y = transform(x, weight, operands.angles, options)
        results.append(quantize(y, scheme) if scheme else y.astype(x.dtype))
    return results


def transform(x: jax.Array, weight: jax.Array | None, angles: Angles, options: RopeOptions) -> jax.Array:
    """Norm, weight and rotation, in fp32."""
    x = x.astype(jnp.float32)
    if options.eps is not None:
        x = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + options.eps)
    if weight is not None:
        x = x * weight.astype(jnp.float32)[..., None, None, :]

    positions = angles.positions
    if positions is None:
        positions = jax.lax.broadcasted_iota(jnp.int32, (*[1] * (x.ndim - 3), x.shape[-3]), x.ndim - 3)
    rows = jnp.maximum(positions, 0)[..., None]
    cos, sin = (
        jnp.take_along_axis(table, rows, -2, mode="fill").astype(jnp.float32)[..., None, :]
        for table in (angles.cos, angles.sin)
    )
    sin = -sin if options.inverse else sin
    x = jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, (*cos.shape[:-1], 1), (*sin.shape[:-1], 1)))

    half = cos.shape[-1]
    start = x.shape[-1] - 2 * half if options.last else 0
    before, pairs, after = jnp.split(x, [start, start + 2 * half], -1)
    axis = -1 if options.interleaved else -2
    a, b = jnp.unstack(pairs.reshape(*x.shape[:-1], *((half, 2) if options.interleaved else (2, half))), axis=axis)
    turned = jnp.stack([a * cos - b * sin, a * sin + b * cos], axis).reshape(pairs.shape)
    return jnp.concatenate([before, jnp.where(positions[..., None, None] < 0, pairs, turned), after], -1)
