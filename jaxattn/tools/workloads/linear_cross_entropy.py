"""`linear_cross_entropy`."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jaxattn.ops.loss import linear_cross_entropy
from jaxattn.tools import samples
from jaxattn.tools.sheet import Row
from jaxattn.tools.workloads.workload import Arrays, Example, Input, Workload


@dataclass(frozen=True)
class LinearCrossEntropy(Workload):
    NAME = "linear-cross-entropy"
    NEEDED = ("tokens", "width", "vocabulary")
    OPTIONAL = ("dtype", "transpose_w", "grad")
    AXES = ("tokens", "width", "vocabulary")
    DIFFERENTIABLE = ("x", "w")

    tokens: int
    width: int
    vocabulary: int
    _: KW_ONLY
    dtype: str = "bfloat16"
    transpose_w: bool = False
    softcap: float | None = None
    label_smoothing: float = 0.0
    z_loss: float = 0.0

    @classmethod
    def of(cls, row: Row) -> Self:
        sizes = map(row.size, cls.NEEDED)
        return cls(*sizes, dtype=row.dtype("dtype"), transpose_w=row.flag("transpose_w"), grad=row.flag("grad"))

    def inputs(self) -> dict[str, Input]:
        shape = (self.vocabulary, self.width) if self.transpose_w else (self.width, self.vocabulary)
        return {
            "x": Input((self.tokens, self.width), self.dtype),
            "w": Input(shape, self.dtype, lambda: samples.normal(0, shape, self.dtype) * max(self.width, 1) ** -0.5),
            "labels": Input(
                (self.tokens,), jnp.int32, lambda: np.random.default_rng(0).integers(-1, self.vocabulary, self.tokens)
            ),
        }

    def forward(self, x: Arrays, **how: Any) -> Any:
        options = {name: getattr(self, name) for name in ("transpose_w", "softcap", "label_smoothing", "z_loss")}
        return linear_cross_entropy(x["x"], x["w"], x["labels"], **options, **how)

    def cotangent(self, x: Arrays, out: Any) -> Any:
        return jnp.ones_like(out)

    def flops(self) -> float:
        return (6 if self.grad else 2) * self.tokens * self.width * self.vocabulary


_SIZES = (8192, 2048, 49152), (9, 24, 200)
_OPTIONS: dict[str, Any] = {"transpose_w": True, "softcap": 30.0, "label_smoothing": 0.1, "z_loss": 1e-4}

EXAMPLES = (
    Example.of("loss, every option", LinearCrossEntropy, *_SIZES, grad=True, **_OPTIONS),
    Example.of("loss and gradients", LinearCrossEntropy, *_SIZES, grad=True),
    Example.of("loss alone", LinearCrossEntropy, *_SIZES),
)
