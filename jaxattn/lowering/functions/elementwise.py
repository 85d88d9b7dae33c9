"""JAX's elementwise primitives: those that are steps, and those that are written in terms of others."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

_SHORT = """
    add sub mul div rem neg abs max min eq ne lt le gt ge shift_left shift_right_arithmetic shift_right_logical
    floor ceil sqrt rsqrt exp exp2 logistic
"""
_LONG = "pow expm1 log log1p erf erfc sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh"

ROUTINES = {*_LONG.split(), "log2"}
"""Each takes a kernel some twenty instructions."""

BASIC: dict[str, Callable[..., jax.Array]] = {
    **{name: getattr(lax, name) for name in f"{_SHORT} {_LONG}".split()},
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "log2": jnp.log2,
    "round": jnp.round,
}
"""Each has a branch in `jaxattn.kernels.functions`. `round` takes ties to even."""

UNCHANGED = {"copy", "device_put", "name", "optimization_barrier", "pvary", "reshard", "stop_gradient"}
"""Their results are their operands."""


def _integer_pow(x: jax.Array, *, y: int) -> jax.Array:
    if y < 0:
        return lax.div(jnp.ones_like(x), _integer_pow(x, y=-y))
    if y < 2:
        return x if y else jnp.ones_like(x)
    root = _integer_pow(x, y=y // 2)
    return root * root * x if y % 2 else root * root


def _round_away(x: jax.Array) -> jax.Array:
    whole = jnp.trunc(x)
    return jnp.where(jnp.abs(x - whole) >= 0.5, whole + jnp.sign(x), whole)


def _sign(x: jax.Array) -> jax.Array:
    return jnp.where(x > 0, 1, jnp.where(x < 0, -jnp.ones_like(x), x))


def _select_n(which: jax.Array, *cases: jax.Array) -> jax.Array:
    return functools.reduce(lambda chosen, i: jnp.where(which >= i, cases[i], chosen), range(1, len(cases)), cases[0])


COMPOUND: dict[str, Callable[..., jax.Array]] = {
    "add_any": lambda x, y: x + y,
    "cbrt": lambda x, **_: jnp.sign(x) * jnp.abs(x) ** (1 / 3),
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "fmuladd": lambda x, y, z: x * y + z,
    "integer_pow": _integer_pow,
    "is_finite": lambda x: jnp.abs(x) < jnp.inf,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "polynomial": lambda x, *terms, **_: functools.reduce(lambda total, term: total * x + term, terms[::-1]),
    "round": lambda x, **_: _round_away(x),
    "select_n": _select_n,
    "sign": _sign,
    "square": lambda x: x * x,
}
"""They take a primitive's operands and parameters."""
