"""The launch of the sm90 kernel for few rows or quantised weights."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from triton.experimental.gluon import language as gl

from jaxattn import formats
from jaxattn.configs.gemm.problem import FEW_ROWS
from jaxattn.configs.gemm.serving import HopperServingGemm, queues_scales
from jaxattn.kernels.gemm.serving.kernel import gemm_serving_sm90
from jaxattn.kernels.gemm.serving.records import Operands, Plan
from jaxattn.lowering.gemm.launches.hopper import descriptor
from jaxattn.lowering.gemm.launches.product import BaseProduct, Epilogue
from jaxattn.lowering.gemm.operands import values
from jaxattn.lowering.quantize.operands import in_whole_bytes
from jaxattn.lowering.runtime.launch import launch
from jaxattn.lowering.runtime.records import Descriptor, Output


class Product(BaseProduct):
    sums_its_splits = True

    def multiply(self, config: HopperServingGemm, epilogue: Epilogue, out: tuple[Output, ...]) -> list[jax.Array]:
        arguments = self.arguments(config, epilogue, out)
        return launch(gemm_serving_sm90, arguments["grid"].total, self.arch, self.compiler_options(config), **arguments)

    def compiler_options(self, config: HopperServingGemm) -> dict[str, int]:
        options = {"num_warps": config.warps, "cluster": config.splits}
        if self._few_rows_by_warps(config):
            # Given no limit, ptxas spares registers for more thread blocks, and each MMA then waits for its operand.
            blocks = min(config.resident_blocks(self.problem), 3)
            limit = min(2048 // (config.warps * blocks), 255) // 8 * 8
            if limit <= 168 or not self.problem.transpose_b:  # With K last and more room, it hoists loads and spills.
                options["maxnreg"] = limit
        return options

    def arguments(self, config: HopperServingGemm, epilogue: Epilogue, out: tuple[Output, ...]) -> dict[str, Any]:
        problem, weights, halves = self.problem, self.operands.weights, epilogue.halves
        columns, interleaved = config.block_n // halves, 1
        if problem.quantised and not problem.transpose_b:
            interleaved = min(16 // problem.b_bits, columns // (8 * config.warps))
        grid = self._grid(config, columns, halves)
        # Whole words change the order of K, which would then depend on the number of rows.
        whole_words = problem.transpose_b and problem.b_bits == 4 and not problem.invariant
        plan = Plan(
            block_m=config.block_m,
            block_n=columns,
            block_k=config.block_k,
            chunk=32 if problem.quantised else config.block_k,
            group=config.group(problem),
            stages=config.stages,
            splits=config.splits,
            one_row_tile=grid.row_tiles == 1,
            halves=halves,
            apart=len(weights) == 2,
            transpose_b=problem.transpose_b,
            format=formats.of(weights[0].dtype),
            interleaved=interleaved,
            scaling=config.scaling(problem),
            scale_depth=problem.b_group,
            scale_run=self._scale_run(config),
            synchronous=config.synchronous(problem),
            whole_words=whole_words and self._few_rows_by_warps(config),
            piece=config.block_m if config.block_m <= FEW_ROWS else 32,
        )
        a = descriptor(self.operands.a, (problem.m, problem.k), (config.block_m, config.block_k))
        b = tuple(self._weights(values(weights[half % len(weights)]), plan) for half in range(halves))
        scales = self._both_scales()[1] * (halves // len(weights))
        queued = [half for half in scales if half and queues_scales(problem)]
        zero_points = tuple(self._factors(half.zero_points.data, plan) for half in queued if half.zero_points)
        factors = tuple(self._factors(half.array.data, plan) for half in queued), zero_points
        return dict(
            operands=Operands(a, b, self._norm_weight(plan), *factors),
            scales=(None,) * halves if queued else scales,
            sources=epilogue.sources,
            eps=self.options.eps,
            grid=grid,
            out=out,
            plan=plan,
            **epilogue.arguments,
        )

    def _few_rows_by_warps(self, config: HopperServingGemm) -> bool:
        return config.synchronous(self.problem) and config.block_m <= 16

    def _scale_run(self, config: HopperServingGemm) -> int:
        problem, group = self.problem, config.group(self.problem)
        in_runs = problem.b_scales == "group" and problem.transpose_b and problem.k % group == 0
        return math.gcd(config.block_k, problem.k) // group if in_runs else 0

    def _factors(self, x: jax.Array, plan: Plan) -> Descriptor:
        """Scales or zero points. A stage's buffer must be a multiple of 128 bytes, so a short one takes a spare row."""
        x = jnp.broadcast_to(x, (*self.operands.weights[0].shape[:-2], *x.shape[-2:]))
        rows = max(plan.block_k // plan.group, 128 // (plan.block_n * x.itemsize))
        return _unswizzled(x, x.shape[-2:], (rows, plan.block_n))

    def _weights(self, x: jax.Array, plan: Plan) -> Descriptor:
        height, width = (plan.block_n, plan.block_k)[:: 1 if plan.transpose_b else -1]
        if self.problem.quantised:
            x, width = in_whole_bytes(x)[0].view(jnp.uint8), plan.format.nbytes(width)
        return descriptor(x, x.shape[-2:], (height, width))

    def _norm_weight(self, plan: Plan) -> Descriptor | None:
        weight = self.operands.norm_weight
        return None if weight is None else _unswizzled(weight, (1, self.problem.k), (1, plan.block_k))


def _unswizzled(x: jax.Array, shape: tuple[int, ...], block: tuple[int, int]) -> Descriptor:
    return Descriptor(x, shape, (shape[1], 1), block, gl.NVMMASharedLayout(0, 8 * x.itemsize, rank=2))
