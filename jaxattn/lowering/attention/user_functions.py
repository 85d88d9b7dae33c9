"""`mask_fn` and `score_fn` in plain JAX: their values, their derivatives, and a mask's bounds over blocks."""

import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxattn.kernels.attention.description import UserFunction
from jaxattn.lowering.functions import intervals
from jaxattn.lowering.functions.plain import evaluate


def arguments(user: UserFunction, rows: jax.Array, keys: jax.Array, batch_rank: int) -> list[jax.Array]:
    """`s`, `b`, `h` and `p` as `[..., heads, rows, 1]`, and `j` as `[..., 1, rows, keys]`. Any axis may be 1."""
    zero = jnp.zeros((1,) * (batch_rank + 3), jnp.int32)

    def per_example(x: Any) -> jax.Array:
        return zero if x is None else zero + jnp.asarray(x, jnp.int32)[..., None, None, None]

    def per_query(x: jax.Array) -> jax.Array:
        return jnp.take(x, rows, -1, mode="clip")[..., None, :, None]

    b = per_example(user.examples) if user.sequences is None else per_query(user.sequences)
    h = zero if user.heads is None else user.heads[..., None, None]
    p = rows[:, None] + per_example(user.offset) if user.positions is None else per_query(user.positions)
    return [zero.astype(jnp.float32), b, h, p, keys - (zero if user.first_keys is None else per_query(user.first_keys))]


def shown(user: UserFunction, rows: jax.Array, keys: jax.Array, batch_rank: int) -> jax.Array:
    """`[..., heads or 1, rows, keys]`"""
    return evaluate(user.function, arguments(user, rows, keys, batch_rank), jax.lax.stop_gradient(user.arrays))[0]


def block_bounds(
    user: UserFunction, rows: jax.Array, keys: jax.Array, batch_rank: int, spread: jax.Array | None = None
) -> intervals.Interval:
    """Whether a mask surely shows all of each block, and whether it may show some.

    `rows` and `keys` are `[blocks, block]`, and the results broadcast to `[..., heads, row blocks, key blocks]`.
    Given `spread [..., row blocks]`, a block's one row stands for so many positions after its own too.
    """

    def on_grid(x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:-2], *(rows.shape if x.shape[-2] > 1 else (1, 1)), 1, 1)

    inputs: list[Any] = list(map(on_grid, arguments(user, rows.ravel(), jnp.int32(0), batch_rank)))
    if user.first_keys is None:
        inputs[-1] += keys
    else:
        low, high = intervals.hull(inputs[-1])
        inputs[-1] = intervals.Interval(low + keys[:, :1], high + keys[:, -1:])
    if spread is not None:
        inputs[3] = intervals.Interval(inputs[3], inputs[3] + spread[..., None, :, None, None, None])
    found = intervals.bounds(user.function, inputs, user.arrays)
    return intervals.Interval(*(x[..., 0, :, 0] if x.ndim else x for x in found))


def changed(user: UserFunction, s: jax.Array, visible: jax.Array, rows: jax.Array) -> jax.Array:
    """The scores `[..., heads, rows, keys]` after `score_fn`."""
    places = arguments(user, rows, jnp.arange(s.shape[-1], dtype=jnp.int32), s.ndim - 3)[1:]
    return _changed(UserFunction(user.function, slope=user.slope, reads=user.reads), s, user.arrays, places, visible)


def refuse_unknown_derivatives(user: UserFunction, arrays: list[int]) -> None:
    if user.slope is not None and not user.slope.outputs:
        raise TypeError("the derivative of score_fn uses an operation that no kernel has")
    if user.reads.of(arrays).unknown:
        raise TypeError(
            "score_fn has no gradient in an array that reaches a custom_vjp function or has 2^31 elements; "
            "use custom_jvp, or stop_gradient on the array"
        )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _changed(user: UserFunction, s: jax.Array, arrays: Any, places: list[jax.Array], visible: jax.Array) -> jax.Array:
    """The steps lack the function's own rules for derivatives, so those come from its partials."""
    return jnp.where(visible, evaluate(user.function, [s, *places], arrays)[0], -jnp.inf)


def _changed_jvp(user: UserFunction, primals: Any, tangents: Any) -> Any:
    (s, arrays, places, _), (d_s, d_arrays) = primals, tangents[:2]
    moving = [number for number, x in enumerate(d_arrays) if not isinstance(x, SymbolicZero)]
    refuse_unknown_derivatives(user, moving)
    out, reads, terms = _changed(user, *primals), user.reads.of(moving), []
    if reads.has_rules:
        s, arrays = _first_order_only((s, arrays))
    if not isinstance(d_s, SymbolicZero):
        terms.append((1 if user.slope is None else evaluate(user.slope, [s, *places], arrays)[0], d_s))
    found = evaluate(reads.function, [s, *places], arrays)
    for number, factor, place in zip(reads.arrays, found[::2], found[1::2], strict=True):
        batch = arrays[number].shape[: s.ndim - 3]
        examples = jnp.indices((*batch, 1, 1, 1), jnp.int32, sparse=True)[: len(batch)]
        terms.append((factor, d_arrays[number].astype(jnp.float32).reshape(*batch, -1)[(*examples, place)]))
    parts = [jnp.where(out == -jnp.inf, 0, factor) * tangent for factor, tangent in terms]
    return out, functools.reduce(jnp.add, parts) if parts else jnp.zeros_like(out)


@jax.custom_jvp
def _first_order_only[T](x: T) -> T:
    return x


@_first_order_only.defjvp
def _refuse_second_order(*_: Any) -> NoReturn:
    raise TypeError("a score_fn that uses custom_jvp, custom_vjp or stop_gradient has no second-order derivative")


_changed.defjvp(_changed_jvp, symbolic_zeros=True)
