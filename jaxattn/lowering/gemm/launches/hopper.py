"""The sm90 GEMM kernel's launch."""

import itertools
import math
from typing import Any

import jax

from jaxattn import formats
from jaxattn.configs.gemm.hopper import HopperGemm
from jaxattn.configs.tiles import cdiv
from jaxattn.kernels.gemm.hopper.kernel import gemm_sm90
from jaxattn.kernels.gemm.hopper.records import ROWS, BothScales, Plan
from jaxattn.kernels.hopper import shared_layout
from jaxattn.lowering.gemm.launches.product import BaseProduct, Epilogue
from jaxattn.lowering.gemm.operands import values
from jaxattn.lowering.runtime.launch import launch
from jaxattn.lowering.runtime.records import Descriptor, Output


class Product(BaseProduct):
    def multiply(self, config: HopperGemm, epilogue: Epilogue, out: tuple[Output, ...]) -> list[jax.Array]:
        problem, (a, b), first = self.problem, self.operands[:2], out[0]
        halves = problem.n // first.shape[2]
        widths = config.widths(problem, halves)
        grid, rows = self._grid(config, sum(widths), first), min(config.block_m, ROWS.value)
        # There is shared memory for one staging buffer, which has one dtype.
        staged = list(itertools.takewhile(lambda x: config.staged and x.dtype == first.dtype, out))
        chunk = (1, rows, min(widths[-1], 128 // formats.of(first.dtype).nbytes(1)))
        plan = Plan(
            block_m=config.block_m,
            block_n=sum(widths),
            block_k=config.block_k,
            widths=widths,
            halves=halves,
            stages=config.stages,
            transpose_a=problem.transpose_a,
            transpose_b=problem.transpose_b,
            column_scales=problem.b_scales == "column",
            together=1 if config.block_n == 256 else halves * len(widths),
            piece=epilogue.piece(widths[0]),
            staged=len(staged),
        )

        def matrix(x: Any, lines: int, size: int, k_first: bool) -> Descriptor:
            order = -1 if k_first else 1
            return _descriptor(values(x), (size, problem.k)[::order], (lines, config.block_k)[::order])

        return launch(
            gemm_sm90,
            # The fewest programs that need no more waves: they finish together, and contend less.
            cdiv(grid.total, cdiv(grid.total, self.arch.units)),
            self.arch,
            {"num_warps": 4},
            a=matrix(a, rows, problem.m, problem.transpose_a),
            b=tuple(matrix(b, width, problem.n, not problem.transpose_b) for width in widths * halves),
            scales=BothScales(*self._both_scales()),
            grid=grid,
            out=(*(_descriptor(x, x.shape, chunk) for x in staged), *out[len(staged) :]),
            plan=plan,
            **epilogue.arguments,
        )


def _descriptor(x: Any, shape: tuple[int, ...], block: tuple[int, ...]) -> Descriptor:
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return Descriptor(x, shape, strides, block, shared_layout(block[-1], len(shape), formats.of(x.dtype).bits))
