"""Attention in plain JAX. It takes the queries a chunk at a time, so its memory is linear in the sequence length."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.configs.tiles import cdiv
from jaxattn.kernels.attention.description import ScoreChanges
from jaxattn.lowering.attention import fp8, isolation, user_functions
from jaxattn.lowering.attention.operands import AttentionOperands, AttentionOptions, Cache, DenseKV

CHUNK = 256
NO_KEY = 2**30

type Lse = Sequence[jax.Array]
"""Terms that add up to it: one, or a row's peak and the log of its sum."""


def attention(operands: AttentionOperands, options: AttentionOptions) -> tuple[jax.Array, Lse]:
    """`out [..., Sq, Hq, Dv]` and `lse [..., Hq, Sq]`."""
    if any(options.groups):
        operands = fp8.dequantized(operands, options, fp8.holding(options.dtype), "qkv")
    size, kv_length, (k, v) = operands.q.shape[-3], operands.visibility.kv_length, (x.rows for x in operands.kv)
    if kv_length is not None:
        real = (jnp.arange(k.shape[-3]) < kv_length[..., None])[..., None, None]
        k, v = jnp.where(real, k, 0), jnp.where(real, v, 0)
    if not jax.export.is_symbolic_dim(size) and size <= CHUNK:
        return _chunk(operands._replace(kv=DenseKV(Cache(k), Cache(v))), options, jnp.arange(size, dtype=jnp.int32))

    # The last chunk repeats the last query, and the repeats are cut off.
    rows = jnp.minimum(jnp.arange(cdiv(size, CHUNK) * CHUNK, dtype=jnp.int32), size - 1).reshape(-1, CHUNK)
    # In fp32, so that the gradients of k and v are summed over the chunks before they are rounded.
    wide = operands._replace(kv=DenseKV(Cache(k.astype(jnp.float32)), Cache(v.astype(jnp.float32))))
    out, lse = jax.lax.map(jax.checkpoint(lambda rows: _chunk(wide, options, rows)), rows)
    out = jax.lax.collapse(jnp.moveaxis(out, 0, -4), -4, -2)[..., :size, :, :]
    return out, tuple(jax.lax.collapse(jnp.moveaxis(term, 0, -2), -2)[..., :size] for term in lse)


def key_range(operands: AttentionOperands, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The first and last key that the band and the lengths let each query see. No keys is `(NO_KEY, -1)`."""

    def per_row(value: Any, default: int) -> Any:
        return default if value is None else jnp.asarray(value, jnp.int32)[..., None]

    visibility, q_size, kv_size = operands.description[0], operands.q.shape[-3], operands.kv.k.rows.shape[-3]
    first = jnp.maximum(rows + per_row(visibility.lower, -q_size), 0)
    last = jnp.minimum(rows + per_row(visibility.upper, kv_size), per_row(visibility.kv_length, kv_size) - 1)
    if visibility.first_key is not None:
        first = jnp.maximum(first, _take(visibility.first_key, rows, -1))
        last = jnp.minimum(last, _take(visibility.last_key, rows, -1))
    empty = (first > last) | (rows >= per_row(visibility.q_length, q_size))
    return jnp.where(empty, NO_KEY, first), jnp.where(empty, -1, last)


def total(lse: Lse) -> jax.Array:
    return functools.reduce(operator.add, lse)


def merge(outs: jax.Array, lses: Lse) -> tuple[jax.Array, Lse]:
    """Attention over the union of disjoint sets of keys, in fp32, from `[sets, ..., Dv]` and `[sets, ...]`."""
    first, *rest = (jnp.moveaxis(term, 0, -1) for term in lses)
    weights, lse = _softmax(first, None, *rest)
    weights = jnp.moveaxis(weights, -1, 0)[..., None]
    return jnp.sum(jnp.where(weights == 0, 0, outs) * weights, 0), lse if rest else (total(lse),)


def sinks_gradient(sinks: jax.Array, lse: Lse, delta: jax.Array) -> jax.Array:
    """`lse` and `delta` are `[..., Hq, Sq]`. A row's `delta` is out · d_out - d_lse."""
    share = jnp.exp(functools.reduce(operator.sub, lse, sinks[..., None]))
    return -(jnp.where(lse[0] == -jnp.inf, 0, share) * delta).sum(-1)


def _take(x: jax.Array, rows: jax.Array, axis: int) -> jax.Array:
    return x if x.shape[axis] <= 1 else jnp.take(x, rows, axis, mode="clip")


def _softmax(s: jax.Array, sink: jax.Array | None, rest: Any = 0) -> tuple[jax.Array, Lse]:
    """Of `s + rest`, over the last axis. A row of -inf has zero weights, and finite derivatives."""
    peak = jnp.max(s, -1, initial=-jnp.inf)
    peak = jax.lax.stop_gradient(peak if sink is None else jnp.maximum(peak, sink))
    empty = peak == -jnp.inf
    shift = jnp.where(empty, 0, peak)
    p = jnp.exp(s - shift[..., None]) * jnp.exp(rest)
    weight = jnp.where(empty, 1, p.sum(-1) + (0 if sink is None else jnp.exp(sink - shift)))
    return p / weight[..., None], (peak, jnp.log(weight))


def _changed(s: jax.Array, scores: ScoreChanges, rows: jax.Array) -> jax.Array:
    s *= jnp.asarray(scores.scale, jnp.float32)[..., None, None, None]
    if scores.softcap is not None:
        s = scores.softcap * jnp.tanh(s / scores.softcap)
    if scores.bias is not None:
        s += _take(scores.bias.astype(jnp.float32), rows, -2)
    if scores.slopes is not None:
        if scores.positions is None:
            positions = rows + jnp.asarray(scores.offset, jnp.int32)[..., None]
        else:
            positions = _take(scores.positions, rows, -1)
        distance = jnp.abs(positions[..., None, :, None] - jnp.arange(s.shape[-1], dtype=jnp.int32))
        s -= scores.slopes[..., None, None] * distance.astype(jnp.float32)
    return s


def _visible(operands: AttentionOperands, rows: jax.Array) -> jax.Array:
    """`[..., Hq or 1, rows, Sk]`"""
    visibility, keys = operands.visibility, jnp.arange(operands.kv.k.rows.shape[-3], dtype=jnp.int32)
    first, last = key_range(operands, rows)
    visible = (first[..., None, :, None] <= keys) & (keys <= last[..., None, :, None])
    if visibility.q_segments is not None:
        segments = _take(visibility.q_segments, rows, -1)
        visible &= segments[..., None, :, None] == visibility.kv_segments[..., None, None, :]
    if visibility.mask is not None:
        visible &= _take(visibility.mask, rows, -2)
    if visibility.mask_fn is not None:
        visible &= user_functions.shown(operands.description[0].mask_fn, rows, keys, operands.q.ndim - 3)
    return visible


def _chunk(operands: AttentionOperands, options: AttentionOptions, rows: jax.Array) -> tuple[jax.Array, Lse]:
    (visibility, scores), visible = operands.description, _visible(operands, rows)
    real = jnp.ones(1, bool) if visibility.q_length is None else rows < visibility.q_length[..., None]
    q = jnp.where(real[..., None, None], _take(operands.q, rows, -3), 0)
    k, v = (x.rows for x in operands.kv)
    if operands.isolated:
        (q, k, v), taint = isolation.separated(q, k, v, visible)
    (q_heads, head_dim), (kv_size, kv_heads) = q.shape[-2:], k.shape[-3:-1]
    grouped = (kv_heads, q_heads // kv_heads)
    product = functools.partial(
        jnp.einsum, precision="highest" if options.exact else None, preferred_element_type=jnp.float32
    )

    s = product("...qhgd,...khd->...hgqk", q.reshape(*q.shape[:-2], *grouped, head_dim), k)
    s = _changed(s.reshape(*s.shape[:-4], q_heads, rows.size, kv_size), scores, rows)
    if scores.score_fn is not None:
        s = user_functions.changed(scores.score_fn, s, visible, rows)
    p, lse = _softmax(jnp.where(visible, s, -jnp.inf), None if scores.sinks is None else scores.sinks[..., None])
    if operands.isolated:
        p = jnp.where(visible, p, 0)
    if scores.dropout_rows is not None:
        words = _take(scores.dropout_rows, rows, -1)[..., None] * scores.dropout_columns[..., None, None, :]
        p = jnp.where(words >= scores.dropout_threshold, p * scores.dropout_gain, 0)
    out = product("...hgqk,...khd->...qhgd", p.astype(v.dtype).reshape(*p.shape[:-3], *grouped, rows.size, kv_size), v)
    out, (peak, rest) = out.reshape(*out.shape[:-3], q_heads, v.shape[-1]), lse

    if operands.isolated:
        out, rest = isolation.tainted(out, taint.mT[..., None]), isolation.tainted(rest, taint)
    if visibility.first_lost is not None:
        lost = jnp.where(real & (rows >= visibility.first_lost[..., None]), jnp.nan, 1)
        out, rest = out * lost[..., None, None], rest * lost[..., None, :]
    out = jnp.where(real[..., None, None], out, 0).astype(options.dtype)
    lse = jnp.broadcast_arrays(jnp.where(real[..., None, :], peak, -jnp.inf), jnp.where(real[..., None, :], rest, 0))
    return out, tuple(lse) if operands.lse_terms == 2 else (total(lse),)
