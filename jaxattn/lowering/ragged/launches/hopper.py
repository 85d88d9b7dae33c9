"""The sm90 ragged kernel's launch."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn import formats
from jaxattn.configs.gemm.hopper import HopperGemm
from jaxattn.kernels.gemm.hopper.ragged import ragged_sm90
from jaxattn.kernels.gemm.hopper.ragged_loader import Operands, Picked
from jaxattn.kernels.gemm.hopper.records import RAGGED_ROWS, ROWS, Plan
from jaxattn.lowering.gemm.launches import hopper as dense
from jaxattn.lowering.gemm.launches.product import Epilogue
from jaxattn.lowering.gemm.operands import values
from jaxattn.lowering.ragged.launches.product import RaggedProduct
from jaxattn.lowering.runtime.launch import launch
from jaxattn.lowering.runtime.records import Descriptor, Output


class Product(RaggedProduct, dense.Product):
    def multiply(self, config: HopperGemm, epilogue: Epilogue, out: tuple[Output, ...]) -> list[jax.Array]:
        ragged, arguments = self.ragged, self._ragged_arguments(config, self.arguments(config, epilogue, out))
        a, b = arguments.pop("a"), arguments.pop("b")
        plan = arguments["plan"]
        if plan.widths == (256,) and 0 < self.problem.n % 256 <= 128 and not self.problem.quantised:
            plan = plan._replace(ends_in_half=True)
            b = (replace(b[0], block=(128, plan.block_k)[:: 1 if plan.transpose_b else -1]),) * 2
        if plan.ends_in_half or plan.block_m > 2 * ROWS.value:
            arguments["plan"] = plan._replace(half=_halved(plan)._replace(half=_halved(_halved(plan))))
        if self.problem.transpose_a:
            a, b = _ragged(a), tuple(map(_ragged, b))
        else:
            a, b = replace(a, shape=ragged.a.shape), tuple(stacked(part, self.problem.groups) for part in b)
            arguments["out"] = tuple(
                _ragged(replace(x, base=target)) if isinstance(x, Descriptor) else target
                for x, target in zip(arguments["out"], self._targets(out), strict=True)
            )
        results = launch(
            ragged_sm90,
            min(arguments["grid"].total, self.arch.units),
            self.arch,
            {"num_warps": 4},
            operands=Operands(a, b, _picked(ragged.a, ragged.a_rows), _picked(ragged.b, ragged.b_rows)),
            counter=Output((1,), jnp.int32, zeroed=True),
            CLEAR=self.options.clear and not self.problem.transpose_a,
            **arguments,
        )
        return results[1:] if ragged.into else results[:-1]  # Without the counter

    def _scales(self, x: Any, k_first: bool) -> Any:
        """The main loop knows nothing of picked rows, so their scales are gathered beforehand."""
        if x is self.operands.a and self.ragged.a_rows is not None and hasattr(x, "scales"):
            x = x.tree_unflatten(x.block, [x.values, jnp.take(x.scales, self.ragged.a_rows, 1, mode="clip")])
        return super()._scales(x, k_first)


def _halved(plan: Plan) -> Plan:
    return plan._replace(block_n=plan.block_n // 2, widths=(plan.block_n // 2,))


def _picked(x: Any, rows: jax.Array | None) -> Picked | None:
    return None if rows is None else Picked(values(x), rows, formats.of(x.dtype).nbytes(x.shape[-1]) // 16)


def _with_axes(matrix: Descriptor, shape: tuple[int, ...], strides: tuple[int, ...]) -> Descriptor:
    block = (1,) * (len(shape) - 2) + matrix.block[-2:]
    return Descriptor(matrix.base, shape, strides, block, replace(matrix.layout, rank=len(shape)))


def stacked(matrix: Descriptor, count: int) -> Descriptor:
    return _with_axes(matrix, (count, *matrix.shape), (math.prod(matrix.shape), *matrix.strides))


def _ragged(matrices: Descriptor) -> Descriptor:
    """As `coordinates` enters it. `matrices` is one matrix, or the halves of one."""
    (slabs, _, width), row, height = (1, *matrices.shape)[-3:], matrices.strides[-2], RAGGED_ROWS.value
    return _with_axes(
        matrices, (height + 1, height + 1, slabs, height, width), (2**64 // height - row, row, width, row, 1)
    )
