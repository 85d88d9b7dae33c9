"""Arguments that the layers share."""

import contextlib
from typing import Any

import jax
import numpy as np

from jaxattn.ops.arguments import Implementation

_FEW_TOKENS = 64


def matmul_precision(precision: Any) -> contextlib.AbstractContextManager[object]:
    """Flax's `precision`, as the setting that the ops follow."""
    if precision is None:
        return contextlib.nullcontext()
    try:
        levels = [jax.lax.Precision(each) for each in (precision if isinstance(precision, tuple) else [precision])]
    except ValueError:
        raise ValueError(
            f'precision must be None, "default", "high", "highest" or a jax.lax.Precision, got {precision!r}'
        ) from None
    if jax.lax.Precision.HIGHEST in levels:
        return jax.default_matmul_precision("highest")
    return jax.default_matmul_precision("high" if jax.lax.Precision.HIGH in levels else "default")


def are_few(tokens: int) -> bool:
    return tokens <= _FEW_TOKENS


def xla_if_few(tokens: int, implementation: Implementation) -> Implementation:
    """For few tokens, launches cost more than the work. XLA merges the products of q, k and v, and fuses RoPE."""
    return implementation or ("xla" if are_few(tokens) else None)


def size(name: str, value: Any, default: int | None = None) -> int:
    value = default if value is None else value
    if not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}")
    return int(value)
