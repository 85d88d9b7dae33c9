"""Derivatives that an op borrows from its unfused form, and clear refusals of those that it lacks."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxattn.lowering.quantize.operands import Quantized


def differentiated_as[T](unfused: Callable[[T], jax.Array], fused: Callable[[T], jax.Array], operands: T) -> jax.Array:
    """`fused(operands)`, but under differentiation `unfused(operands)`. Neither may close over an array."""

    def jvp(primals: tuple[T], tangents: tuple[T]) -> Any:
        leaves, structure = jax.tree.flatten(primals[0])
        moving = {i: x for i, x in enumerate(jax.tree.leaves(tangents[0])) if not isinstance(x, SymbolicZero)}

        def of_moving(some: dict[int, jax.Array]) -> jax.Array:
            return unfused(jax.tree.unflatten(structure, (dict(enumerate(leaves)) | some).values()))

        return jax.jvp(of_moving, [{i: leaves[i] for i in moving}], [moving])

    function = jax.custom_jvp(fused)
    function.defjvp(jvp, symbolic_zeros=True)
    return function(operands)


def _refuse_forward_mode(*_: Any) -> NoReturn:
    raise TypeError('these kernels have no forward-mode derivative (jvp, jacfwd); use implementation="xla"')


# Reverse mode only ever transposes a tangent's computation, and forward mode has to run it.
_tangent_p = Primitive("jaxattn_reverse_only")
_tangent_p.def_abstract_eval(lambda tangent: tangent)
_tangent_p.def_impl(_refuse_forward_mode)
mlir.register_lowering(_tangent_p, _refuse_forward_mode)
ad.deflinear2(_tangent_p, lambda cotangent, _: [cotangent])
batching.defvectorized(_tangent_p)


@jax.custom_jvp
def reverse_only[T](operands: T) -> T:
    """The identity. Pass a `custom_vjp` function's operands through it."""
    return operands


def _reverse_only_jvp(primals: Any, tangents: Any) -> Any:
    return primals[0], jax.tree.map(lambda t: t if isinstance(t, SymbolicZero) else _tangent_p.bind(t), tangents[0])


reverse_only.defjvp(_reverse_only_jvp, symbolic_zeros=True)


def _refuse_quantised(*_: Any) -> NoReturn:
    raise TypeError("a Quantized result has no derivative; to treat it as a constant, use jax.lax.stop_gradient on it")


def _transpose(cotangent: Any, *operands: Any) -> list[None]:
    return [None] * len(operands) if isinstance(cotangent, ad.Zero) else _refuse_quantised()


def _batch(operands: Sequence[Any], axes: Sequence[int | None]) -> tuple[Any, int | None]:
    return _no_tangent_p.bind(*operands), axes[0]


# The tangent of its first operand, made from the others. It raises only if something uses it, so a function may return
# a quantised array next to a loss that it differentiates.
_no_tangent_p = Primitive("jaxattn_no_derivative")
_no_tangent_p.def_abstract_eval(lambda primal, *_: primal)
_no_tangent_p.def_impl(_refuse_quantised)
mlir.register_lowering(_no_tangent_p, _refuse_quantised)
ad.primitive_transposes[_no_tangent_p] = _transpose
batching.primitive_batchers[_no_tangent_p] = _batch


@jax.custom_jvp
def not_differentiable(result: Quantized, sources: Any) -> Quantized:
    """Returns `result`, which was made from `stop_gradient(sources)`, with a derivative that raises."""
    return result


def _quantised_jvp(primals: Any, tangents: Any) -> Any:
    moving = [tangent for tangent in jax.tree.leaves(tangents[1]) if not isinstance(tangent, SymbolicZero)]

    def tangent(leaf: jax.Array) -> Any:
        if jnp.issubdtype(leaf.dtype, jnp.integer):
            return SymbolicZero(jax.typeof(leaf).to_tangent_aval())
        return _no_tangent_p.bind(leaf, *moving)

    return not_differentiable(*primals), jax.tree.map(tangent, primals[0])


not_differentiable.defjvp(_quantised_jvp, symbolic_zeros=True)
