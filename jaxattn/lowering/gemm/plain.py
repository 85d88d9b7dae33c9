"""GEMM in plain JAX."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.lowering.functions.plain import evaluate
from jaxattn.lowering.gemm.operands import NARROWED, GemmOperands, GemmOptions, plain_dtype, unpaired
from jaxattn.lowering.norm.plain import normalise
from jaxattn.lowering.quantize.operands import Quantized
from jaxattn.lowering.quantize.plain import quantize


def dense(x: Any, dtype: Any) -> jax.Array:
    if not isinstance(x, Quantized):
        return x.astype(dtype)
    # Examples may share their values and not their scales, or the other way round.
    batch = jnp.broadcast_shapes(*(leaf.shape[:-2] for leaf in jax.tree.leaves(x)))
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (*batch, *leaf.shape[-2:])), x).dequantize(dtype)


def gemm(operands: GemmOperands, options: GemmOptions) -> list[jax.Array]:
    operands = normed(operands, options)
    a, b, residual = operands.a, operands.b, operands.residual
    # XLA's dot adds in fp32 either way. Asked for the operands' dtype, its kernel also adds a residual and rounds.
    dtype = _multiplied_dtype(a, b, options)
    alike = options.out_dtype == dtype and (residual is None or residual.dtype == dtype)
    if alike and operands.bias is None and options.activation is None:
        product = _product(a, b, options, dtype)
        return [product if residual is None else product + residual]
    products = [biased(_product(a, each.b, options, jnp.float32), each.bias) for each in operands.products()]
    return activated(products, operands, options)


def normed(operands: GemmOperands, options: GemmOptions, over: tuple[str, ...] = ()) -> GemmOperands:
    """With the norm done, if they have one."""
    if operands.norm_weight is None:
        return operands
    a = normalise(operands.a, operands.norm_weight, options.eps, over).astype(operands.a.dtype)
    return operands._replace(a=a, norm_weight=None)


def _multiplied_dtype(a: Any, b: Any, options: GemmOptions) -> Any:
    if not any(isinstance(x, Quantized) for x in (a, *unpaired(b))):
        return a.dtype
    # fp16 lacks the range of the scales.
    return jnp.bfloat16 if plain_dtype(a, b) == options.out_dtype == jnp.bfloat16 else jnp.float32


def _product(a: Any, b: Any, options: GemmOptions, dtype: Any) -> jax.Array:
    return jnp.einsum(
        f"...{'km' if options.transpose_a else 'mk'},...{'nk' if options.transpose_b else 'kn'}->...mn",
        *(dense(x, _multiplied_dtype(a, b, options)) for x in (a, b)),
        precision="highest" if options.exact else None,
        preferred_element_type=dtype,
    )


def biased(product: jax.Array, bias: jax.Array | None) -> jax.Array:
    return product if bias is None else product + bias[..., None, :].astype(jnp.float32)


def halves(products: Sequence[jax.Array], options: GemmOptions) -> list[jax.Array]:
    """The activation's own inputs."""
    return jnp.split(products[0], 2, -1) if options.halves > len(products) else list(products)


def activated(products: Sequence[jax.Array], operands: GemmOperands, options: GemmOptions) -> list[jax.Array]:
    """The results, from the biased products."""
    outputs = [*halves(products, options), *(x.astype(jnp.float32) for x in operands.sources)]
    if options.activation:
        outputs = evaluate(options.activation.function, outputs, operands.arrays)
    return _rounded(outputs, operands.residual, options)


def activated_as_traced(inputs: Sequence[jax.Array], operands: GemmOperands, options: GemmOptions) -> list[jax.Array]:
    """The same from the `halves`, by the user's own jaxpr, so that JAX can differentiate them."""
    assert options.activation
    batches = ((*x.shape[: inputs[0].ndim - 2], 1, 1) for x in operands.arrays)
    shape = jnp.broadcast_shapes(*(x.shape for x in inputs), *batches)
    outputs = options.activation.mapped([jnp.broadcast_to(x, shape) for x in inputs], operands.arrays)
    return _rounded(outputs, operands.residual, options)


def _rounded(outputs: Sequence[jax.Array], residual: jax.Array | None, options: GemmOptions) -> list[jax.Array]:
    first, *rest = outputs
    if options.joined:
        first = jnp.concatenate([first, rest.pop(0)], -1)
    if residual is not None:
        first = first.astype(jnp.float32) + residual.astype(jnp.float32)
    return narrowed([x.astype(dtype) for x, dtype in zip([first, *rest], options.dtypes, strict=True)], options)


def narrowed(results: Sequence[jax.Array], options: GemmOptions) -> list[Any]:
    return [quantize(x, NARROWED) if i < options.narrowed else x for i, x in enumerate(results)]
