"""The KV cache of one `Attention` layer."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxattn.configs.tiles import cdiv
from jaxattn.flax.variables import Unshared
from jaxattn.lowering.quantize.operands import FP8_DTYPES, Quantized
from jaxattn.ops.arguments import KERNEL_DTYPES, Implementation, one_of
from jaxattn.ops.attention.options import band, clamp, integers
from jaxattn.ops.attention.paged import paged_attention
from jaxattn.ops.pages import page_slots, write_pages


class Pages(nnx.Module):
    """Keys or values: `[P, page_size, Hkv, D]`. In FP8 each head of each token has a scale."""

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike, metadata: Mapping[str, Any]) -> None:
        self.values = nnx.Cache(jnp.zeros(shape, dtype), **metadata)
        scaled = dtype in FP8_DTYPES
        self.scales = nnx.data(nnx.Cache(jnp.ones((*shape[:-1], 1), jnp.float32), **metadata) if scaled else None)

    def write(self, x: jax.Array, slots: jax.Array, implementation: Implementation) -> Any:
        """Returns all the pages, as `paged_attention` takes them."""
        pages: Any = self.values[...]
        if self.scales is None:
            pages = write_pages(pages, x, slots, implementation=implementation)
            self.values.set_value(pages)
        else:
            pages = write_pages(Quantized(pages, self.scales[...], (None,)), x, slots, implementation=implementation)
            self.values.set_value(pages.values)
            self.scales.set_value(pages.scales)
        return pages


class PagedCache(nnx.Module):
    """Each sequence starts with a run of pages of its own in `block_table`, and holds `lengths` tokens."""

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike, page_size: int, metadata: Mapping[str, Any]) -> None:
        """`shape` is `[batch, max_length, Hkv, D]`."""
        batch, self.max_length, *head = shape
        dtype = one_of("the cache's dtype", dtype, [*map(jnp.dtype, KERNEL_DTYPES), *FP8_DTYPES])
        each = cdiv(self.max_length, page_size)
        self.keys = Pages((batch * each, page_size, *head), dtype, metadata)
        self.values = Pages((batch * each, page_size, *head), dtype, metadata)
        self.block_table = Unshared(jnp.arange(batch * each, dtype=jnp.int32).reshape(batch, each))
        self.lengths = Unshared(jnp.zeros(batch, jnp.int32))

    def __setattr__(self, name: str, value: Any) -> None:
        """Each layer counts its tokens in `lengths`, so a variable that two held would count them twice."""
        if name == "lengths":
            value = Unshared(value.get_value() if isinstance(value, nnx.Variable) else value)
        super().__setattr__(name, value)

    def positions(self, count: int) -> jax.Array:
        """Of each sequence's next `count` tokens."""
        return self.lengths[...][:, None] + jnp.arange(count, dtype=jnp.int32)[None]

    def attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, counts: Any, writer: Implementation, **options: Any
    ) -> tuple[jax.Array, jax.Array]:
        """Stores the first `counts` tokens of each sequence, and runs `paged_attention` with `options`.

        Also returns which sequences lack a key that these queries should see.
        """
        dtype, count = q.dtype, q.shape[1]
        if self.keys.scales is None:
            q, k, v = (x.astype(self.keys.values.dtype) for x in (q, k, v))
        else:  # XLA would take several launches to quantise.
            writer = options["implementation"]
        if counts is not None:
            counts = clamp(integers("lengths", counts, q.shape[:1]), 0, count)
        positions = self.positions(count)
        lengths = self.lengths[...] + (count if counts is None else counts)
        stored = positions < jnp.minimum(lengths, self.max_length)[:, None]
        slots = page_slots(self.block_table[...], jnp.where(stored, positions, -1), self.keys.values[...])
        lost = self._lost(lengths, options["window"])
        self.lengths.set_value(lengths)
        keys, values = self.keys.write(k, slots, writer), self.values.write(v, slots, writer)
        out = paged_attention(q, keys, values, self.block_table[...], lengths, q_lengths=counts, **options)
        return out.astype(dtype), lost

    def _lost(self, lengths: jax.Array, window: Any) -> jax.Array:
        """Whether a sequence that grows to `lengths` leaves the cache, or has a page outside it within `window`."""
        table, before, (pages, page_size, *_) = self.block_table[...], self.lengths[...], self.keys.values.shape
        starts = page_size * jnp.arange(table.shape[1], dtype=jnp.int32)[None]
        needed = starts < lengths[:, None]
        if (left := band(True, window, before.shape)[0]) is not None:
            needed &= starts + page_size > (before - left)[:, None]
        outside = (table < 0) | (table >= pages)
        room = min(self.max_length, table.shape[1] * page_size)
        return (before < 0) | (lengths > room) | (needed & outside).any(1)
