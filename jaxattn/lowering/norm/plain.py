"""RMS norm in plain JAX."""

import jax
import jax.numpy as jnp

from jaxattn.lowering.norm.operands import NormGradOperands, NormGradOptions, NormOperands, NormOptions
from jaxattn.lowering.quantize.operands import Quantized, Scheme
from jaxattn.lowering.quantize.plain import quantize


def forward(operands: NormOperands, options: NormOptions) -> tuple[jax.Array | Quantized, jax.Array | None]:
    x, weight, residual = operands
    total = x if residual is None else x + residual
    y = normalise(total, weight, options.eps)
    if isinstance(options.output, Scheme):
        return quantize(jax.lax.stop_gradient(y), options.output), None if residual is None else total
    return y.astype(options.output), None if residual is None else total


def backward(operands: NormGradOperands, options: NormGradOptions) -> tuple[list[jax.Array], jax.Array | None]:
    """Every operand must have the whole batch."""
    x, weight, d_normed, d_total = jax.tree.map(lambda array: array.astype(jnp.float32), operands)
    dx, d_weight = jax.vjp(lambda x, weight: normalise(x, weight, options.eps), x, weight)[1](d_normed)
    dx = dx if d_total is None else dx + d_total
    return [dx.astype(dtype) for dtype in options.dtypes], d_weight if options.weight_gradient else None


def normalise(x: jax.Array, weight: jax.Array | None, eps: float, over: tuple[str, ...] = ()) -> jax.Array:
    """In fp32. The devices along the mesh axes `over` each hold a part of every row."""
    x = x.astype(jnp.float32)
    return weighted(x * jax.lax.rsqrt(jax.lax.pmean(jnp.mean(x * x, -1, keepdims=True), over) + eps), weight)


def weighted(x: jax.Array, weight: jax.Array | None) -> jax.Array:
    if weight is None:
        return x
    return x * jnp.expand_dims(weight.astype(jnp.float32), range(weight.ndim - 1, x.ndim - 1))
