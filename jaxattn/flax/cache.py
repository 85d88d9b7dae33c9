"""The KV cache of one `Attention` layer."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxattn.configs.tiles import cdiv
from jaxattn.flax import ring
from jaxattn.flax.variables import Unshared
from jaxattn.lowering.append import plain
from jaxattn.lowering.append.operands import AppendOperands, AppendOptions, Held
from jaxattn.lowering.attention.operands import Cache
from jaxattn.lowering.primitive import own_rules
from jaxattn.lowering.quantize.operands import FP8_DTYPES, Quantized
from jaxattn.ops.append import rope_append
from jaxattn.ops.arguments import KERNEL_DTYPES, array, one_of
from jaxattn.ops.attention.options import band, clamp, integers, places
from jaxattn.ops.attention.paged import paged_attention


class Rotary(NamedTuple):
    """What becomes of q and k on their way to the cache, as `rope_append` takes it."""

    positions: Any
    frequencies: Any
    interleaved: bool
    weights: Any = None
    eps: float | None = None


class Pages(nnx.Module):
    """Keys or values: `[P, page_size, Hkv, D]`. In FP8 each head of each token has a scale."""

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike, metadata: Mapping[str, Any]) -> None:
        self.values = nnx.Cache(jnp.zeros(shape, dtype), **metadata)
        scaled = dtype in FP8_DTYPES
        self.scales = nnx.data(nnx.Cache(jnp.ones((*shape[:-1], 1), jnp.float32), **metadata) if scaled else None)

    def get(self) -> Cache:
        return Cache(self.values[...], None if self.scales is None else self.scales[...])

    def set(self, cache: Cache) -> None:
        self.values.set_value(cache.rows)
        if self.scales is not None:
            self.scales.set_value(cache.scales)


class PagedCache(nnx.Module):
    """Each sequence holds `lengths` tokens, in the pages that its row of `block_table` lists.

    A pool starts with an empty table. Otherwise each sequence has pages of its own: for all its tokens or, under a
    window, a ring of them that its row lists over and over.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        page_size: int,
        metadata: Mapping[str, Any],
        window: Any = None,
        pool: int | None = None,
    ) -> None:
        """`shape` is `[batch, max_length, Hkv, D]`, and `pool` counts pages."""
        batch, self.max_length, *head = shape
        dtype = one_of("the cache's dtype", dtype, [*map(jnp.dtype, KERNEL_DTYPES), *FP8_DTYPES])
        self.left, self.is_pool, width = _left(window), pool is not None, cdiv(self.max_length, page_size)
        each = width if self.is_pool else ring.pages_each(self.left, page_size, width)
        self.ring = None if each == width else each * page_size
        self.keys = Pages((pool or batch * each, page_size, *head), dtype, metadata)
        self.values = Pages((pool or batch * each, page_size, *head), dtype, metadata)
        rows, entries = jnp.indices((batch, width), jnp.int32)
        self.block_table = Unshared(jnp.full_like(rows, -1) if self.is_pool else rows * each + entries % each)
        self.lengths = Unshared(jnp.zeros(batch, jnp.int32))
        self.oldest = nnx.data(None if self.ring is None else Unshared(jnp.zeros(batch, jnp.int32)))

    def __setattr__(self, name: str, value: Any) -> None:
        """Each layer counts its tokens in `lengths`, so a variable that two held would count them twice."""
        if name == "lengths":
            value = Unshared(value.get_value() if isinstance(value, nnx.Variable) else value)
        super().__setattr__(name, value)

    def room(self) -> jax.Array:
        """How many more tokens each sequence can take before it gives NaN: `[batch]`."""
        table, lengths = self._table_and_lengths()
        lengths, (count, page_size, *_) = plain.checked_lengths(lengths), self.keys.values.shape
        first = plain.first_seen(lengths, self.left)
        room = jnp.maximum(plain.reach(table, count, page_size, first, self._most(table)) - lengths, 0)
        return room if self.oldest is None else jnp.where(first < jnp.minimum(self.oldest[...], lengths), 0, room)

    def free_pages(self) -> jax.Array:
        """How many pages no row of the table lists."""
        return self._unlisted(self._table_and_lengths()[0]).sum(dtype=jnp.int32)

    @own_rules()
    def reserve(self, counts: ArrayLike) -> jax.Array:
        """Gives each sequence the pages for `counts` more tokens, and returns which now have that `room`: `[batch]`.

        A sequence gets all that it lacks or nothing, and earlier rows come first. Pages that a window has left behind
        go back to the pool. A cache that is no pool has nothing to give, and only answers.
        """
        table, lengths = self._table_and_lengths()
        counts = jnp.maximum(integers("counts", counts, lengths.shape, scalar=True), 0)
        if self.is_pool:
            lengths, (count, page_size, *_) = plain.checked_lengths(lengths)[:, None], self.keys.values.shape
            starts, ends = page_size * jnp.arange(table.shape[1]), lengths + counts[..., None]
            table = jnp.where(starts + page_size <= plain.first_seen(lengths, self.left), -1, table)
            # A page whose tokens were dropped stays missing: a new one would hold another sequence's.
            wanted = ((table < 0) | (table >= count)) & (starts >= lengths) & (starts < ends)
            wanted &= ends <= self._most(table)
            free = self._unlisted(table)
            wanted &= _served_in_order(wanted.sum(1), free.sum())[:, None]
            given = jnp.argsort(~free, stable=True)[wanted.cumsum().reshape(table.shape) - 1]
            self.block_table.set_value(jnp.where(wanted, given, table).astype(jnp.int32))
        return self.room() >= counts

    def release(self, finished: ArrayLike) -> None:
        """Empties the rows that the booleans `finished [batch]` mark. In a pool their pages become free."""
        table, lengths = self._table_and_lengths()
        if (finished := array("finished", finished, "boolean")).shape != lengths.shape:
            raise ValueError(f"finished must have shape {lengths.shape}, one for each row, got {finished.shape}")
        self.lengths.set_value(jnp.where(finished, 0, lengths))
        if self.is_pool:
            self.block_table.set_value(jnp.where(finished[:, None], -1, table))

    def attend(self, qkv: tuple[jax.Array, ...], counts: Any, rotary: Rotary, **options: Any) -> jax.Array:
        """Turns and stores the first `counts` tokens of each sequence, and runs `paged_attention` with `options`."""
        (table, lengths), length = self._table_and_lengths(), qkv[0].shape[1]
        if counts is not None:
            counts = clamp(integers("lengths", counts, lengths.shape), 0, length)
        held = Held(self.keys.get(), self.values.get(), lengths, None if self.oldest is None else self.oldest[...])
        operands = AppendOperands(qkv, held, table, counts, rotary.positions, rotary.frequencies, rotary.weights)
        left, invariant = _left(options["window"]), options["batch_invariant"]
        how = AppendOptions(self._most(table), left, self.ring, rotary.interleaved, rotary.eps, invariant)

        def attend(operands: AppendOperands, how: AppendOptions) -> tuple[jax.Array, Held]:
            q, held = rope_append(operands, how, implementation=options["implementation"])
            keys, values = (x.rows if x.scales is None else Quantized(*x, (None,)) for x in held[:2])
            return paged_attention(q, keys, values, operands.table, held.lengths, q_lengths=counts, **options), held

        out, held = attend(operands, how) if ring.holds(how, length) else ring.unrolled(attend, operands, how)
        self.keys.set(held.keys)
        self.values.set(held.values)
        self.lengths.set_value(held.lengths)
        if self.oldest is not None:
            self.oldest.set_value(held.oldest)
        return out.astype(qkv[0].dtype)

    def _table_and_lengths(self) -> tuple[jax.Array, jax.Array]:
        """They are the user's to set."""
        table = places("cache.block_table", self.block_table[...])
        if table.ndim != 2:
            raise ValueError(f"cache.block_table must have shape [batch, max_pages], got {table.shape}")
        return table, places("cache.lengths", self.lengths[...], table.shape[:1])

    def _most(self, table: jax.Array) -> int:
        return int(min(self.max_length, table.shape[1] * self.keys.values.shape[1]))

    def _unlisted(self, table: jax.Array) -> jax.Array:
        return jnp.ones(len(self.keys.values), bool).at[table].set(False, mode="drop", wrap_negative_indices=False)


def _left(window: Any) -> int | None:
    left = band(True, window, ())[0]
    return None if left is None else int(left)


def _served_in_order(needs: jax.Array, supply: jax.Array) -> jax.Array:
    """Which needs are met, if each takes from what the earlier ones left."""

    def serve(left: jax.Array, need: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.where(need <= left, left - need, left), need <= left

    return jax.lax.scan(serve, supply, needs)[1]
