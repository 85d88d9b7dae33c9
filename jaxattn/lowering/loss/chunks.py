"""The loss and its gradients, a chunk of tokens at a time: three products round one pass over the chunk's logits."""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from jaxattn import formats
from jaxattn.configs.loss import MAX_ROUNDED_CHUNKS
from jaxattn.configs.tiles import cdiv
from jaxattn.lowering.loss import plain
from jaxattn.lowering.loss.operands import LossOperands, LossOptions, LossResults, Statistics

MAX_UNROLLED = 8
"""Chunks. More go through a loop, which costs a copy of each one's tokens and gradient."""


class Rows(Protocol):
    """Works on logits `[..., tokens, V]`. A label that lies outside them picks nothing."""

    def statistics(self, logits: jax.Array, labels: jax.Array) -> Statistics: ...

    def gradient(
        self, logits: jax.Array, labels: jax.Array, factors: jax.Array, known: Statistics | None
    ) -> tuple[Statistics, jax.Array]: ...


def vocabulary_size(w: jax.Array, options: LossOptions) -> int:
    """Of all shards."""
    return int(w.shape[options.vocabulary_axis] * math.prod(map(jax.lax.axis_size, options.vocabulary_axes)))


@dataclass(frozen=True)
class Chunks:
    options: LossOptions
    batch: tuple[int, ...]
    rows: Rows
    tokens: int
    """In a chunk, at most, over all examples."""
    padding: int = 0
    """Entries of zeros that `rows` wants after the vocabulary."""
    round_sums: bool = False

    def __call__(self, operands: LossOperands) -> LossResults:
        w, x, labels, factors = operands
        options, shape = self.options, (*self.batch, *x.shape[len(self.batch) : -1])
        tokens, axis = math.prod(shape[len(self.batch) :]), options.vocabulary_axis
        count, size = self._cut(tokens)

        def split(array: jax.Array, fill: int) -> jax.Array:
            last = array.shape[-1]
            flat = jnp.broadcast_to(array, (*shape, last)).reshape(*self.batch, tokens, last)
            return jnp.moveaxis(
                _padded(flat, -2, count * size - tokens, fill).reshape(*self.batch, count, size, last), -3, 0
            )

        def joined(array: jax.Array) -> jax.Array:
            flat = jnp.moveaxis(array, 0, -3).reshape(*self.batch, count * size, array.shape[-1])
            return flat[..., :tokens, :].reshape(*shape, array.shape[-1])

        labels, unit = split(labels, -1), jnp.ones((*self.batch, 1, 1), jnp.float32)
        if factors is not None:
            factors = plain.counted(split(factors, 0), labels)
            unit = _fp16_unit(factors, options) if x.dtype == jnp.float16 else unit
            factors = factors / unit * plain.nan_if_unknown(labels, vocabulary_size(w, options))
        dw, (losses, dx) = self._loop(w, (split(x, 0), labels, factors))
        return LossResults(
            joined(losses),
            None if dw is None else jax.lax.slice_in_dim(dw, 0, w.shape[axis], axis=axis).astype(jnp.float32) * unit,
            None if dx is None else joined(dx.astype(jnp.float32) * unit),
        )

    def _cut(self, tokens: int) -> tuple[int, int]:
        """The number of an example's chunks, and their size: even, and whole tiles of a product if there is room."""
        most = max(self.tokens // max(math.prod(self.batch), 1), 1)
        if tokens <= most:
            return 1, tokens
        size = min(cdiv(tokens, 128 * cdiv(tokens, most)) * 128, most)
        return cdiv(tokens, size), size

    def _loop(self, w: jax.Array, chunks: Any) -> tuple[jax.Array | None, Any]:
        count, options = len(chunks[0]), self.options
        rounded = count == 1 or (self.round_sums and count <= MAX_ROUNDED_CHUNKS)
        # Only bf16 has the range to hold a gradient before its cotangent is known.
        dx_dtype = jnp.bfloat16 if w.dtype == jnp.bfloat16 and not options.vocabulary_axes else jnp.float32
        dw_dtype = jnp.bfloat16 if w.dtype == jnp.bfloat16 and rounded else jnp.float32
        padded = _padded(w, options.vocabulary_axis, self.padding, 0)

        def product(subscripts: str, a: jax.Array, b: jax.Array, dtype: Any) -> jax.Array:
            subscripts = subscripts.replace("w", options.w_subscripts)
            return jnp.einsum(subscripts, a, b, precision=plain.precision(options), preferred_element_type=dtype)

        def step(dw: jax.Array | None, chunk: Any) -> tuple[jax.Array | None, Any]:
            x, labels, factors = chunk
            # Or XLA would fuse the slices and the mask into the products.
            x, labels, factors = jax.lax.optimization_barrier((plain.counted(x, labels), labels, factors))
            logits = product("...td,w->...tv", x, padded, x.dtype)
            row, d_logits = self._softmax(logits, labels, factors)
            dx = product("...tv,w->...td", d_logits, padded, dx_dtype) if options.x_gradient else None
            if options.w_gradient:
                # In the order of w's axes, so that XLA adds in the product's own kernel, in place.
                pair = ("...tv,...td->w", d_logits, x) if options.transpose_w else ("...td,...tv->w", x, d_logits)
                share = product(*pair, dw_dtype)
                dw = share if dw is None else dw + share
            return dw, (plain.losses(row, labels, vocabulary_size(w, options), options), dx)

        if count > MAX_UNROLLED:
            zeros = jnp.zeros((*self.batch, *padded.shape[-2:]), dw_dtype) if options.w_gradient else None
            return jax.lax.scan(step, zeros, chunks)
        dw, results = None, list[Any]()
        for number in range(count):
            chunk = jax.tree.map(lambda array, number=number: array[number], chunks)
            if results:  # A chunk's logits must not be made until the last one's are done with.
                labels, dw, results[-1] = jax.lax.optimization_barrier((chunk[1], dw, results[-1]))
                chunk = chunk[0], labels, chunk[2]
            dw, result = step(dw, chunk)
            results.append(result)
        return dw, jax.tree.map(lambda *parts: jnp.stack(parts), *results)

    def _softmax(self, logits: jax.Array, labels: jax.Array, factors: jax.Array | None) -> tuple[Statistics, Any]:
        known = None
        if axes := self.options.vocabulary_axes:
            labels = jnp.where(labels < 0, -1, labels - jax.lax.axis_index(axes) * (logits.shape[-1] - self.padding))
            own = self.rows.statistics(logits, labels)
            maximum = jax.lax.pmax(own.maximum, axes)
            sums = own.exponentials * jnp.exp(own.maximum - maximum), own.picked, own.total
            known = Statistics(maximum, *jax.lax.psum(sums, axes))
        if factors is None:
            return known or self.rows.statistics(logits, labels), None
        return self.rows.gradient(logits, labels, factors, known)


def _padded(x: jax.Array, axis: int, more: int, fill: int) -> jax.Array:
    return jnp.pad(x, [(0, more * (i == axis)) for i in range(-x.ndim, 0)], constant_values=fill) if more else x


def _fp16_unit(factors: jax.Array, options: LossOptions) -> jax.Array:
    """What 1 stands for in an example's fp16 gradient of the logits: as little as cannot make that overflow."""
    largest = jnp.abs(factors).max((0, -2), initial=2.0**-100)[..., None]
    return largest * (2 / formats.FP16.largest + 4 * options.z_loss)
