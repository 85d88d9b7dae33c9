"""`rms_norm`."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np

from jaxattn.lowering.quantize.operands import fp8_dtype
from jaxattn.ops.norm import rms_norm
from jaxattn.tools.sheet import Row
from jaxattn.tools.workloads.workload import Arrays, Example, Input, Workload


@dataclass(frozen=True)
class RmsNorm(Workload):
    NAME = "rms-norm"
    NEEDED = ("tokens", "width")
    OPTIONAL = ("dtype", "residual", "quantize", "group_size", "grad")
    AXES = ("tokens", "width")
    DIFFERENTIABLE = ("x", "weight", "residual")

    tokens: int
    width: int
    _: KW_ONLY
    dtype: str = "bfloat16"
    residual: bool = False
    fp8: bool = False
    group_size: int | None = None

    @classmethod
    def of(cls, row: Row) -> Self:
        tokens, width, fp8 = row.size("tokens"), row.size("width"), row.flag("quantize")
        group = row.size("group_size", width)
        options: dict[str, Any] = {"dtype": row.dtype("dtype"), "residual": row.flag("residual"), "fp8": fp8}
        return cls(tokens, width, group_size=None if group == width else group, grad=row.flag("grad"), **options)

    def inputs(self) -> dict[str, Input]:
        x = Input((self.tokens, self.width), self.dtype)
        weight = Input((self.width,), self.dtype, lambda: np.random.default_rng(0).uniform(0.5, 1.5, self.width))
        present = {"residual": self.residual, "d_normed": self.grad, "d_total": self.grad and self.residual}
        return {"x": x, "weight": weight, **{name: x for name, is_present in present.items() if is_present}}

    def forward(self, x: Arrays, **how: Any) -> Any:
        dtype = fp8_dtype() if self.fp8 else None
        return rms_norm(
            x["x"], x["weight"], residual=x.get("residual"), out_dtype=dtype, group_size=self.group_size, **how
        )

    def cotangent(self, x: Arrays, out: Any) -> Any:
        return (x["d_normed"], x["d_total"]) if self.residual else x["d_normed"]


EXAMPLES = (
    Example.of("rms norm, with residual", RmsNorm, (8192, 4096), (9, 200), residual=True, grad=True),
    Example.of("rms norm, fp8 groups", RmsNorm, (8192, 7168), (9, 384), fp8=True, group_size=128),
)
