"""The model's layers on `jax.nn` and `jnp` alone: the yardstick for its results and its speed."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx

from llama import Layers, Llama


def plain_layers(implementation: Literal["xla", "cudnn"] = "xla") -> Layers:
    attention = functools.partial(PlainAttention, implementation=implementation)
    return Layers(attention, PlainMLP, PlainNorm, _gemm, _cross_entropy)


class PlainLlama(Llama):
    """Its cache is dense. A prompt must go into an empty one, and have no padding."""

    def merge_projections(self) -> None:
        super().merge_projections()
        for block in self.blocks:
            block.mlp.merge_gate()

    def logits(self, hidden: jax.Array) -> jax.Array:
        """Rounded to the model's dtype first, which XLA runs fastest."""
        return (hidden @ self.embed.embedding[...].astype(hidden.dtype).T).astype(jnp.float32)

    def init_cache(self, batch: int, max_length: int, dtype: Any = None, **options: Any) -> None:
        super().init_cache(batch, max_length, dtype, **options)
        self.lengths = nnx.Cache(jnp.zeros((), jnp.int32))

    def through_cache(self, x: jax.Array, lengths: jax.Array | None) -> jax.Array:
        """All layers get one position, so that XLA works out what follows from it only once."""
        if lengths is not None:
            raise ValueError("the plain model takes no padded prompts")
        for block in self.blocks:
            x = block.extend(x, start=self.lengths[...])
        self.lengths.set_value(self.lengths[...] + x.shape[1])
        return x


class PlainAttention(nnx.Module):
    def __init__(
        self, heads: int, width: int, *, num_kv_heads: int, rope: float, implementation: Any, **options: Any
    ) -> None:
        self.head_dim, self.theta, self.implementation = width // heads, rope, implementation
        self.query, self.key, self.value = (
            nnx.LinearGeneral(width, (count, self.head_dim), **options) for count in (heads, num_kv_heads, num_kv_heads)
        )
        self.out = nnx.LinearGeneral((heads, self.head_dim), width, axis=(-2, -1), **options)
        self.kv_heads, self.dtype = num_kv_heads, options["dtype"]
        self.qkv: Any = nnx.data(None)

    def merge_qkv(self) -> None:
        self.qkv = nnx.Param(jnp.concatenate([each.kernel[...] for each in (self.query, self.key, self.value)], 1))
        del self.query, self.key, self.value

    def init_cache(self, input_shape: tuple[int, ...], dtype: Any = None) -> None:
        shape = *input_shape[:2], self.kv_heads, self.head_dim
        self.cached_key, self.cached_value = (nnx.Cache(jnp.zeros(shape, dtype or self.dtype)) for _ in range(2))

    def __call__(
        self,
        x: jax.Array,
        *,
        norm: Any = None,
        residual: Any = None,
        segment_ids: Any = None,
        start: Any = 0,
        decode: bool = False,
    ) -> Any:
        x, (batch, count) = x if norm is None else norm(x), x.shape[:2]
        if self.qkv is None:
            q, k, v = self.query(x), self.key(x), self.value(x)
        else:
            qkv = jnp.tensordot(x, self.qkv[...].astype(self.dtype), 1)
            q, k, v = jnp.split(qkv, [qkv.shape[2] - 2 * self.kv_heads, qkv.shape[2] - self.kv_heads], 2)
        q, k = (self._turned(each, start + jnp.arange(count)) for each in (q, k))
        options: dict[str, Any] = {"is_causal": True}
        if segment_ids is not None:
            options["mask"] = segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
        if decode:
            for cache, new in ((self.cached_key, k), (self.cached_value, v)):
                cache.set_value(jax.lax.dynamic_update_slice_in_dim(cache[...], new, start, 1))
            if count == 1:
                k, v = self.cached_key[...], self.cached_value[...]
                options = {"key_value_seq_lengths": jnp.full(batch, start + 1)}
        y = self.out(jax.nn.dot_product_attention(q, k, v, implementation=self.implementation, **options))
        return y if residual is None else y + residual

    def _turned(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        angles = positions[:, None, None] / self.theta ** (jnp.arange(0, self.head_dim, 2) / self.head_dim)
        (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


class PlainMLP(nnx.Module):
    def __init__(self, width: int, inner: int, *, compute_dtype: None, **options: Any) -> None:
        if compute_dtype is not None:
            raise ValueError("the plain model has no FP8")
        self.gate, self.up = (nnx.Linear(width, inner, use_bias=False, **options) for _ in range(2))
        self.down = nnx.Linear(inner, width, use_bias=False, **options)
        self.gate_and_up: Any = nnx.data(None)

    def merge_gate(self) -> None:
        self.gate_and_up = nnx.Param(jnp.concatenate([self.gate.kernel[...], self.up.kernel[...]], 1))
        del self.gate, self.up

    def __call__(self, x: jax.Array, *, norm: Any = None, residual: Any = None) -> jax.Array:
        x = x if norm is None else norm(x)
        if self.gate_and_up is None:
            gate, up = self.gate(x), self.up(x)
        else:
            gate, up = jnp.split(x @ self.gate_and_up[...].astype(x.dtype), 2, -1)
        y = self.down(jax.nn.silu(gate) * up)
        return y if residual is None else y + residual


class PlainNorm(nnx.RMSNorm):
    def __call__(self, x: jax.Array, mask: Any = None, *, residual: Any = None) -> Any:
        return super().__call__(x, mask) if residual is None else (self(x + residual, mask), x + residual)


def _gemm(a: jax.Array, b: jax.Array, *, transpose_b: bool, out_dtype: Any) -> jax.Array:
    return jnp.matmul(a, b.T if transpose_b else b, preferred_element_type=out_dtype)


def _cross_entropy(x: jax.Array, w: jax.Array, labels: jax.Array, *, transpose_w: bool) -> jax.Array:
    """In the form that XLA runs fastest: 16-bit logits, and a mask where a gather would make its gradient a scatter."""
    logits = (x @ (w.T if transpose_w else w)).astype(jnp.promote_types(x.dtype, jnp.float32))
    chosen = jnp.where(jnp.arange(logits.shape[-1]) == labels[..., None], logits, 0).sum(-1)
    return jnp.where(labels >= 0, jax.nn.logsumexp(logits, -1) - chosen, 0).sum() / jnp.maximum((labels >= 0).sum(), 1)
