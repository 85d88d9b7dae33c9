"""Attention in plain JAX. It takes the queries a chunk at a time, so its memory is linear in the sequence length."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.configs.tiles import cdiv
from jaxattn.lowering.attention.fp8 import dequantized
from jaxattn.lowering.attention.operands import Operands, Options, setting

CHUNK = 256
NO_KEY = 2**30


def attention(operands: Operands, options: Options) -> tuple[jax.Array, jax.Array]:
    """`out [..., Sq, Hq, Dv]` and `lse [..., Hq, Sq]`."""
    operands, size = dequantized(operands, options), operands.q.shape[-3]
    if operands.kv_length is not None:
        real = (jnp.arange(operands.k.shape[-3]) < operands.kv_length[..., None])[..., None, None]
        operands = operands._replace(k=jnp.where(real, operands.k, 0), v=jnp.where(real, operands.v, 0))
    if size <= CHUNK:
        return _chunk(operands, options, jnp.arange(size, dtype=jnp.int32))

    # The last chunk repeats the last query, and the repeats are cut off.
    rows = jnp.minimum(jnp.arange(cdiv(size, CHUNK) * CHUNK, dtype=jnp.int32), size - 1).reshape(-1, CHUNK)
    # In fp32, so that the gradients of k and v are summed over the chunks before they are rounded.
    wide = operands._replace(k=operands.k.astype(jnp.float32), v=operands.v.astype(jnp.float32))
    out, lse = jax.lax.map(jax.checkpoint(lambda rows: _chunk(wide, options, rows)), rows)
    out, lse = jnp.moveaxis(out, 0, -4), jnp.moveaxis(lse, 0, -2)
    out = out.reshape(*out.shape[:-4], rows.size, *out.shape[-2:])
    return out[..., :size, :, :], lse.reshape(*lse.shape[:-2], rows.size)[..., :size]


def key_range(operands: Operands, options: Options, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The first and last key that the band and the lengths let each query see. No keys is `(NO_KEY, -1)`."""

    def per_row(name: str, default: int) -> Any:
        value = setting(name, operands, options)
        return default if value is None else jnp.asarray(value, jnp.int32)[..., None]

    q_size, kv_size = operands.q.shape[-3], operands.k.shape[-3]
    first = jnp.maximum(rows + per_row("lower", -q_size), 0)
    last = jnp.minimum(rows + per_row("upper", kv_size), per_row("kv_length", kv_size) - 1)
    if operands.first_key is not None:
        first = jnp.maximum(first, _take(operands.first_key, rows, -1))
        last = jnp.minimum(last, _take(operands.last_key, rows, -1))
    empty = (first > last) | (rows >= per_row("q_length", q_size))
    return jnp.where(empty, NO_KEY, first), jnp.where(empty, -1, last)


def merge(outs: jax.Array, lses: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Attention over the union of disjoint sets of keys, in fp32, from `[sets, ..., Dv]` and `[sets, ...]`."""
    weights, lse = _softmax(jnp.moveaxis(lses, 0, -1), None)
    weights = jnp.moveaxis(weights, -1, 0)[..., None]
    return jnp.sum(jnp.where(weights == 0, 0, outs) * weights, 0), lse


def sinks_gradient(sinks: jax.Array, lse: jax.Array, delta: jax.Array) -> jax.Array:
    """`lse` and `delta` are `[..., Hq, Sq]`. A row's `delta` is out · d_out - d_lse."""
    return -(jnp.where(lse == -jnp.inf, 0, jnp.exp(sinks[..., None] - lse)) * delta).sum(-1)


def _take(x: jax.Array, rows: jax.Array, axis: int) -> jax.Array:
    return x if x.shape[axis] <= 1 else jnp.take(x, rows, axis, mode="clip")


def _softmax(s: jax.Array, sink: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """Weights and lse over the last axis. A row of -inf has zero weights, and finite derivatives."""
    peak = jnp.max(s, -1, initial=-jnp.inf)
    peak = jax.lax.stop_gradient(peak if sink is None else jnp.maximum(peak, sink))
    empty = peak == -jnp.inf
    peak = jnp.where(empty, 0, peak)
    p = jnp.exp(s - peak[..., None])
    total = jnp.where(empty, 1, p.sum(-1) + (0 if sink is None else jnp.exp(sink - peak)))
    return p / total[..., None], jnp.where(empty, -jnp.inf, peak + jnp.log(total))


def _chunk(operands: Operands, options: Options, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    q, k, v = _take(operands.q, rows, -3), operands.k, operands.v
    (q_heads, head_dim), (kv_size, kv_heads) = q.shape[-2:], k.shape[-3:-1]
    grouped = (kv_heads, q_heads // kv_heads)
    precision = "highest" if options.exact else None
    keys = jnp.arange(kv_size, dtype=jnp.int32)
    real = jnp.ones((), bool)[None] if operands.q_length is None else rows < operands.q_length[..., None]
    q = jnp.where(real[..., None, None], q, 0).reshape(
        *jnp.broadcast_shapes(q.shape[:-2], real.shape), *grouped, head_dim
    )

    s = jnp.einsum("...qhgd,...khd->...hgqk", q, k, precision=precision, preferred_element_type=jnp.float32)
    s = s.reshape(*s.shape[:-4], q_heads, rows.size, kv_size)
    s *= jnp.asarray(setting("scale", operands, options), jnp.float32)[..., None, None, None]
    if options.softcap is not None:
        s = options.softcap * jnp.tanh(s / options.softcap)
    if operands.bias is not None:
        s += _take(operands.bias.astype(jnp.float32), rows, -2)
    if operands.slopes is not None:
        if operands.positions is None:
            positions = rows + jnp.asarray(setting("offset", operands, options), jnp.int32)[..., None]
        else:
            positions = _take(operands.positions, rows, -1)
        s -= operands.slopes[..., None, None] * jnp.abs(positions[..., None, :, None] - keys).astype(jnp.float32)

    first, last = key_range(operands, options, rows)
    visible = (first[..., None, :, None] <= keys) & (keys <= last[..., None, :, None])
    if operands.q_segments is not None:
        visible &= _take(operands.q_segments, rows, -1)[..., None, :, None] == operands.kv_segments[..., None, None, :]
    if operands.mask is not None:
        visible &= _take(operands.mask, rows, -2)
    p, lse = _softmax(jnp.where(visible, s, -jnp.inf), None if operands.sinks is None else operands.sinks[..., None])

    if options.dropout_rate:
        words = _take(operands.dropout_rows, rows, -1)[..., None] * operands.dropout_columns[..., None, None, :]
        p = jnp.where(words >= options.dropout_threshold, p / (1 - options.dropout_rate), 0)
    p = p.astype(v.dtype).reshape(*p.shape[:-3], *grouped, rows.size, kv_size)
    out = jnp.einsum("...hgqk,...khd->...qhgd", p, v, precision=precision, preferred_element_type=jnp.float32)
    out = jnp.where(real[..., None, None], out.reshape(*out.shape[:-3], q_heads, v.shape[-1]), 0)
    return out.astype(operands.q.dtype), jnp.where(real[..., None, :], lse, -jnp.inf)
