"""The launches of the GEMM kernels."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import triton.language as tl

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.gemm import GemmConfig
from jaxattn.configs.gemm.hopper import HopperGemm
from jaxattn.configs.gemm.portable import PortableGemm
from jaxattn.configs.gemm.problem import SCALE_BLOCK, GemmProblem
from jaxattn.configs.tiles import cdiv, power_of_two
from jaxattn.kernels.batch import Batched
from jaxattn.kernels.gemm import epilogue, hopper, portable
from jaxattn.kernels.gemm.tiles import Grid, Scales
from jaxattn.kernels.hopper import shared_layout
from jaxattn.lowering.gemm.plain import Operands, Options, plain_dtype
from jaxattn.lowering.quantize.operands import E4M3_FNUZ, Quantized
from jaxattn.lowering.runtime.batch import example_table
from jaxattn.lowering.runtime.launch import launch
from jaxattn.lowering.runtime.records import TRITON_TYPES, Descriptor, Output, Stride, compiler_options

_BAND_ROWS = 2048
"""With about as many columns, a wave of the largest tiles."""


@dataclass(frozen=True)
class Product:
    """One call's operands, as the kernels take them."""

    operands: Operands
    options: Options
    batch: tuple[int, ...]
    problem: GemmProblem
    arch: Architecture

    def run(self, config: GemmConfig) -> jax.Array:
        """Gives `[examples, m, columns of the result]`."""
        problem, activation = self.problem, self.options.activation
        bias = None if self.operands.bias is None else self._batched(self.operands.bias)
        kernel: Any = self._portable if config.portable else self._hopper
        out = Output((problem.examples, problem.m, problem.n // (1 + problem.gated)), self.options.out_dtype)
        if config.splits == 1:
            return kernel(config, bias, activation, out)
        partials = Output((problem.examples * config.splits, problem.m, problem.n), jnp.float32)
        elements = 4 * 4 * self.arch.wave_size  # 16 bytes for each thread of four warps
        columns = min(power_of_two(out.shape[2]), elements)
        rows = elements // columns
        return launch(
            epilogue.gemm_sum_splits,
            problem.examples * cdiv(problem.m, rows) * cdiv(out.shape[2], columns),
            *(self.arch, {"num_warps": 4}),
            partials=kernel(config, None, None, partials),
            bias=bias,
            m=problem.m,
            n=Stride(out.shape[2]),
            out=out,
            SPLITS=config.splits,
            ACTIVATION=activation,
            ROWS=rows,
            COLUMNS=columns,
        )[0]

    def _portable(self, config: PortableGemm, bias: Batched | None, activation: str | None, out: Output) -> jax.Array:
        problem, arch, (a, b, _) = self.problem, self.arch, self.operands
        block_n = config.block_n // 2 if activation == "swiglu" else config.block_n
        dtype = a.dtype if problem.native_fp8(arch) else plain_dtype(a, b)
        options = compiler_options(arch, config.warps, config.stages, config.waves_per_eu, config.buffer_loads)
        grid = self._grid(config, block_n, out)
        plan = portable.Plan(
            *(config.block_m, block_n, config.block_k, config.slices),
            whole_steps=problem.k % config.step == 0,
            transpose_a=problem.transpose_a,
            transpose_b=problem.transpose_b,
            a_fnuz=a.dtype == E4M3_FNUZ,
            b_fnuz=b.dtype == E4M3_FNUZ,
            dtype=tl.str_to_ty(TRITON_TYPES[dtype], None),
            precision="bf16x3" if dtype == jnp.float32 and not problem.exact else "ieee",
            activation=activation,
            chiplets=config.chiplets,
        )
        a_scales, b_scales = self._both_scales()
        return launch(
            *(portable.gemm, grid.total, arch, options),
            a=self._batched(self._values(a)),
            b=self._batched(self._values(b)),
            a_scales=a_scales,
            b_scales=b_scales,
            bias=bias,
            grid=grid._replace(m=Stride(grid.m)) if problem.transpose_a else grid,
            out=out,
            plan=plan,
        )[0]

    def _hopper(self, config: HopperGemm, bias: Batched | None, activation: str | None, out: Output) -> jax.Array:
        problem, (a, b, _) = self.problem, self.operands
        widths = config.widths(problem, activation == "swiglu")
        grid, depth = self._grid(config, sum(widths), out), config.block_k
        parts = widths * (problem.n // grid.n)
        plan = hopper.Plan(
            *(config.block_m, sum(widths), depth, widths, config.stages, problem.transpose_a, problem.transpose_b),
            column_scales=problem.b_scales == "column",
            together=1 if config.block_n == 256 else len(parts),
            activation=activation,
            staged=config.staged,
        )

        def matrix(x: Any, outer: int, size: int, k_first: bool) -> Descriptor:
            order = -1 if k_first else 1
            return _descriptor(self._values(x), (size, problem.k)[::order], (outer, depth)[::order])

        rows = min(config.block_m, hopper.ROWS.value)
        chunk = min(widths[-1], 128 // jnp.dtype(out.dtype).itemsize)
        # The fewest programs that need no more waves: they finish together, and contend less.
        programs = cdiv(grid.total, cdiv(grid.total, self.arch.units))
        return launch(
            *(hopper.gemm_sm90, programs, self.arch, {"num_warps": 4}),
            a=matrix(a, rows, problem.m, problem.transpose_a),
            b=tuple(matrix(b, width, problem.n, not problem.transpose_b) for width in parts),
            extras=hopper.Extras(*self._both_scales(), bias),
            grid=grid,
            out=_descriptor(out, out.shape, (1, rows, chunk)) if config.staged else out,
            plan=plan,
        )[0]

    def _grid(self, config: GemmConfig, block_n: int, out: Output) -> Grid:
        slabs, m, n = out.shape
        row_tiles, column_tiles = cdiv(m, config.block_m), cdiv(n, block_n)
        return Grid(
            *(m, Stride(n), Stride(self.problem.k), row_tiles, column_tiles),
            band=min(_BAND_ROWS // config.block_m, row_tiles),
            steps=cdiv(self.problem.k, config.step),
            splits=config.splits,
            total=slabs * row_tiles * column_tiles,
        )

    def _values(self, x: Any) -> jax.Array:
        if not isinstance(x, Quantized):
            return x
        # Triton refuses or emulates a flavour that the chip lacks.
        return x.values if x.dtype.name == self.arch.fp8 else jax.lax.bitcast_convert_type(x.values, jnp.uint8)

    def _batched(self, x: jax.Array) -> Batched:
        own = math.prod(x.shape[: len(self.batch)])
        if own == 1 or self.problem.examples == 1:
            return Batched(x, Stride(0), None)
        return Batched(x, Stride(x.size // own), example_table(x.shape, self.batch))

    def _both_scales(self) -> tuple[Scales | None, Scales | None]:
        a, b, _ = self.operands
        return self._scales(a, self.problem.transpose_a), self._scales(b, not self.problem.transpose_b)

    def _scales(self, x: Any, k_first: bool) -> Scales | None:
        if not isinstance(x, Quantized):
            return None
        scales, block = x.scales.astype(jnp.float32), x.block[k_first]
        if x is self.operands.a and self.problem.m > x.shape[-2] and not k_first:
            # The examples' rows have been laid end to end, across the edges of their blocks.
            scales = scales[..., jnp.arange(x.shape[-2]) // (block or x.shape[-2]), :] if block != 1 else scales
            scales = jnp.broadcast_to(scales, (*self.batch, *scales.shape[-2:]))
            scales, block = scales.reshape(*[1] * len(self.batch), self.problem.m, -1), 1
        height, width = scales.shape[-2:]
        strides = (width if height > 1 else 0, 1 if width > 1 else 0)[:: -1 if k_first else 1]
        return Scales(self._batched(scales), (block or SCALE_BLOCK).bit_length() - 1, *strides)


def _descriptor(x: Any, shape: tuple[int, ...], block: tuple[int, ...]) -> Descriptor:
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    layout = shared_layout(block[-1], len(shape), 8 * jnp.dtype(x.dtype).itemsize)
    return Descriptor(x, shape, strides, block, layout)
