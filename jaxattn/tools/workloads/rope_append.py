"""`rope_append`. The pages are not donated, so a time includes one copy of them."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jaxattn.configs.tiles import cdiv
from jaxattn.lowering.append.operands import AppendOperands, AppendOptions, Held
from jaxattn.lowering.attention.operands import Cache
from jaxattn.ops.append import rope_append
from jaxattn.ops.quantize import quantize
from jaxattn.ops.rope import DEFAULT_EPS
from jaxattn.tools.sheet import Row
from jaxattn.tools.workloads.workload import Arrays, Example, Input, Workload


@dataclass(frozen=True)
class RopeAppend(Workload):
    """Each sequence holds a token for each sequence before it, and has the pages that it needs."""

    NAME = "rope-append"
    NEEDED = ("sequences", "new_tokens", "q_heads", "kv_heads", "head_dim")
    OPTIONAL = ("page", "dtype", "fp8", "qk_norm")
    AXES = ("sequences", "new_tokens", "kv_heads")
    DIVIDED = "kv_heads"

    sequences: int
    new_tokens: int
    group: int
    kv_heads: int
    head_dim: int
    pages_each: int
    pages: int
    _: KW_ONLY
    page: int = 64
    dtype: str = "bfloat16"
    fp8: bool = False
    qk_norm: bool = False
    merged: bool = True

    @classmethod
    def of(cls, row: Row) -> Self:
        sequences, tokens, q_heads, kv_heads, dim = map(row.size, cls.NEEDED)
        if q_heads % kv_heads or dim % 2:
            raise row.error(f"q_heads must be a multiple of kv_heads and head_dim even, got {q_heads, kv_heads, dim}")
        each = cdiv(sequences + tokens, page := row.size("page", 64))
        options: dict[str, Any] = {"dtype": row.dtype("dtype"), "fp8": row.flag("fp8"), "qk_norm": row.flag("qk_norm")}
        return cls(sequences, tokens, q_heads // kv_heads, kv_heads, dim, each, sequences * each, page=page, **options)

    def inputs(self) -> dict[str, Input]:
        tokens, heads, dim = (self.sequences, self.new_tokens), self.kv_heads, self.head_dim
        shapes: dict[str, tuple[int, ...]] = {"q": (heads * self.group,), "k": (heads,), "v": (heads,)}
        shapes = {"qkv": (heads, self.group + 2)} if self.merged else shapes

        def table() -> np.ndarray:
            order = np.random.default_rng(0).permutation(self.pages)
            return np.resize(order, (self.sequences, self.pages_each))

        return {
            **{name: Input((*tokens, *shape, dim), self.dtype) for name, shape in shapes.items()},
            **dict.fromkeys(("keys", "values"), Input((self.pages, self.page, heads, dim), self.dtype)),
            **dict.fromkeys(("q_weight", "k_weight") if self.qk_norm else (), Input((dim,), self.dtype)),
            "table": Input((self.sequences, self.pages_each), jnp.int32, table),
            "lengths": Input((self.sequences,), jnp.int32, lambda: np.arange(self.sequences)),
            "frequencies": Input((dim // 2,), jnp.float32, lambda: 1e4 ** -np.linspace(0, 1, dim // 2)),
        }

    def prepare(self, x: Arrays) -> Arrays:
        return x | {name: quantize(x[name], (None,), implementation="xla") for name in ("keys", "values") if self.fp8}

    def forward(self, x: Arrays, **how: Any) -> Any:
        qkv = tuple(x[name] for name in (["qkv"] if self.merged else "qkv"))
        keys, values = (Cache(y.values, y.scales) if self.fp8 else Cache(y) for y in (x["keys"], x["values"]))
        weights = (x["q_weight"], x["k_weight"]) if self.qk_norm else None
        held = Held(keys, values, x["lengths"])
        operands = AppendOperands(qkv, held, x["table"], frequencies=x["frequencies"], weights=weights)
        options = AppendOptions(self.pages_each * self.page, eps=DEFAULT_EPS if self.qk_norm else None)
        q, held = rope_append(operands, options, **how)
        return q, tuple(held.keys), tuple(held.values), held.lengths


EXAMPLES = (
    Example.of(
        "rope append, decode", RopeAppend, (8, 1, 4, 8, 128, 1, 8), (2, 1, 2, 2, 32, 1, 3), fp8=True, qk_norm=True
    ),
    Example.of(
        "rope append, prefill", RopeAppend, (1, 8192, 4, 8, 128, 129, 129), (2, 70, 2, 2, 32, 2, 4), merged=False
    ),
)
