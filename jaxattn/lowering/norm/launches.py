"""The launches of `rms_norm` and of its gradient."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn import formats
from jaxattn.configs.architectures import Architecture
from jaxattn.configs.norm import NormConfig, NormProblem, RowTiling
from jaxattn.configs.tiles import cdiv
from jaxattn.kernels.batch import Batched
from jaxattn.kernels.rms_norm import rms_norm_backward, rms_norm_forward
from jaxattn.lowering.norm import plain
from jaxattn.lowering.norm.operands import NormGradOperands, NormGradOptions, NormOperands, NormOptions
from jaxattn.lowering.quantize.operands import Quantized, Scheme, scales_shape
from jaxattn.lowering.quantize.plain import quantize
from jaxattn.lowering.runtime.batch import example_table
from jaxattn.lowering.runtime.launch import launch
from jaxattn.lowering.runtime.records import Output


@dataclass(frozen=True)
class NormLauncher:
    batch: tuple[int, ...]
    shape: tuple[int, ...]
    """Of x, with the whole batch."""
    problem: NormProblem
    config: NormConfig
    arch: Architecture

    @property
    def tiling(self) -> RowTiling:
        return self.config.tiling(self.problem, self.arch)

    def forward(self, operands: NormOperands, options: NormOptions) -> tuple[Any, jax.Array | None]:
        (x, weight, residual), output, tiling = operands, options.output, self.tiling
        scheme = output if isinstance(output, Scheme) else None
        if scheme and not self._holds_groups():
            wide, total = self.forward(operands, replace(options, output=jnp.dtype(jnp.float32)))
            return quantize(wide, scheme), total
        # Without the barrier, XLA would drop the sum's rounding.
        summed = x if residual is None else jax.lax.optimization_barrier(x + residual)
        results = launch(
            rms_norm_forward,
            self.problem.examples * cdiv(self.problem.height, tiling.rows) * tiling.across,
            self.arch,
            {"num_warps": self.config.warps},
            x=self._batched(x),
            residual=self._batched(residual),
            weight=self._batched(weight),
            squares=self._row_sums(summed, summed),
            height=self.problem.height,
            eps=options.eps,
            normed=Output(self.shape, scheme.dtype if scheme else output),
            scales=scheme and Output(scales_shape(self.shape, scheme.block), scheme.scale_dtype),
            total=None if residual is None else Output(self.shape, summed.dtype),
            TILING=tiling,
            GROUP=self.problem.group,
            FORMAT=scheme and formats.of(scheme.dtype),
        )
        normed = Quantized(results[0], results[1], scheme.block) if scheme else results[0]
        return normed, None if residual is None else results[-1]

    def backward(self, operands: NormGradOperands, options: NormGradOptions) -> tuple[list[jax.Array], Any]:
        (x, weight, d_normed, d_total), problem, tiling = operands, self.problem, self.tiling
        tiles = cdiv(problem.height, tiling.rows)
        room = max(self.config.blocks * self.arch.units // (problem.examples * tiling.across), 1)
        shares = min(tiles, room)
        results = launch(
            rms_norm_backward,
            problem.examples * shares * tiling.across,
            self.arch,
            {"num_warps": self.config.warps},
            x=self._batched(x),
            weight=self._batched(weight),
            d_normed=self._batched(d_normed),
            d_total=self._batched(d_total),
            squares=self._row_sums(x, x),
            products=self._row_sums(x, plain.weighted(d_normed, weight)),
            height=problem.height,
            eps=options.eps,
            shares=shares,
            dx=tuple(Output(self.shape, dtype) for dtype in options.dtypes),
            d_weight=Output((*self.batch, shares, problem.width), jnp.float32) if options.weight_gradient else None,
            TILING=tiling,
            STAGES=self.config.stages,
        )
        return results[: len(options.dtypes)], results[-1].sum(-2) if options.weight_gradient else None

    def _holds_groups(self) -> bool:
        group, tiling = self.problem.group, self.tiling
        return tiling.across == 1 if group == tiling.width else tiling.columns % group == 0

    def _batched(self, x: jax.Array | None) -> Batched | None:
        return None if x is None else Batched(x, 1, example_table(x.shape, self.batch))

    def _row_sums(self, a: jax.Array, b: jax.Array) -> jax.Array | None:
        """Of `a * b`, unless the kernel finds them."""
        if self.tiling.across == 1:
            return None
        sums = jnp.sum(a.astype(jnp.float32) * b.astype(jnp.float32), -1)
        return jnp.broadcast_to(sums, self.shape[:-1])
