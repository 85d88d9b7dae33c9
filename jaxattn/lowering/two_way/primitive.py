"""The two-way quantisation primitive."""

import math
from typing import Any

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.selection import Family, Registry
from jaxattn.configs.two_way import TwoWayConfig, TwoWayProblem, rule
from jaxattn.formats import SCALE_BLOCK
from jaxattn.lowering.primitive import Call, Op
from jaxattn.lowering.quantize.operands import Quantized
from jaxattn.lowering.quantize.plain import quantize
from jaxattn.lowering.sharding.division import Axes
from jaxattn.lowering.two_way.operands import TwoWayOptions

type Copies = tuple[Quantized | None, Quantized | None]


class TwoWay(Op):
    """Gives a matrix and its transpose, each `Quantized` or None. It may come in FP8, with blocks of (1, 128)."""

    name = "quantize_two_way"
    registry = Registry([Family(TwoWayConfig, rule, "jaxattn.lowering.two_way.launches")])
    any_values = True

    def results(self, operands: Any, call: Call) -> Copies:
        (*batch, height, width), (straight, transposed) = operands.shape, call.options.schemes
        return straight and straight.abstract(operands.shape), transposed and transposed.abstract(
            (*batch, width, height)
        )

    def problem(self, operands: Any, call: Call) -> TwoWayProblem:
        (*batch, height, width), options = operands.shape, call.options
        return TwoWayProblem(math.prod(batch), height, width, operands.dtype.name, options.straight, options.transposed)

    def axes(self, operands: Any, call: Call) -> tuple[Any, Any]:
        straight, transposed = call.options.straight, call.options.transposed
        grains = {"rows": SCALE_BLOCK if transposed else straight, "columns": SCALE_BLOCK if straight else transposed}
        if isinstance(operands, Quantized):
            grains["columns"] = SCALE_BLOCK
        return Axes(("rows", "columns"), grains=grains), (Axes(("rows", "columns")), Axes(("columns", "rows")))

    def plain(self, operands: Any, call: Call) -> Copies:
        return plain_copies(operands, call.options)

    def kernels(self, operands: Any, call: Call, config: TwoWayConfig, arch: Architecture) -> Copies:
        return self.launches(config).copies(operands, self.results(operands, call), call.options, config, arch)


def plain_copies(x: Any, options: TwoWayOptions) -> Copies:
    x, (straight, transposed) = x.dequantize() if isinstance(x, Quantized) else x, options.schemes
    return quantize(x, straight) if straight else None, quantize(x.mT, transposed) if transposed else None


two_way_op = TwoWay()
