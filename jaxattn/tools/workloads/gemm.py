"""`gemm`. The weights are drawn as `[K, N]` in 16 or 32 bits, whatever form the op gets them in."""

import functools
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from jaxattn.configs.gemm.portable import PortableGemm
from jaxattn.ops.activations import is_gated
from jaxattn.ops.gemm import gemm
from jaxattn.ops.quantize import quantize
from jaxattn.tools import samples
from jaxattn.tools.sheet import FP8, Row, Unsupported
from jaxattn.tools.workloads.workload import Arrays, Example, Input, Peer, Workload

_BLOCKS: dict[str, Any] = {"tensor": [(None, None)] * 2, "row": [(1, None)] * 2, "block": [(1, 128), (128, 128)]}
"""Of `a`, and of weights as `[N, K]`."""
WEIGHTS: dict[str, tuple[Any, int | None, Any]] = {
    "fp8": (None, None, jnp.float32),
    "int8": (jnp.int8, None, jnp.float32),
    "int4": (jnp.int4, 128, None),
    "uint4": (jnp.uint4, 128, None),
    "mxfp4": (jnp.float4_e2m1fn, 32, jnp.float8_e8m0fnu),
}
"""Quantised weights beside plain inputs: their dtype, their block along K, and their scales' if not the inputs'."""


@dataclass(frozen=True)
class Gemm(Workload):
    NAME = "gemm"
    NEEDED = ("n", "k")
    OPTIONAL = (
        "m", "b", "dtype", "q_dtype_w", "scaling", "transpose_b", "bias", "activation", "out_dtype", "outdtype", "grad",
        "residual", "weights", "norm",
    )  # fmt: skip
    SWEPT: ClassVar = {"m": [str(2**i) for i in range(13)]}
    AXES = ("m", "n", "k")
    DIFFERENTIABLE = ("a", "b", "bias", "residual")

    m: int
    n: int
    k: int
    _: KW_ONLY
    batch: int = 1
    """Products with weights of their own."""
    dtype: str = "bfloat16"
    scaling: str | None = None
    """If both operands are FP8."""
    transpose_b: bool = False
    bias: bool = False
    activation: Any = None
    out_dtype: str | None = None
    residual: bool = False
    weights: str | None = None
    """If they alone are quantised."""
    norm: bool = False

    @classmethod
    def of(cls, row: Row) -> Self:
        m, n, k = row.size("m"), row.size("n"), row.size("k")
        aiter = row.text("q_dtype_w") is not None  # There `dtype` is the result's.
        dtype, scaling = row.dtype("q_dtype_w" if aiter else "dtype", fp8=True), row.one_of("scaling", _BLOCKS)
        if dtype == FP8:
            scaling = scaling or ("row" if aiter else "tensor")
        elif scaling and aiter:
            raise Unsupported(f"{dtype} weights have no scaling")
        column = next((name for name in ("out_dtype", "outdtype") if name in row.cells), None)
        if (out_dtype := column and row.dtype(column, fp8=True)) == FP8:
            raise Unsupported("gemm gives no FP8 result")
        if (weights := row.one_of("weights", WEIGHTS)) and (scaling or row.flag("grad")):
            raise Unsupported(f"{weights} weights go with plain inputs, and have no gradient")
        return cls(
            m,
            n,
            k,
            batch=row.size("b", 1),
            dtype="bfloat16" if scaling else dtype,
            scaling=scaling,
            transpose_b=row.flag("transpose_b", default=scaling is not None),
            bias=row.flag("bias"),
            activation=row.text("activation"),
            out_dtype=out_dtype,
            residual=row.flag("residual"),
            weights=weights,
            norm=row.flag("norm"),
            grad=row.flag("grad"),
        )

    def inputs(self) -> dict[str, Input]:
        shapes = {"a": (self.m, self.k), "b": (self.k, self.n)} | ({"bias": (self.n,)} if self.bias else {})
        shapes |= {"residual": (self.m, self.n // (1 + is_gated(self.activation)))} if self.residual else {}
        shapes |= {"norm_weight": (self.k,)} if self.norm else {}
        batch = (self.batch,) if self.batch > 1 else ()
        return {name: Input((*batch, *shape), self.dtype) for name, shape in shapes.items()}

    def draw(self) -> Arrays:
        return samples.noise(self.drawn_like())()

    def prepare(self, x: Arrays) -> Arrays:
        a, b = x["a"], x["b"].mT if self.transpose_b else x["b"]
        if self.scaling:
            rows, weights = _BLOCKS[self.scaling]
            a = quantize(a, rows, implementation="xla")
            b = quantize(b, weights if self.transpose_b else weights[::-1], implementation="xla")
        elif self.weights:
            dtype, group, scale_dtype = WEIGHTS[self.weights]
            block = (1, group) if self.transpose_b else (group, 1)
            b = quantize(b, block, dtype=dtype, scale_dtype=scale_dtype or self.dtype, implementation="xla")
        return x | {"a": a, "b": b}

    def forward(self, x: Arrays, **how: Any) -> Any:
        def product(x: Arrays) -> jax.Array:
            options = {"transpose_b": self.transpose_b, "activation": self.activation, "out_dtype": self.out_dtype}
            arrays: Arrays = {name: x.get(name) for name in ("bias", "residual", "norm_weight")}
            return gemm(x["a"], x["b"], **arrays, **options, **how)

        return jax.vmap(product)(x) if self.batch > 1 else product(x)

    def peer(self) -> Peer:
        """As a user would write it. In place of quantised operands it gets the same numbers in bf16."""
        if self.activation not in (None, "swiglu") or self.batch > 1 or self.out_dtype or self.residual or self.norm:
            return super().peer()

        def product(x: Arrays) -> jax.Array:
            out = jnp.dot(x["a"], x["b"]) + x["bias"] if self.bias else jnp.dot(x["a"], x["b"])
            if not self.activation:
                return out
            gate, up = jnp.split(out, 2, axis=-1)
            return jax.nn.silu(gate) * up

        return Peer("jnp", product, lambda drawn, prepared: self.dequantised(prepared) if self.quantised else drawn)

    @property
    def quantised(self) -> bool:
        return bool(self.scaling or self.weights)

    def dequantised(self, x: Arrays) -> Arrays:
        a, b = x["a"].dequantize(self.dtype) if self.scaling else x["a"], x["b"].dequantize(self.dtype)
        return x | {"a": a, "b": b.mT if self.transpose_b else b}

    def flops(self) -> float:
        return 2 * self.batch * self.m * self.n * self.k * (3 if self.grad else 1)


_example = functools.partial(Example.of, bias=True)

EXAMPLES = (
    _example("gemm, gradients", Gemm, (4096,) * 3, (70, 72, 136), activation="gelu", residual=True, grad=True),
    _example("gemm, swiglu", Gemm, (4096,) * 3, (70, 144, 136), activation="swiglu"),
    _example("gemm, few rows", Gemm, (8, 2048, 8192), (3, 40, 1100)),
    _example("gemm, fp8", Gemm, (4096,) * 3, (70, 144, 272), scaling="block", transpose_b=True),
    _example(
        "gemm, uint4, few rows", Gemm, (8, 28672, 4096), (3, 64, 264), weights="uint4", activation="swiglu", norm=True
    ),
    _example("gemm, mxfp4", Gemm, (4096,) * 3, (70, 40, 96), weights="mxfp4", transpose_b=True),
    _example("gemm, portable", Gemm, (1000,) * 3, (70, 72, 136), PortableGemm(splits=2, chiplets=8)),
)
