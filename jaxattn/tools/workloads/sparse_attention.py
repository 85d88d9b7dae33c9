"""`sparse_attention`. Each token chooses among `kv_len` rows of its own."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxattn.ops.attention.dense import flash_attention
from jaxattn.ops.attention.paged import sparse_attention
from jaxattn.tools.sheet import Row
from jaxattn.tools.workloads.attention import Attention
from jaxattn.tools.workloads.workload import Arrays, Example, Input, Peer


@dataclass(frozen=True, kw_only=True)
class Sparse(Attention):
    NAME = "sparse-attention"
    AXES = ("batch", "q_heads", "topk")
    DIFFERENTIABLE = ()
    OPTIONS = ("topk", "fp8", "sinks")
    MARKS = ("topk",)

    topk: int
    holes: bool = False
    """Whether every seventh index is -1."""

    @classmethod
    def read(cls, row: Row, options: Row) -> dict[str, Any]:
        values, topk = super().read(row, options), options.size("topk")
        if (values["q_len"], values["kv_heads"]) != (1, 1):
            raise row.error(f"topk needs a q_len and kv_heads of 1, got {values['q_len']} and {values['kv_heads']}")
        if topk > values["kv_len"]:
            raise row.error(f"topk must be at most kv_len, {values['kv_len']}, got {topk}")
        return values | {"topk": topk, "fp8": "k" if options.flag("fp8") else ""}

    def inputs(self) -> dict[str, Input]:
        def indices() -> np.ndarray:
            random, size = np.random.default_rng(0), self.kv_len
            rows = [i * size + random.choice(size, self.topk, replace=False) for i in range(self.batch)]
            chosen = np.reshape(rows, (self.batch, self.topk))
            return np.where(self.holes & (np.arange(self.topk) % 7 == 3), -1, chosen)

        dense = {name: x for name, x in super().inputs().items() if name != "v"}
        return dense | {"indices": Input((self.batch, self.topk), jnp.int32, indices)}

    def prepare(self, x: Arrays) -> Arrays:
        return super().prepare(x | {"k": x["k"].reshape(self.batch * self.kv_len, self.head_dim)})

    def forward(self, x: Arrays, **how: Any) -> Any:
        options = {"value_dim": self.value_dim, "scale": self.head_dim**-0.5, "sinks": x.get("sinks")}
        return sparse_attention(x["q"][:, 0], x["k"], x["indices"], **options, **how)[:, None]

    def peer(self) -> Peer:
        def gathered(x: Arrays) -> Any:
            k = x["k"].reshape(-1, 1, self.head_dim)[x["indices"]]
            mask = x["indices"][:, None, None] >= 0 if self.holes else None
            v = k[..., : self.value_dim]
            return flash_attention(x["q"], k, v, mask=mask, sinks=x.get("sinks"), implementation="xla")

        return Peer("jnp", gathered)

    @property
    def keys(self) -> int:
        return self.batch * self.topk


EXAMPLES = (
    Example(
        "sparse attention",
        Sparse(128, 1, 1024, 64, 1, 512, 512, topk=640, holes=True),
        Sparse(3, 1, 100, 4, 1, 64, 64, topk=70, holes=True),
    ),
)
