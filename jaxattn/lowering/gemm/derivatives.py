"""GEMM's derivatives, which are more of the same primitive."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from jaxattn.lowering.functions.slopes import times_slope
from jaxattn.lowering.gemm import plain
from jaxattn.lowering.gemm.operands import GemmOperands, GemmOptions, plain_dtype
from jaxattn.lowering.primitive import Call, Op, sum_to
from jaxattn.lowering.quantize.operands import Quantized


def jvp(op: Op, primals: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[list[Any], list[Any]]:
    options: GemmOptions = call.options
    operands = call.structure.unflatten(primals)
    moving = call.structure.unflatten([None if isinstance(t, ad.Zero) else t for t in tangents])
    for name, tangent in zip("abb", (moving.a, *moving.weights), strict=False):
        if isinstance(tangent, Quantized) and jax.tree.leaves(tangent):
            raise TypeError(f"gemm has no derivative in {name}, which is Quantized; use jax.lax.stop_gradient on it")
    if operands.norm_weight is not None:
        raise TypeError('gemm with a norm_weight has no second-order derivative; use implementation="xla"')
    if options.activation and options.activation.jaxpr is None:
        raise TypeError('the mlp kernels have no second-order derivative; use implementation="xla"')
    if options.activation is None:
        [out] = op.bind(operands, call)
        return [out], [_total([*_tangent_terms(op, operands, moving, call, out.dtype), moving.residual], out)]
    # Slopes are kept, and not the activation's input: rounded to 16 bits, that could cross the edge of a clamp.
    dtype = kept_dtype(plain_dtype(operands.a, operands.b), options.out_dtype)
    first_order = len(options.dtypes) == 1 and not jax.tree.leaves(moving.arrays)
    if not (first_order and (fused := options.activation.with_slopes(dtype, operands.arrays, call.batch_rank))):
        return _unfused(op, operands, moving, call)
    with_slopes = replace(call, options=replace(options, activation=fused[0]))
    out, *slopes = op.bind(operands._replace(arrays=fused[1]), with_slopes)
    inputs = _input_tangents(op, operands, moving, call, dtype, out)
    terms = [times_slope(slope, x) for slope, x in zip(slopes, inputs, strict=True) if x is not None]
    return [out], [_total([*terms, moving.residual], out)]


def kept_dtype(*dtypes: Any) -> Any:
    """Of what a backward pass is left. fp16 lacks the range, and an fp32 operand or result deserves more than bf16."""
    return jnp.bfloat16 if all(dtype == jnp.bfloat16 for dtype in dtypes) else jnp.float32


def _unfused(op: Op, operands: GemmOperands, moving: GemmOperands, call: Call) -> tuple[list[Any], list[Any]]:
    """Leaves the activation to JAX, which differentiates it to any order, and in the arrays that it closes over."""
    bare = replace(call, options=call.options.bare(jnp.float32))
    products = [op.bind(each, bare)[0] for each in operands.products()]
    primals, structure = jax.tree.flatten((products, operands.arrays, operands.residual))
    tangents = [
        _total(_tangent_terms(op, each, moved, call, jnp.float32), product)
        for product, each, moved in zip(products, operands.products(), moving.products(), strict=True)
    ]
    tangents += [*moving.arrays, moving.residual]
    varied = [number for number, tangent in enumerate(tangents) if tangent is not None]

    def activated(*some: jax.Array) -> list[jax.Array]:
        leaves = dict(enumerate(primals)) | dict(zip(varied, some, strict=True))
        products, arrays, residual = jax.tree.unflatten(structure, leaves.values())
        given = operands._replace(arrays=arrays, residual=residual)
        return plain.activated_as_traced(plain.halves(products, call.options), given, call.options)

    return jax.jvp(activated, [primals[number] for number in varied], [tangents[number] for number in varied])


def _input_tangents(
    op: Op, operands: GemmOperands, moving: GemmOperands, call: Call, dtype: Any, like: jax.Array
) -> Sequence[jax.Array | None]:
    """Of the activation's inputs, with the batch axes and sharding of `like`."""
    pairs = zip(operands.products(), moving.products(), strict=True)
    tangents: list[Any] = [_total(_tangent_terms(op, *each, call, dtype), like, dtype) for each in pairs]
    if len(tangents) == 1 and tangents[0] is None:
        return [None] * call.options.halves
    return plain.halves(tangents, call.options)


def _tangent_terms(op: Op, operands: GemmOperands, moving: GemmOperands, call: Call, dtype: Any) -> list[jax.Array]:
    """Of `a @ b + bias`, for one matrix of weights."""
    bare = replace(call, options=call.options.bare(dtype))
    terms = [
        op.bind(GemmOperands(*operands[:2])._replace(**{name: tangent}), bare)[0]
        for name, tangent in zip("ab", moving, strict=False)
        if jax.tree.leaves(tangent)
    ]
    return terms if moving.bias is None else [*terms, moving.bias[..., None, :]]


def _total(terms: Sequence[jax.Array | None], like: jax.Array, dtype: Any = None) -> jax.Array | None:
    """Adds in fp32 those that there are."""
    present = [spread(term.astype(jnp.float32), like) for term in terms if term is not None]
    return sum(present[1:], present[0]).astype(dtype or like.dtype) if present else None


def spread(term: jax.Array, like: jax.Array) -> jax.Array:
    """Broadcasts to the rows of `like` and its Explicit sharding, which the term's own may contradict."""
    sharding, shape = jax.typeof(like).sharding, (*like.shape[:-1], term.shape[-1])
    if not sharding.mesh.explicit_axes:
        return jnp.broadcast_to(term, shape)
    kept = (over if own == full else None for over, own, full in zip(sharding.spec, term.shape, shape, strict=True))
    return jnp.broadcast_to(jax.reshard(term, sharding.update(spec=jax.P(*kept))), shape, out_sharding=sharding)


def drop_unused(used: list[bool], *arguments: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Under `jax.checkpoint` the first pass keeps no slopes, so its kernel need not write them."""
    equation: JaxprEqn = arguments[-1]  # jax 0.12 passes more before it.
    call: Call = equation.params["call"]
    if not any(used):
        return [False] * len(equation.invars), None
    if not used[-1]:
        narrowed = call.options.narrowed  # Each of these is two arrays.
        count = max(len(used) - used[::-1].index(True) - narrowed, narrowed)
        options = replace(call.options, activation=call.options.activation.first_outputs(count + call.options.joined))
        equation = equation.replace(
            outvars=equation.outvars[: count + narrowed], params={"call": replace(call, options=options)}
        )
    return [True] * len(equation.invars), equation


def transpose(op: Op, cotangents: Sequence[Any], *arrays: Any, call: Call) -> list[Any]:
    [cotangent], (a, b, bias, *_, residual, norm_weight) = cotangents, call.structure.unflatten(arrays)
    options: GemmOptions = call.options
    if isinstance(cotangent, ad.Zero):
        return [None] * len(arrays)
    if options.activation or bias is not None or residual is not None or norm_weight is not None:
        raise TypeError("only a bare gemm can be transposed; use jax.vjp")
    # Each side is a matrix and whether it lies transposed. Their product is the gradient.
    if ad.is_undefined_primal(a):
        like, transposed, left, right = a.aval, options.transpose_a, (cotangent, False), (b, not options.transpose_b)
    else:
        like, transposed, left, right = b.aval, options.transpose_b, (a, not options.transpose_a), (cotangent, False)
    if transposed:
        left, right = (right[0], not right[1]), (left[0], not left[1])
    batch = call.batch((like, left[0], right[0]))
    shared = tuple(axis - len(batch) for axis, size in enumerate(batch) if like.shape[axis] != size)
    x, y = usable([left, (right[0], not right[1])], like.dtype, bool(shared))
    options = replace(
        options, transpose_a=left[1], transpose_b=right[1], out_dtype=like.dtype, summed=shared, invariant=False
    )
    implementation = call.implementation or ("triton" if call.config else None)
    # A forced config suits the forward product's shape, and no other.
    [gradient] = op.bind(GemmOperands(x, y), replace(call, options=options, implementation=implementation, config=None))
    gradient = sum_to(jnp.broadcast_to(gradient, like.shape), like)
    return [gradient if ad.is_undefined_primal(array) else None for array in arrays]


def usable(sides: Sequence[tuple[Any, bool]], dtype: Any, summed: bool) -> list[Any]:
    """The operands of a gradient's product, from each and whether K is its first axis.

    The kernels take no scale that changes with every step along K, nor any where batch axes are merged into K.
    """
    quantised = [x for x, _ in sides if isinstance(x, Quantized)]
    kept = [isinstance(x, Quantized) and x.block[not k_first] != 1 and not summed for x, k_first in sides]
    # fp16 lacks the range of the scales, and of a wider cotangent that goes with them.
    wide = any(x.dtype != dtype for (x, _), keep in zip(sides, kept, strict=True) if not keep)
    dtype = jnp.float32 if dtype == jnp.float16 and quantised and wide else dtype
    return [x if keep else plain.dense(x, dtype) for (x, _), keep in zip(sides, kept, strict=True)]
