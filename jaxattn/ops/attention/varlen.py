"""Attention over sequences that are packed end to end."""

from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxattn.kernels.attention.description import Visibility
from jaxattn.lowering.attention.operands import AttentionOperands
from jaxattn.lowering.primitive import own_rules
from jaxattn.lowering.quantize.operands import Quantized
from jaxattn.ops.arguments import Implementation, flag
from jaxattn.ops.attention import options as check
from jaxattn.ops.attention.core import AttentionConfig, attend
from jaxattn.ops.attention.dense import Window
from jaxattn.ops.attention.functions import Functions, MaskFn, ScoreFn


@own_rules()
def flash_attention_varlen(
    q: ArrayLike | Quantized,
    k: ArrayLike | Quantized,
    v: ArrayLike | Quantized,
    cu_seqlens_q: ArrayLike,
    cu_seqlens_k: ArrayLike,
    *,
    causal: bool = False,
    scale: ArrayLike | None = None,
    window: Window = None,
    mask_fn: MaskFn = None,
    score_fn: ScoreFn = None,
    alibi_slopes: ArrayLike | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_key: ArrayLike | None = None,
    return_lse: bool = False,
    deterministic_grad: bool = False,
    implementation: Implementation = None,
    config: AttentionConfig = None,
) -> Any:
    """`flash_attention` on packed arrays `[T, H, D]`.

    Sequence `b` has the queries from `cu_seqlens_q[b]` up to `cu_seqlens_q[b + 1]`, and likewise its keys; its last
    query meets its last key. Tokens past the last entry give zeros, and have no effect. For `mask_fn` and
    `score_fn`, `b` is the sequence, and `p` and `j` count from its first key.
    """
    if len(shape := q.shape if isinstance(q, Quantized) else jnp.shape(q)) != 3:
        raise ValueError(f"q must have shape [T, Hq, D], got {shape}")
    queries, kv, shapes, options = check.main_operands(q, k, v, deterministic_grad)
    scores = check.score_changes(
        shapes,
        (queries, kv),
        scale=scale,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
    )
    q_bounds = check.bounds("cu_seqlens_q", cu_seqlens_q, None)
    k_bounds = check.bounds("cu_seqlens_k", cu_seqlens_k, q_bounds.shape)

    rows = jnp.arange(shapes.q_size, dtype=jnp.int32)
    # Outside every sequence, both entries are the same one, which leaves no keys.
    after = jnp.searchsorted(q_bounds, rows, side="right", method="compare_all" if q_bounds.size <= 256 else "sort")
    begins, ends = jnp.maximum(after - 1, 0), jnp.minimum(after, q_bounds.size - 1)
    first, last = k_bounds[begins], k_bounds[ends] - 1
    positions = rows + k_bounds[ends] - q_bounds[ends]
    left, right = check.band(causal, window, ())
    functions = Functions.traced(mask_fn, score_fn, 0)
    # With no positions to go by, a query needs all its sequence's keys.
    placed = left is not None or right is not None or alibi_slopes is not None or functions.need_positions
    lost = (begins < ends) & ((positions if placed else last) >= shapes.kv_size)
    visibility = Visibility(
        q_length=jnp.minimum(q_bounds[-1], shapes.q_size),
        kv_length=jnp.minimum(k_bounds[-1], shapes.kv_size),
        first_lost=jnp.where(lost, rows, shapes.q_size).min(initial=shapes.q_size),
        first_key=first if left is None else jnp.maximum(first, positions - left),
        last_key=last if right is None else jnp.minimum(last, positions + right),
    )
    scores = scores._replace(positions=None if alibi_slopes is None else positions)
    visibility, scores = functions.added_to(
        visibility, scores, (), shapes.q_heads, sequences=begins, positions=positions - first, first_keys=first
    )
    operands = AttentionOperands.of(queries, kv, visibility, scores)
    return attend(operands, options, flag("return_lse", return_lse), implementation, config)
