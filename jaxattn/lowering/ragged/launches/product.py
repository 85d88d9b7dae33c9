"""What both families' ragged launches add to a dense product's: the table of groups, and the place of each's arrays."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.gemm import GemmConfig
from jaxattn.configs.ragged import RaggedProblem
from jaxattn.configs.tiles import cdiv, power_of_two, warp_counts
from jaxattn.kernels.batch import Batched
from jaxattn.kernels.gemm.groups import ENTRY, Chosen, list_groups, list_row_tiles
from jaxattn.kernels.gemm.ragged_epilogues import WeightedInputs, weighted
from jaxattn.kernels.gemm.scheduler import Grid
from jaxattn.lowering.gemm.launches.product import BaseProduct
from jaxattn.lowering.ragged.operands import RaggedOperands, RaggedOptions
from jaxattn.lowering.runtime.launch import launch
from jaxattn.lowering.runtime.records import Output, Stride, Updated

_BAND_ROWS = 3072
"""A group with more is cut into even bands, each of which reads its weights again."""


@dataclass(frozen=True)
class RaggedProduct(BaseProduct):
    """To the dense product the groups are examples, which share all but their weights and biases."""

    options: RaggedOptions
    problem: RaggedProblem
    ragged: RaggedOperands

    @classmethod
    def of(cls, operands: RaggedOperands, options: RaggedOptions, problem: RaggedProblem, arch: Architecture) -> Any:
        def shared(arrays: Any) -> Any:
            return jax.tree.map(lambda x: x[None], arrays)

        b = shared(operands.b) if options.transpose_a else operands.b
        a = operands.a if problem.slots else shared(operands.a)
        dense = operands.dense._replace(a=a, b=b, arrays=shared(operands.arrays))
        return cls(dense, options, (1,), problem, arch, operands)

    def run(self, config: GemmConfig) -> list[jax.Array]:
        problem, options = self.problem, self.options
        slabs = problem.groups if problem.transpose_a or problem.slots else 1
        dtypes = options.dtypes if self.ragged.weights is None else [options.out_dtype] * len(options.dtypes)
        kinds = zip(options.widths(problem.n), dtypes, strict=True)
        out = tuple(Output((slabs, problem.m, width), dtype) for width, dtype in kinds)
        results = self.multiply(config, self.epilogue(), out)
        if self.ragged.weights is not None:
            return [*(x[0] for x in results[1:]), results[0].sum(0)]
        return results if problem.transpose_a or problem.slots else [x.reshape(x.shape[-2:]) for x in results]

    def _ragged_arguments(self, config: GemmConfig, dense: dict[str, Any]) -> dict[str, Any]:
        """`dense` are the arguments that the family's dense kernel would take."""
        arguments = dense | {"table": self._table(config)}
        if (weights := self.ragged.weights) is not None:
            m, n, piece = self.problem.m, self.problem.n, min(dense["plan"].piece, dense["plan"].block_n)
            dots = Output((cdiv(n, piece), m), jnp.float32)
            inputs = WeightedInputs(dense["inputs"], weights, m, n % piece > 0 or None, dots)
            arguments |= {"EPILOGUE": weighted, "inputs": inputs}
        return arguments

    def _chosen(self) -> dict[str, Any]:
        slots = self.problem.slots
        return {"chosen": Chosen(self.ragged.chosen, slots, self.problem.groups), "SLOTS": max(power_of_two(slots), 32)}

    def _targets(self, out: tuple[Output, ...]) -> tuple[Any, ...]:
        return tuple(map(Updated, self.ragged.into)) or out

    def _table(self, config: GemmConfig) -> jax.Array:
        problem, kernel = self.problem, list_groups
        entries, more = problem.groups, {"m": problem.k}
        if not problem.transpose_a:
            kernel, entries = list_row_tiles, problem.row_tiles(config.block_m)
            more = {"m": problem.m, "band": _BAND_ROWS // config.block_m, "BLOCK_M": config.block_m}
        table, options = Output((1 + entries, ENTRY.value), jnp.int32), {"num_warps": warp_counts(self.arch)[0]}
        return launch(kernel, problem.groups, self.arch, options, sizes=self.ragged.sizes, table=table, **more)[0]

    def _grid(self, config: GemmConfig, block_n: int, halves: int) -> Grid:
        """Its `total` is the most tiles that there can be."""
        grid, problem = super()._grid(replace(config, splits=1), block_n, halves), self.problem
        if problem.slots:
            return grid._replace(total=problem.chosen * grid.total)
        if problem.transpose_a:
            return grid._replace(k=int(grid.k), total=problem.groups * grid.total)
        return grid._replace(total=problem.row_tiles(config.block_m) * grid.column_tiles)

    def _batched(self, x: jax.Array) -> Batched:
        return Batched(x, Stride(x.size // len(x) if len(x) > 1 else 0), None)

    def _scales(self, x: Any, k_first: bool) -> Any:
        # The dense product would take a matrix that is shorter than M, as a gathered one is, for a batch.
        return super()._scales(jax.tree.map(lambda leaf: leaf, x), k_first)
