"""Checks that all ops share. Each error names the argument, what came and what is expected."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.configs.selection import Config

type Implementation = Literal["triton", "portable", "xla"] | None

KERNEL_DTYPES = (jnp.float16, jnp.bfloat16, jnp.float32)

_REDUCED_PRECISIONS = (None, "default", "bfloat16", "fastest", "high", "tensorfloat32", "bfloat16_3x")
_KINDS: dict[str, Any] = {"floating": jnp.floating, "integer": jnp.integer, "boolean": jnp.bool_}


def array(name: str, value: Any, kind: Literal["floating", "integer", "boolean"]) -> jax.Array:
    try:
        x = jnp.asarray(value)
    except (TypeError, ValueError, OverflowError):
        raise TypeError(f"{name} must be an array of {kind} type, got {type(value).__name__}") from None
    if not jnp.issubdtype(x.dtype, _KINDS[kind]):
        raise TypeError(f"{name} must be of {kind} type, got {x.dtype}")
    return x


def float_operands(**named: Any) -> list[jax.Array]:
    """An op's main operands, which share one of the dtypes that the kernels take."""
    arrays = {name: array(name, value, "floating") for name, value in named.items()}
    first = next(iter(arrays))
    for name, x in arrays.items():
        if x.dtype.itemsize == 1:
            raise TypeError(f"{name} is a bare {x.dtype} array, which has no scales; FP8 data travels as Quantized")
        if x.dtype not in KERNEL_DTYPES:
            raise TypeError(f"{name} must be float16, bfloat16 or float32, got {x.dtype}")
        if x.dtype != arrays[first].dtype:
            raise TypeError(f"{name} must have the dtype of {first}, {arrays[first].dtype}, got {x.dtype}")
    return list(arrays.values())


def needs_true_fp32(dtype: Any) -> bool:
    """Whether `jax.default_matmul_precision` asks for more than three bf16 products give."""
    return bool(dtype == jnp.float32 and jax.default_matmul_precision.value not in _REDUCED_PRECISIONS)


def invariant_implementation(invariant: bool, implementation: Implementation) -> Implementation:
    """Only the kernels can promise `batch_invariant`, since XLA orders its sums by shape."""
    if invariant and implementation == "xla":
        raise ValueError('batch_invariant=True needs the kernels, got implementation="xla"')
    return "triton" if invariant and implementation is None else implementation


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.integer | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be a static True or False, got {value!r}")
    return bool(value)


def is_number(value: Any) -> bool:
    """Whether `value` is a real number that is known while tracing."""
    return isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool)


def static_number(name: str, value: Any) -> float:
    if not is_number(value):
        raise TypeError(f"{name} must be a static Python number, got {type(value).__name__}")
    if not np.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def one_of(name: str, value: Any, allowed: Sequence[np.dtype]) -> np.dtype:
    try:
        value = jnp.dtype(value)
    except (TypeError, ValueError):
        value = repr(value)
    if not isinstance(value, np.dtype) or value not in allowed:
        raise TypeError(f"{name} must be {' or '.join(map(str, allowed))}, got {value}")
    return value


def check_implementation(implementation: Any, config: Any) -> None:
    if implementation not in (None, "triton", "portable", "xla"):
        raise ValueError(f'implementation must be None, "triton", "portable" or "xla", got {implementation!r}')
    if implementation == "xla" and config is not None:
        raise ValueError('config chooses a kernel, so it cannot go with implementation="xla"')


def check_config(config: Any, *accepted: type[Config]) -> None:
    if config is not None and not isinstance(config, accepted):
        raise TypeError(f"config must be one of {', '.join(c.__name__ for c in accepted)}, got {config!r}")
