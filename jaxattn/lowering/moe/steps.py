"""The steps of a pass, run by kernels or by plain JAX. The layer's primitive has already divided the work."""

from dataclasses import dataclass, replace
from typing import Any

import jax

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.selection import Config
from jaxattn.formats import SCALE_BLOCK
from jaxattn.lowering.gemm.derivatives import usable
from jaxattn.lowering.moe import plain
from jaxattn.lowering.moe.operands import MoeOptions
from jaxattn.lowering.primitive import Call, Op
from jaxattn.lowering.quantize.operands import Quantized
from jaxattn.lowering.ragged.operands import RaggedOperands, RaggedOptions
from jaxattn.lowering.ragged.primitive import ragged_op
from jaxattn.lowering.runtime.imports import late
from jaxattn.lowering.two_way.operands import TwoWayOptions
from jaxattn.lowering.two_way.primitive import two_way_op

LAUNCHES = "jaxattn.lowering.moe.launches"
_MOST_COUNTED = 4096
"""Experts. A thread block holds a count for each."""


@dataclass(frozen=True)
class Steps:
    call: Call
    config: Config | None = None
    """Of the product that holds the activation or its derivative. None stands for plain JAX in every step."""
    arch: Architecture | None = None

    @property
    def options(self) -> MoeOptions:
        return self.call.options

    def route(self, experts: jax.Array, weights: jax.Array, count: int) -> plain.Routing:
        if self.config is None or count > _MOST_COUNTED:
            return plain.route(experts, weights, count)
        return late(LAUNCHES).route(experts, weights, count, self.arch)

    def combine(self, results: jax.Array, rows: jax.Array, weights: jax.Array | None) -> jax.Array:
        """`results` has the routing's rows. Or it is `[E, T, N]`, and `rows` are the chosen experts."""
        if self.config is None:
            return plain.combine(results, rows, weights, results.dtype)
        return late(LAUNCHES).combine(results, rows, weights, self.arch)

    def product(
        self, a: jax.Array, weights: Any, sizes: jax.Array | None, back: bool, fields: dict[str, Any], **options: Any
    ) -> tuple[RaggedOperands, RaggedOptions]:
        """Rows times their experts' weights, or `back` through those. `fields` are further operands."""
        dtype, k_first = a.dtype, self.options.transposed == back
        if self.options.fp8 is not None:
            a = self._quantised(a, 1, k_first=False)
            if not isinstance(weights, Quantized):
                weights, k_first = self._quantised(weights, SCALE_BLOCK, k_first), False
        a, weights = usable([(a, False), (weights, k_first)], dtype, summed=False)
        bare = RaggedOptions(dtype, transpose_b=not k_first, exact=self.options.exact, clear=False)
        return RaggedOperands(a, weights, sizes, **fields), replace(bare, **options)

    def multiply(self, operands: RaggedOperands, options: RaggedOptions) -> list[jax.Array]:
        chosen = options.activation and not operands.into
        return list(self._run(ragged_op, operands, options, self.config if chosen else None))

    def summed(self, a: jax.Array, b: jax.Array, sizes: jax.Array, dtype: Any, **rows: Any) -> jax.Array:
        """`a.T @ b` over each expert's rows."""
        options = RaggedOptions(dtype, transpose_a=True, exact=self.options.exact)
        return self.multiply(RaggedOperands(a, b, sizes, **rows), options)[0]

    def _quantised(self, x: jax.Array, lines: int, k_first: bool) -> Any:
        """With K as its last axis."""
        assert self.options.fp8 is not None
        options = TwoWayOptions(self.options.fp8, *((None, lines) if k_first else (lines, None)))
        return self._run(two_way_op, x, options, None, batch_rank=x.ndim - 2)[k_first]

    def _run(self, op: Op, operands: Any, options: Any, config: Config | None, batch_rank: int = 0) -> Any:
        """Not through its primitive, so that the launches are the layer's own."""
        call = replace(self.call, options=options, batch_rank=batch_rank, mapped_rank=0, config=config)
        if self.config is None or self.arch is None:
            return op.plain(operands, call)
        call = replace(call, implementation="portable" if self.config.portable else "triton")
        return op.kernels(operands, call, op.choose(operands, call, self.arch).config, self.arch)
