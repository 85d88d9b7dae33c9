"""Checks KV caches, plain or quantised, and the operands that go with them."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.configs.attention.problem import MAX_LENGTH
from jaxattn.lowering.attention.operands import Cache
from jaxattn.lowering.quantize.operands import Quantized, block_sizes, check_fp8, check_scales_shape
from jaxattn.ops.arguments import float_operands


def stored(**named: Any) -> tuple[list[Any], Any]:
    """The operands as arrays or `Quantized`, and the result's dtype: that of the plain ones, or else bfloat16."""
    plain = {name: x for name, x in named.items() if not isinstance(x, Quantized)}
    arrays = dict(zip(plain, float_operands(**plain), strict=True)) if plain else {}
    for name, x in named.items():
        if name not in plain:  # Mapping over the leaves may have broken the shapes.
            check_fp8(name, x)
            try:
                check_scales_shape(x.scales.shape, x.shape, x.block)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
    dtype = next((x.dtype for x in arrays.values()), jnp.dtype(jnp.bfloat16))
    return [arrays.get(name, x) for name, x in named.items()], dtype


def has_token_scales(x: Quantized, token_axes: int) -> bool:
    """Whether a block lies inside one head of one token. The first `token_axes` axes count the tokens."""
    return all(size == 1 for size in x.block[: max(len(x.block) - x.ndim + token_axes, 0)]) and (
        x.scales.shape[:-1] == x.shape[:-1]
    )


def cache(name: str, x: jax.Array | Quantized, token_axes: int) -> tuple[Cache, int]:
    """The cache, and the number of channels that share a scale."""
    if not isinstance(x, Quantized):
        return Cache(x), x.shape[-1]
    whole = len(x.block) == x.ndim and x.block[:token_axes] == (None,) * token_axes
    whole = whole and all(size in (1, None) for size in x.block[token_axes:-1])
    if not whole and not has_token_scales(x, token_axes):
        raise ValueError(
            f"{name} must have scales for each token, with a block such as (None,) or (128,), or for the whole cache, "
            f"with one such as {(None,) * x.ndim}; got the block {x.block} for the shape {x.shape}"
        )
    return Cache(x.values, x.scales), block_sizes(x.shape, x.block)[-1]


def by_token(x: jax.Array | Quantized) -> tuple[jax.Array, jax.Array | None, int]:
    """Values, scales whose leading axes have their full size or 1, and the channels that share a scale; or 0."""
    if not isinstance(x, Quantized):
        return x, None, 0
    scales, (*sizes, group) = x.scales, block_sizes(x.shape, x.block)
    for axis, size in enumerate(sizes):
        if size > 1 and scales.shape[axis] > 1:
            scales = jax.lax.slice_in_dim(jnp.repeat(scales, size, axis), 0, x.shape[axis], axis=axis)
    return x.values, scales, group


def too_long(tokens: Any) -> bool:
    """A symbolic size passes: only plain JAX takes one."""
    return not jax.export.is_symbolic_dim(tokens) and tokens > MAX_LENGTH


def check_pages(name: str, x: jax.Array | Quantized, *, any_size: bool = False) -> None:
    if x.ndim != 4 or (0 in x.shape[1:] and not any_size):
        least = "" if any_size else ", with the last three at least 1"
        raise ValueError(f"{name} must have shape [P, page_size, Hkv, D]{least}, got {x.shape}")
    if too_long(x.shape[0] * x.shape[1]):
        raise ValueError(f"{name} may hold up to {MAX_LENGTH} tokens, got shape {x.shape}")
