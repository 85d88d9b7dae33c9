"""`paged_attention`. Its cache is drawn contiguous and then scattered, so every layout of a shape has one result."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxattn.configs.tiles import cdiv
from jaxattn.ops.attention.paged import paged_attention
from jaxattn.tools.sheet import Row
from jaxattn.tools.workloads.attention import Attention
from jaxattn.tools.workloads.workload import Arrays, Example, Input, Peer

LATENT_PAGE = 64


@dataclass(frozen=True, kw_only=True)
class Paged(Attention):
    NAME = "paged-attention"
    DIFFERENTIABLE = ()
    OPTIONS = ("page", "latent", "fp8", "window", "softcap", "sinks", "lengths")
    MARKS = ("page", "latent")

    causal: bool = True
    page: int = LATENT_PAGE
    latent: bool = False
    """Whether the values are the keys' first channels."""

    @classmethod
    def read(cls, row: Row, options: Row) -> dict[str, Any]:
        own = {"page": options.size("page", LATENT_PAGE), "latent": options.flag("latent"), "causal": True}
        return super().read(row, options) | own | {"fp8": "kv" if options.flag("fp8") else ""}

    def inputs(self) -> dict[str, Input]:
        shape = self.batch, cdiv(self.kv_len, self.page)

        def table() -> np.ndarray:
            return np.argsort(np.random.default_rng(0).permutation(np.prod(shape))).reshape(shape)

        dense = {name: x for name, x in super().inputs().items() if not (self.latent and name == "v")}
        lengths = Input((self.batch,), jnp.int32, lambda: self.kv_lengths)
        return dense | {"table": Input(shape, jnp.int32, table), "lengths": lengths}

    def prepare(self, x: Arrays) -> Arrays:
        order, pages = jnp.argsort(x["table"].ravel()), {}
        for name in x.keys() & "kv":
            padded = jnp.pad(x[name], [(0, 0), (0, -self.kv_len % self.page), (0, 0), (0, 0)])
            pages[name] = padded.reshape(order.size, self.page, *padded.shape[2:])[order]
        return super().prepare(x | pages)

    def forward(self, x: Arrays, **how: Any) -> Any:
        options = {"value_dim": self.value_dim, "scale": self.head_dim**-0.5, **self.keywords(x)}
        return paged_attention(x["q"], x["k"], x.get("v"), x["table"], x["lengths"], **options, **how)

    def peer(self) -> Peer:
        def contiguous(x: Arrays) -> Any:
            v = x["k"][..., : self.value_dim] if self.latent else x["v"]
            lengths = x["lengths"] if self.lengths else None
            return Attention.forward(self, x | {"v": v, "lengths": lengths}, implementation="xla")

        return Peer("jnp", contiguous)


def _example(name: str, typical: tuple[int, ...], small: tuple[int, ...], **options: Any) -> Example:
    """With sequences that fill from a third to nearly all of their pages."""
    calls = (Paged(*sizes, lengths=(sizes[2] // 3, sizes[2] - 3), **options) for sizes in (typical, small))
    return Example(name, next(calls), next(calls))


_GQA = (32, 1, 4096, 32, 8, 128, 128), (2, 1, 160, 4, 1, 64, 64)

EXAMPLES = (
    _example("paged attention, fp8", *_GQA, page=16, fp8="kv"),
    _example("paged attention", *_GQA, page=16),
    _example("paged attention, latent", (32, 1, 4096, 128, 1, 576, 512), (2, 1, 128, 4, 1, 72, 64), latent=True),
)
