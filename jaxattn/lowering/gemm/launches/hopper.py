"""The sm90 GEMM kernel's launch."""

import itertools
import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn import formats
from jaxattn.configs.gemm.hopper import HopperGemm
from jaxattn.configs.tiles import cdiv
from jaxattn.kernels.gemm.hopper.kernel import gemm_sm90
from jaxattn.kernels.gemm.hopper.records import PIECE, ROWS, BothScales, Plan, Sources
from jaxattn.kernels.hopper import shared_layout
from jaxattn.lowering.gemm.launches.product import BaseProduct, Epilogue
from jaxattn.lowering.gemm.operands import values
from jaxattn.lowering.runtime.launch import launch
from jaxattn.lowering.runtime.records import Descriptor, Output


class Product(BaseProduct):
    def multiply(self, config: HopperGemm, epilogue: Epilogue, out: tuple[Output, ...]) -> list[jax.Array]:
        arguments = self.arguments(config, epilogue, out)
        # The fewest programs that need no more waves: they finish together, and contend less.
        programs = cdiv(arguments["grid"].total, cdiv(arguments["grid"].total, self.arch.units))
        return launch(gemm_sm90, programs, self.arch, {"num_warps": 4}, **arguments)

    def arguments(self, config: HopperGemm, epilogue: Epilogue, out: tuple[Output, ...]) -> dict[str, Any]:
        problem, weights, first, halves = self.problem, self.operands.weights, out[0], epilogue.halves
        widths = config.widths(problem, halves)
        grid, rows = self._grid(config, sum(widths), halves), min(config.block_m, ROWS.value)
        narrowed = self.options.narrowed
        # There is shared memory for one staging buffer, for one dtype beside FP8. Halves take the place of slabs.
        can_stage = config.staged and (first.shape[2] == grid.n or first.shape[0] == 1)
        kinds = (first.dtype, jnp.bfloat16) if narrowed else (first.dtype,)
        staged = list(itertools.takewhile(lambda x: can_stage and x.dtype in kinds, out))
        chunks = [(1, rows, min(widths[-1], 128 // formats.of(x.dtype).nbytes(1))) for x in staged]
        feed_stages, sources = config.feed_stages(problem), epilogue.sources
        fed = 0 < len(sources) <= feed_stages and all(x.dtype == sources[0].dtype and x.itemsize == 2 for x in sources)
        plan = Plan(
            block_m=config.block_m,
            block_n=sum(widths),
            block_k=config.block_k,
            widths=widths,
            halves=halves,
            apart=len(weights) == 2,
            stages=config.stages,
            side_by_side=halves == 2 and widths in ((64,), (128,)) and config.block_k == 64,
            transpose_a=problem.transpose_a,
            transpose_b=problem.transpose_b,
            column_scales=problem.b_scales == "column",
            together=1 if config.block_n == 256 else halves * len(widths),
            piece=PIECE.value if fed or narrowed else epilogue.piece(widths[0]),
            staged=len(staged),
            prefetch=fed,
            narrowed=narrowed,
            overlapping=type(self) is Product,
        )

        def matrix(x: Any, lines: int, size: int, k_first: bool) -> Descriptor:
            order = -1 if k_first else 1
            return descriptor(values(x), (size, problem.k)[::order], (lines, config.block_k)[::order])

        return dict(
            a=matrix(self.operands.a, rows, problem.m, problem.transpose_a),
            b=tuple(
                matrix(weights[half % len(weights)], width, problem.n // len(weights), not problem.transpose_b)
                for half in range(halves)
                for width in widths
            ),
            scales=BothScales(*self._both_scales()),
            sources=Sources(
                sources, tuple(descriptor(x, (grid.m, int(grid.n)), (rows, PIECE.value)) for x in sources if fed)
            ),
            grid=grid,
            out=(
                *(_destination(x, int(grid.n), chunk) for x, chunk in zip(staged, chunks, strict=True)),
                *out[len(staged) :],
            ),
            plan=plan,
            **epilogue.arguments,
        )


def _destination(out: Output, n: int, chunk: tuple[int, ...]) -> Descriptor:
    """A joined output is seen as a slab for each half, so that a tile that overhangs the first leaves the second be."""
    (_, m, width), whole = out.shape, descriptor(out, out.shape, chunk)
    return whole if width == n else replace(whole, shape=(2, m, n), strides=(n, width, 1))


def descriptor(x: Any, shape: tuple[int, ...], block: tuple[int, ...]) -> Descriptor:
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return Descriptor(x, shape, strides, block, shared_layout(block[-1], len(shape), formats.of(x.dtype).bits))
