"""Attention's benchmarks that no shape file describes: on scores like a trained model's, and with users' functions."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxattn.ops.attention.dense import flash_attention
from jaxattn.tools.bench.listed import Listed
from jaxattn.tools.workloads.attention import Attention
from jaxattn.tools.workloads.workload import Arrays, Peer

_TOKENS = 32768
"""A file's batch is repeated up to so many, to fill the chip."""
_SINK = 12.0
"""What the first key's score has on top."""


@dataclass(frozen=True, kw_only=True)
class Spread(Attention):
    deviation: float
    """Of the scores."""
    sink: bool = False

    def draw(self) -> Arrays:
        x = super().draw()
        q, k = (x[name] * self.deviation**0.5 for name in "qk")
        if self.sink:
            side = (_SINK * self.head_dim**0.5) ** 0.5
            q, k = q.at[..., 0].set(side), k.at[..., 0].set(0).at[:, 0, :, 0].set(side)
        return x | {"q": q, "k": k}


@dataclass(frozen=True, kw_only=True)
class Recorded(Attention):
    path: Path

    def draw(self) -> Arrays:
        arrays = np.load(self.path)
        return {name: jnp.asarray(np.resize(arrays[name], x.shape), x.dtype) for name, x in self.inputs().items()}


@dataclass(frozen=True, kw_only=True)
class Programmed(Attention):
    """Its peer is the call without the function, and its FLOPs are that call's."""

    mask_fn: Callable[..., Any] | None = None
    score_fn: Callable[..., Any] | None = None

    def forward(self, x: Arrays, **how: Any) -> Any:
        functions: dict[str, Any] = {"mask_fn": self.mask_fn, "score_fn": self.score_fn}
        return flash_attention(x["q"], x["k"], x["v"], causal=self.mask_fn is None, **functions, **how)

    def peer(self) -> Peer:
        return Peer("causal=True" if self.causal else "no mask", functools.partial(Attention.forward, self))


def scores(path: Path | None) -> Iterator[Listed]:
    for dtype in ("float16", "bfloat16"):
        spread = functools.partial(Spread, 1, 4096, 4096, 32, 32, 128, 128, dtype=dtype, causal=True)
        for deviation in (1, 4, 12):
            yield Listed("scores", f"deviation-{deviation}-{dtype}", spread(deviation=deviation))
        yield Listed("scores", f"sink-{dtype}", spread(deviation=3, sink=True))
        if path:
            yield Listed("scores", f"{path.stem}-{dtype}", Recorded(*_sizes(path), dtype=dtype, causal=True, path=path))


def _sizes(path: Path) -> tuple[int, ...]:
    arrays = np.load(path)
    shapes = [arrays[name].shape if name in getattr(arrays, "files", ()) else () for name in "qkv"]
    match shapes:
        case (batch, size, heads, dim), (*_, kv_heads, _) as k, v if (
            k == v == (batch, size, kv_heads, dim) and min(*k, heads) > 0 and heads % kv_heads == 0
        ):
            return batch * max(1, _TOKENS // (batch * size)), size, size, heads, kv_heads, dim, dim
    raise ValueError(f"--qkv must be an .npz of q [B, S, Hq, D], and k and v [B, S, Hkv, D], got the shapes {shapes}")


def functions() -> Iterator[Listed]:
    def decay(s: Any, b: Any, h: Any, p: Any, j: Any) -> Any:
        return s - jnp.asarray(np.geomspace(0.5, 2**-8, 32, dtype=np.float32))[h] * (p - j)

    def documents(b: Any, h: Any, p: Any, j: Any) -> Any:
        ids = jnp.arange(65536) // 3200
        return ids[p] == ids[j]

    training = functools.partial(Programmed, 2, 8192, 8192, 32, 8, 128, 128, causal=True, grad=True)
    long = functools.partial(Programmed, 1, 65536, 65536, 4, 4, 128, 128)
    calls = {
        "causal": training(mask_fn=lambda b, h, p, j: j <= p),
        "prefix-256": training(mask_fn=lambda b, h, p, j: (j <= p) | (j < 256)),
        "block-causal-32": training(mask_fn=lambda b, h, p, j: j // 32 <= p // 32),
        "decay": training(score_fn=decay),
        "sparse-band": long(mask_fn=lambda b, h, p, j: abs(p - j) < 1600),
        "sparse-documents": long(mask_fn=documents),
        "sparse-scattered": long(mask_fn=lambda b, h, p, j: (p // 128 ^ j // 128) % 20 == 0),
    }
    return (Listed("functions", name, call) for name, call in calls.items())
