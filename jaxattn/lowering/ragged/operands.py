"""A ragged product's operands and options."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxattn.lowering.gemm.operands import GemmOperands, GemmOptions


class RaggedOperands(NamedTuple):
    """With ragged rows, `a [M, K]` and `b [G, K, N]` give `[M, N]`. With ragged K, `a` and `b [M, N]` give `[G, K, N]`.

    Only the passes of `moe` give the fields from `sources` on.
    """

    a: Any
    b: Any
    """If it is plain, it is multiplied in the dtype of a plain `a`."""
    sizes: Any
    bias: Any = None
    arrays: Any = ()
    """Those that the activation closes over."""
    first: Any = None
    """The row at which the first group starts, on a device that holds only later groups."""
    sources: Any = ()
    """As in `GemmOperands`."""
    a_rows: Any = None
    b_rows: Any = None
    """`[M]`: the operand stands for these rows of itself. Those past the last group may be any numbers."""
    weights: Any = None
    """`[M]`, for the epilogue `weighted`. The gradient of these is then one more result."""
    into: Any = ()
    """Arrays that become the results, and keep their rows past the last group."""
    chosen: Any = None
    """For kernels, in place of `sizes`: the numbers of the groups to multiply all of `a [G or 1, M, K]` by. The result
    is `[G, M, N]`, and holds anything for the other groups."""

    @property
    def groups(self) -> int:
        return int(self.b.shape[-3] if self.sizes is None else self.sizes.shape[-1])

    @property
    def dense(self) -> GemmOperands:
        return GemmOperands(self.a, self.b, self.bias, self.arrays, self.sources)


@dataclass(frozen=True)
class RaggedOptions(GemmOptions):
    """`transpose_a` stands for ragged K."""

    clear: bool = True
    """Whether the rows past the last group must be zeros. Otherwise they hold anything."""


def sizes(operands: RaggedOperands, options: RaggedOptions) -> tuple[Any, Any, Any]:
    """M, N and K, as a dense product names them."""
    rows = operands.a.shape[-2] if operands.a_rows is None else operands.a_rows.shape[-1]
    m, k = (rows, operands.a.shape[-1])[:: -1 if options.transpose_a else 1]
    return m, operands.b.shape[-2 if options.transpose_b else -1], k


def bounds(group_sizes: jax.Array, rows: Any) -> jax.Array:
    """`[..., G + 1]`: the row at which each group starts, and at which the last ends."""
    limit = jnp.asarray(rows, jnp.uint32)
    padded = jnp.pad(jnp.maximum(group_sizes, 0), [(0, 0)] * (group_sizes.ndim - 1) + [(1, 0)]).astype(jnp.uint32)
    ends = jax.lax.associative_scan(
        lambda x, y: jnp.minimum(x + y, limit), jnp.minimum(padded, limit), axis=padded.ndim - 1
    )
    return ends.astype(jnp.int32)


def in_groups(group_sizes: jax.Array, rows: Any) -> jax.Array:
    """`[..., M, 1]`: whether each row comes before the end of the last group."""
    return (jnp.arange(rows) < bounds(group_sizes, rows)[..., -1:])[..., None]
