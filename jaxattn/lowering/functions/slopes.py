"""The chain rule, for a function whose slopes a kernel has written."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def times_slope(slope: jax.Array, tangent: jax.Array) -> jax.Array:
    """Their product in fp32, but a slope of zero stops even inf and NaN, as in the gradient of `sqrt(relu(x))`.

    It is a primitive because `where` would also stop the second derivative there.
    """
    return _times_p.bind(*jnp.broadcast_arrays(slope.astype(jnp.float32), tangent.astype(jnp.float32)))


def _times(slope: jax.Array, tangent: jax.Array) -> jax.Array:
    return jnp.where(slope == 0, 0, slope * tangent)


def _transpose(cotangent: Any, slope: jax.Array, _: Any) -> list[Any]:
    return [None, None if isinstance(cotangent, ad.Zero) else times_slope(slope, cotangent)]


def _batch(operands: Sequence[jax.Array], axes: Sequence[int | None]) -> tuple[jax.Array, int]:
    pairs = zip(operands, axes, strict=True)
    return times_slope(*(x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs)), 0


_times_p = Primitive("jaxattn_times_slope")
_times_p.def_abstract_eval(lambda _, tangent: tangent)
_times_p.def_impl(jax.jit(_times))
mlir.register_lowering(_times_p, mlir.lower_fun(_times, multiple_results=False))
ad.defjvp(_times_p, lambda moved, _, tangent: moved * tangent, lambda moved, slope, _: times_slope(slope, moved))
ad.primitive_transposes[_times_p] = _transpose
batching.primitive_batchers[_times_p] = _batch
