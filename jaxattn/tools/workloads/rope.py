"""`rope`."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jaxattn.ops.rope import rope
from jaxattn.tools.sheet import Row
from jaxattn.tools.workloads.workload import Arrays, Example, Input, Workload


@dataclass(frozen=True)
class Rope(Workload):
    NAME = "rope"
    NEEDED = ("tokens", "heads", "head_dim")
    OPTIONAL = ("batch", "rotary_dim", "dtype", "interleaved", "grad")
    AXES = ("batch", "tokens", "heads")
    DIFFERENTIABLE = ("x",)

    batch: int
    tokens: int
    heads: int
    head_dim: int
    rotary_dim: int
    _: KW_ONLY
    dtype: str = "bfloat16"
    interleaved: bool = False
    table_rows: int | None = None

    @classmethod
    def of(cls, row: Row) -> Self:
        return cls(heads=row.size("heads"), **rotation_fields(row))

    def inputs(self) -> dict[str, Input]:
        x = Input((self.batch, self.tokens, self.heads, self.head_dim), self.dtype)
        return {"x": x, **angles(self.batch, self.tokens, self.rotary_dim, self.table_rows)}

    def forward(self, x: Arrays, **how: Any) -> Any:
        return rope(x["x"], x["cos"], x["sin"], positions=x.get("positions"), interleaved=self.interleaved, **how)


def rotation_fields(row: Row) -> dict[str, Any]:
    sizes = {"batch": row.size("batch", 1), "tokens": row.size("tokens"), "head_dim": row.size("head_dim")}
    if (rotary_dim := row.size("rotary_dim", sizes["head_dim"])) % 2 and "rotary_dim" in row.cells:
        raise row.error(f"rotary_dim must be even, got {rotary_dim}")
    flags = {name: row.flag(name) for name in ("interleaved", "grad")}
    return {**sizes, **flags, "rotary_dim": rotary_dim, "dtype": row.dtype("dtype")}


def angles(batch: int, tokens: int, rotary_dim: int, table_rows: int | None) -> dict[str, Input]:
    """With `table_rows`, tokens have scattered positions in tables of that length."""
    shape = rows, pairs = table_rows or max(tokens, 1), rotary_dim // 2

    def table(function: Any) -> Input:
        return Input(
            shape, jnp.float32, lambda: function(np.arange(rows)[:, None] * 1e4 ** -(np.arange(pairs) / pairs))
        )

    def positions() -> np.ndarray:
        return np.resize(np.random.default_rng(0).permutation(rows), (batch, tokens))

    tables = {"cos": table(np.cos), "sin": table(np.sin)}
    return tables | {"positions": Input((batch, tokens), jnp.int32, positions)} if table_rows else tables


EXAMPLES = (Example.of("rope", Rope, (1, 8192, 32, 128, 128), (1, 9, 4, 128, 128), grad=True),)
