"""`ragged_dot`."""

import functools
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.ops.activations import NAMED
from jaxattn.ops.experts.ragged import ragged_dot
from jaxattn.tools.sheet import Row
from jaxattn.tools.workloads.workload import Arrays, Example, Input, Workload


def uneven_sizes(groups: int, rows: int) -> np.ndarray:
    """Their standard deviation is about half their mean."""
    random = np.random.default_rng(0)
    return random.multinomial(rows, random.dirichlet(np.full(groups, 4.0))) if groups else np.zeros(0, int)


@dataclass(frozen=True)
class RaggedDot(Workload):
    NAME = "ragged_dot"
    NEEDED = ("groups", "m", "k", "n")
    OPTIONAL = ("dtype", "activation", "transpose_b", "bias", "grad")
    AXES = ("m", "groups", "k", "n")
    DIFFERENTIABLE = ("a", "b", "bias")

    groups: int
    m: int
    k: int
    n: int
    _: KW_ONLY
    dtype: str = "bfloat16"
    activation: str | None = None
    transpose_b: bool = False
    bias: bool = False

    @classmethod
    def of(cls, row: Row) -> Self:
        flags = {name: row.flag(name) for name in ("transpose_b", "bias", "grad")}
        activation = row.one_of("activation", NAMED) or None
        return cls(*map(row.size, cls.NEEDED), dtype=row.dtype("dtype"), activation=activation, **flags)

    def inputs(self) -> dict[str, Input]:
        matrix = (self.n, self.k) if self.transpose_b else (self.k, self.n)
        shapes = {"a": (self.m, self.k), "b": (self.groups, *matrix)}
        shapes |= {"bias": (self.groups, self.n)} if self.bias else {}
        sizes = Input((self.groups,), jnp.int32, lambda: uneven_sizes(self.groups, self.m))
        return {name: Input(shape, self.dtype) for name, shape in shapes.items()} | {"group_sizes": sizes}

    def prepare(self, x: Arrays) -> Arrays:
        return x | {"b": x["b"] * max(self.k, 1) ** -0.5}

    def forward(self, x: Arrays, **how: Any) -> jax.Array:
        return ragged_dot(**x, transpose_b=self.transpose_b, activation=self.activation, **how)

    def flops(self) -> float:
        return 2 * self.m * self.k * self.n * (3 if self.grad else 1)


_example = functools.partial(
    Example.of, kind=RaggedDot, typical=(8, 16384, 2048, 1536), small=(3, 70, 24, 48), grad=True
)

EXAMPLES = (_example("ragged_dot, every option", activation="swiglu", transpose_b=True, bias=True),)
