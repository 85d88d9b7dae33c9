"""Typical calls, which between them reach every kernel. A new op needs only an entry here."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.configs.attention.portable import PortableAttention, PortableAttentionGrad
from jaxattn.configs.gemm.portable import PortableGemm
from jaxattn.lowering.quantize.operands import FP8_DTYPES, fp8_dtype
from jaxattn.ops.attention.dense import flash_attention
from jaxattn.ops.attention.paged import paged_attention, sparse_attention
from jaxattn.ops.attention.varlen import flash_attention_varlen
from jaxattn.ops.gemm import gemm
from jaxattn.ops.pages import write_pages
from jaxattn.ops.quantize import quantize
from jaxattn.ops.rope import qk_norm_rope_quant, rope


@dataclass(frozen=True)
class Example:
    name: str
    function: Callable[..., Any]
    """Of the arguments, and of the keywords `implementation` and `config`."""
    arguments: Callable[..., Sequence[Any]]
    """Of the sizes. A `ShapeDtypeStruct` stands for random numbers."""
    typical: tuple[Any, ...]
    """Sizes as in a real model,"""
    small: tuple[Any, ...]
    """and ragged ones that the interpreter gets through quickly."""
    config: Any = None
    """For a kernel that some chips' rules never choose."""


def _random(*shape: int, dtype: Any = jnp.bfloat16) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def _with_gradients(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    """With respect to the first `count` arguments. The results serve as their own cotangents."""

    def both(*arguments: Any, **how: Any) -> Any:
        results, pull = jax.vjp(lambda *first: function(*first, *arguments[count:], **how), *arguments[:count])
        return results, pull(results)

    return both


def _qkv(batch: int, size: int, q_heads: int, kv_heads: int, dim: int, kv_size: int | None = None) -> list[Any]:
    return [_random(batch, size, q_heads, dim), *[_random(batch, kv_size or size, kv_heads, dim)] * 2]


def _packed(size: int, *rest: int) -> list[Any]:
    bounds = np.int32(size * np.array([0, 0.05, 0.55, 0.55, 0.7, 0.98]))
    return [*(_random(*x.shape[1:]) for x in _qkv(1, size, *rest)), bounds, bounds]


def _optioned(batch: int, size: int, heads: int, dim: int) -> list[Any]:
    lengths = np.linspace(size, size // 2, batch, dtype=np.int32)
    return [*_qkv(batch, size, heads, heads, dim), _random(1, heads, size, size), _random(heads), lengths]


def _optioned_attention(q: Any, k: Any, v: Any, bias: Any, sinks: Any, lengths: Any, **how: Any) -> Any:
    dropout: dict[str, Any] = {"dropout_rate": 0.1, "dropout_key": jax.random.PRNGKey(0)}
    bounds = {"q_lengths": lengths, "kv_lengths": lengths, "window": (q.shape[1] // 2, 0)}
    return flash_attention(q, k, v, bias=bias, sinks=sinks, softcap=20.0, **bounds, **dropout, **how)


def _fp8_attention(*arrays: Any, **how: Any) -> Any:
    return flash_attention(*(quantize(x, (None,), implementation="xla") for x in arrays), causal=True, **how)


def _paged(batch: int, size: int, page: int, q_heads: int, kv_heads: int, dim: int) -> list[Any]:
    """The last two are each sequence's pages, which are scattered, and its length."""
    table = np.random.default_rng(0).permutation(batch * size // page).astype(np.int32).reshape(batch, -1)
    pages, lengths = _random(table.size, page, kv_heads, dim), np.linspace(size - 3, size // 3, batch, dtype=np.int32)
    return [_random(batch, 1, q_heads, dim), pages, pages, table, lengths]


def _fp8_paged(q: Any, k: Any, v: Any, *rest: Any, **how: Any) -> Any:
    k, v = (quantize(pages, (None,), implementation="xla") for pages in (k, v))
    return paged_attention(q, k, v, *rest, **how)


def _latent(q: Any, kv: Any, _: Any, *rest: Any, **how: Any) -> Any:
    return paged_attention(q, kv, None, *rest, value_dim=q.shape[-1] * 8 // 9, scale=0.07, **how)


def _sparse(tokens: int, heads: int, dim: int, size: int, chosen: int) -> list[Any]:
    indices = np.random.default_rng(0).integers(-1, size, (tokens, chosen), np.int32)
    return [_random(tokens, heads, dim), _random(size, dim), indices]


def _new_tokens(tokens: int, heads: int, dim: int) -> list[Any]:
    slots = np.random.default_rng(0).permutation(16 * tokens)[:tokens].astype(np.int32)
    return [_random(tokens, 16, heads, dim), _random(tokens, heads, dim), slots]


def _matrices(m: int, n: int, k: int) -> list[Any]:
    return [_random(m, k), _random(k, n), _random(n)]


def _gemm(a: Any, b: Any, bias: Any, **options: Any) -> Any:
    return gemm(a, b, bias=bias, **options)


def _fp8_gemm(a: Any, b: Any, bias: Any, **how: Any) -> Any:
    a, b = quantize(a, (128,), implementation="xla"), quantize(b.T, (128, 128), implementation="xla")
    return gemm(a, b, transpose_b=True, bias=bias, **how)


def _heads(tokens: int, q_heads: int, kv_heads: int, dim: int) -> list[Any]:
    q, k, _ = _qkv(1, tokens, q_heads, kv_heads, dim)
    return [q, k, _random(dim), *[_random(tokens, dim // 2, dtype=jnp.float32)] * 2]


def _rope(q: Any, k: Any, weight: Any, cos: Any, sin: Any, fp8: bool = False, **how: Any) -> Any:
    return qk_norm_rope_quant(q, k, cos, sin, q_weight=weight, k_dtype=fp8_dtype() if fp8 else None, **how)


def _rotation(q: Any, _: Any, __: Any, cos: Any, sin: Any, **how: Any) -> Any:
    return rope(q, cos, sin, **how)


def _quantize(x: Any, **how: Any) -> Any:
    [foreign] = set(FP8_DTYPES) - {fp8_dtype()}
    return quantize(x, (128,), **how), quantize(x, (None, None), dtype=foreign, **how)


_causal = _with_gradients(functools.partial(flash_attention, causal=True), 3)
_SWITCHES: dict[str, Any] = {"chiplets": 8, "paired": True, "reverse": True}

EXAMPLES = (
    Example("attention, causal", _causal, _qkv, (2, 4096, 32, 8, 128), (1, 150, 2, 1, 128)),
    Example("attention, head dim 256", _causal, _qkv, (1, 4096, 8, 4, 256), (1, 70, 1, 1, 256)),
    Example("attention, split keys", flash_attention, _qkv, (1, 128, 4, 4, 64, 16384), (1, 40, 1, 1, 64, 2100)),
    Example(
        "attention, packed",
        _with_gradients(functools.partial(flash_attention_varlen, causal=True), 3),
        *(_packed, (8192, 16, 4, 64), (150, 1, 1, 64)),
    ),
    Example(
        "attention, options", _with_gradients(_optioned_attention, 4), _optioned, (4, 1024, 16, 64), (2, 70, 1, 32)
    ),
    Example(
        *("attention, every switch", _causal, _qkv, (2, 2048, 8, 2, 64), (1, 150, 2, 1, 32)),
        (PortableAttention(**_SWITCHES), PortableAttentionGrad(**_SWITCHES)),
    ),
    Example("attention, fp8", _fp8_attention, _qkv, (1, 4096, 32, 8, 128), (1, 150, 1, 1, 64)),
    Example("paged attention", paged_attention, _paged, (32, 4096, 16, 32, 8, 128), (2, 160, 16, 4, 1, 64)),
    Example("paged attention, fp8", _fp8_paged, _paged, (32, 4096, 16, 32, 8, 128), (2, 160, 16, 4, 1, 64)),
    Example("paged attention, latent", _latent, _paged, (32, 4096, 64, 128, 1, 576), (2, 128, 64, 4, 1, 72)),
    Example("sparse attention", sparse_attention, _sparse, (128, 64, 512, 16384, 640), (3, 4, 64, 100, 70)),
    Example("write pages", write_pages, _new_tokens, (256, 8, 128), (5, 2, 64)),
    Example("gemm, swiglu", functools.partial(_gemm, activation="swiglu"), _matrices, (4096,) * 3, (70, 144, 136)),
    Example("gemm, few rows", _gemm, _matrices, (8, 2048, 8192), (3, 40, 1100)),
    Example("gemm, fp8", _fp8_gemm, _matrices, (4096,) * 3, (70, 144, 272)),
    Example("gemm, portable", _gemm, _matrices, (1000,) * 3, (70, 72, 136), PortableGemm(splits=2, chiplets=8)),
    Example("rope", _rotation, _heads, (8192, 32, 8, 128), (9, 4, 2, 128)),
    Example("rope, with norm", _with_gradients(_rope, 3), _heads, (8192, 32, 8, 128), (9, 4, 2, 128)),
    Example("rope, fp8 keys", functools.partial(_rope, fp8=True), _heads, (8192, 32, 8, 128), (9, 4, 2, 128)),
    Example("quantize", _quantize, lambda *shape: [_random(*shape)], (8192, 7168), (9, 400)),
)


def named(only: str | None) -> list[Example]:
    """Of those that the rules decide, the ones whose name holds `only`."""
    ruled = [example for example in EXAMPLES if example.config is None]
    if not (chosen := [example for example in ruled if (only or "").lower() in example.name]):
        raise ValueError(f"--only must be part of one of these: {'; '.join(x.name for x in ruled)}; got {only!r}")
    return chosen
