"""A Llama-style decoder, such as SmolLM2, on jaxattn's layers, and its training step."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxattn
from jaxattn.flax import Attention, Linear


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
    """What the model is built from. `plain_layers` has the same three without jaxattn."""

    attention: Any = Attention
    linear: Any = Linear
    gemm: Any = jaxattn.gemm


JAXATTN = Layers()


class Block(nnx.Module):
    def __init__(self, config: Config, layers: Layers, **options: Any) -> None:
        width, inner = config.hidden_size, config.intermediate_size
        self.attention_norm = nnx.RMSNorm(width, epsilon=config.rms_norm_eps, **options)
        self.attention = layers.attention(
            config.num_attention_heads,
            width,
            num_kv_heads=config.num_key_value_heads,
            rope=config.rope_theta,
            use_bias=False,
            **options,
        )
        self.mlp_norm = nnx.RMSNorm(width, epsilon=config.rms_norm_eps, **options)
        self.gate_up = layers.linear(width, 2 * inner, activation="swiglu", use_bias=False, **options)
        self.down = layers.linear(inner, width, use_bias=False, **options)

    def __call__(self, x: jax.Array, **options: Any) -> jax.Array:
        x += self.attention(self.attention_norm(x), **options)
        return x + self.down(self.gate_up(self.mlp_norm(x)))


class Llama(nnx.Module):
    def __init__(
        self, config: Config, layers: Layers = JAXATTN, *, dtype: Any, param_dtype: Any, rngs: nnx.Rngs
    ) -> None:
        options = {"dtype": dtype, "param_dtype": param_dtype, "rngs": rngs}
        self.config, self.layers = config, layers
        self.embed = nnx.Embed(config.vocab_size, config.hidden_size, **options)
        self.blocks = nnx.List(Block(config, layers, **options) for _ in range(config.num_hidden_layers))
        self.norm = nnx.RMSNorm(config.hidden_size, epsilon=config.rms_norm_eps, **options)

    def __call__(self, tokens: jax.Array, **options: Any) -> jax.Array:
        """The last hidden states. `options` are `Attention`'s."""
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, **options)
        return self.norm(x)

    def logits(self, hidden: jax.Array) -> jax.Array:
        weights = self.embed.embedding[...].astype(hidden.dtype)
        return self.layers.gemm(hidden, weights, transpose_b=True, out_dtype=jnp.float32)

    def loss(self, tokens: jax.Array, segment_ids: jax.Array | None = None) -> jax.Array:
        """Of each next token. With `segment_ids`, only within a document, and -1 marks padding."""
        logits = self.logits(self(tokens, segment_ids=segment_ids))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.roll(tokens, -1, 1))[:, :-1]
        if segment_ids is None:
            return losses.mean()
        counted = (segment_ids[:, :-1] == segment_ids[:, 1:]) & (segment_ids[:, 1:] >= 0)
        return jnp.where(counted, losses, 0).sum() / jnp.maximum(counted.sum(), 1)

    def init_cache(self, batch: int, max_length: int, dtype: Any = None) -> None:
        for block in self.blocks:
            block.attention.init_cache((batch, max_length, self.config.hidden_size), dtype)

    def extend(self, tokens: jax.Array, lengths: jax.Array | None = None) -> jax.Array:
        """Caches the first `lengths` of `tokens`, and returns the logits of what comes next: `[batch, vocab]`."""
        # All layers hold the same lengths. Given one array, XLA works out what follows from them only once.
        cached = nnx.to_pure_dict(nnx.state(self.blocks[0], nnx.PathContains("lengths")))
        for block in self.blocks[1:]:
            nnx.update(block, cached)
        hidden = self(tokens, lengths=lengths, decode=True)
        return self.logits(hidden[:, -1] if lengths is None else hidden[jnp.arange(len(tokens)), lengths - 1])


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def train_step(optimizer: Any, state: tuple[Llama, Any], tokens: Any, segment_ids: Any) -> tuple[Any, jax.Array]:
    model, moments = state
    loss, gradients = jax.value_and_grad(Llama.loss)(model, tokens, segment_ids)
    updates, moments = optimizer.update(gradients, moments, model)
    return (optax.apply_updates(model, updates), moments), loss
