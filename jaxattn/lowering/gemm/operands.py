"""GEMM's operands and options."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn import formats
from jaxattn.formats import SCALE_BLOCK
from jaxattn.lowering.functions.tracing import Traced
from jaxattn.lowering.quantize.operands import Quantized, Scheme

NARROWED = Scheme((1, SCALE_BLOCK), formats.E4M3.dtype, formats.E8M0.dtype)
"""With powers of two for scales, quantising again along the other axis rounds nothing more."""


class GemmOperands(NamedTuple):
    """`a` and `b` are matrices after the batch axes, plain or `Quantized` with a block of two sizes."""

    a: Any
    b: Any
    """For a gated activation it may be a pair of like matrices, in place of one's halves. `bias` then is a pair too."""
    bias: Any = None
    arrays: Any = ()
    """Those that the activation closes over."""
    sources: Any = ()
    """Arrays in the shape of the product. The activation takes an element of each, after its own inputs."""
    residual: Any = None
    """Is added to the first result."""
    norm_weight: Any = None
    """`a` first goes through an RMS norm with it. Such a call has no derivative."""

    @property
    def weights(self) -> tuple[Any, ...]:
        return unpaired(self.b)

    def products(self) -> list["GemmOperands"]:
        """`a @ b + bias` alone, for each matrix of weights."""
        biases = [None] * len(self.weights) if self.bias is None else unpaired(self.bias)
        return [GemmOperands(self.a, *each) for each in zip(self.weights, biases, strict=True)]


@dataclass(frozen=True)
class GemmOptions:
    out_dtype: np.dtype
    transpose_a: bool = False
    transpose_b: bool = False
    activation: Traced | None = None
    """With two inputs of its own it is gated. Any outputs after its first are further results."""
    exact: bool = False
    """Whether fp32 products must be true fp32."""
    summed: tuple[int, ...] = ()
    """For the gradient of a shared operand: batch axes, counted from the end, over which the product sums too."""
    sources: int = 0
    """How many the operands have."""
    joined: bool = False
    """Whether the activation's first two outputs are the halves of one result, as in the gradient of a gated one."""
    eps: float = 0.0
    """The norm's."""
    invariant: bool = False
    """Whether a row's bits must not depend on the other rows, or on how many there are."""
    narrowed: int = 0
    """The first so many results, once rounded to their dtype, are quantised as `NARROWED`."""

    @property
    def halves(self) -> int:
        """Columns of the weights for each column of the activation's outputs."""
        return self.activation.function.inputs - self.sources if self.activation else 1

    @property
    def dtypes(self) -> tuple[np.dtype, ...]:
        """Of the results."""
        further = self.activation.function.dtypes[1 + self.joined :] if self.activation else ()
        return self.out_dtype, *map(np.dtype, further)

    def widths(self, n: int) -> list[int]:
        """Of the results, for weights of `n` columns."""
        return [n // self.halves * (1 + self.joined), *[n // self.halves] * (len(self.dtypes) - 1)]

    def bare(self, dtype: Any) -> "GemmOptions":
        """For what goes into the activation."""
        return replace(self, activation=None, out_dtype=np.dtype(dtype), sources=0, joined=False, narrowed=0)


def unpaired(x: Any) -> tuple[Any, ...]:
    return x if isinstance(x, tuple) else (x,)


def sizes(operands: GemmOperands, options: GemmOptions) -> tuple[int, int, int]:
    """M, N and K."""
    m, k = operands.a.shape[-2:][:: -1 if options.transpose_a else 1]
    return m, sum(b.shape[-2 if options.transpose_b else -1] for b in operands.weights), k


def plain_dtype(a: Any, b: Any) -> np.dtype:
    """That of whichever is not `Quantized`, or bfloat16."""
    return next((x.dtype for x in (a, *unpaired(b)) if not isinstance(x, Quantized)), np.dtype(jnp.bfloat16))


def scale_fields(b: Any, transpose_b: bool) -> dict[str, Any]:
    """What a `GemmProblem` knows of the weights' scales."""
    if not isinstance(b, Quantized):
        return {}
    along_k, across = b.block[:: -1 if transpose_b else 1]
    return {
        "b_scales": "block" if across != 1 else "group" if along_k else "column",
        "b_group": along_k or SCALE_BLOCK,
        "b_scale_dtype": b.scales.dtype.name if b.scales.dtype.itemsize == 2 else None,
        "b_zero_points": None if b.zero_points is None else b.zero_points.dtype.name,
    }


def values(x: Any) -> jax.Array:
    return x.values if isinstance(x, Quantized) else x
