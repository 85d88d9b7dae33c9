"""`jax.nn.dot_product_attention`, on this package's kernels."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxattn.ops.arguments import flag, float_operands
from jaxattn.ops.attention.core import AttentionConfig
from jaxattn.ops.attention.dense import flash_attention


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
) -> Any:
    """A replacement for `jax.nn.dot_product_attention`, with its arguments and their meanings.

    It differs in two ways. A query that sees no key gives zeros and a residual of -inf, not the mean of `value`. And
    `implementation="cudnn"` means None: the fastest of this package's choices.
    """
    operands = float_operands(query=query, key=key, value=value)
    q, k, v = (_rank_4(name, x) for name, x in zip(("query", "key", "value"), operands, strict=True))
    if bias is not None and not jnp.issubdtype(jnp.result_type(bias), jnp.inexact):
        bias = jnp.asarray(bias, jnp.float32)
    if isinstance(local_window_size, int | np.integer):
        local_window_size = (local_window_size, local_window_size)
    results = flash_attention(
        *(q, k, v),
        causal=flag("is_causal", is_causal),
        scale=scale,
        window=local_window_size,
        q_offset=0,
        q_lengths=query_seq_lengths,
        kv_lengths=key_value_seq_lengths,
        mask=None if mask is None else _rank_4("mask", mask),
        bias=None if bias is None else _rank_4("bias", bias),
        return_lse=flag("return_residual", return_residual),
        implementation=None if implementation == "cudnn" else implementation,
        config=config,
    )
    shape = operands[0].shape[:-1]
    if not return_residual:
        return results.reshape(*shape, v.shape[-1])
    out, lse = results
    return out.reshape(*shape, v.shape[-1]), jax.lax.stop_gradient(lse).astype(out.dtype).reshape(shape)


def _rank_4(name: str, value: ArrayLike) -> jax.Array:
    x = jnp.asarray(value)
    if x.ndim > 4:
        raise ValueError(f"{name} must have at most 4 axes, got shape {x.shape}")
    return x.reshape((1,) * (4 - x.ndim) + x.shape)
