"""GEMM in plain JAX."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.lowering.functions.plain import evaluate
from jaxattn.lowering.gemm.operands import GemmOperands, GemmOptions, plain_dtype
from jaxattn.lowering.quantize.operands import Quantized


def dense(x: Any, dtype: Any) -> jax.Array:
    if not isinstance(x, Quantized):
        return x.astype(dtype)
    # Examples may share their values and not their scales, or the other way round.
    batch = jnp.broadcast_shapes(x.shape[:-2], x.scales.shape[:-2])
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (*batch, *leaf.shape[-2:])), x).dequantize(dtype)


def gemm(operands: GemmOperands, options: GemmOptions) -> list[jax.Array]:
    a, b, bias, arrays = operands
    if isinstance(a, Quantized) or isinstance(b, Quantized):
        # fp16 lacks the range of the scales.
        dtype = jnp.bfloat16 if plain_dtype(a, b) == options.out_dtype == jnp.bfloat16 else jnp.float32
        a, b = dense(a, dtype), dense(b, dtype)
    # XLA's dot adds in fp32 either way. Asked for the operands' dtype, it also rounds in the same kernel.
    rounded = bias is None and options.activation is None and options.out_dtype == a.dtype
    product = jnp.einsum(
        f"...{'km' if options.transpose_a else 'mk'},...{'nk' if options.transpose_b else 'kn'}->...mn",
        a,
        b,
        precision="highest" if options.exact else None,
        preferred_element_type=a.dtype if rounded else jnp.float32,
    )
    return activated(biased(product, bias), arrays, options)


def biased(product: jax.Array, bias: jax.Array | None) -> jax.Array:
    return product if bias is None else product + bias[..., None, :].astype(jnp.float32)


def halves(x: jax.Array, options: GemmOptions) -> list[jax.Array]:
    """The activation's inputs."""
    return jnp.split(x, 2, -1) if options.halves == 2 else [x]


def activated(x: jax.Array, arrays: Sequence[jax.Array], options: GemmOptions) -> list[jax.Array]:
    """The results, from the biased product."""
    if options.activation is None:
        return [x.astype(options.out_dtype)]
    return _rounded(evaluate(options.activation.function, halves(x, options), arrays), options)


def activated_as_traced(
    inputs: Sequence[jax.Array], arrays: Sequence[jax.Array], options: GemmOptions
) -> list[jax.Array]:
    """The same from the `halves`, by the user's own jaxpr, so that JAX can differentiate them."""
    assert options.activation
    shape = jnp.broadcast_shapes(inputs[0].shape, *((*x.shape[: inputs[0].ndim - 2], 1, 1) for x in arrays))
    return _rounded(options.activation.mapped([jnp.broadcast_to(x, shape) for x in inputs], arrays), options)


def _rounded(results: Sequence[jax.Array], options: GemmOptions) -> list[jax.Array]:
    return [result.astype(dtype) for result, dtype in zip(results, options.dtypes, strict=True)]
