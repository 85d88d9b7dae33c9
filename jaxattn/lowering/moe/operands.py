"""The operands and options of a mixture of experts."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxattn.lowering.functions.tracing import Traced


class MoeOperands(NamedTuple):
    x: Any
    """`[T, D]`."""
    up: Any
    """`[E, D, H]`, where H may be two axes: gate or up, and F. The `block` of a `Quantized` takes them as one."""
    down: Any
    """`[E, F, N]`."""
    experts: Any
    weights: Any
    """Both are `[T, top]`."""
    up_bias: Any = None
    down_bias: Any = None
    arrays: Any = ()
    """Those that the activation closes over."""


class Kept(NamedTuple):
    """What the backward pass needs of the first product."""

    arrays: Any
    """Each is `[T, top, F]`, but its rows lie as the routing of each device's tokens has sorted them."""
    parts: Any
    """Among how many devices the tokens were divided, or 0 if the arrays hold nothing."""


class Forward(NamedTuple):
    y: Any
    kept: Kept | None = None


class GradOperands(NamedTuple):
    primals: MoeOperands
    kept: Kept
    cotangent: Any


@dataclass(frozen=True)
class MoeOptions:
    activation: Traced
    """The outputs after its first are kept for the backward pass."""
    transposed: bool = False
    """Whether each matrix of weights has its inputs' axis last."""
    fp8: np.dtype | None = None
    exact: bool = False
    keeps_value: bool = False
    """Whether the first output is kept too."""
    backward: Traced | None = None
    """From a cotangent and what was kept, gives in fp32 the gradients of the activation's inputs, and its value."""
    wanted: tuple[str, ...] = ()
    """The fields of `MoeOperands` whose gradients the backward pass gives."""
    checked: bool = False
    """Whether the backward pass repeats the first product, if what was kept does not fit its own tokens."""

    @property
    def halves(self) -> int:
        return self.activation.function.inputs

    @property
    def without_keeping(self) -> "MoeOptions":
        return replace(self, activation=self.activation.first_outputs(1), keeps_value=False)

    def kept_dtypes(self, dtype: np.dtype) -> list[np.dtype]:
        return [dtype] * self.keeps_value + [np.dtype(name) for name in self.activation.function.dtypes[1:]]


def down_sizes(down: Any, transposed: bool) -> tuple[int, int]:
    """F and N."""
    return tuple(down.shape[-2:][:: -1 if transposed else 1])


def merged(operands: MoeOperands, transposed: bool) -> MoeOperands:
    """With the axes of gate and up as one, if they were two. Nothing is copied."""
    up, bias, axis = operands.up, operands.up_bias, -3 if transposed else -2
    if up.ndim == operands.down.ndim:
        return operands

    def merge(x: jax.Array, axis: int) -> jax.Array:
        return jax.lax.collapse(x, x.ndim + axis, x.ndim + axis + 2)

    up = jax.tree.map(lambda leaf: merge(leaf, axis), up)
    return operands._replace(up=up, up_bias=None if bias is None else merge(bias, -2))
