"""The portable GEMM kernel's launch."""

from typing import Any

import jax
import jax.numpy as jnp
import triton.language as tl

from jaxattn import formats
from jaxattn.configs.gemm.portable import PortableGemm
from jaxattn.kernels.gemm.portable.kernel import Plan, gemm
from jaxattn.kernels.gemm.portable.loader import Matrix
from jaxattn.lowering.gemm.launches.product import BaseProduct, Epilogue
from jaxattn.lowering.gemm.operands import plain_dtype, values
from jaxattn.lowering.quantize.operands import in_whole_bytes
from jaxattn.lowering.runtime.launch import launch
from jaxattn.lowering.runtime.records import TRITON_TYPES, NibbleStride, Output, Stride, compiler_options


class Product(BaseProduct):
    def multiply(self, config: PortableGemm, epilogue: Epilogue, out: tuple[Output, ...]) -> list[jax.Array]:
        arguments = self.arguments(config, epilogue, out)
        return launch(gemm, arguments["grid"].total, self.arch, self.compiler_options(config), **arguments)

    def compiler_options(self, config: PortableGemm) -> dict[str, int]:
        return compiler_options(self.arch, config.warps, config.stages, config.waves_per_eu, config.buffer_loads)

    def arguments(self, config: PortableGemm, epilogue: Epilogue, out: tuple[Any, ...]) -> dict[str, Any]:
        problem, arch, a, weights = self.problem, self.arch, self.operands.a, self.operands.weights
        b, halves = weights[0], epilogue.halves
        grid = self._grid(config, config.block_n // halves, halves)
        sides = 1 if problem.transpose_b else halves // len(weights)
        stored, b_formats = zip(*(in_whole_bytes(values(x), halves=sides) for x in weights), strict=True)
        if b_formats[0].bits == 4:
            grid = grid._replace(n=NibbleStride(grid.n), k=NibbleStride(grid.k))
        groups = max(config.block_k // problem.b_group, 1) if problem.quantised else 1
        mxfp4 = groups > 1 and (b_formats[0], formats.of(b.scales.dtype), problem.b_group) == formats.MXFP4
        # Beside bfloat16, Triton fails on weights that are packed across K.
        suits = problem.dtype == arch.fp8 or (problem.dtype == "bfloat16" and problem.transpose_b)
        microscaled = mxfp4 and arch.microscaling and suits
        dtype = a.dtype if microscaled or problem.native_fp8(arch) else plain_dtype(a, b)
        plan = Plan(
            block_m=config.block_m,
            block_n=config.block_n // halves,
            block_k=config.block_k,
            slices=config.slices,
            halves=halves,
            piece=epilogue.piece(min(config.block_n // halves, 32 if len(epilogue.sources) > 1 else 256)),
            whole_steps=problem.k % config.step == 0,
            transpose_a=problem.transpose_a,
            transpose_b=problem.transpose_b,
            a_format=formats.of(a.dtype),
            b_format=b_formats[0],
            dtype=tl.str_to_ty(TRITON_TYPES[dtype], None),
            precision="bf16x3" if dtype == jnp.float32 and not problem.exact else "ieee",
            chiplets=config.chiplets,
            groups=groups,
            microscaled=microscaled,
            pinned=arch.radeon and not problem.native_fp8(arch),
        )
        a_scales, b_scales = self._both_scales()
        return dict(
            a=Matrix(self._batched(values(a)), a_scales),
            b=tuple(Matrix(self._batched(x), scales) for x, scales in zip(stored, b_scales, strict=True)),
            sources=epilogue.sources,
            grid=grid._replace(m=Stride(grid.m)) if problem.transpose_a else grid,
            out=out,
            plan=plan,
            **epilogue.arguments,
        )
