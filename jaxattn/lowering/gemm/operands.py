"""GEMM's operands and options."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.lowering.functions.tracing import Traced
from jaxattn.lowering.quantize.operands import Quantized


class GemmOperands(NamedTuple):
    """`a` and `b` are matrices after the batch axes, plain or `Quantized` with a block of two sizes."""

    a: Any
    b: Any
    bias: Any = None
    arrays: Any = ()
    """Those that the activation closes over."""


@dataclass(frozen=True)
class GemmOptions:
    out_dtype: np.dtype
    transpose_a: bool = False
    transpose_b: bool = False
    activation: Traced | None = None
    """With two inputs it is gated. Any outputs after its first are further results."""
    exact: bool = False
    """Whether fp32 products must be true fp32."""
    summed: tuple[int, ...] = ()
    """For the gradient of a shared operand: batch axes, counted from the end, over which the product sums too."""

    @property
    def halves(self) -> int:
        """Columns of the weights for each column of the result."""
        return self.activation.function.inputs if self.activation else 1

    @property
    def dtypes(self) -> tuple[np.dtype, ...]:
        """Of the results."""
        return self.out_dtype, *map(np.dtype, self.activation.function.dtypes[1:] if self.activation else ())

    def bare(self, dtype: Any) -> "GemmOptions":
        """For what goes into the activation."""
        return replace(self, activation=None, out_dtype=np.dtype(dtype))


def sizes(operands: GemmOperands, options: GemmOptions) -> tuple[int, int, int]:
    """M, N and K."""
    m, k = operands.a.shape[-2:][:: -1 if options.transpose_a else 1]
    return m, operands.b.shape[-2 if options.transpose_b else -1], k


def plain_dtype(a: Any, b: Any) -> np.dtype:
    """That of whichever is not `Quantized`, or bfloat16."""
    return next((x.dtype for x in (a, b) if not isinstance(x, Quantized)), np.dtype(jnp.bfloat16))


def values(x: Any) -> jax.Array:
    return x.values if isinstance(x, Quantized) else x
