"""`mlp`."""

import functools
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxattn.lowering.quantize.operands import fp8_dtype
from jaxattn.ops.activations import NAMED, is_gated
from jaxattn.ops.mlp.dense import mlp
from jaxattn.tools.sheet import Row
from jaxattn.tools.workloads.workload import Arrays, Example, Input, Peer, Workload


@dataclass(frozen=True)
class Mlp(Workload):
    NAME = "mlp"
    NEEDED = ("tokens", "d", "f")
    OPTIONAL = ("dtype", "activation", "separate", "bias", "norm", "residual", "fp8", "grad")
    AXES = ("tokens", "d", "f")
    DIFFERENTIABLE = ("x", "up", "gate", "down", "up_bias", "gate_bias", "down_bias", "norm_weight", "residual")

    tokens: int
    d: int
    f: int
    _: KW_ONLY
    dtype: str = "bfloat16"
    activation: str = "swiglu"
    separate: bool = False
    """Whether a gate is a matrix of its own."""
    bias: bool = False
    norm: bool = False
    residual: bool = False
    fp8: bool = False

    @classmethod
    def of(cls, row: Row) -> Self:
        flags = {name: row.flag(name) for name in ("separate", "bias", "norm", "residual", "fp8", "grad")}
        activation = row.one_of("activation", NAMED) or "swiglu"
        return cls(*map(row.size, cls.NEEDED), dtype=row.dtype("dtype"), activation=activation, **flags)

    @property
    def _halves(self) -> int:
        return 1 + is_gated(self.activation)

    def inputs(self) -> dict[str, Input]:
        columns = {"gate": self.f, "up": self.f} if self.separate else {"up": self._halves * self.f}
        shapes: dict[str, tuple[int, ...]] = {"x": (self.tokens, self.d), "down": (self.f, self.d)}
        shapes |= {name: (self.d, n) for name, n in columns.items()}
        if self.bias:
            shapes |= {f"{name}_bias": (n,) for name, n in (columns | {"down": self.d}).items()}
        shapes |= {"norm_weight": (self.d,)} if self.norm else {}
        shapes |= {"residual": (self.tokens, self.d)} if self.residual else {}
        return {name: Input(shape, self.dtype) for name, shape in shapes.items()}

    def prepare(self, x: Arrays) -> Arrays:
        """Weights as they are initialised, so that the activation sees numbers of its usual size."""
        return x | {name: x[name] * max(len(x[name]), 1) ** -0.5 for name in ("gate", "up", "down") if name in x}

    def forward(self, x: Arrays, **how: Any) -> jax.Array:
        up, up_bias = x["up"], x.get("up_bias")
        if self.separate:
            up, up_bias = (x["gate"], up), (x["gate_bias"], up_bias) if self.bias else None
        options: dict[str, Any] = {name: x.get(name) for name in ("down_bias", "norm_weight", "residual")}
        options |= {"activation": self.activation, "compute_dtype": fp8_dtype() if self.fp8 else None}
        return mlp(x["x"], up, x["down"], up_bias=up_bias, **options, **how)

    def peer(self) -> Peer:
        """As a user would write it, with every array in the operands' dtype."""
        if self.bias or self.norm or self.fp8 or self.separate:
            return super().peer()

        def layer(x: Arrays) -> jax.Array:
            function: Any = getattr(NAMED[self.activation], "function", NAMED[self.activation])
            y = function(*jnp.split(x["x"] @ x["up"], self._halves, -1)) @ x["down"]
            return y + x["residual"] if self.residual else y

        return Peer("jnp", layer, lambda drawn, prepared: prepared)

    @property
    def rounds_to_fp8_inside(self) -> bool:
        return self.fp8

    def flops(self) -> float:
        return 2 * self.tokens * self.d * self.f * (self._halves + 1) * (3 if self.grad else 1)


_example = functools.partial(Example.of, kind=Mlp, typical=(8192, 2048, 8192), small=(70, 40, 72), grad=True)

EXAMPLES = (
    _example("mlp, every option", bias=True, norm=True, residual=True),
    _example("mlp, gradients"),
    _example("mlp, fp8", small=(144, 48, 128), separate=True, residual=True, fp8=True),
)
