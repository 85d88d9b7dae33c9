"""What `rms_norm` and its gradient are given."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from jaxattn.lowering.quantize.operands import Scheme


class NormOperands(NamedTuple):
    x: jax.Array
    """`[..., D]`"""
    weight: jax.Array | None
    """`[D]`"""
    residual: jax.Array | None


@dataclass(frozen=True)
class NormOptions:
    eps: float
    output: np.dtype | Scheme
    invariant: bool = False
    """Whether a row's bits must not depend on how many rows there are."""


class NormGradOperands(NamedTuple):
    x: jax.Array
    """What was normalised: the sum, if there was a residual."""
    weight: jax.Array | None
    d_normed: jax.Array
    d_total: jax.Array | None
    """The cotangent of the returned sum."""


@dataclass(frozen=True)
class NormGradOptions:
    eps: float
    dtypes: tuple[np.dtype, ...]
    """In which the gradient of the sum is wanted: those of x and of the residual, once each."""
    weight_gradient: bool
