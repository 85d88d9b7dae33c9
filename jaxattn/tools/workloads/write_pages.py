"""`write_pages`. The pages are not donated, so a time includes one copy of them."""

from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jaxattn.ops.pages import write_pages
from jaxattn.ops.quantize import quantize
from jaxattn.tools.sheet import Row
from jaxattn.tools.workloads.workload import Arrays, Example, Input, Workload


@dataclass(frozen=True)
class WritePages(Workload):
    NAME = "write-pages"
    NEEDED = ("new_tokens", "kv_heads", "head_dim")
    OPTIONAL = ("pages", "page", "dtype", "fp8")
    AXES = ("new_tokens", "kv_heads")

    new_tokens: int
    kv_heads: int
    head_dim: int
    pages: int
    page: int = 16
    dtype: str = "bfloat16"
    fp8: bool = False

    @classmethod
    def of(cls, row: Row) -> Self:
        tokens = row.size("new_tokens")
        pages, page = row.size("pages", tokens), row.size("page", 16)
        if tokens > pages * page:
            raise row.error(f"new_tokens must fit the {pages * page} slots of the pages, got {tokens}")
        return cls(tokens, row.size("kv_heads"), row.size("head_dim"), pages, page, row.dtype("dtype"), row.flag("fp8"))

    def inputs(self) -> dict[str, Input]:
        def slots() -> np.ndarray:
            return np.random.default_rng(0).choice(self.pages * self.page, self.new_tokens, replace=False)

        return {
            "pages": Input((self.pages, self.page, self.kv_heads, self.head_dim), self.dtype),
            "x": Input((self.new_tokens, self.kv_heads, self.head_dim), self.dtype),
            "slots": Input((self.new_tokens,), jnp.int32, slots),
        }

    def prepare(self, x: Arrays) -> Arrays:
        return x | {"pages": quantize(x["pages"], (None,), implementation="xla")} if self.fp8 else x

    def forward(self, x: Arrays, **how: Any) -> Any:
        return write_pages(x["pages"], x["x"], x["slots"], **how)


EXAMPLES = (
    Example.of("write pages, fp8", WritePages, (256, 8, 128, 256), (5, 2, 64, 3), fp8=True),
    Example.of("write pages", WritePages, (256, 8, 128, 256), (5, 2, 64, 3)),
)
