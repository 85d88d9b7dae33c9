"""Cross-entropy in plain JAX."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.lowering.loss.operands import LossOperands, LossOptions, Statistics


def from_all_logits(operands: LossOperands, options: LossOptions) -> jax.Array:
    """Each token's loss, in a form that JAX can differentiate in any mode."""
    w, x, labels, _ = operands
    # In fp16 the logits' gradient would underflow.
    dtype = jnp.float32 if x.dtype == jnp.float16 else x.dtype
    w = w.T if options.transpose_w else w
    logits = jnp.matmul(counted(x, labels), w, precision=precision(options), preferred_element_type=dtype)
    return losses(PlainRows(options, w.shape[-1]).statistics(logits, labels), labels, w.shape[-1], options)


def counted(x: jax.Array, labels: jax.Array) -> jax.Array:
    """Zeros for the tokens that are left out, whatever they hold."""
    return jnp.where(labels < 0, 0, x)


def precision(options: LossOptions) -> str | None:
    return "highest" if options.exact else None


def losses(row: Statistics, labels: jax.Array, vocabulary: Any, options: LossOptions) -> jax.Array:
    # The maximum is taken off first, so that large logits do not swallow a small loss.
    logarithm, smoothing = jnp.log(row.exponentials), options.label_smoothing
    loss = logarithm + (1 - smoothing) * (row.maximum - row.picked)
    if smoothing:
        loss += smoothing * (row.maximum - row.total / vocabulary)
    if options.z_loss:
        loss += options.z_loss * jnp.square(row.maximum + logarithm)
    return counted(loss * nan_if_unknown(labels, vocabulary), labels)


def nan_if_unknown(labels: jax.Array, vocabulary: Any) -> jax.Array:
    """1 for the others. The NaN is made from bits: `jax.debug_nans` would stop at a constant one."""
    return jnp.where(labels < vocabulary, jnp.int32(0x3F800000), jnp.int32(0x7FC00000)).view(jnp.float32)


@dataclass(frozen=True)
class PlainRows:
    """What the kernel does to rows of logits."""

    options: LossOptions
    vocabulary: Any
    """Of all shards."""

    def statistics(self, logits: jax.Array, labels: jax.Array) -> Statistics:
        logits = self._capped(logits)
        maximum = jax.lax.stop_gradient(logits).max(-1, keepdims=True, initial=jnp.finfo(jnp.float32).min)
        terms = jnp.exp(logits - maximum), jnp.where(_is_label(logits, labels), logits, 0), logits
        return Statistics(maximum, *(x.sum(-1, keepdims=True) for x in terms))

    def gradient(
        self, logits: jax.Array, labels: jax.Array, factors: jax.Array, known: Statistics | None
    ) -> tuple[Statistics, jax.Array]:
        row, options, capped = known or self.statistics(logits, labels), self.options, self._capped(logits)
        multiple = (1 + 2 * options.z_loss * (row.maximum + jnp.log(row.exponentials))) / row.exponentials
        even_share = options.label_smoothing / max(self.vocabulary, 1)
        target = jnp.where(_is_label(logits, labels), 1 - options.label_smoothing + even_share, even_share)
        gradient = factors * (jnp.exp(capped - row.maximum) * multiple - target)
        if options.softcap:
            gradient *= 1 - jnp.square(capped / options.softcap)
        return row, gradient.astype(logits.dtype)

    def _capped(self, logits: jax.Array) -> jax.Array:
        logits, cap = logits.astype(jnp.float32), self.options.softcap
        return cap * jnp.tanh(logits / cap) if cap else logits


def _is_label(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1) == labels
