"""Activations: the named ones, `gated`, and the check of an `activation` argument."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.lowering.functions.tracing import Arrays, Traced, scalar_like, trace, trace_fixed
from jaxattn.lowering.primitive import vary_together, varying_axes


@dataclass(frozen=True)
class Gated:
    function: Callable[[jax.Array, jax.Array], jax.typing.ArrayLike]


type Activation = str | Callable[[jax.Array], jax.typing.ArrayLike] | Gated


def gated(f: Callable[[jax.Array, jax.Array], jax.typing.ArrayLike]) -> Gated:
    """An `activation` that gives `f(gate, up)`, where `gate` is from the first half of the columns and `up` the second.

    `f` is ordinary JAX on two fp32 scalars, and is compiled into the kernel.
    """
    if not callable(f):
        raise TypeError(f"gated takes a function of gate and up, got {f!r}")
    return Gated(f)


_erf = jax.custom_jvp(jax.lax.erf)
"""JAX's own derivative splits the bits of its input. That is long, and looks as if it could jump."""
_erf.defjvps(lambda tangent, _, x: tangent * (2 / math.sqrt(math.pi) * jnp.exp(-x * x)))


def _gelu_tanh(x: jax.Array) -> jax.Array:
    """(1 + tanh u) / 2 is sigmoid 2u, which the derivative then shares."""
    return x * jax.nn.sigmoid(x * (math.sqrt(8 / math.pi) + 0.044715 * math.sqrt(8 / math.pi) * x * x))


NAMED: dict[str, Activation] = {
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
    "gelu": lambda x: 0.5 * x * (1 + _erf(x * math.sqrt(0.5))),
    "gelu_tanh": _gelu_tanh,
    "silu": jax.nn.silu,
    "swiglu": gated(lambda gate, up: jax.nn.silu(gate) * up),
    "geglu": gated(lambda gate, up: _gelu_tanh(gate) * up),
}


def _known(activation: Any) -> Any:
    known = NAMED.get(activation) if isinstance(activation, str) else activation
    if not (callable(known) or isinstance(known, Gated)):
        names = ", ".join(map(repr, NAMED))
        raise ValueError(f"activation must be one of {names}, a function or gated(f), got {activation!r}")
    return known


def is_gated(activation: Any) -> bool:
    return activation is not None and isinstance(_known(activation), Gated)


def traced[T](activation: Any, operands: T, batch_rank: int) -> tuple[T, Traced | None, Arrays]:
    """Checks and traces an op's `activation`. Gives the op's operands back, with the function and its arrays.

    Inside `shard_map` the operands vary together, and come back varying over the axes of the arrays too.
    """
    if activation is None:
        return operands, None, ()
    known = _known(activation)
    function, count = (known.function, 2) if isinstance(known, Gated) else (known, 1)
    inputs = [scalar_like(jax.tree.leaves(operands)[0], jnp.float32)] * count
    if isinstance(activation, str):
        return operands, trace_fixed(function, inputs), ()
    result, arrays = trace("activation", function, inputs, batch_rank)
    if varying_axes(arrays) <= varying_axes(operands):
        return operands, result, arrays
    return traced(activation, vary_together((operands, arrays))[0], batch_rank)


def activate(activation: Activation | None, *inputs: jax.Array) -> jax.Array:
    """On its own and in plain JAX. It works in fp32, and rounds once.

    A gated one takes a gate and an up, or the halves of one array's last axis.
    """
    inputs, function, arrays = traced(activation, inputs, 0)
    if function is None:
        return inputs[0]
    wide = [x.astype(jnp.float32) for x in inputs]
    wide = wide if len(wide) == function.function.inputs else jnp.split(wide[0], 2, -1)
    return function.mapped(wide, arrays)[0].astype(inputs[0].dtype)
