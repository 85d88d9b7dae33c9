"""`moe`."""

import functools
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.lowering.quantize.operands import fp8_dtype
from jaxattn.ops.activations import NAMED, is_gated
from jaxattn.ops.experts.moe import moe
from jaxattn.ops.quantize import quantize
from jaxattn.tools import samples
from jaxattn.tools.sheet import Row
from jaxattn.tools.workloads.workload import Arrays, Example, Input, Workload


@dataclass(frozen=True)
class Moe(Workload):
    NAME = "moe"
    NEEDED = ("tokens", "d", "f", "experts", "top")
    OPTIONAL = ("dtype", "activation", "bias", "transpose_weights", "fp8", "mxfp4", "grad")
    AXES = ("tokens", "d", "f", "experts", "top")
    DIFFERENTIABLE = ("x", "up", "down", "weights", "up_bias", "down_bias")

    tokens: int
    d: int
    f: int
    experts: int
    top: int
    _: KW_ONLY
    dtype: str = "bfloat16"
    activation: str = "swiglu"
    bias: bool = False
    transpose_weights: bool = False
    fp8: bool = False
    """Whether that is the `compute_dtype`."""
    mxfp4: bool = False
    """Whether the weights are stored so."""
    crowding: float = 0.0
    """The share of the tokens that are made to choose the first expert. The other choices are uniform."""

    @classmethod
    def of(cls, row: Row) -> Self:
        flags = {name: row.flag(name) for name in ("bias", "transpose_weights", "fp8", "mxfp4", "grad")}
        activation = row.one_of("activation", NAMED) or "swiglu"
        return cls(*map(row.size, cls.NEEDED), dtype=row.dtype("dtype"), activation=activation, **flags)

    @property
    def hidden(self) -> int:
        """Columns of `up`."""
        return self.f * (1 + is_gated(self.activation))

    def routing(self) -> np.ndarray:
        random = np.random.default_rng(0)
        scores = random.random((self.tokens, max(self.experts, self.top)))
        if self.crowding:
            scores[:, 0] = np.where(random.permutation(self.tokens) < self.crowding * self.tokens, -1, 2)
        return np.argsort(scores, 1)[:, : self.top]

    def inputs(self) -> dict[str, Input]:
        order = -1 if self.transpose_weights else 1
        shapes = {
            "x": (self.tokens, self.d),
            "up": (self.experts, *(self.d, self.hidden)[::order]),
            "down": (self.experts, *(self.f, self.d)[::order]),
        }
        shapes |= {"up_bias": (self.experts, self.hidden), "down_bias": (self.experts, self.d)} if self.bias else {}
        slots = (self.tokens, self.top)
        routing = {"experts": Input(slots, jnp.int32, self.routing), "weights": Input(slots, jnp.float32)}
        return {name: Input(shape, self.dtype) for name, shape in shapes.items()} | routing

    def prepare(self, x: Arrays) -> Arrays:
        """Weights as they are initialised, so that the activation sees numbers of its usual size."""
        matrices = {name: x[name] * max(k, 1) ** -0.5 for name, k in (("up", self.d), ("down", self.f))}
        if self.mxfp4:
            block = (32,) if self.transpose_weights else (32, 1)
            formats: dict[str, Any] = {"dtype": jnp.float4_e2m1fn, "scale_dtype": jnp.float8_e8m0fnu}
            return x | {name: quantize(w, block, **formats) for name, w in matrices.items()}
        return x | matrices

    def forward(self, x: Arrays, **how: Any) -> jax.Array:
        options: dict[str, Any] = {"activation": self.activation, "transpose_weights": self.transpose_weights}
        return moe(**x, **options, compute_dtype=fp8_dtype() if self.fp8 else None, **how)

    @property
    def rounds_to_fp8_inside(self) -> bool:
        return self.fp8

    def flops(self) -> float:
        return 2 * self.tokens * self.top * self.d * (self.hidden + self.f) * (3 if self.grad else 1)

    def bytes_moved(self) -> int:
        """Without a gradient, only the chosen experts' weights."""
        unread = 0 if self.grad else 1 - len(np.unique(self.routing())) / self.experts
        return super().bytes_moved() - round(unread * samples.size_in_bytes([self.like()[x] for x in ("up", "down")]))


_example = functools.partial(Example.of, kind=Moe, typical=(4096, 2048, 768, 16, 4), small=(20, 40, 24, 3, 2))
_decode = functools.partial(Example.of, kind=Moe, typical=(4, 2880, 2880, 32, 4), small=(3, 64, 32, 7, 2))

EXAMPLES = (
    _example("moe, gradients", grad=True),
    _example("moe, fp8", small=(20, 48, 128, 3, 2), fp8=True, grad=True),
    _decode("moe, decode"),
    _decode("moe, decode in mxfp4", bias=True, transpose_weights=True, mxfp4=True),
)
