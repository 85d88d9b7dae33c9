"""Traces a user's scalar function, once for each call of an op."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters.partial_eval import convert_constvars_jaxpr

from jaxattn.lowering.functions.records import Function, Untranslatable
from jaxattn.lowering.functions.translation import translate
from jaxattn.lowering.runtime.records import TRITON_TYPES

type Arrays = tuple[jax.Array, ...]
"""What a function closes over. They go among an op's operands, and so start with its batch axes."""


@dataclass(frozen=True)
class Traced:
    """Goes among an op's options. Two are equal if they compute the same, even where their derivatives differ."""

    function: Function
    jaxpr: Any = field(default=None, compare=False, repr=False)
    """For derivatives, whose custom rules the steps lack. It takes the first of the arrays, and then the inputs."""

    def __reduce__(self) -> Any:
        return Traced, (self.function,)  # A jaxpr cannot be pickled, and no worker differentiates.

    def __call__(self, arrays: Sequence[jax.Array], *scalars: Any) -> list[jax.Array]:
        """The outputs for one element, from arrays with no batch axes. JAX can differentiate this."""
        count = len(self.jaxpr.invars) - len(scalars)
        return jax.core.eval_jaxpr(self.jaxpr, (), *arrays[:count], *scalars)[: len(self.function.outputs)]

    def mapped(self, inputs: Sequence[jax.Array], arrays: Sequence[jax.Array]) -> list[jax.Array]:
        """The outputs for each element of `inputs`, which have one shape. JAX can differentiate this."""
        sharding = jax.typeof(inputs[0]).sharding
        if not (any(sharding.spec) and any(self.function.shapes)):
            return self._mapped(inputs, arrays)
        # Over Explicit axes JAX refuses to gather with sharded indices, and a jaxpr cannot move to an Auto mesh.
        return jax.reshard(self._mapped(jax.reshard(inputs, sharding.update(spec=jax.P())), arrays), sharding)

    def _mapped(self, inputs: Sequence[jax.Array], arrays: Sequence[jax.Array]) -> list[jax.Array]:
        if not inputs[0].shape:
            return self(arrays, *inputs)
        ranks = [x.ndim - len(shape) for x, shape in zip(arrays, self.function.shapes, strict=True)]
        axes = [0 if rank and x.shape[0] != 1 else None for x, rank in zip(arrays, ranks, strict=True)]
        arrays = [x.squeeze(0) if rank and x.shape[0] == 1 else x for x, rank in zip(arrays, ranks, strict=True)]
        return jax.vmap(self._mapped, (0, axes))(inputs, arrays)

    def with_slopes(self, dtype: Any, arrays: Arrays, batch_rank: int) -> tuple["Traced", Arrays] | None:
        """A function that gives the one output, and then its derivative in each input as `dtype`.

        None if no kernel can work those out, as with a `custom_vjp`.
        """
        count = len(self.jaxpr.invars) - self.function.inputs

        def both(own: Sequence[jax.Array], scalars: Sequence[jax.Array]) -> list[jax.Array]:
            def slope(i: int) -> jax.Array:
                def along(x: jax.Array) -> jax.Array:
                    return self(own, *scalars[:i], x, *scalars[i + 1 :])[0].astype(jnp.float32)

                return jax.jvp(along, (scalars[i],), (jnp.ones_like(scalars[i]),))[1].astype(dtype)

            return [*self(own, *scalars), *map(slope, range(len(scalars)))]

        types = [variable.aval for variable in self.jaxpr.invars]
        try:
            return _translated(jax.make_jaxpr(both)(types[:count], types[count:]), arrays[:count], batch_rank)
        except Untranslatable:
            return None

    def first_outputs(self, count: int) -> "Traced":
        return replace(self, function=self.function.giving(self.function.outputs[:count]))


def trace(name: str, function: Callable[..., Any], inputs: Sequence[Any], batch_rank: int = 0) -> tuple[Traced, Arrays]:
    """`function` is the argument called `name`. It takes scalars of the types `inputs`, and returns one scalar."""
    # In a new lambda, because JAX would reuse the trace of a function whose globals or closure have changed.
    jaxpr, result = jax.make_jaxpr(lambda *scalars: function(*scalars), return_shape=True)(*inputs)
    if getattr(result, "shape", None) != ():
        got = jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", result)
        raise TypeError(f"{name} is called on scalars and must return one scalar, got {got}")
    try:
        return _translated(jaxpr, (), batch_rank)
    except Untranslatable as error:
        raise TypeError(
            f"{name} uses {error}, which no kernel has. A function may use elementwise operations, and index the arrays"
            " that it closes over"
        ) from None


def trace_fixed(function: Callable[..., Any], inputs: Sequence[Any]) -> Traced:
    """Faster, for one of our own, which never changes and closes over nothing. So JAX may reuse its trace."""
    return _fixed_translation(_jitted(function).trace(*inputs).jaxpr)


_jitted = functools.cache(jax.jit)
_fixed_translation = functools.lru_cache(lambda jaxpr: _translated(jaxpr, (), 0)[0])


def scalar_like(x: jax.Array, dtype: Any) -> Any:
    """The type of an input. Inside `shard_map` it varies over the same axes as `x`."""
    like = jax.typeof(x)
    return like.update(shape=(), dtype=jnp.dtype(dtype), weak_type=False, sharding=like.sharding.update(spec=jax.P()))


def loadable(array: jax.Array) -> jax.Array:
    """One of a function's arrays, in a type that a launch takes."""
    if array.dtype in TRITON_TYPES:
        return array
    return array.astype(jnp.float32 if jnp.issubdtype(array.dtype, jnp.floating) else jnp.int32)


def _translated(closed: Any, given: Arrays, batch_rank: int) -> tuple[Traced, Arrays]:
    """`given` are the arrays among the jaxpr's arguments. It keeps no hold on those that it closed over."""

    def batched(arrays: Sequence[Any]) -> list[jax.Array]:
        return [jnp.expand_dims(jnp.asarray(x), range(batch_rank)) for x in arrays]

    jaxpr = convert_constvars_jaxpr(closed.jaxpr)
    function, inner = translate(jaxpr, len(closed.consts) + len(given))
    return Traced(function, jaxpr), (*batched(closed.consts), *given, *batched(inner))
