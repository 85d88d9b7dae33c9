"""`rope_append` in plain JAX."""

import jax
import jax.numpy as jnp

from jaxattn.lowering.append.operands import AppendOperands, AppendOptions, Held, apart, query_like
from jaxattn.lowering.attention.operands import Cache
from jaxattn.lowering.pages import plain as pages
from jaxattn.lowering.pages.operands import WriteOperands
from jaxattn.lowering.rope.operands import Angles, RopeOptions
from jaxattn.lowering.rope.plain import transform

UNREACHABLE = 2**30
"""A length past every table."""


def append(operands: AppendOperands, options: AppendOptions) -> tuple[jax.Array, Held]:
    """For operands with no batch axes."""
    (q, k, v), held, table = apart(operands.qkv), operands.held, operands.table
    (count, page_size, *_), length = held.keys.rows.shape, q.shape[1]
    before = checked_lengths(held.lengths)
    after = before + (length if operands.counts is None else operands.counts)
    places = before[:, None] + jnp.arange(length, dtype=jnp.int32)
    stored = places < jnp.minimum(after, options.room)[:, None]
    slots = pages.find_slots(count, page_size, table, jnp.where(stored, places, -1), None)

    positions = places if operands.positions is None else operands.positions
    frequencies = jnp.zeros(0, jnp.float32) if operands.frequencies is None else operands.frequencies
    radians = positions[..., None].astype(jnp.float32) * frequencies
    angles = Angles(jnp.cos(radians), jnp.sin(radians), None)
    q, k = (
        transform(x, weight, angles, RopeOptions(options.interleaved, last=False, eps=options.eps)).astype(x.dtype)
        for x, weight in zip((q, k), operands.weights or (None, None), strict=True)
    )

    def write(cache: Cache, x: jax.Array) -> Cache:
        x = x.astype(cache.rows.dtype) if cache.scales is None else x
        return pages.write(WriteOperands(cache, Cache(x), slots), x.shape[-1])

    first = first_seen(before, options.left)
    lost, oldest = after > reach(table, count, page_size, first, options.room), None
    if options.ring is not None:
        oldest = jnp.maximum(jnp.minimum(held.oldest, before), after - options.ring)
        lost |= first < oldest
    q = jnp.where(lost[:, None, None, None], jnp.nan, q).astype(query_like(operands).dtype)
    return q, Held(write(held.keys, k), write(held.values, v), after, oldest)


def checked_lengths(lengths: jax.Array) -> jax.Array:
    """One that no sequence can have goes past the table, and stays there."""
    return jnp.where((lengths >= 0) & (lengths < UNREACHABLE), lengths, UNREACHABLE)


def first_seen(lengths: jax.Array, left: int | None) -> jax.Array:
    """The first key that each sequence's next query sees."""
    return jnp.zeros_like(lengths) if left is None else jnp.maximum(lengths - left, 0)


def reach(table: jax.Array, count: int, page_size: int, first: jax.Array, room: int) -> jax.Array:
    """Where the first page from key `first` on begins that is none of the cache's `count`; or else `room`."""
    starts = page_size * jnp.arange(table.shape[1], dtype=jnp.int32)[None]
    missing = ((table < 0) | (table >= count)) & (starts + page_size > first[:, None])
    return jnp.where(missing, starts, room).min(1, initial=room)
