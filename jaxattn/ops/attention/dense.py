"""Attention over a batch of sequences."""

from dataclasses import replace
from typing import Any

from jax.typing import ArrayLike

from jaxattn.lowering.quantize.operands import Quantized
from jaxattn.ops.arguments import Implementation, flag
from jaxattn.ops.attention import options as check
from jaxattn.ops.attention.core import AttentionConfig, attend

type Window = tuple[ArrayLike | None, ArrayLike | None] | None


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
    bias: ArrayLike | None = None,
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
        bias: Added to the scores after the softcap. Shaped like a mask.
        alibi_slopes: `[Hq]` or `[..., Hq]`. Subtracts `slope * |p - j|` from the score of key `j`.
        softcap: Replaces each scaled score `s` with `softcap * tanh(s / softcap)`.
        sinks: `[Hq]` or `[..., Hq]`. Adds `exp(sink)` to the softmax's denominator.
        dropout_rate: The share of weights to drop.
        dropout_key: One JAX random key, needed if `dropout_rate` is above 0.
        return_lse: Also returns the log of the softmax's denominator: float32, `[..., Sq, Hq]`.
        deterministic_grad: Makes gradients bit-identical from run to run, at some cost in speed.
        implementation: None for the fastest, `"triton"` for a kernel even on CPU, or `"xla"` for plain JAX.
        config: Forces the kernel and tiling of the forward pass, the backward pass, or (as a pair) both.

    Returns:
        `[..., Sq, Hq, Dv]`, or `(out, lse)`.
    """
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
    operands = operands._replace(mask=check.pairwise("mask", mask, shapes), bias=check.pairwise("bias", bias, shapes))
    if segment_ids is not None:
        q_segments, kv_segments = check.segments(segment_ids, shapes)
        operands = operands._replace(q_segments=q_segments, kv_segments=kv_segments)
    q_length, kv_length = shapes.q_size, shapes.kv_size
    if q_lengths is not None:
        q_length = check.clamp(check.integers("q_lengths", q_lengths, shapes.batch), 0, q_length)
        operands = operands._replace(q_length=q_length)
    if kv_lengths is not None:
        kv_length = check.clamp(check.integers("kv_lengths", kv_lengths, shapes.batch), 0, kv_length)
        operands = operands._replace(kv_length=kv_length)

    left, right = check.band(causal, window, shapes.batch)
    if q_offset is not None:
        offset = check.integers("q_offset", q_offset, shapes.batch, scalar=True)
    else:
        offset = kv_length - q_length
        if left is not None or right is not None or alibi_slopes is not None:
            _refuse_ambiguous_offset(q_lengths is not None, kv_lengths is not None, shapes)
    placement: dict[str, Any] = {
        "lower": None if left is None else check.clamp(offset - left, -shapes.q_size, shapes.kv_size),
        "upper": None if right is None else check.clamp(offset + right, -shapes.q_size, shapes.kv_size),
        "offset": None if alibi_slopes is None else offset,
    }
    static: dict[str, Any] = {name: value for name, value in placement.items() if isinstance(value, int)}
    operands = operands._replace(**{name: value for name, value in placement.items() if name not in static})
    return attend(operands, replace(options, **static), flag("return_lse", return_lse), implementation, config)


def _refuse_ambiguous_offset(has_q_lengths: bool, has_kv_lengths: bool, shapes: check.Shapes) -> None:
    if has_q_lengths != has_kv_lengths and (has_q_lengths or shapes.q_size == shapes.kv_size > 1):
        given, missing = ("q_lengths", "kv_lengths") if has_q_lengths else ("kv_lengths", "q_lengths")
        raise ValueError(
            f"{given} without {missing} leaves the queries' positions unclear: "
            f"give {missing} too, or q_offset (0 for a right-padded batch)"
        )
