"""What `linear_cross_entropy` is given."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax


class LossOperands(NamedTuple):
    w: jax.Array
    """`[D, V]`, or `[V, D]`. It is first so that on a mesh it is the one that stays where it is."""
    x: jax.Array
    """`[..., D]`"""
    labels: jax.Array
    """`[..., 1]`, int32"""
    factors: jax.Array | None = None
    """`[..., 1]`, fp32. The gradients are those of the sum of the losses times these."""


class LossResults(NamedTuple):
    """All in fp32."""

    losses: Any
    """`[..., 1]`"""
    dw: Any
    dx: Any


@dataclass(frozen=True)
class LossOptions:
    transpose_w: bool
    softcap: float | None
    label_smoothing: float
    z_loss: float
    exact: bool
    """Whether fp32 products must be true fp32."""
    x_gradient: bool = False
    w_gradient: bool = False
    vocabulary_axes: tuple[Any, ...] = ()
    """On a shard: the mesh axes along which its rows of logits continue."""

    @property
    def vocabulary_axis(self) -> int:
        """Of w."""
        return -2 if self.transpose_w else -1

    @property
    def w_subscripts(self) -> str:
        return "...vd" if self.transpose_w else "...dv"


class Statistics(NamedTuple):
    """Of each row of capped logits: `[..., 1]`, fp32."""

    maximum: jax.Array
    exponentials: jax.Array
    """The sum of `exp(logits - maximum)`."""
    picked: jax.Array
    """The label's logit, or 0 if the row lacks it."""
    total: jax.Array
    """The sum of the logits. Only label smoothing needs it."""
