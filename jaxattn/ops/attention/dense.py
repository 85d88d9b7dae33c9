"""Attention over a batch of sequences."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxattn.kernels.attention.description import Visibility
from jaxattn.lowering.attention.operands import AttentionOperands
from jaxattn.lowering.primitive import own_rules
from jaxattn.lowering.quantize.operands import Quantized
from jaxattn.ops.arguments import Implementation, flag, invariant_implementation
from jaxattn.ops.attention import options as check
from jaxattn.ops.attention.core import AttentionConfig, attend
from jaxattn.ops.attention.functions import Functions, MaskFn, ScoreFn

type Window = tuple[ArrayLike | None, ArrayLike | None] | None


@own_rules()
def flash_attention(
    q: ArrayLike | Quantized,
    k: ArrayLike | Quantized,
    v: ArrayLike | Quantized,
    *,
    causal: bool = False,
    scale: ArrayLike | None = None,
    window: Window = None,
    q_offset: ArrayLike | None = None,
    q_lengths: ArrayLike | None = None,
    kv_lengths: ArrayLike | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    mask: ArrayLike | None = None,
    mask_fn: MaskFn = None,
    score_fn: ScoreFn = None,
    bias: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_key: ArrayLike | None = None,
    return_lse: bool = False,
    deterministic_grad: bool = False,
    batch_invariant: bool = False,
    implementation: Implementation = None,
    config: AttentionConfig = None,
) -> Any:
    """Attention in memory linear in the sequence length. Any combination of the options works.

    Query `i` stands at `p = i + q_offset` among the keys. A query that sees no key gives zeros.

    Args:
        q: `[..., Sq, Hq, D]`, in float16, bfloat16 or float32. Any of `q`, `k` and `v` may be `Quantized`, and then
            there is no gradient. If all are, the result is bfloat16.
        k: `[..., Sk, Hkv, D]`. Query head `h` reads KV head `h // (Hq // Hkv)`.
        v: `[..., Sk, Hkv, Dv]`.
        causal: Hides the keys after `p`.
        scale: Multiplies q·k. The default is `D ** -0.5`.
        window: `(left, right)` shows the keys from `p - left` to `p + right`. None leaves a side open.
        q_offset: An integer or `[...]`. By default the last query meets the last key of its sequence.
        q_lengths: `[...]`. What lies past a length has no effect, even NaN.
        kv_lengths: `[...]`.
        segment_ids: `[..., S]`, or a pair for queries and keys. A query sees the keys that have its id.
        mask: Boolean, `[Sq, Sk]` or `[..., Hq, Sq, Sk]`, true where visible. Axes of size 1 broadcast.
        mask_fn: `mask_fn(b, h, p, j)` tells whether the query at `p` sees key `j`, in example `b` and query head `h`.
            It is ordinary JAX on scalars, and may index arrays that it closes over. Hidden blocks are skipped.
        score_fn: `score_fn(s, b, h, p, j)` replaces the score `s`, after all the other changes to it.
        bias: Added to the scores after the softcap. Shaped like a mask.
        alibi_slopes: `[Hq]` or `[..., Hq]`. Subtracts `slope * |p - j|` from the score of key `j`.
        softcap: Replaces each scaled score `s` with `softcap * tanh(s / softcap)`.
        sinks: `[Hq]` or `[..., Hq]`. Adds `exp(sink)` to the softmax's denominator.
        dropout_rate: The share of weights to drop.
        dropout_key: One JAX random key, needed if `dropout_rate` is above 0.
        return_lse: Also returns the log of the softmax's denominator: float32, `[..., Sq, Hq]`.
        deterministic_grad: Makes gradients bit-identical from run to run, at some cost in speed.
        batch_invariant: An example's result is the same, bit for bit, whatever shares its batch.
        implementation: None for the fastest, `"triton"` for a kernel even on CPU, or `"xla"` for plain JAX.
        config: Forces the kernel and tiling of the forward pass, the backward pass, or (as a pair) both.

    Returns:
        `[..., Sq, Hq, Dv]`, or `(out, lse)`.
    """
    queries, kv, shapes, options = check.main_operands(q, k, v, deterministic_grad)
    scores = check.score_changes(
        shapes,
        (queries, kv),
        scale=scale,
        softcap=softcap,
        bias=bias,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
    )
    visibility = Visibility(mask=check.pairwise("mask", mask, shapes))
    if segment_ids is not None:
        q_segments, kv_segments = check.segments(segment_ids, shapes)
        visibility = visibility._replace(q_segments=q_segments, kv_segments=kv_segments)
    # Positions follow the lengths as they are given, so one past its array does not shift the diagonal.
    q_length, kv_length = shapes.q_size, shapes.kv_size
    if q_lengths is not None:
        q_length = check.clamp(check.integers("q_lengths", q_lengths, shapes.batch), 0, check.FAR)
        visibility = visibility._replace(q_length=check.clamp(q_length, 0, shapes.q_size))
    if kv_lengths is not None:
        kv_length = check.clamp(check.integers("kv_lengths", kv_lengths, shapes.batch), 0, check.FAR)
        visibility = visibility._replace(kv_length=check.clamp(kv_length, 0, shapes.kv_size))

    left, right = check.band(causal, window, shapes.batch)
    offset = (
        kv_length - q_length if q_offset is None else check.integers("q_offset", q_offset, shapes.batch, scalar=True)
    )
    functions = Functions.traced(mask_fn, score_fn, len(shapes.batch))
    if left is not None or right is not None or alibi_slopes is not None or functions.need_positions:
        if q_offset is None:
            _refuse_ambiguous_offset(q_lengths is not None, kv_lengths is not None, shapes)
        visibility = visibility._replace(
            lower=None if left is None else check.clamp(offset - left, -shapes.q_size, shapes.kv_size),
            upper=None if right is None else check.clamp(offset + right, -shapes.q_size, shapes.kv_size),
        )
        if kv_lengths is not None:
            first_lost = jnp.where(kv_length > shapes.kv_size, shapes.kv_size - offset, shapes.q_size)
            visibility = visibility._replace(first_lost=first_lost.astype(jnp.int32))
        if alibi_slopes is not None:
            scores = scores._replace(offset=offset)
    visibility, scores = functions.added_to(visibility, scores, shapes.batch, shapes.q_heads, offset=offset)
    operands = AttentionOperands.of(queries, kv, visibility, scores)
    options = replace(options, invariant=flag("batch_invariant", batch_invariant))
    implementation = invariant_implementation(options.invariant, implementation)
    return attend(operands, options, flag("return_lse", return_lse), implementation, config)


def _refuse_ambiguous_offset(has_q_lengths: bool, has_kv_lengths: bool, shapes: check.Shapes) -> None:
    if has_q_lengths != has_kv_lengths and (has_q_lengths or shapes.q_size == shapes.kv_size > 1):
        given, missing = ("q_lengths", "kv_lengths") if has_q_lengths else ("kv_lengths", "q_lengths")
        raise ValueError(
            f"{given} without {missing} leaves the queries' positions unclear: "
            f"give {missing} too, or q_offset (0 for a right-padded batch)"
        )
