"""Attention over sequences that are packed end to end."""

from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxattn.lowering.quantize.operands import Quantized
from jaxattn.ops.arguments import Implementation, flag
from jaxattn.ops.attention import options as check
from jaxattn.ops.attention.core import AttentionConfig, attend
from jaxattn.ops.attention.dense import Window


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
    query meets its last key. Tokens past the last entry give zeros, and have no effect.
    """
    if len(shape := q.shape if isinstance(q, Quantized) else jnp.shape(q)) != 3:
        raise ValueError(f"q must have shape [T, Hq, D], got {shape}")
    operands, shapes = check.main_operands(q, k, v)
    operands, options = check.with_score_options(
        *(operands, shapes),
        scale=scale,
        alibi_slopes=alibi_slopes,
        softcap=softcap,
        sinks=sinks,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
        deterministic_grad=deterministic_grad,
    )
    q_bounds = check.clamp(check.integers("cu_seqlens_q", cu_seqlens_q, None), 0, shapes.q_size)
    if q_bounds.ndim != 1 or q_bounds.size == 0:
        raise ValueError(f"cu_seqlens_q must have shape [B + 1], got {q_bounds.shape}")
    k_bounds = check.clamp(check.integers("cu_seqlens_k", cu_seqlens_k, q_bounds.shape), 0, shapes.kv_size)

    rows = jnp.arange(shapes.q_size, dtype=jnp.int32)
    # Outside every sequence, both entries are the same one, which leaves no keys.
    after = jnp.searchsorted(q_bounds, rows, side="right", method="compare_all" if q_bounds.size <= 256 else "sort")
    begins, ends = jnp.maximum(after - 1, 0), jnp.minimum(after, q_bounds.size - 1)
    first, last = k_bounds[begins], k_bounds[ends] - 1
    positions = rows + k_bounds[ends] - q_bounds[ends]
    left, right = check.band(causal, window, ())
    operands = operands._replace(
        q_length=q_bounds[-1],
        kv_length=k_bounds[-1],
        first_key=first if left is None else jnp.maximum(first, positions - left),
        last_key=last if right is None else jnp.minimum(last, positions + right),
        positions=None if alibi_slopes is None else positions,
    )
    return attend(operands, options, flag("return_lse", return_lse), implementation, config)
