"""What both families' launches share: the epilogue, the grid, the operands' places, and the sum over splits of K."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.gemm import GemmConfig
from jaxattn.configs.gemm.problem import GemmProblem
from jaxattn.configs.tiles import cdiv, power_of_two
from jaxattn.formats import SCALE_BLOCK
from jaxattn.kernels.batch import Batched
from jaxattn.kernels.gemm.epilogue import ActivationInputs, activated, biased
from jaxattn.kernels.gemm.scales import Scales
from jaxattn.kernels.gemm.scheduler import Grid
from jaxattn.kernels.gemm.splits import gemm_sum_splits
from jaxattn.lowering.functions.elementwise import ROUTINES
from jaxattn.lowering.functions.records import Function
from jaxattn.lowering.functions.tracing import loadable
from jaxattn.lowering.gemm.epilogues import adding_residual
from jaxattn.lowering.gemm.operands import NARROWED, GemmOperands, GemmOptions, unpaired
from jaxattn.lowering.quantize.operands import Quantized
from jaxattn.lowering.runtime.batch import example_table
from jaxattn.lowering.runtime.launch import launch
from jaxattn.lowering.runtime.records import Output, Stride

_BAND_ROWS = 2048
"""With about as many columns, a wave of the largest tiles."""
_ZERO_POINTS = {"uint4": jnp.uint8, "int8": jnp.int32}
"""What those that a kernel cannot read as they are become."""


class Epilogue(NamedTuple):
    """One of `kernels.gemm.epilogue`'s functions, and its arguments."""

    run: Any
    inputs: Any
    function: Function | None = None
    halves: int = 1
    """How many sums it takes."""
    sources: tuple[jax.Array, ...] = ()

    @property
    def arguments(self) -> dict[str, Any]:
        """`run` stands alone, because inside a record its source would not reach Triton's cache key."""
        return {"EPILOGUE": self.run, "inputs": self.inputs, "FUNCTION": self.function}

    def piece(self, columns: int) -> int:
        """How many of a tile's `columns` to finish and store at a time.

        Compilers interleave all the elements between two stores, so a long function on a whole tile spills.
        """
        if self.function is None:
            return columns
        length = sum(20 if step.op in ROUTINES else 1 for step in self.function.steps)
        return min(columns, 64) if length > 24 or len(self.function.outputs) > 1 or self.sources else columns


@dataclass(frozen=True)
class BaseProduct(ABC):
    """One call's operands, as the kernels take them. Each family's module has a `Product` that adds its launch."""

    operands: GemmOperands
    options: GemmOptions
    batch: tuple[int, ...]
    problem: GemmProblem
    arch: Architecture
    sums_its_splits: ClassVar[bool] = False

    @abstractmethod
    def multiply(self, config: Any, epilogue: Epilogue, out: tuple[Output, ...]) -> list[jax.Array]:
        """`out` has a matrix for each example and split."""

    def epilogue(self) -> Epilogue:
        operands, activation = self.operands, self.options.activation
        function, sources, bias = activation.function if activation else None, operands.sources, None
        if operands.bias is not None:
            batch = jnp.broadcast_shapes(*(x.shape for x in unpaired(operands.bias)))
            bias = self._batched(jnp.concatenate([jnp.broadcast_to(x, batch) for x in unpaired(operands.bias)], -1))
        if operands.residual is not None:
            function, sources = adding_residual(function or Function.identity(1)), (*sources, operands.residual)
        if function is None:
            return Epilogue(biased, bias)
        inputs = ActivationInputs(bias, tuple(self._batched(loadable(x)) for x in operands.arrays))
        sources = tuple(jnp.broadcast_to(x, (*self.batch, *x.shape[-2:])) for x in sources)
        return Epilogue(activated, inputs, function, self.problem.halves, sources)

    def run(self, config: GemmConfig) -> list[Any]:
        """Each result, as `[examples, m, columns]`."""
        problem, n = self.problem, self.problem.n // self.problem.halves
        kinds = zip(self.options.widths(problem.n), self.options.dtypes, strict=True)
        out = tuple(Output((problem.examples, problem.m, width), dtype) for width, dtype in kinds)
        epilogue = self.epilogue()
        if count := self.options.narrowed:
            likes = [NARROWED.abstract(x.shape) for x in out[:count]]
            scales = [Output(x.scales.shape, x.scales.dtype) for x in likes]
            narrow = [Output(x.shape, x.dtype) for x in likes]
            arrays = self.multiply(config, epilogue, (*narrow, *out[count:], *scales))
            pairs = zip(arrays, arrays[len(out) :], strict=False)
            return [*(Quantized(*pair, NARROWED.block) for pair in pairs), *arrays[count : len(out)]]
        if config.splits == 1 or self.sums_its_splits:
            return self.multiply(config, epilogue, out)
        partials = Output((problem.examples * config.splits, problem.m, problem.n), jnp.float32)
        elements = 4 * 4 * self.arch.wave_size  # 16 bytes for each thread of four warps
        columns = min(power_of_two(n), elements)
        rows = elements // columns
        return launch(
            gemm_sum_splits,
            problem.examples * cdiv(problem.m, rows) * cdiv(n, columns),
            self.arch,
            {"num_warps": 4},
            partials=self.multiply(config, Epilogue(biased, None, halves=len(self.operands.weights)), (partials,))[0],
            sources=epilogue.sources,
            m=problem.m,
            n=Stride(n),
            out=out,
            SPLITS=config.splits,
            HALVES=problem.halves,
            ROWS=rows,
            COLUMNS=columns,
            **epilogue.arguments,
        )

    def _grid(self, config: GemmConfig, block_n: int, halves: int) -> Grid:
        slabs, m, n = self.problem.examples * config.splits, self.problem.m, self.problem.n // halves
        row_tiles, column_tiles = cdiv(m, config.block_m), cdiv(n, block_n)
        return Grid(
            m,
            Stride(n),
            Stride(self.problem.k),
            row_tiles,
            column_tiles,
            band=min(_BAND_ROWS // config.block_m, row_tiles),
            steps=cdiv(self.problem.k, config.step),
            splits=config.splits,
            total=slabs * row_tiles * column_tiles,
        )

    def _batched(self, x: jax.Array) -> Batched:
        own = math.prod(x.shape[: len(self.batch)])
        if own == 1 or self.problem.examples == 1:
            return Batched(x, Stride(0), None)
        return Batched(x, Stride(x.size // own), example_table(x.shape, self.batch))

    def _both_scales(self) -> tuple[Scales | None, tuple[Scales | None, ...]]:
        """Of `a`, and of each matrix of weights."""
        weights = tuple(self._scales(b, not self.problem.transpose_b) for b in self.operands.weights)
        return self._scales(self.operands.a, self.problem.transpose_a), weights

    def _scales(self, x: Any, k_first: bool) -> Scales | None:
        if not isinstance(x, Quantized):
            return None
        # Next to FP8 inputs the sm90 kernel may read them, and it takes only fp32.
        both_fp8 = isinstance(self.operands.a, Quantized) and x.dtype != jnp.float4_e2m1fn
        scales = x.scales.astype(jnp.float32) if both_fp8 else x.scales
        block, group, zero_points = x.block[k_first], x.block[not k_first], None
        if x.zero_points is not None:
            zero_points = self._batched(
                x.zero_points.astype(_ZERO_POINTS.get(x.zero_points.dtype.name, x.zero_points.dtype))
            )
        if x is self.operands.a and self.problem.m > x.shape[-2] and not k_first:
            # The examples' rows have been laid end to end, across the edges of their blocks.
            scales = scales[..., jnp.arange(x.shape[-2]) // (block or x.shape[-2]), :] if block != 1 else scales
            scales = jnp.broadcast_to(scales, (*self.batch, *scales.shape[-2:]))
            scales, block = scales.reshape(*[1] * len(self.batch), self.problem.m, -1), 1
        height, width = scales.shape[-2:]
        strides = (width if height > 1 else 0, 1 if width > 1 else 0)[:: -1 if k_first else 1]
        shift, depth_shift = ((size or SCALE_BLOCK).bit_length() - 1 for size in (block, group))
        return Scales(self._batched(scales), shift, strides[0], strides[1], depth_shift, zero_points)
