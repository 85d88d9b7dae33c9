"""Keeps an inf or a NaN in one packed sequence or segment out of the others, in plain JAX and all its derivatives.

A matrix product would pass it on at a weight of 0. So the products see only finite numbers, and a *taint*, which is 0
or NaN, reaches the rows that do see such a number through selects.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def separated(q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> tuple[Sequence[jax.Array], jax.Array]:
    """The finite parts of the three, and each query's taint `[..., Hq, Sq]`."""
    of_q, of_k, of_v = ((x * 0).sum(-1, jnp.float32).mT for x in (q, k, v))
    of_keys = jnp.repeat(of_k + of_v, q.shape[-2] // k.shape[-2], -2)
    taint = jnp.where(visible, of_q[..., None] + of_keys[..., None, :], 0).sum(-1)
    return [_finite(x) for x in (q, k, v)], taint


def tainted(result: jax.Array, taint: jax.Array) -> jax.Array:
    """The square makes a tainted row's derivatives NaN too."""
    return _guard_p.bind(result, transposed=False) + (taint + taint * taint)


def _finite(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(x), x, 0)


# The identity, but only the finite part of a cotangent passes back through it. The rest goes back through the taint.
_guard_p = Primitive("jaxattn_finite_cotangent")
_guard_p.def_abstract_eval(lambda x, transposed: x)
_guard_p.def_impl(lambda x, transposed: _finite(x) if transposed else x)
mlir.register_lowering(_guard_p, mlir.lower_fun(_guard_p.impl, multiple_results=False))
ad.deflinear2(_guard_p, lambda cotangent, _, transposed: [_guard_p.bind(cotangent, transposed=not transposed)])
batching.defvectorized(_guard_p)
