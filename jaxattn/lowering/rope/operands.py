"""What the RoPE ops are given."""

from dataclasses import dataclass
from typing import NamedTuple

import jax

from jaxattn.lowering.quantize.operands import Scheme


class Stream(NamedTuple):
    """q or k."""

    x: jax.Array | None
    """`[..., S, H, D]`. A gradient goes without it if there is neither norm nor weight."""
    weight: jax.Array | None = None
    """`[..., D]`"""
    cotangent: jax.Array | None = None


class Angles(NamedTuple):
    cos: jax.Array
    """`[..., max_position, R / 2]`"""
    sin: jax.Array
    positions: jax.Array | None
    """`[..., S]`, int32"""


class RopeOperands(NamedTuple):
    streams: tuple[Stream, ...]
    angles: Angles


@dataclass(frozen=True)
class RopeOptions:
    interleaved: bool
    last: bool
    """Whether the last channels turn, and not the first."""
    eps: float | None = None
    """None if there is no norm."""
    schemes: tuple[Scheme | None, ...] = (None,)
    """One for each stream."""
    inverse: bool = False
    """Turn backwards."""
    weight_gradients: tuple[bool, ...] = ()
