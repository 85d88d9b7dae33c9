"""`jax.nn.dot_product_attention`, on this package's kernels."""

from contextlib import nullcontext
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxattn.lowering.primitive import own_rules
from jaxattn.ops.arguments import flag, float_operands
from jaxattn.ops.attention.core import AttentionConfig
from jaxattn.ops.attention.dense import Window, flash_attention
from jaxattn.ops.attention.options import FAR, clamp, integers

PLAIN_SCOPE = "jaxattn_xla_"
"""Marks the work of a call that asked for plain JAX, for `explain`. The shape of its query follows."""


@own_rules()
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla", "cudnn", "triton", "portable"] | None = None,
    return_residual: bool = False,
    config: AttentionConfig = None,
    prefer_kernels: bool = False,
) -> Any:
    """A replacement for `jax.nn.dot_product_attention`, with its arguments and their meanings.

    It differs in two ways. A query that sees no key gives zeros and a residual of -inf, not the mean of `value`. And
    `implementation="cudnn"` means None: the fastest of this package's choices. With `prefer_kernels` so does `"xla"`,
    for callers that always name one of the two.
    """
    operands = float_operands(query=query, key=key, value=value)
    q, k, v = (_rank_4(name, x) for name, x in zip(("query", "key", "value"), operands, strict=True))
    if bias is not None and not jnp.issubdtype(jnp.result_type(bias), jnp.inexact):
        bias = jnp.asarray(bias, jnp.float32)
    if implementation == "cudnn" or (flag("prefer_kernels", prefer_kernels) and implementation == "xla"):
        implementation = None
    if key_value_seq_lengths is not None:
        key_value_seq_lengths = jnp.minimum(integers("key_value_seq_lengths", key_value_seq_lengths, None), k.shape[1])
    offset, window = _band(flag("is_causal", is_causal), local_window_size, max(q.shape[1], k.shape[1]))
    with jax.named_scope(f"{PLAIN_SCOPE}{'x'.join(map(str, q.shape))}") if implementation == "xla" else nullcontext():
        results = flash_attention(
            q,
            k,
            v,
            scale=scale,
            window=window,
            q_offset=offset,
            q_lengths=query_seq_lengths,
            kv_lengths=key_value_seq_lengths,
            mask=None if mask is None else _rank_4("mask", mask),
            bias=None if bias is None else _rank_4("bias", bias),
            return_lse=flag("return_residual", return_residual),
            implementation=implementation,
            config=config,
        )
    shape = operands[0].shape[:-1]
    if not return_residual:
        return results.reshape(*shape, v.shape[-1])
    out, lse = results
    return out.reshape(*shape, v.shape[-1]), jax.lax.stop_gradient(lse).astype(out.dtype).reshape(shape)


def _band(causal: bool, size: Any, tokens: int) -> tuple[Any, Window]:
    """`q_offset` and `window`. In `jax.nn` a negative size moves that edge past the query, as an offset does here."""
    if size is None:
        return 0, (None, 0 if causal else None)
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise TypeError(f"local_window_size must be an integer or a pair (left, right), got {size!r}")
    left, right = (tokens if x is None else integers("local_window_size", x, (), scalar=True) for x in sides)
    last = clamp(right, -tokens, 0 if causal else tokens)
    width = last + clamp(left, -tokens, tokens)
    # A window that holds no key goes where there are none.
    return last + (-tokens - last) * (width < 0), (clamp(width, 0, FAR), 0)


def _rank_4(name: str, value: ArrayLike) -> jax.Array:
    x = jnp.asarray(value)
    if x.ndim > 4:
        raise ValueError(f"{name} must have at most 4 axes, got shape {x.shape}")
    return x.reshape((1,) * (4 - x.ndim) + x.shape)
