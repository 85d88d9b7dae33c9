"""The operands of attention over pages."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.kernels.attention.decode.records import Run


class Cache(NamedTuple):
    rows: Any
    """`[P, page_size, Hkv, D]`"""
    scales: Any = None
    """Of FP8 rows: `[P, page_size, Hkv, groups]`, or `[1, 1, Hkv or 1, groups]` for the whole cache."""


class Operands(NamedTuple):
    """Arrays, or None for what is absent or static. Shapes are given after the batch axes."""

    q: jax.Array
    """`[B, Sq, Hq, D]`, or `[1, T, Hq, D]` if packed."""
    k: Cache
    v: Cache | None
    table: jax.Array
    # [B], int32, within their arrays
    kv_lengths: Any = None
    q_lengths: Any = None
    left: Any = None
    bounds: Any = None
    """`[B + 1]`, in order, if packed."""
    # [] and [Hq], float32
    scale: Any = None
    slopes: Any = None
    sinks: Any = None


@dataclass(frozen=True)
class Options:
    """What is static. The first two stand in for the operands of the same names."""

    scale: float | None
    left: int | None
    softcap: float | None
    value_dim: int
    groups: tuple[int, int]
    """The channels that share a scale, in the keys and in the values."""
    exact: bool
    """Whether fp32 products must be true fp32."""


def runs_of(operands: Operands, options: Options) -> Run:
    """A run for each sequence, in which a query's number is its position among the keys."""
    (count, pages), q_size = operands.table.shape[-2:], operands.q.shape[-3]
    capacity = pages * operands.k.rows.shape[-3]
    sequence = np.arange(count, dtype=np.int32)
    kv_lengths: Any = capacity if operands.kv_lengths is None else operands.kv_lengths
    left: Any = options.left if operands.left is None else operands.left
    lower = -capacity if left is None else -left
    if operands.bounds is None:
        q_lengths = q_size if operands.q_lengths is None else operands.q_lengths
        return Run(sequence, sequence * q_size, q_size, kv_lengths - q_lengths, kv_lengths, lower, 0, 0, kv_lengths)

    def padded(x: Any, ends: tuple[int, int] = (0, 0)) -> Any:
        """The tokens before the first sequence and after the last are two more runs, which see nothing."""
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(1, 1)], constant_values=ends) if np.ndim(x) else x

    bounds = padded(operands.bounds, (0, q_size))
    query, stop = padded(kv_lengths - jnp.diff(operands.bounds)), padded(kv_lengths)
    return Run(padded(sequence), bounds[..., :-1], jnp.diff(bounds), query, stop, padded(lower), 0, 0, stop)
