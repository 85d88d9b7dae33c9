"""`quantize`."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import jax.numpy as jnp

from jaxattn.lowering.quantize.operands import fp8_dtype
from jaxattn.ops.quantize import quantize
from jaxattn.tools.sheet import Row
from jaxattn.tools.workloads.workload import Arrays, Example, Input, Workload

BLOCKS: dict[str, Any] = {"row": (None,), "group": (128,), "weight": (128, 128), "tensor": (None, None)}


@dataclass(frozen=True)
class Quantize(Workload):
    NAME = "quantize"
    NEEDED = ("rows", "columns")
    OPTIONAL = ("block", "dtype")
    AXES = ("rows", "columns")

    rows: int
    columns: int
    _: KW_ONLY
    block: str = "group"
    dtype: str = "bfloat16"
    foreign: bool = False
    """Whether the result is in the FP8 type that is not the device's own."""

    @classmethod
    def of(cls, row: Row) -> Self:
        block = row.one_of("block", BLOCKS) or "group"
        return cls(row.size("rows"), row.size("columns"), block=block, dtype=row.dtype("dtype"))

    def inputs(self) -> dict[str, Input]:
        return {"x": Input((self.rows, self.columns), self.dtype)}

    def forward(self, x: Arrays, **how: Any) -> Any:
        other = jnp.float8_e4m3fnuz if fp8_dtype() == jnp.float8_e4m3fn else jnp.float8_e4m3fn
        return quantize(x["x"], BLOCKS[self.block], dtype=other if self.foreign else None, **how)


EXAMPLES = (
    Example.of("quantize", Quantize, (8192, 7168), (9, 400)),
    Example.of("quantize, one scale", Quantize, (8192, 7168), (9, 400), block="tensor", foreign=True),
)
