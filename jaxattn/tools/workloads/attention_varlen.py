"""`flash_attention_varlen`. Its inputs are drawn as examples with segments, which is how cuDNN takes them."""

import functools
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxattn.ops.attention.varlen import flash_attention_varlen
from jaxattn.tools.sheet import Row
from jaxattn.tools.workloads.attention import Attention, document_span
from jaxattn.tools.workloads.workload import Arrays, Example, Input

MAX_SEQUENCES = 2**22
"""Their number is a shape, so their lengths are drawn even to list a call."""


@dataclass(frozen=True, kw_only=True)
class Varlen(Attention):
    NAME = "attention-varlen"
    AXES = ("batch", "q_heads")
    DIVIDED = "q_heads"
    OPTIONS = ("varlen", "window", "softcap", "dropout", "sinks")
    MARKS = ("varlen",)

    bounds: tuple[float, ...] = ()
    """`cu_seqlens` as shares of all tokens, in place of random `segments`. They can leave padding or empty ones."""

    @classmethod
    def read(cls, row: Row, options: Row) -> dict[str, Any]:
        values = super().read(row, options)
        span = document_span(options, "varlen", values["q_len"], values["kv_len"])
        if span and (most := values["batch"] * values["q_len"] // span[0]) > MAX_SEQUENCES:
            raise row.error(f"varlen could make {most} sequences, and the limit is {MAX_SEQUENCES}")
        return values | {"segments": span}

    @functools.cached_property
    def cu_seqlens(self) -> np.ndarray:
        if self.bounds:
            return (self.batch * self.q_len * np.array(self.bounds)).astype(int)
        return np.cumsum([0, *np.concatenate(self.documents)])

    def inputs(self) -> dict[str, Input]:
        dense = {name: x for name, x in super().inputs().items() if name != "segment_ids"}
        count = len(self.bounds or self.cu_seqlens)
        return dense | {"cu_seqlens": Input((count,), jnp.int32, lambda: self.cu_seqlens)}

    def forward(self, x: Arrays, **how: Any) -> Any:
        batch, length = x["q"].shape[:2]
        q, k, v = (x[name].reshape(batch * length, *x[name].shape[2:]) for name in "qkv")
        options: dict[str, Any] = self.keywords(x) | {"causal": self.causal, "dropout_rate": self.dropout}
        options["dropout_key"] = x.get("dropout_key")
        out = flash_attention_varlen(q, k, v, x["cu_seqlens"], x["cu_seqlens"], **options, **how)
        return out.reshape(batch, length, *out.shape[1:])


EXAMPLES = (
    Example.of(
        "attention, packed",
        Varlen,
        (1, 8192, 8192, 16, 4, 64, 64),
        (2, 75, 75, 2, 1, 64, 64),
        causal=True,
        grad=True,
        bounds=(0, 0.05, 0.55, 0.55, 0.7, 0.98),
    ),
)
