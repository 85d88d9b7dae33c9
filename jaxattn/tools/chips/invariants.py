"""Calls whose results are known exactly. Each gives what the kernels made, and what they must."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.lowering.quantize.operands import FP8_DTYPES, Quantized, fp8_dtype
from jaxattn.ops.attention.dense import flash_attention
from jaxattn.ops.gemm import gemm
from jaxattn.ops.quantize import quantize
from jaxattn.ops.rope import rope

type Pair = tuple[Any, Any]


def _kernels(op: Callable[..., Any], *arrays: Any, **options: Any) -> Any:
    return jax.jit(functools.partial(op, implementation="triton", **options))(*arrays)


def _integers(seed: int, *shape: int, dtype: Any = jnp.bfloat16) -> np.ndarray:
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(dtype)


def _constant_v() -> Pair:
    """Just above 1, a step of bf16 is wide enough that no rounding of the weights can cross it."""
    q, k, constant = _integers(0, 1, 150, 2, 64), _integers(1, 1, 150, 1, 64), 1 + 2**-7
    return _kernels(flash_attention, q, k, np.full_like(k, constant), causal=True), np.full(q.shape, constant)


def _zero_q() -> Pair:
    """The mean of the first n odd numbers is n."""
    k, count = _integers(0, 1, 127, 2, 64), np.arange(1, 128)[:, None, None]
    v = np.broadcast_to(2 * count - 1, k.shape).astype(k.dtype)
    return _kernels(flash_attention, np.zeros_like(k), k, v, causal=True), np.broadcast_to(count, k.shape)


def _integer_product(fp8: bool) -> Pair:
    a, b = _integers(0, 70, 272, dtype=np.float32), _integers(1, 144, 272, dtype=np.float32)
    operands = [
        Quantized(x.astype(fp8_dtype()), np.ones((1, 1), np.float32), (None, None)) if fp8 else x.astype(jnp.bfloat16)
        for x in (a, b)
    ]
    return _kernels(gemm, *operands, transpose_b=True, out_dtype=jnp.float32), a @ b.T


def _quarter_turn() -> Pair:
    x, zeros = _integers(0, 9, 3, 128), np.zeros((9, 64), np.float32)
    return _kernels(rope, x, zeros, zeros + 1), np.concatenate([-x[..., 64:], x[..., :64]], -1)


def _fp8_round_trip() -> Pair:
    """In both flavours: every number, every tie between two, and a negative one that rounds to zero."""
    got, expected = [], []
    for dtype in FP8_DTYPES:
        numbers = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
        numbers = np.unique(numbers[np.isfinite(numbers)])
        x = np.concatenate([numbers, (numbers[1:] + numbers[:-1]) / 2, [-1e-9]], dtype=np.float32)
        # A power of two as the scale is exact, and here it is 1.
        result = _kernels(quantize, x, block=(None,), dtype=dtype, scale_dtype=jnp.float8_e8m0fnu)
        got.append(np.asarray(result.values).astype(np.float32))
        expected.append(x.astype(dtype).astype(np.float32))
    return np.concatenate(got), np.concatenate(expected)


INVARIANTS: dict[str, Callable[[], Pair]] = {
    "attention, constant V gives that constant": _constant_v,
    "attention, Q = 0 gives the mean of the visible V": _zero_q,
    "gemm, small integers are exact": functools.partial(_integer_product, False),
    "gemm, fp8 integers are exact": functools.partial(_integer_product, True),
    "rope, a quarter turn swaps the halves": _quarter_turn,
    "quantize, rounding is to nearest even": _fp8_round_trip,
}
