"""Random operands to time on, and the check of one backend's results against another's."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.lowering.quantize.operands import Quantized

LARGEST_DIFFERENCE = 0.02
"""Between two 16-bit results, as a share of their norm. Each is off by under 0.005."""
LARGEST_FP8_DIFFERENCE = 0.08
"""From the result on the 16-bit inputs. Rounding one operand to FP8 moves it by about `_FP8_ROUNDING`."""
_FP8_ROUNDING = 0.027

_DRAWN_ON_THE_HOST = 2**20
"""Elements. NumPy draws as many in less time than it takes to compile a generator."""
_POOL = 262_139
"""A prime, so that no two rows of an array are alike."""
_SPREAD = 0.25
"""Small enough that a long product stays within fp16."""


@functools.cache
def _pool() -> np.ndarray:
    return np.random.default_rng(0).normal(0, _SPREAD, _POOL).astype(np.float32)


def noise[T](like: T) -> Callable[[], T]:
    """Compiles a maker of arrays with the shapes and types of `like`.

    They repeat one pool of normal numbers, which compiles several times faster than a generator.
    """

    def make(pool: jax.Array) -> T:
        def fill(number: int, x: Any) -> jax.Array:
            values = jnp.resize(jnp.roll(pool, 7919 * number), x.shape)
            if not jnp.issubdtype(x.dtype, jnp.floating):  # What an activation closes over.
                return (values > 0).astype(x.dtype)
            return (values if jnp.finfo(x.dtype).min < 0 else jnp.abs(values)).astype(x.dtype)

        leaves, structure = jax.tree.flatten(like)
        return jax.tree.unflatten(structure, [fill(*numbered) for numbered in enumerate(leaves)])

    return functools.partial(jax.jit(make).lower(_pool()).compile(), _pool())


def normal(seed: int, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    if math.prod(shape) <= _DRAWN_ON_THE_HOST:
        return jax.device_put(np.random.default_rng(seed).standard_normal(shape, np.float32).astype(jnp.dtype(dtype)))
    return _normal_on_the_device(seed, shape, jnp.dtype(dtype))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _normal_on_the_device(seed: int, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape).astype(dtype)


def size_in_bytes(arrays: Any) -> int:
    return sum(x.size * jax.dtypes.itemsize_bits(x.dtype) // 8 for x in jax.tree.leaves(arrays))


def numbers(results: Any) -> list[jax.Array]:
    """A pytree's arrays in fp32, with any scales applied."""
    leaves = jax.tree.leaves(results, is_leaf=lambda x: isinstance(x, Quantized))
    return [x.dequantize() if isinstance(x, Quantized) else x.astype(jnp.float32) for x in leaves]


@jax.jit
def difference(got: Any, expected: Any) -> jax.Array:
    """The largest error of any result, as a share of its norm. It is NaN if any is."""
    pairs = zip(numbers(got), numbers(expected), strict=True)
    return jnp.stack([jnp.linalg.vector_norm(x - y) / jnp.linalg.vector_norm(y) for x, y in pairs]).max()


def _errors(got: jax.Array, expected: jax.Array) -> jax.Array:
    """The relative error of the whole, which shows a small bias, and of the worst element, which shows a bad tile."""
    got, expected = got.astype(jnp.float32), expected.astype(jnp.float32)
    alike = (got == expected) | (jnp.isnan(got) & jnp.isnan(expected))
    error = jnp.where(alike, 0, jnp.nan_to_num(jnp.abs(got - expected), nan=jnp.inf, posinf=jnp.inf))
    size = jnp.where(jnp.isfinite(expected), jnp.abs(expected), 0)
    tiny = np.finfo(np.float32).tiny
    whole = jnp.sqrt(jnp.square(error).sum() / (jnp.square(size).sum() + tiny))
    return jnp.stack([whole, error.max(initial=0) / (size.max(initial=0) + tiny)])


def _step(dtype: Any) -> float:
    return float(jnp.finfo(dtype).eps if jnp.issubdtype(dtype, jnp.floating) else 1 / jnp.iinfo(dtype).max)


def checker(operands: Any, results: Any, *, fp8_inside: bool = False) -> Callable[[Any, Any], str | None]:
    """Compiles a function of `(got, expected)` that says how they differ, if by more than rounding.

    A rounding step is that of the narrowest 16-bit operand or of the result, and no finer than XLA's fp32 products.
    With `fp8_inside` it is at least the mean error of rounding to FP8.
    """
    sixteen = [x.dtype for x in jax.tree.leaves(operands) if x.dtype in (jnp.float16, jnp.bfloat16)]
    steps = [
        min(max(_step(dtype) for dtype in (x.dtype, jnp.float16, *sixteen)), 2**-4) for x in jax.tree.leaves(results)
    ]
    steps = [max(step, _FP8_ROUNDING * fp8_inside) for step in steps]
    errors = jax.jit(lambda *pair: jax.tree.leaves(jax.tree.map(_errors, *pair))).lower(results, results).compile()

    def check(got: Any, expected: Any) -> str | None:
        for step, (whole, worst) in zip(steps, jax.device_get(errors(got, expected)), strict=True):
            if not (whole <= 2 * step and worst <= 8 * step):
                return f"its result is off by {whole:.2g} overall and {worst:.2g} at worst, relative to plain JAX's"
        return None

    return check
