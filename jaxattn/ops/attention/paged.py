"""Attention over a paged cache, and over chosen rows of a shared one."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxattn.configs.attention.decode import DecodeAttention
from jaxattn.configs.attention.latent import HopperLatentAttention
from jaxattn.configs.attention.paged import HopperPagedAttention
from jaxattn.configs.attention.problem import MAX_LENGTH
from jaxattn.kernels.attention.description import Visibility
from jaxattn.lowering.attention import fp8
from jaxattn.lowering.attention import paged as primitives
from jaxattn.lowering.attention.operands import AttentionOperands, AttentionOptions, Cache, PagedKV, SparseKV
from jaxattn.lowering.primitive import own_rules, vary_together
from jaxattn.lowering.quantize.operands import Quantized
from jaxattn.ops import caches
from jaxattn.ops.arguments import (
    Implementation,
    check_config,
    check_implementation,
    flag,
    invariant_implementation,
    needs_true_fp32,
)
from jaxattn.ops.attention import options as check
from jaxattn.ops.attention.dense import Window
from jaxattn.ops.attention.functions import Functions, MaskFn, ScoreFn


@own_rules()
def paged_attention(
    q: ArrayLike | Quantized,
    k_pages: ArrayLike | Quantized,
    v_pages: ArrayLike | Quantized | None,
    block_table: ArrayLike,
    kv_lengths: ArrayLike,
    *,
    q_lengths: ArrayLike | None = None,
    cu_seqlens_q: ArrayLike | None = None,
    value_dim: int | None = None,
    scale: ArrayLike | None = None,
    window: Window = None,
    mask_fn: MaskFn = None,
    score_fn: ScoreFn = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    implementation: Implementation = None,
    config: DecodeAttention | HopperLatentAttention | HopperPagedAttention | None = None,
) -> Any:
    """Causal attention over a paged cache. Write the new tokens first, and count them in `kv_lengths`.

    A sequence's last query meets its last key. There is no gradient.

    Args:
        q: `[B, Sq, Hq, D]`, or packed `[T, Hq, D]` with `cu_seqlens_q`.
        k_pages: `[P, page_size, Hkv, D]`, plain or `Quantized`. Rows that are not in use may hold anything.
        v_pages: `[P, page_size, Hkv, Dv]`. With None, the values are the first `value_dim` channels of the keys.
        block_table: `[B, max_pages]`, each sequence's pages in order. An entry outside the cache hides its keys.
        kv_lengths: `[B]`. A query that itself lies past the table, or on no page, gives NaN.
        q_lengths: `[B]`. Queries past it give zeros.
        cu_seqlens_q: `[B + 1]`. Sequence `b` has the queries from entry `b` up to entry `b + 1`.
        value_dim: For `v_pages=None`. If it is below `D`, `scale` must be given.
        scale: Multiplies q·k. The default is `D ** -0.5`.
        window: `(left, 0)` hides the keys more than `left` before a query's own.
        mask_fn: Hides more keys, as in `flash_attention`. Its `b` is the sequence.
        score_fn: Replaces each score, as in `flash_attention`.
        softcap: Replaces each scaled score `s` with `softcap * tanh(s / softcap)`.
        sinks: `[Hq]`. Adds `exp(sink)` to the softmax's denominator.
        alibi_slopes: `[Hq]`. Subtracts `slope * distance` from each score.
        return_lse: Also returns the log of the softmax's denominator: float32, shaped like `q` without `D`.
        batch_invariant: A sequence's result is the same, bit for bit, whatever shares its batch.
        implementation: None for the fastest, `"triton"` for a kernel even on CPU, or `"xla"` for plain JAX.
        config: Forces a kernel and its tiling.

    Returns:
        The shape of `q` with `Dv` channels, or `(out, lse)`.
    """
    named = {"q": q, "k_pages": k_pages} | ({} if v_pages is None else {"v_pages": v_pages})
    (queries, k, *rest), dtype = caches.stored(**named)
    v, packed = rest[0] if rest else None, cu_seqlens_q is not None
    _check_shapes(queries, k, v, packed)
    table = check.places("block_table", block_table)
    if table.ndim != 2 or not (packed or table.shape[0] == queries.shape[0]):
        rows = "B" if packed else queries.shape[0]
        raise ValueError(
            f"block_table must have shape [{rows}, max_pages] to match q {queries.shape}, got {table.shape}"
        )
    batch, capacity, q_size = table.shape[:1], table.shape[1] * k.shape[1], queries.shape[-3]
    if caches.too_long(capacity):
        raise ValueError(f"block_table may list up to {MAX_LENGTH} tokens a sequence, got {capacity}")

    if (known := check.on_host(kv_lengths)) is not None and known.dtype.kind in "iu" and (known > capacity).any():
        raise ValueError(f"kv_lengths must be at most the {capacity} tokens that block_table lists, got {known.max()}")
    left, right = check.band(False, window, batch)
    if not (right is None or (isinstance(right, int) and right == 0)):
        raise ValueError(f"window must be (left, 0) or (left, None), since paged attention is causal, got {window}")

    lengths, counts, bounds = check.places("kv_lengths", kv_lengths, batch), None, None
    visibility = Visibility(lower=None if left is None else -left, upper=0)
    if packed:
        if q_lengths is not None:
            raise ValueError("q_lengths is for a padded q, so it cannot go with cu_seqlens_q")
        bounds = check.bounds("cu_seqlens_q", cu_seqlens_q, (table.shape[0] + 1,))
        counts, bounds = jnp.diff(bounds), jnp.minimum(bounds, q_size)
    elif q_lengths is not None:
        counts = check.places("q_lengths", q_lengths, batch)

    keys, key_group = caches.cache("k_pages", k, 2)
    values, value_group = (None, key_group) if v is None else caches.cache("v_pages", v, 2)
    kv, queries = PagedKV(keys, values, table, lengths, counts, bounds), _plain(queries, dtype)
    scores = check.score_changes(
        _shapes(queries), kv, scale=scale, softcap=softcap, alibi_slopes=alibi_slopes, sinks=sinks
    )
    sequences = jnp.arange(table.shape[0], dtype=jnp.int32)
    functions = Functions.traced(mask_fn, score_fn, 0)
    visibility, scores = functions.added_to(visibility, scores, (), queries.shape[-2], examples=sequences)
    operands = AttentionOperands.of(
        Cache(queries[None] if packed else queries), kv, visibility, scores._replace(offset=0)
    )
    groups = 0, key_group * (keys.scales is not None), value_group * ((values or keys).scales is not None)
    options = AttentionOptions(dtype.name, _value_dim(value_dim, k, v, scale), groups, needs_true_fp32(dtype))
    options = replace(options, invariant=flag("batch_invariant", batch_invariant))
    implementation = invariant_implementation(options.invariant, implementation)
    out, lse = _attend(primitives.paged, operands, options, implementation, config)
    if packed:
        out, lse = out[0], lse[0]
    return (out, lse) if flag("return_lse", return_lse) else out


@own_rules()
def sparse_attention(
    q: ArrayLike | Quantized,
    kv: ArrayLike | Quantized,
    indices: ArrayLike,
    *,
    value_dim: int | None = None,
    scale: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    return_lse: bool = False,
    implementation: Implementation = None,
    config: DecodeAttention | HopperLatentAttention | None = None,
) -> Any:
    """Attention of each query over its own choice of rows, which serve all heads as keys and as values.

    There is no gradient.

    Args:
        q: `[T, H, D]`.
        kv: `[N, D]`, plain or `Quantized`. Rows that are not chosen may hold anything.
        indices: `[T, topk]`. One outside `kv`, such as -1, is skipped, and one that is listed twice counts twice.
        value_dim: The values are so many leading channels of the rows. If it is below `D`, `scale` must be given.
        scale: Multiplies q·k. The default is `D ** -0.5`.
        sinks: `[H]`. Adds `exp(sink)` to the softmax's denominator.
        return_lse: Also returns the log of the softmax's denominator: float32, `[T, H]`.
        implementation: None for the fastest, `"triton"` for a kernel even on CPU, or `"xla"` for plain JAX.
        config: Forces a kernel and its tiling.

    Returns:
        `[T, H, value_dim]`, or `(out, lse)`.
    """
    (queries, rows), dtype = caches.stored(q=q, kv=kv)
    if queries.ndim != 3 or queries.shape[-1] == 0:
        raise ValueError(f"q must have shape [T, H, D], with D at least 1, got {queries.shape}")
    if rows.shape[1:] != queries.shape[-1:]:
        raise ValueError(f"kv must have shape [N, {queries.shape[-1]}] to match q {queries.shape}, got {rows.shape}")
    if caches.too_long(rows.shape[0]):
        raise ValueError(f"kv may have up to {MAX_LENGTH} rows, got shape {rows.shape}")
    table = check.places("indices", indices)
    if table.ndim != 2 or table.shape[0] != queries.shape[0]:
        raise ValueError(
            f"indices must have shape [{queries.shape[0]}, topk] to match q {queries.shape}, got {table.shape}"
        )
    keys, group = caches.cache("kv", rows, 1)
    source, group = SparseKV(keys, table), group * (keys.scales is not None)
    scores = check.score_changes(_shapes(queries), source, scale=scale, sinks=sinks)
    operands = AttentionOperands.of(Cache(_plain(queries, dtype)), source, Visibility(), scores)
    width = _value_dim(value_dim, rows, None, scale)
    options = AttentionOptions(dtype.name, width, (0, group, group), needs_true_fp32(dtype))
    out, lse = _attend(primitives.sparse, operands, options, implementation, config)
    return (out, lse) if flag("return_lse", return_lse) else out


def _check_shapes(q: Any, k: Any, v: Any, packed: bool) -> None:
    if q.ndim != (3 if packed else 4):
        expected = "[T, Hq, D] with cu_seqlens_q" if packed else "[B, Sq, Hq, D], or [T, Hq, D] with cu_seqlens_q"
        raise ValueError(f"q must have shape {expected}, got {q.shape}")
    caches.check_pages("k_pages", k)
    if k.shape[-1] != q.shape[-1] or q.shape[-2] % k.shape[-2]:
        raise ValueError(
            f"k_pages must have shape [P, page_size, Hkv, {q.shape[-1]}], where Hkv divides {q.shape[-2]}, "
            f"to match q {q.shape}, got {k.shape}"
        )
    if v is not None:
        caches.check_pages("v_pages", v)
        if v.shape[:-1] != k.shape[:-1]:
            expected = ", ".join(map(str, k.shape[:-1]))
            raise ValueError(f"v_pages must have shape [{expected}, Dv] to match k_pages {k.shape}, got {v.shape}")


def _plain(q: jax.Array | Quantized, dtype: Any) -> jax.Array:
    return q.dequantize(fp8.holding(dtype)) if isinstance(q, Quantized) else q


def _value_dim(value_dim: Any, k: Any, v: Any, scale: Any) -> int:
    if value_dim is None:
        return int((k if v is None else v).shape[-1])
    if not isinstance(value_dim, int | np.integer) or isinstance(value_dim, bool):
        raise TypeError(f"value_dim must be a static integer, got {type(value_dim).__name__}")
    if v is not None:
        if value_dim != v.shape[-1]:
            raise ValueError(f"value_dim is for v_pages=None, and v_pages {v.shape} disagrees with {value_dim}")
    elif not 1 <= value_dim <= k.shape[-1]:
        raise ValueError(
            f"value_dim must be from 1 to the {k.shape[-1]} channels of the keys {k.shape}, got {value_dim}"
        )
    elif value_dim < k.shape[-1] and scale is None:
        raise ValueError(
            "scale must be given when value_dim is below the head dim: "
            "latent attention scales by the model's own head dim, not by that of the cache"
        )
    return int(value_dim)


def _shapes(q: Any) -> check.Shapes:
    return check.Shapes((), 0, 0, *q.shape[-2:])


def _attend(
    op: Any, operands: AttentionOperands, options: AttentionOptions, implementation: Implementation, config: Any
) -> Any:
    check_implementation(implementation, config)
    check_config(config, *op.registry.configs)
    if implementation == "xla":
        return op.unbound(lambda x: op.unbatched(x, options), operands, options, batch_rank=0)
    return op(vary_together(operands), options, batch_rank=0, implementation=implementation, config=config)
