"""The portable ragged kernels' launch."""

import jax

from jaxattn.configs.gemm.portable import PortableGemm
from jaxattn.kernels.gemm.portable.ragged import Picks, chosen_groups, ragged_depth, ragged_rows
from jaxattn.lowering.gemm.launches import portable as dense
from jaxattn.lowering.gemm.launches.product import Epilogue
from jaxattn.lowering.ragged.launches.product import RaggedProduct
from jaxattn.lowering.runtime.launch import launch
from jaxattn.lowering.runtime.records import Output


class Product(RaggedProduct, dense.Product):
    def multiply(self, config: PortableGemm, epilogue: Epilogue, out: tuple[Output, ...]) -> list[jax.Array]:
        arguments = self.arguments(config, epilogue, self._targets(out))
        if self.problem.slots:
            kernel, arguments = chosen_groups, arguments | self._chosen()
        else:
            picks = Picks(self.ragged.a_rows, self.ragged.b_rows, self.ragged.a.shape[0])
            kernel, arguments = ragged_depth, self._ragged_arguments(config, arguments) | {"picks": picks}
            if not self.problem.transpose_a:
                kernel, arguments = ragged_rows, arguments | {"CLEAR": self.options.clear}
        return launch(kernel, arguments["grid"].total, self.arch, self.compiler_options(config), **arguments)
