"""Attention as its documentation defines it, in float64 NumPy with gradients by hand, and in unfused JAX.

Arrays have one batch axis. `keep` is dropout's mask, divided by the share kept.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


def geometry(batch, q_size, kv_size, options):
    """Which pairs are visible `[B, H or 1, Sq, Sk]`, their places, and which queries and keys exist."""
    i, j = np.arange(q_size)[None, :, None], np.arange(kv_size)[None, None, :]

    def per_example(value):
        return np.broadcast_to(np.asarray(value, np.int64), (batch,))[:, None, None]

    q_length = per_example(options.get("q_lengths", q_size)).clip(0, q_size)
    kv_length = per_example(options.get("kv_lengths", kv_size)).clip(0, kv_size)
    position = i + (per_example(options["q_offset"]) if "q_offset" in options else kv_length - q_length)
    visible = (i < q_length) & (j < kv_length)
    example, start = np.arange(batch)[:, None, None] + 0 * i, 0 * i
    if "cu_seqlens" in options:
        q_bounds, k_bounds = options["cu_seqlens"]
        q_length, kv_length = per_example(q_bounds[-1]), per_example(k_bounds[-1])
        visible = np.zeros_like(visible)
        for b in range(len(q_bounds) - 1):
            rows = slice(q_bounds[b], q_bounds[b + 1])
            visible[:, rows, k_bounds[b] : k_bounds[b + 1]] = True
            example[:, rows], start[:, rows] = b, k_bounds[b]
            position[:, rows] = i[:, rows] + k_bounds[b + 1] - q_bounds[b + 1]
    left, right = options.get("window", (None, None))
    if options.get("causal"):
        visible &= j <= position
    if left is not None:
        visible &= j >= position - per_example(left)
    if right is not None:
        visible &= j <= position + per_example(right)
    if "segment_ids" in options:
        ids = options["segment_ids"]
        q_ids, k_ids = ids if isinstance(ids, tuple) else (ids, ids)
        visible &= q_ids[:, :, None] == k_ids[:, None, :]
    visible = visible[:, None] & options.get("mask", True)
    places = Places(example[:, None], (position - start)[:, None], (j - start)[:, None])
    return visible, places, (i < q_length)[:, :, 0], (j < kv_length)[:, 0, :]


class Places(NamedTuple):
    b: np.ndarray
    p: np.ndarray
    j: np.ndarray

    @property
    def distance(self):
        return np.abs(self.p - self.j)

    def of(self, heads):
        return self.b, np.arange(heads)[:, None, None], self.p, self.j


def changed(options, xp, tables, s, places):
    """Functions take NumPy or `jnp`, and the tables, before their own arguments."""
    with np.errstate(all="ignore"):
        return options["score_fn"](xp, tables, s, *places) + xp.zeros(s.shape) if "score_fn" in options else s


def shown(options, tables, places):
    return options["mask_fn"](np, tables, *places) if "mask_fn" in options else True


def table_gradient(function, table, ds, sign):
    """By complex steps, an element at a time."""
    steps = 1e-30j * np.eye(table.size).reshape(-1, *table.shape)
    slopes = (np.where(ds == 0, 0, function(table + step).imag * 1e30) for step in steps)
    return np.reshape([(ds * sign(slope)).sum() for slope in slopes], table.shape)


def sum_to(x, shape):
    x = x.sum(tuple(range(x.ndim - len(shape))))
    return x.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def exact(inputs, options, d_out, d_lse, keep=1.0):
    """`out`, `lse`, the gradient of each of `inputs`, and for each the size of its terms."""
    x = {name: np.asarray(value, np.float64) for name, value in {**options_as_inputs(options), **inputs}.items()}
    batch, q_size, heads, head_dim = x["q"].shape
    kv_size, kv_heads = x["k"].shape[1:3]
    visible, places, real_q, real_k = geometry(batch, q_size, kv_size, options)

    def by_head(array, real):
        array = np.where(real[:, :, None, None], np.asarray(array, np.float64), 0)
        return np.repeat(array, heads // array.shape[2], 2).swapaxes(1, 2)

    q, k, v, d_out = by_head(x["q"], real_q), by_head(x["k"], real_k), by_head(x["v"], real_k), by_head(d_out, real_q)
    scale, cap = x.get("scale", head_dim**-0.5), options.get("softcap")
    qk = q @ k.mT
    s = scale * qk if cap is None else cap * np.tanh(scale * qk / cap)
    slope = 1 if cap is None else 1 - (s / cap) ** 2
    s = s + x.get("bias", 0) - x.get("alibi_slopes", np.zeros(heads))[..., None, None] * places.distance
    tables, given, at = options.get("tables", {}) | x, s, places.of(heads)
    s = np.where(visible & shown(options, tables, at), changed(options, np, tables, s, at), -np.inf)
    own_slope = np.where(s == -np.inf, 0, changed(options, np, tables, given + 1e-30j, at).imag * 1e30)
    sink = np.broadcast_to(x.get("sinks", np.full(heads, -np.inf))[..., None, None], (batch, heads, q_size, 1))
    s = np.concatenate([np.where(visible, s, -np.inf), np.where(real_q[:, None, :, None], sink, -np.inf)], -1)
    peak = s.max(-1, keepdims=True)
    empty = np.isneginf(peak)
    weights = np.exp(s - np.where(empty, 0, peak))
    total = np.where(empty, 1, weights.sum(-1, keepdims=True))
    p, p_sink = weights[..., :-1] / total, weights[..., -1:] / total
    out = (p * keep) @ v

    dp = d_out @ v.mT * keep
    d_lse = np.where(empty, 0, np.asarray(d_lse, np.float64).swapaxes(1, 2)[..., None])
    delta = (p * dp).sum(-1, keepdims=True) - d_lse

    def gradients(ds, d_sink, sign):
        def per_kv_head(array):
            return array.reshape(batch, kv_heads, heads // kv_heads, *array.shape[2:]).sum(2).swapaxes(1, 2)

        learned = {
            name: table_gradient(lambda y, n=name: changed(options, np, tables | {n: y}, given, at), x[name], ds, sign)
            for name in inputs.keys() & options.get("tables", {})
        }
        ds = ds * sign(own_slope)
        return learned | {
            "q": (ds * slope @ sign(k) * sign(scale)).swapaxes(1, 2),
            "k": per_kv_head((ds * slope).mT @ sign(q) * sign(scale)),
            "v": per_kv_head((p * keep).mT @ sign(d_out)),
            "bias": sum_to(ds, x["bias"].shape) if "bias" in x else None,
            "sinks": sum_to(d_sink.sum((2, 3)), x["sinks"].shape) if "sinks" in x else None,
            "scale": (ds * slope * sign(qk)).sum(),
        }

    signed = gradients(p * (dp - delta), -p_sink * delta, np.positive)
    size = np.abs(d_out) @ np.abs(v).mT * keep + np.abs(delta)
    unsigned = gradients(p * size, p_sink * np.abs(delta), np.abs)
    values = {"out": out.swapaxes(1, 2), "lse": (peak + np.log(total))[..., 0].swapaxes(1, 2)}
    values |= {name: signed[name] for name in inputs}
    sizes = {name: {"cancelled": unsigned[name].max(initial=0)} for name in inputs}
    ds = p * (dp - delta)
    for name in inputs.keys() & options.get("tables", {}):
        squares = table_gradient(
            lambda y, n=name: changed(options, np, tables | {n: y}, given, at), x[name], ds**2, np.square
        )
        sizes[name]["terms"] = np.sqrt(squares).max()
    ds = ds * own_slope
    for name, terms in {
        "scale": ds * slope * qk,
        "sinks": (p_sink * delta)[..., 0].transpose(2, 0, 1),
        "bias": ds,
    }.items():
        if name in inputs:
            sizes[name]["terms"] = np.sqrt(sum_to(terms**2, x[name].shape)).max(initial=0)
    return values, sizes


def options_as_inputs(options):
    return {name: options[name] for name in ("scale", "bias", "sinks", "alibi_slopes") if name in options}


def plain(inputs, options, keep=None):
    """The yardstick for errors: the textbook formula, with scores, weights and products in the inputs' dtype."""
    x = {**options_as_inputs(options), **inputs}
    batch, q_size, heads, head_dim = x["q"].shape
    visible, places, real_q, real_k = geometry(batch, q_size, x["k"].shape[1], options)
    q = jnp.where(real_q[:, :, None, None], x["q"], 0)
    k, v = (jnp.where(real_k[:, :, None, None], x[name], 0).repeat(heads // x[name].shape[2], 2) for name in "kv")

    def rounded(array):  # XLA would otherwise keep the extra precision of its fp32 sums.
        info = jnp.finfo(q.dtype)
        return jax.lax.reduce_precision(array, info.nexp, info.nmant)

    s = rounded(jnp.einsum("bqhd,bkhd->bhqk", q, k)).astype(jnp.float32) * x.get("scale", head_dim**-0.5)
    if "softcap" in options:
        s = rounded(options["softcap"] * jnp.tanh(s / options["softcap"]))
    s += x.get("bias", 0)
    if "alibi_slopes" in x:
        s -= x["alibi_slopes"][..., None, None] * places.distance.astype(np.float32)
    tables, at = options.get("tables", {}), places.of(heads)
    visible = visible & shown(options, tables, at)
    s = changed(options, jnp, jax.tree.map(jnp.asarray, tables) | inputs, jnp.where(visible, s, 0), at)
    sink = jnp.broadcast_to(x.get("sinks", jnp.full(heads, -jnp.inf))[..., None, None], (batch, heads, q_size, 1))
    s = jnp.concatenate([jnp.where(visible, s, -jnp.inf), jnp.where(real_q[:, None, :, None], sink, -jnp.inf)], -1)
    empty = jnp.isneginf(s).all(-1, keepdims=True)
    s = jnp.where(empty, 0, s)
    p = jnp.where(empty, 0, jax.nn.softmax(s))[..., :-1] * (1 if keep is None else keep)
    out = jnp.einsum("bhqk,bkhd->bqhd", rounded(p.astype(v.dtype)), v)
    lse = jnp.where(empty[..., 0], -jnp.inf, jax.nn.logsumexp(s, -1))
    return jnp.where(real_q[:, :, None, None], out, 0), lse.swapaxes(1, 2)
