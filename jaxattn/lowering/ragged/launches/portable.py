"""The portable ragged kernels' launch."""

import jax

from jaxattn.configs.gemm.portable import PortableGemm
from jaxattn.kernels.gemm.portable.ragged import Picks, ragged_depth, ragged_rows
from jaxattn.lowering.gemm.launches import portable as dense
from jaxattn.lowering.gemm.launches.product import Epilogue
from jaxattn.lowering.ragged.launches.product import RaggedProduct
from jaxattn.lowering.runtime.launch import launch
from jaxattn.lowering.runtime.records import Output


class Product(RaggedProduct, dense.Product):
    def multiply(self, config: PortableGemm, epilogue: Epilogue, out: tuple[Output, ...]) -> list[jax.Array]:
        arguments = self._ragged_arguments(config, self.arguments(config, epilogue, self._targets(out)))
        kernel, more = (ragged_depth, {}) if self.problem.transpose_a else (ragged_rows, {"CLEAR": self.options.clear})
        picks = Picks(self.ragged.a_rows, self.ragged.b_rows, self.ragged.a.shape[0])
        return launch(
            kernel, arguments["grid"].total, self.arch, self.compiler_options(config), picks=picks, **arguments, **more
        )
