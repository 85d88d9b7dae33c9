"""`qk_norm_rope_quant`."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jaxattn.lowering.quantize.operands import fp8_dtype
from jaxattn.ops.rope import qk_norm_rope_quant
from jaxattn.tools.sheet import Row
from jaxattn.tools.workloads.rope import angles, rotation_fields
from jaxattn.tools.workloads.workload import Arrays, Example, Input, Workload


@dataclass(frozen=True)
class NormRope(Workload):
    NAME = "qk-norm-rope-quant"
    NEEDED = ("tokens", "q_heads", "head_dim")
    OPTIONAL = ("batch", "kv_heads", "rotary_dim", "dtype", "interleaved", "quantize", "grad")
    AXES = ("batch", "tokens", "q_heads", "kv_heads")
    DIFFERENTIABLE = ("q", "k", "q_weight", "k_weight")

    batch: int
    tokens: int
    q_heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int
    _: KW_ONLY
    dtype: str = "bfloat16"
    interleaved: bool = False
    rotate: str = "first"
    table_rows: int | None = None
    norm: bool = True
    weights: str = ""
    fp8: str = ""
    """`weights` and `fp8` name the operands that have them, as in `"qk"`."""
    group_size: int | None = None
    scale_dtype: str = "float32"

    @classmethod
    def of(cls, row: Row) -> Self:
        q_heads, fp8 = row.size("q_heads"), "qk" if row.flag("quantize") else ""
        return cls(q_heads=q_heads, kv_heads=row.size("kv_heads", q_heads), fp8=fp8, **rotation_fields(row))

    def inputs(self) -> dict[str, Input]:
        q, k = (Input((self.batch, self.tokens, h, self.head_dim), self.dtype) for h in (self.q_heads, self.kv_heads))
        weight = Input((self.head_dim,), self.dtype, lambda: np.random.default_rng(0).uniform(0.5, 1.5, self.head_dim))
        return {
            "q": q,
            "k": k,
            **({"d_q": q, "d_k": k} if self.grad else {}),
            **{f"{name}_weight": weight for name in self.weights},
            **angles(self.batch, self.tokens, self.rotary_dim, self.table_rows),
        }

    def forward(self, x: Arrays, **how: Any) -> Any:
        options: dict[str, Any] = {name: x.get(name) for name in ("positions", "q_weight", "k_weight")}
        options |= {"norm": self.norm, "interleaved": self.interleaved, "rotate": self.rotate}
        options |= {f"{name}_dtype": fp8_dtype() for name in self.fp8}
        options |= {"group_size": self.group_size, "scale_dtype": jnp.dtype(self.scale_dtype)}
        return qk_norm_rope_quant(x["q"], x["k"], x["cos"], x["sin"], **options, **how)

    def cotangent(self, x: Arrays, out: Any) -> Any:
        return x["d_q"], x["d_k"]


_SIZES = (1, 8192, 32, 8, 128, 128), (1, 9, 4, 2, 128, 128)

EXAMPLES = (
    Example.of("rope, with norm", NormRope, *_SIZES, weights="q", grad=True),
    Example.of("rope, fp8 keys", NormRope, *_SIZES, weights="q", fp8="k"),
)
