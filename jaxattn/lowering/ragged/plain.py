"""Ragged products in plain JAX, for one example. Every group multiplies all the rows, and keeps its own."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.lowering.functions.plain import evaluate
from jaxattn.lowering.gemm import plain as dense
from jaxattn.lowering.gemm.operands import GemmOperands
from jaxattn.lowering.primitive import vary_together
from jaxattn.lowering.ragged.operands import RaggedOperands, RaggedOptions, bounds, in_groups, sizes


def product(operands: RaggedOperands, options: RaggedOptions) -> jax.Array:
    """In fp32, with the bias. JAX can differentiate it."""
    a, b = _picked(operands.a, operands.a_rows), _picked(operands.b, operands.b_rows)
    edges, rows = bounds(operands.sizes, a.shape[0]), jnp.arange(a.shape[0])[:, None]

    def own(x: Any, ends: Any, others: Any = 0) -> jax.Array:
        return jnp.where((ends[0] <= rows) & (rows < ends[1]), x, others)

    def multiplied(x: Any, y: Any, bias: Any = None) -> jax.Array:
        return dense.gemm(GemmOperands(x, y, bias), options.bare(jnp.float32))[0]

    if options.transpose_a:
        return jax.lax.map(lambda ends: multiplied(own(a, ends), own(b, ends)), (edges[:-1], edges[1:]))

    @jax.checkpoint
    def add_group(total: jax.Array, group: Any) -> tuple[jax.Array, None]:
        weights, bias, *ends = group
        return own(multiplied(own(a, ends), weights, bias), ends, total), None

    zeros = vary_together((jnp.zeros(sizes(operands, options)[:2], jnp.float32), a))[0]
    return jax.lax.scan(add_group, zeros, (b, operands.bias, edges[:-1], edges[1:]))[0]


def _picked(x: Any, rows: jax.Array | None) -> Any:
    return x if rows is None else jnp.take(x, rows, 0, mode="clip")


def results(operands: RaggedOperands, options: RaggedOptions) -> list[jax.Array]:
    if not isinstance(operands.a, jax.Array):  # Its rows are masked, which FP8 values and their scales cannot be.
        operands = operands._replace(a=operands.a.dequantize())
    total = product(operands, options)
    if options.transpose_a:
        return [total.astype(options.out_dtype)]
    live = in_groups(operands.sizes, len(total))
    if operands.weights is not None:
        return _weighted(total, operands, options)
    outputs = dense.activated([total], operands.dense, options)
    return [jnp.where(live, x, old) for x, old in zip(outputs, operands.into or [0] * len(outputs), strict=True)]


def _weighted(total: jax.Array, operands: RaggedOperands, options: RaggedOptions) -> list[jax.Array]:
    assert options.activation
    inputs = [total, *(x.astype(jnp.float32) for x in operands.sources)]
    *gradients, value = evaluate(options.activation.function, inputs, operands.arrays)
    scaled = [(x * operands.weights[:, None]).astype(options.out_dtype) for x in (jnp.concatenate(gradients, 1), value)]
    return [*scaled, (total * value).sum(1)]
