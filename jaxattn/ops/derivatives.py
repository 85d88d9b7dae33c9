"""A clear refusal of forward-mode differentiation, for ops that define only a reverse-mode gradient."""

from typing import Any, NoReturn

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def _refuse(*_: Any) -> NoReturn:
    raise TypeError('these kernels have no forward-mode derivative (jvp, jacfwd); use implementation="xla"')


# Reverse mode only ever transposes a tangent's computation, and forward mode has to run it.
_tangent_p = Primitive("jaxattn_reverse_only")
_tangent_p.def_abstract_eval(lambda tangent: tangent)
_tangent_p.def_impl(_refuse)
mlir.register_lowering(_tangent_p, _refuse)
ad.deflinear2(_tangent_p, lambda cotangent, _: [cotangent])
batching.defvectorized(_tangent_p)


@jax.custom_jvp
def reverse_only[T](operands: T) -> T:
    """The identity. Pass a `custom_vjp` function's operands through it."""
    return operands


def _jvp(primals: Any, tangents: Any) -> Any:
    return primals[0], jax.tree.map(lambda t: t if isinstance(t, SymbolicZero) else _tangent_p.bind(t), tangents[0])


reverse_only.defjvp(_jvp, symbolic_zeros=True)
