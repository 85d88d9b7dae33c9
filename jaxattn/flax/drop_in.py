"""Flax's `dot_product_attention`, on this package's kernels."""

from typing import Any

import jax
import jax.numpy as jnp
from flax.nnx.nn import dtypes
from flax.typing import PrecisionLike, PromoteDtypeFn
from jax.typing import ArrayLike, DTypeLike

from jaxattn.flax.adapters import hidden_from_qwix
from jaxattn.flax.arguments import matmul_precision
from jaxattn.ops.arguments import Implementation, flag
from jaxattn.ops.attention.core import AttentionConfig
from jaxattn.ops.attention.dense import flash_attention
from jaxattn.ops.attention.options import SharedKey


# Linen passes only the keywords that this signature names, so one that were left out would be ignored in silence.
@hidden_from_qwix
def attention_fn(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    module: Any = None,
    *,
    promote_dtype: PromoteDtypeFn = dtypes.promote_dtype,
    is_causal: bool = False,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    deterministic_grad: bool = False,
    implementation: Implementation = None,
    config: AttentionConfig = None,
) -> jax.Array:
    """The `attention_fn` for `nnx.MultiHeadAttention` and `linen.MultiHeadDotProductAttention`.

    Its arguments have Flax's meanings: a mask of any dtype is visible where it is not zero, `is_causal` is aligned
    top-left, `deterministic` turns dropout off, and a query that sees no key gets the mean of `value`. The softmax is
    always in float32. The last three arguments are those of `flash_attention`: set them with `functools.partial`.

    A single query with a mask is a step of `decode=True`. Its mask says where it stands, so `is_causal` hides no more.

    The attention weights never exist, so sowing them (`module`) and custom einsums raise.
    """
    if module is not None:
        raise ValueError("sow_weights needs the attention weights, which jaxattn never stores; use Flax's attention_fn")
    if qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None:
        raise ValueError("qk_attn_weights_einsum and attn_weights_value_einsum cannot replace the kernels' products")
    dropping = not flag("deterministic", deterministic) and dropout_rate != 0
    if dropping and dropout_rng is None:
        raise ValueError("dropout_rng must be given when dropout_rate is above 0 and deterministic is False")
    q, k, v = map(jnp.asarray, promote_dtype((query, key, value), dtype=dtype))
    visible = None if mask is None else _full_rank(mask, q.ndim).astype(bool)
    causal = flag("is_causal", is_causal) and (visible is None or q.shape[-3:-2] != (1,))
    if bias is not None and not jnp.issubdtype(jnp.result_type(bias), jnp.inexact):
        bias = jnp.asarray(bias, jnp.float32)
    dropout_key: Any = SharedKey(dropout_rng) if broadcast_dropout else dropout_rng
    with matmul_precision(precision):
        out = flash_attention(
            q,
            k,
            v,
            causal=causal,
            q_offset=0,
            mask=visible,
            bias=None if bias is None else _full_rank(bias, q.ndim),
            dropout_rate=dropout_rate if dropping else 0.0,
            dropout_key=dropout_key if dropping else None,
            deterministic_grad=deterministic_grad,
            implementation=implementation,
            config=config,
        )
    return out if visible is None or not v.size else _with_empty_rows(out, v, visible, causal)


def _full_rank(value: ArrayLike, rank: int) -> jax.Array:
    x = jnp.asarray(value)
    return x[(None,) * (rank - x.ndim)]


def _with_empty_rows(out: jax.Array, v: jax.Array, visible: jax.Array, causal: bool) -> jax.Array:
    """Flax hides a key behind a finite score, so a row that is wholly hidden weighs all keys alike."""
    sees = visible.any(-1)
    if causal:
        sees &= visible.argmax(-1) <= _full_rank(jnp.arange(out.shape[-3]), sees.ndim)
    mean = v.mean(-3, keepdims=True, dtype=jnp.float32).astype(out.dtype)
    group = out.shape[-2] // v.shape[-2]
    mean = jnp.broadcast_to(mean[..., None, :], (*mean.shape[:-1], group, mean.shape[-1]))
    return jnp.where(sees.mT[..., None], out, jax.lax.collapse(mean, -3, -1))
