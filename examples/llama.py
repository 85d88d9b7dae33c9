"""A Llama-style decoder, such as SmolLM2, on jaxattn's layers, and its training step."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxattn
from jaxattn.flax import MLP, Attention, RMSNorm

PAGE_SIZE = 64
"""`Attention`'s default."""


@dataclass(frozen=True)
class Config:
    """The names are those of a Hugging Face `config.json`."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    max_position_embeddings: int = 8192
    rms_norm_eps: float = 1e-5
    rope_theta: float = 100_000.0


@dataclass(frozen=True)
class Layers:
    """What the model is built from. `plain_layers` has the same without jaxattn."""

    attention: Any = Attention
    mlp: Any = MLP
    norm: Any = RMSNorm
    gemm: Any = jaxattn.gemm
    cross_entropy: Any = jaxattn.linear_cross_entropy


JAXATTN = Layers()


class Block(nnx.Module):
    def __init__(self, config: Config, layers: Layers, mlp_dtype: Any, **options: Any) -> None:
        width = config.hidden_size
        self.attention_norm = layers.norm(width, epsilon=config.rms_norm_eps, **options)
        self.attention = layers.attention(
            config.num_attention_heads,
            width,
            num_kv_heads=config.num_key_value_heads,
            rope=config.rope_theta,
            use_bias=False,
            **options,
        )
        self.mlp_norm = layers.norm(width, epsilon=config.rms_norm_eps, **options)
        self.mlp = layers.mlp(width, config.intermediate_size, compute_dtype=mlp_dtype, **options)

    def __call__(self, branch: jax.Array, stream: jax.Array | None, **options: Any) -> tuple[jax.Array, jax.Array]:
        """Each norm adds the last branch to the residual stream, so that neither pass has an addition of its own."""
        x, stream = (
            (self.attention_norm(branch), branch) if stream is None else self.attention_norm(branch, residual=stream)
        )
        x, stream = self.mlp_norm(self.attention(x, **options), residual=stream)
        return self.mlp(x), stream

    def extend(self, x: jax.Array, **options: Any) -> jax.Array:
        """Through the cache. With no backward pass, the norms and additions go into the products' launches."""
        x = self.attention(x, norm=self.attention_norm, residual=x, decode=True, **options)
        return self.mlp(x, norm=self.mlp_norm, residual=x)


class Llama(nnx.Module):
    def __init__(
        self,
        config: Config,
        layers: Layers = JAXATTN,
        *,
        dtype: Any,
        param_dtype: Any,
        mlp_dtype: Any = None,
        batch_invariant: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        """An FP8 `mlp_dtype` runs the MLPs' products in that type.

        With `batch_invariant`, a sequence's logits are the same, bit for bit, whatever shares its batch.
        """
        options = {"dtype": dtype, "param_dtype": param_dtype, "rngs": rngs}
        self.config, self.layers, self.batch_invariant = config, layers, batch_invariant
        self.embed = nnx.Embed(config.vocab_size, config.hidden_size, **options)
        options |= self._invariance()
        self.blocks = nnx.List(Block(config, layers, mlp_dtype, **options) for _ in range(config.num_hidden_layers))
        self.norm = layers.norm(config.hidden_size, epsilon=config.rms_norm_eps, **options)

    def _invariance(self) -> dict[str, Any]:
        """The plain layers have no such option."""
        return {"batch_invariant": True} if self.batch_invariant else {}

    def __call__(self, tokens: jax.Array, **options: Any) -> jax.Array:
        """The last hidden states. `options` are `Attention`'s."""
        branch, stream = self.embed(tokens), None
        for block in self.blocks:
            branch, stream = block(branch, stream, **options)
        return self.norm(branch, residual=stream)[0]

    def logits(self, hidden: jax.Array) -> jax.Array:
        weights = self.embed.embedding[...].astype(hidden.dtype)
        return self.layers.gemm(hidden, weights, transpose_b=True, out_dtype=jnp.float32, **self._invariance())

    def loss(self, tokens: jax.Array, segment_ids: jax.Array | None = None) -> jax.Array:
        """Of each next token. With `segment_ids`, only within a document, and -1 marks padding."""
        hidden, labels = self(tokens, segment_ids=segment_ids), tokens[:, 1:]
        if segment_ids is not None:
            labels = jnp.where((segment_ids[:, :-1] == segment_ids[:, 1:]) & (segment_ids[:, 1:] >= 0), labels, -1)
        labels = jnp.pad(labels, [(0, 0), (0, 1)], constant_values=-1)
        weights = self.embed.embedding[...].astype(hidden.dtype)
        return self.layers.cross_entropy(hidden, weights, labels, transpose_w=True)

    def merge_projections(self) -> None:
        """For serving. The MLP needs nothing: one launch reads both its gate and its up matrix."""
        for block in self.blocks:
            block.attention.merge_qkv()

    def init_cache(self, batch: int, max_length: int, dtype: Any = None, **options: Any) -> None:
        """`options` are those of `Attention.init_cache`."""
        for block in self.blocks:
            block.attention.init_cache((batch, max_length, self.config.hidden_size), dtype, **options)

    def reserve(self, counts: Any) -> jax.Array:
        """Takes pages for `counts` more tokens a sequence. Returns which sequences have the room."""
        return jnp.stack([block.attention.cache.reserve(counts) for block in self.blocks]).all(0)

    def extend(self, tokens: jax.Array, lengths: jax.Array | None = None) -> jax.Array:
        """Caches the first `lengths` of `tokens`, and returns the logits of what comes next: `[batch, vocab]`."""
        x = self.through_cache(self.embed(tokens), lengths)
        return self.logits(self.norm(x[:, -1] if lengths is None else x[jnp.arange(len(tokens)), lengths - 1]))

    def through_cache(self, x: jax.Array, lengths: jax.Array | None) -> jax.Array:
        for block in self.blocks:
            x = block.extend(x, lengths=lengths)
        return x


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def train_step(optimizer: Any, state: tuple[Llama, Any], tokens: Any, segment_ids: Any) -> tuple[Any, jax.Array]:
    model, moments = state
    loss, gradients = jax.value_and_grad(Llama.loss)(model, tokens, segment_ids)
    updates, moments = optimizer.update(gradients, moments, model)
    return (optax.apply_updates(model, updates), moments), loss
