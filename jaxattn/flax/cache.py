"""The KV cache of one `Attention` layer."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxattn.configs.tiles import cdiv
from jaxattn.lowering.quantized import FP8_DTYPES, Quantized
from jaxattn.ops.arguments import KERNEL_DTYPES, Implementation
from jaxattn.ops.pages import write_pages
from jaxattn.ops.quantize import one_of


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
        self.block_table = nnx.Cache(jnp.arange(batch * each, dtype=jnp.int32).reshape(batch, each))
        self.lengths = nnx.Cache(jnp.zeros(batch, jnp.int32))

    def positions(self, count: int) -> jax.Array:
        """Of each sequence's next `count` tokens."""
        return self.lengths[...][:, None] + jnp.arange(count, dtype=jnp.int32)

    def append(self, k: jax.Array, v: jax.Array, counts: Any, implementation: Implementation) -> tuple[Any, Any]:
        """Stores the first `counts` tokens of each sequence, as far as they fit, and returns all the pages."""
        positions, page_size = self.positions(k.shape[1]), self.keys.values.shape[1]
        self.lengths.set_value(self.lengths[...] + counts)
        stored = positions < jnp.minimum(self.lengths[...], self.max_length)[:, None]
        pages = jnp.take_along_axis(self.block_table[...], positions // page_size, 1, mode="clip")
        slots = jnp.where(stored, pages * page_size + positions % page_size, -1)
        return self.keys.write(k, slots, implementation), self.values.write(v, slots, implementation)
