"""Flax's `precision` argument, as the setting that the ops follow."""

import contextlib
from typing import Any

import jax


def matmul_precision(precision: Any) -> contextlib.AbstractContextManager[object]:
    """The ops know two levels: true fp32, and a default that is as accurate as `Precision.HIGH`."""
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
