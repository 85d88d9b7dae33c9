"""Checks attention's arguments, and reduces them to their description."""

import os
import re
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.configs.attention.problem import MAX_LENGTH
from jaxattn.kernels.attention.description import FAR, ScoreChanges
from jaxattn.lowering.attention.operands import AttentionOptions, Cache, DenseKV
from jaxattn.lowering.primitive import varying_axes
from jaxattn.lowering.sharding.partition import local_shape
from jaxattn.ops import caches
from jaxattn.ops.arguments import KERNEL_DTYPES, array, flag, is_number, needs_true_fp32, static_number


@dataclass(frozen=True)
class Shapes:
    batch: tuple[int, ...]
    q_size: int
    kv_size: int
    q_heads: int
    head_dim: int


@dataclass(frozen=True)
class SharedKey:
    """A `dropout_key` whose one mask serves every example and head, as with Flax's `broadcast_dropout`."""

    key: Any


def main_operands(q: Any, k: Any, v: Any, deterministic: Any) -> tuple[Cache, DenseKV, Shapes, AttentionOptions]:
    (q, k, v), dtype = caches.stored(q=q, k=k, v=v)
    if q.ndim < 3:
        raise ValueError(f"q must have shape [..., Sq, Hq, D], got {q.shape}")
    batch = q.shape[:-3]
    if k.ndim != q.ndim or k.shape[:-3] != batch or k.shape[-1] != q.shape[-1]:
        raise ValueError(
            f"k must have shape {_shape(*batch, 'Sk', 'Hkv', q.shape[-1])} to match q {q.shape}, got {k.shape}"
        )
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(f"v must have shape {_shape(*k.shape[:-1], 'Dv')} to match k {k.shape}, got {v.shape}")
    if k.shape[-2] == 0 or q.shape[-2] % k.shape[-2]:
        raise ValueError(f"q has {q.shape[-2]} heads, which must be a multiple of the {k.shape[-2]} heads of k and v")
    for name, x in (("q", q), ("v", v)):
        if x.shape[-1] == 0:
            raise ValueError(f"{name} must have a head dim of at least 1, got shape {x.shape}")
        if caches.too_long(x.shape[-3]):
            raise ValueError(f"{name} may have up to {MAX_LENGTH} tokens a sequence, got {x.shape[-3]}")
    rows, scales, groups = zip(*map(caches.by_token, (q, k, v)), strict=True)
    for name, x in zip("qkv", rows, strict=True):
        if local_shape(x)[-3] != x.shape[-3]:
            raise ValueError(
                f"{name} is sharded along its sequence, as {jax.typeof(x)}: call jaxattn.ring_attention inside "
                "shard_map, or jax.reshard it over batch and heads"
            )
    queries, keys, values = map(Cache, rows, scales)
    deterministic = flag("deterministic_grad", deterministic) or _xla_is_deterministic()
    options = AttentionOptions(dtype.name, v.shape[-1], groups, needs_true_fp32(dtype), deterministic)
    return queries, DenseKV(keys, values), Shapes(batch, q.shape[-3], k.shape[-3], *q.shape[-2:]), options


def _xla_is_deterministic() -> bool:
    """Of each flag, the last mention counts."""
    pattern = r"--xla_gpu_(deterministic|exclude_nondeterministic)_ops(?:=['\"]?(\w+))?"
    flags = dict(re.findall(pattern, os.environ.get("XLA_FLAGS", "")))
    return any(value.lower() not in ("false", "0") for value in flags.values())


def score_changes(
    shapes: Shapes,
    operands: Any,
    *,
    scale: Any,
    sinks: Any,
    softcap: Any = None,
    bias: Any = None,
    alibi_slopes: Any = None,
    dropout_rate: Any = 0.0,
    dropout_key: Any = None,
) -> ScoreChanges:
    """All but the positions that ALiBi needs. `operands` are q and the KV source."""
    if scale is None or is_number(scale):
        scale = shapes.head_dim**-0.5 if scale is None else static_number("scale", scale)
    else:
        whole = hasattr(scale, "dtype") and jnp.issubdtype(scale.dtype, jnp.integer)
        scale = array("scale", scale, "integer" if whole else "floating")
        if scale.ndim:
            raise ValueError(f"scale must be a scalar, got shape {scale.shape}")
        scale = scale.astype(jnp.float32).reshape([1] * len(shapes.batch))
    if softcap is not None and (softcap := static_number("softcap", softcap)) <= 0:
        raise ValueError(f"softcap must be positive, or None for no cap, got {softcap}")
    if not 0 <= (rate := static_number("dropout_rate", dropout_rate)) < 1:
        raise ValueError(f"dropout_rate must be at least 0 and below 1, got {rate}")
    slopes, sinks = _per_head("alibi_slopes", alibi_slopes, shapes), _per_head("sinks", sinks, shapes)
    changes = ScoreChanges(scale, softcap, pairwise("bias", bias, shapes), slopes, sinks=sinks)
    if not rate:
        return changes
    rows, columns = _dropout_words(dropout_key, operands, shapes)
    threshold = min(round(rate * 2**32), 2**32 - 1) - 2**31
    return changes._replace(
        dropout_rows=rows, dropout_columns=columns, dropout_threshold=threshold, dropout_gain=1 / (1 - rate)
    )


def clamp(x: Any, low: Any, high: Any) -> Any:
    """Python integers stay static. Arrays become int32."""
    if all(isinstance(value, int) for value in (x, low, high)):
        return max(low, min(x, high))
    return jnp.clip(x, low, high).astype(jnp.int32)


def integers(name: str, value: Any, shape: tuple[int, ...] | None, *, scalar: bool = False) -> Any:
    """An int32 array of `shape`, clamped to ±`FAR`. If `scalar`, one number will do, and a static one stays so."""
    if scalar and isinstance(value, int | np.integer) and not isinstance(value, bool):
        return clamp(int(value), -FAR, FAR)
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu" and value.itemsize == 8:
        value = np.clip(value, 0 if value.dtype.kind == "u" else -FAR, FAR)  # JAX would drop the high bits.
    x = array(name, value, "integer")
    if shape is not None and x.shape != shape and not (scalar and x.ndim == 0):
        expected = f"be a scalar{f' or have shape {shape}' if shape else ''}" if scalar else f"have shape {shape}"
        raise ValueError(f"{name} must {expected}, got shape {x.shape}")
    limits = jnp.iinfo(x.dtype)
    return jnp.broadcast_to(clamp(x, max(-FAR, limits.min), min(FAR, limits.max)), x.shape if shape is None else shape)


def places(name: str, value: Any, shape: tuple[int, ...] | None = None) -> jax.Array:
    """Slots, pages or indices, as int32. Any that are out of range get skipped, so clamping would only add a kernel."""
    if getattr(value, "dtype", None) == jnp.int32 and shape in (None, value.shape):
        return jnp.asarray(value)
    return integers(name, value, shape)


def bounds(name: str, value: Any, shape: tuple[int, ...] | None) -> jax.Array:
    """Where packed sequences begin and end, in order. Entries that fall, as padding with zeros does, add none."""
    x = integers(name, value, shape)
    if x.ndim != 1 or x.size == 0:
        raise ValueError(f"{name} must have shape [B + 1], got {x.shape}")
    if (known := on_host(value)) is not None and (np.diff(np.trim_zeros(known.clip(0), "b").astype(float)) < 0).any():
        raise ValueError(f"{name} must not decrease, except into padding of zeros at its end, got {known}")
    return jax.lax.cummax(jnp.maximum(x, 0))


def on_host(value: Any) -> np.ndarray | None:
    """The numbers, if they can be checked without waiting for a device."""
    return None if any(isinstance(x, jax.Array) for x in jax.tree.leaves(value)) else np.asarray(value)


def band(causal: Any, window: Any, batch: tuple[int, ...]) -> tuple[Any, Any]:
    """How far a query sees to its left and its right. None is no limit."""
    left = right = None
    if window is not None:
        if not isinstance(window, tuple | list) or len(window) != 2:
            raise TypeError(f"window must be a pair (left, right), got {window!r}; a sliding window of W is (W - 1, 0)")
        for side in window:
            if side is not None and not isinstance(side, jax.core.Tracer) and np.any(np.asarray(side) < 0):
                raise ValueError(f"window sizes must not be negative, got {window}; None leaves a side open")
        left, right = (x if x is None else clamp(integers("window", x, batch, scalar=True), 0, FAR) for x in window)
    return left, 0 if flag("causal", causal) else right


def segments(segment_ids: Any, shapes: Shapes) -> tuple[jax.Array, jax.Array]:
    is_pair = isinstance(segment_ids, tuple | list) and len(segment_ids) == 2
    is_pair = is_pair and all(np.ndim(ids) == len(shapes.batch) + 1 for ids in segment_ids)
    if not is_pair and shapes.q_size != shapes.kv_size:
        raise ValueError(f"segment_ids must be a pair, since q has {shapes.q_size} tokens and k {shapes.kv_size}")
    pair = segment_ids if is_pair else (segment_ids, segment_ids)
    if all(isinstance(ids, np.ndarray) and ids.dtype.kind in "iu" and ids.itemsize == 8 for ids in pair):
        pair = [np.searchsorted(np.union1d(*pair), ids) for ids in pair]  # JAX would drop the high bits.
    queries, keys = (array("segment_ids", ids, "integer") for ids in pair)
    for ids, size in ((queries, shapes.q_size), (keys, shapes.kv_size)):
        full = (*shapes.batch, size)
        if (
            ids.shape[-1:] != (size,)
            or ids.ndim != len(full)
            or any(n not in (1, m) for n, m in zip(ids.shape, full, strict=True))
        ):
            raise ValueError(f"segment_ids must have shape {full}, or 1 on a batch axis, got {ids.shape}")
    dtype = jnp.int64 if 8 in (queries.dtype.itemsize, keys.dtype.itemsize) else jnp.int32
    return queries.astype(dtype), keys.astype(dtype)


def pairwise(name: str, value: Any, shapes: Shapes) -> Any:
    """A mask or a bias, at full rank."""
    if value is None:
        return None
    x = array(name, value, "boolean" if name == "mask" else "floating")
    full = (*shapes.batch, shapes.q_heads, shapes.q_size, shapes.kv_size)
    if x.ndim not in (2, len(full)) or any(
        size not in (1, most) for size, most in zip(x.shape[::-1], full[::-1], strict=False)
    ):
        raise ValueError(f"{name} must have shape {full} or {full[-2:]}, where any axis may be 1, got {x.shape}")
    if name == "bias" and x.dtype not in KERNEL_DTYPES:
        x = x.astype(jnp.float32)
    return x.reshape((1,) * (len(full) - x.ndim) + x.shape)


def _per_head(name: str, value: Any, shapes: Shapes) -> Any:
    if value is None:
        return None
    x, full = array(name, value, "floating"), (*shapes.batch, shapes.q_heads)
    if x.shape not in (full, full[-1:]):
        raise ValueError(f"{name} must have shape {full[-1:]} or {full}, a number for each query head, got {x.shape}")
    return jnp.expand_dims(x.astype(jnp.float32), range(len(full) - x.ndim))


def _dropout_words(key: Any, operands: Any, shapes: Shapes) -> tuple[jax.Array, jax.Array]:
    """A word for each query of each head, and one for each key. They settle the mask for any tiling."""
    if key is None:
        raise ValueError("dropout_key must be given when dropout_rate is above 0")
    shared = isinstance(key, SharedKey)
    try:
        keys = list(jax.random.split(key.key if shared else key))
    except (TypeError, ValueError) as error:
        raise TypeError(f"dropout_key must be one JAX random key: {error}") from None
    if shared:
        rows = jax.random.bits(keys[0], (*[1] * len(shapes.batch), 1, shapes.q_size), jnp.uint32)
        rows = jnp.repeat(rows, shapes.q_heads, -2)
        columns = jax.random.bits(keys[1], (*[1] * len(shapes.batch), shapes.kv_size), jnp.uint32)
    else:
        for axis in _shard_axes(operands):
            keys = [jax.random.fold_in(each, jax.lax.axis_index(axis)) for each in keys]
        sharding = jax.typeof(jax.tree.leaves(operands)[0]).sharding
        *batch, _, heads, _ = sharding.spec
        row_sharding, column_sharding = (
            sharding.update(spec=jax.P(*spec)) if any(spec) else None for spec in ((*batch, heads), batch)
        )
        rows_shape, columns_shape = (*shapes.batch, shapes.q_heads, shapes.q_size), (*shapes.batch, shapes.kv_size)
        rows = jax.random.bits(keys[0], rows_shape, jnp.uint32, out_sharding=row_sharding)
        columns = jax.random.bits(keys[1], columns_shape, jnp.uint32, out_sharding=column_sharding)
    # Multiplying by an odd word permutes the words, so each row's products are as random as the columns' words.
    return (rows | 1).view(jnp.int32), (columns | 1).view(jnp.int32)


def _shard_axes(operands: Any) -> list[Any]:
    """The `shard_map` axes along which devices may hold different operands. Without `check_vma`, that is all."""
    mesh, varying = jax.sharding.get_abstract_mesh(), varying_axes(operands)
    axes = (axis for axis in mesh.manual_axes if mesh.shape[axis] > 1)
    return [axis for axis in axes if axis in varying or not varying_axes(jax.lax.axis_index(axis))]


def _shape(*sizes: object) -> str:
    return f"[{', '.join(map(str, sizes))}]"
