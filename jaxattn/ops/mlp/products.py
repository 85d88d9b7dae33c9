"""The products of a layer and of its gradient, on the operands as they are or on FP8 copies of them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxattn.configs.selection import Config
from jaxattn.lowering.functions.tracing import Traced
from jaxattn.lowering.gemm import plain
from jaxattn.lowering.gemm.derivatives import usable
from jaxattn.lowering.gemm.operands import NARROWED, GemmOperands, GemmOptions
from jaxattn.lowering.gemm.primitive import gemm_op
from jaxattn.lowering.primitive import Call, sum_to
from jaxattn.lowering.quantize.operands import Quantized
from jaxattn.lowering.runtime import target
from jaxattn.lowering.two_way.operands import TwoWayOptions
from jaxattn.lowering.two_way.primitive import plain_copies, two_way_op
from jaxattn.ops.arguments import Implementation


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Factor:
    """One operand of a product."""

    matrix: Any
    k_first: bool = field(metadata={"static": True})


class Factors(NamedTuple):
    """A matrix meets two products: one sums across its columns, and one down its rows."""

    across: Any
    down: Any
    """Each is a `Factor`, or None if it was not asked for."""


@dataclass(frozen=True)
class Products:
    dtype: np.dtype
    """Of the plain operands."""
    fp8: np.dtype | None
    exact: bool
    implementation: Implementation
    config: Config | None
    """For the products that have an activation."""
    eps: float = 0.0
    """For a product that has a norm."""
    invariant: bool = False

    def factors(self, x: Any, *, across: int | None, down: int | None) -> Factors:
        """Each size is the lines that share a scale in FP8, or None to leave that factor out."""
        if self.fp8 is None or isinstance(x, Quantized) or not (across or down):
            return Factors(Factor(x, False) if across else None, Factor(x, True) if down else None)
        return self._copies(x, TwoWayOptions(self.fp8, across, down))

    def inner_factors(self, x: Any, *, across: bool, down: int | None) -> Factors:
        """Of a result that its product may have `narrowed`. The numbers are the same if it has not."""
        if self.fp8 is None or not (across or down):
            return self.factors(x, across=across, down=down)
        options = TwoWayOptions(self.fp8, 1 if across else None, down, NARROWED.scale_dtype)
        if not isinstance(x, Quantized):
            return self._copies(x, options)
        return Factors(Factor(x, False), down and self._copies(x, replace(options, straight=None)).down)

    def _copies(self, x: Any, options: TwoWayOptions) -> Factors:
        if self.implementation == "xla":
            copies = two_way_op.unbound(functools.partial(plain_copies, options=options), x, options, batch_rank=0)
        else:
            copies = two_way_op(x, options, batch_rank=0, implementation=self._unforced, config=None)
        return Factors(*(copy and Factor(copy, False) for copy in copies))

    def multiply(
        self,
        a: Factor,
        weights: Sequence[Factor],
        dtype: Any,
        activation: Traced | None = None,
        *,
        joined: bool = False,
        summed: tuple[int, ...] = (),
        narrowed: int = 0,
        **more: Any,
    ) -> list[Any]:
        """`weights` is one matrix or a pair, and `more` are further `GemmOperands`.

        In FP8, the first `narrowed` results are `Quantized` if the kernel can do that.
        """
        sides = [(x.matrix, x.k_first) for x in (a, *weights)]
        left, *right = usable(sides, self.dtype, bool(summed))
        operands = GemmOperands(left, right[0] if len(right) == 1 else tuple(right), **more)
        options = GemmOptions(
            np.dtype(dtype),
            transpose_a=a.k_first,
            transpose_b=not weights[0].k_first,
            activation=activation,
            exact=self.exact,
            summed=summed,
            sources=len(operands.sources),
            joined=joined,
            eps=self.eps,
            invariant=self.invariant,
        )
        rank, config = left.ndim - 2, self.config if activation else None
        if self.implementation == "xla":
            return gemm_op.unbound(functools.partial(plain.gemm, options=options), operands, options, batch_rank=rank)
        call = Call(None, options, rank, self._unforced, config, target.current())
        if narrowed and self.fp8 == NARROWED.dtype and gemm_op.can_narrow(operands, call):
            options = replace(options, narrowed=narrowed)
        return gemm_op(operands, options, batch_rank=rank, implementation=self._unforced, config=config)

    def weight_gradient(self, inputs: Factor, cotangent: Factor, like: Any) -> jax.Array:
        """The product itself sums over the batch axes."""
        batch = inputs.matrix.shape[:-2]
        summed = tuple(axis - len(batch) for axis, size in enumerate(batch) if size != 1)
        return sum_to(self.multiply(inputs, [cotangent], like.dtype, summed=summed)[0], like)

    @property
    def _unforced(self) -> Implementation:
        return self.implementation or ("triton" if self.config else None)
