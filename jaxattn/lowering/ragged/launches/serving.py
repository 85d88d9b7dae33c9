"""The ragged launches of the sm90 kernel for few rows or quantised weights."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxattn.configs.gemm.serving import HopperServingGemm
from jaxattn.kernels.gemm.serving.ragged import chosen_serving_sm90, ragged_serving_sm90
from jaxattn.kernels.gemm.serving.records import Operands
from jaxattn.lowering.gemm.launches import serving as dense
from jaxattn.lowering.gemm.launches.product import Epilogue
from jaxattn.lowering.ragged.launches.hopper import stacked
from jaxattn.lowering.ragged.launches.product import RaggedProduct
from jaxattn.lowering.runtime.launch import launch
from jaxattn.lowering.runtime.records import Output


class Product(RaggedProduct, dense.Product):
    def multiply(self, config: HopperServingGemm, epilogue: Epilogue, out: tuple[Output, ...]) -> list[jax.Array]:
        problem, ragged = self.problem, self.ragged
        out = self._targets(tuple(replace(x, zeroed=self.options.clear) for x in out))
        arguments = self.arguments(config, epilogue, out)
        del arguments["sources"], arguments["eps"]
        (a, b, _, *factors), grid = arguments.pop("operands"), arguments["grid"]
        if problem.slots:
            kernel, arguments = chosen_serving_sm90, arguments | self._chosen()
            a = stacked(a, problem.groups) if len(ragged.a) > 1 else a
        else:
            kernel, arguments = ragged_serving_sm90, self._ragged_arguments(config, arguments)
            arguments["grid"] = grid._replace(m=0)
            if ragged.a_rows is not None:  # This kernel has no warps to spare for a gather.
                a = replace(a, base=jnp.take(ragged.a, ragged.a_rows, 0, mode="clip"))
        b, *factors = (tuple(stacked(half, problem.groups) for half in each) for each in (b, *factors))
        operands = Operands(a, b, None, *factors)
        return launch(
            kernel, grid.total * config.splits, self.arch, self.compiler_options(config), operands=operands, **arguments
        )
