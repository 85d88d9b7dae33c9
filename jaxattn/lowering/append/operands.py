"""What `rope_append` is given, and what it gives."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jaxattn.lowering.attention.operands import Cache


class Held(NamedTuple):
    """What a call changes. Shapes are given after the batch axes."""

    keys: Cache
    """`[P, page_size, Hkv, D]`. In FP8 each head of each token has a float32 scale."""
    values: Cache
    lengths: jax.Array
    """`[B]`"""
    oldest: Any = None
    """`[B]`, in a ring: the first position that no later token has overwritten."""


class AppendOperands(NamedTuple):
    qkv: tuple[jax.Array, ...]
    """Three of `[B, S, heads, D]`, or one of `[B, S, Hkv, G + 2, D]` with each KV head's queries, key and value."""
    held: Held
    table: jax.Array
    """`[B, max_pages]`"""
    counts: Any = None
    """`[B]`, from 0 to S: the tokens that are real."""
    positions: Any = None
    """`[B, S]`, for the angles alone."""
    frequencies: Any = None
    """`[R / 2]`, float32."""
    weights: Any = None
    """Of the norms of q and of k, each `[D]`."""


@dataclass(frozen=True)
class AppendOptions:
    room: int
    """The most tokens that a sequence may have. The table lists at least so many."""
    left: int | None = None
    """How many keys before its own a query sees."""
    ring: int | None = None
    """A token overwrites the one that lies so far before it."""
    interleaved: bool = False
    eps: float | None = None
    invariant: bool = False


def query_like(operands: AppendOperands) -> jax.ShapeDtypeStruct:
    """`[B, S, Hq, D]`, in the dtype that attention will run in: the cache's, unless that is FP8."""
    x, keys = operands.qkv[0], operands.held.keys
    merged = len(operands.qkv) == 1
    shape = (*x.shape[-5:-3], x.shape[-3] * (x.shape[-2] - 2), x.shape[-1]) if merged else x.shape[-4:]
    return jax.ShapeDtypeStruct(shape, keys.rows.dtype if keys.scales is None else x.dtype)


def apart(qkv: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    """q, k and v."""
    if len(qkv) == 3:
        return qkv
    [x] = qkv
    return jax.lax.collapse(x[..., :-2, :], -3, -1), x[..., -2, :], x[..., -1, :]
