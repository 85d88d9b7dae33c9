"""The operands of the attention primitives: every public option, reduced to a few normal forms."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax


class Operands(NamedTuple):
    """Arrays, or None for what is absent or static. Shapes are given after the batch axes."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    # [], int32. Lengths lie within their arrays. Query `i` stands at `i + offset`, and sees the keys from `i + lower`
    # to `i + upper`.
    q_length: Any = None
    kv_length: Any = None
    lower: Any = None
    upper: Any = None
    offset: Any = None
    # [] and [Hq], float32
    scale: Any = None
    slopes: Any = None
    sinks: Any = None
    # [Sq], int32: for packed sequences, in place of `lower`, `upper` and `offset`
    first_key: Any = None
    last_key: Any = None
    positions: Any = None
    # [Sq] and [Sk]
    q_segments: Any = None
    kv_segments: Any = None
    # [Hq or 1, Sq or 1, Sk or 1]
    mask: Any = None
    bias: Any = None
    # [Hq, Sq] and [Sk]: odd random words. A weight is kept if their 32-bit product reaches the threshold.
    dropout_rows: Any = None
    dropout_columns: Any = None
    # [S or 1, H or 1, groups], of those that are FP8
    q_scales: Any = None
    k_scales: Any = None
    v_scales: Any = None


@dataclass(frozen=True)
class Options:
    """What is static. The first four stand in for the operands of the same names."""

    scale: float | None = None
    lower: int | None = None
    upper: int | None = None
    offset: int | None = None
    softcap: float | None = None
    dropout_rate: float = 0.0
    exact: bool = False
    """Whether fp32 products must be true fp32."""
    deterministic: bool = False
    lse: bool = True
    """For the forward pass: whether `lse` is a result."""
    wanted: tuple[str, ...] = ()
    """For the backward pass: those of `bias`, `sinks` and `scale` whose gradient is asked for."""
    partial: bool = False
    """For the backward pass: whether `out` and `lse` are over more keys than these."""
    dtype: str | None = None
    """Of the result, if any operand is FP8."""
    groups: tuple[int, ...] = (0, 0, 0)
    """The channels that share a scale in q, k and v; 0 in one that is not FP8."""

    @property
    def dropout_threshold(self) -> int:
        return min(round(self.dropout_rate * 2**32), 2**32 - 1) - 2**31


class Residuals(NamedTuple):
    """The operands of the backward primitive. `lse` and `d_lse` are `[Hq, Sq]`, and `d_lse` may be None."""

    operands: Operands
    out: jax.Array
    lse: jax.Array
    d_out: jax.Array
    d_lse: Any


class Gradients(NamedTuple):
    q: Any
    k: Any
    v: Any
    bias: Any = None
    sinks: Any = None
    scale: Any = None


def setting(name: str, operands: Operands, options: Options) -> Any:
    """The traced operand of this name, or the static number that stands in for it, or None."""
    traced = getattr(operands, name)
    return getattr(options, name, None) if traced is None else traced
