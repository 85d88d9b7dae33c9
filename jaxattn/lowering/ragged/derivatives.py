"""The derivatives of a ragged product, which are more of the same primitive."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxattn.lowering.functions.slopes import times_slope
from jaxattn.lowering.gemm import plain as dense
from jaxattn.lowering.gemm.derivatives import kept_dtype, usable
from jaxattn.lowering.gemm.operands import GemmOperands
from jaxattn.lowering.primitive import Call, Op, sum_to
from jaxattn.lowering.quantize.operands import Quantized
from jaxattn.lowering.ragged.operands import RaggedOperands, RaggedOptions, in_groups

ONES = 8
"""A bias is the product of a column of ones with one row. The copy engine wants so many columns."""


def jvp(op: Op, primals: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[list[Any], list[Any]]:
    options: RaggedOptions = call.options
    operands = call.structure.unflatten(primals)
    moving = call.structure.unflatten([None if isinstance(t, ad.Zero) else t for t in tangents])
    if isinstance(moving.b, Quantized) and jax.tree.leaves(moving.b):
        raise TypeError("ragged_dot has no derivative in b, which is Quantized; use jax.lax.stop_gradient on it")
    if options.activation is None:
        return op.bind(operands, call), [_tangent(op, operands, moving, call, options.out_dtype)]
    dtype = kept_dtype(operands.a.dtype, options.out_dtype)
    first_order = len(options.dtypes) == 1 and not jax.tree.leaves(moving.arrays)
    if not (first_order and (fused := options.activation.with_slopes(dtype, operands.arrays, call.batch_rank))):
        return _unfused(op, operands, moving, call)
    with_slopes = replace(call, options=replace(options, activation=fused[0]))
    out, *slopes = op.bind(operands._replace(arrays=fused[1]), with_slopes)
    terms = list(map(times_slope, slopes, dense.halves([_tangent(op, operands, moving, call, dtype)], options)))
    return [out], [sum(terms[1:], terms[0]).astype(out.dtype)]


def activated(inputs: Sequence[jax.Array], sizes: jax.Array, arrays: Any, options: RaggedOptions) -> list[jax.Array]:
    """By the user's own jaxpr, which JAX differentiates to any order, and in the arrays that it closes over."""
    live = in_groups(sizes, inputs[0].shape[-2])
    outputs = dense.activated_as_traced(inputs, GemmOperands(None, None, arrays=arrays), options)
    return [jnp.where(live, x, 0) for x in outputs]


def _unfused(op: Op, operands: RaggedOperands, moving: RaggedOperands, call: Call) -> tuple[list[Any], list[Any]]:
    [product] = op.bind(operands._replace(arrays=()), replace(call, options=call.options.bare(jnp.float32)))
    primals, tangents = [product, *operands.arrays], [_tangent(op, operands, moving, call, jnp.float32), *moving.arrays]
    varied = [number for number, tangent in enumerate(tangents) if tangent is not None]

    def epilogue(*some: jax.Array) -> list[jax.Array]:
        total, *arrays = (dict(enumerate(primals)) | dict(zip(varied, some, strict=True))).values()
        return activated(dense.halves([total], call.options), operands.sizes, arrays, call.options)

    return jax.jvp(epilogue, [primals[number] for number in varied], [tangents[number] for number in varied])


def _tangent(op: Op, operands: RaggedOperands, moving: RaggedOperands, call: Call, dtype: Any) -> Any:
    """Of `a @ b + bias`, or None."""
    a, b, options = operands.a, operands.b, call.options.bare(dtype)
    sides = [(moving.a, b), (a, moving.b)]
    products = [(x, y, call) for x, y in sides if x is not None and jax.tree.leaves(y)]
    if moving.bias is not None:
        ones = jnp.ones_like(a, shape=(*a.shape[:-1], ONES))
        rows = jnp.pad(moving.bias[..., None, :], [(0, 0)] * (moving.bias.ndim - 1) + [(0, ONES - 1), (0, 0)])
        products.append((ones, rows.mT if options.transpose_b else rows, _unforced(call)))
    terms = [op.bind(RaggedOperands(x, y, operands.sizes), replace(how, options=options))[0] for x, y, how in products]
    if len(terms) < 2:
        return terms[0] if terms else None
    return sum((term.astype(jnp.float32) for term in terms[1:]), terms[0].astype(jnp.float32)).astype(dtype)


def _unforced(call: Call) -> Call:
    """A forced config suits the forward product's shape, and no other."""
    return replace(call, implementation=call.implementation or ("triton" if call.config else None), config=None)


def transpose(op: Op, cotangents: Sequence[Any], *arrays: Any, call: Call) -> list[Any]:
    [cotangent], (a, b, sizes, bias, *_) = cotangents, call.structure.unflatten(arrays)
    options: RaggedOptions = call.options
    if isinstance(cotangent, ad.Zero):
        return [None] * len(arrays)
    if options.activation or bias is not None:
        raise TypeError("only a bare ragged_dot can be transposed; use jax.vjp")
    of_a = ad.is_undefined_primal(a)
    like, dtype = (a.aval, a.aval.dtype) if of_a else (b.aval, a.dtype)
    if options.transpose_a:
        sides, transposed = ((b, cotangent), (False, True)) if of_a else ((a, cotangent), (False, False))
    elif of_a:
        sides, transposed = (cotangent, b), (False, not options.transpose_b)
    else:
        sides, transposed = (a, cotangent)[:: -1 if options.transpose_b else 1], (True, False)
    x, y = usable([(sides[0], transposed[0]), (sides[1], not transposed[1])], dtype, summed=False)
    options = replace(options, transpose_a=transposed[0], transpose_b=transposed[1], out_dtype=like.dtype)
    [gradient] = op.bind(RaggedOperands(x, y, sizes), replace(_unforced(call), options=options))
    return [sum_to(gradient, like) if ad.is_undefined_primal(array) else None for array in arrays]
