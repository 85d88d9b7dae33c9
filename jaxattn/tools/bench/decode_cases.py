"""The calls that `jaxattn bench decode` measures: one shape's keys, laid out in each way that it can be served."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.configs.tiles import cdiv
from jaxattn.ops.attention.dense import flash_attention
from jaxattn.ops.attention.paged import paged_attention, sparse_attention
from jaxattn.ops.quantize import quantize
from jaxattn.tools.bench.attention_cases import Arrays, Case, all_cases

SHAPES = "decode_shapes.csv"
LATENT_PAGE = 64


@dataclass(frozen=True)
class Serving:
    """With no `page_size` the cache is contiguous. The case's options `latent` and `topk` choose those ops."""

    case: Case
    page_size: int | None = None
    fp8: str = ""
    """The operands that are FP8."""

    def inputs(self, x: Arrays) -> dict[str, Any]:
        """From `arrays(case)`."""
        case, random = self.case, np.random.default_rng(0)
        laid: dict[str, Any] = dict(x)
        if "topk" in case.options:
            laid["k"] = x["k"].reshape(-1, case.head_dim)
        elif self.page_size:
            width = cdiv(case.kv_len, self.page_size)
            order = random.permutation(case.batch * width)
            for name in x.keys() & "kv":
                padded = jnp.pad(x[name], [(0, 0), (0, -case.kv_len % self.page_size), (0, 0), (0, 0)])
                laid[name] = padded.reshape(order.size, self.page_size, *padded.shape[2:])[order]
            laid["table"] = jnp.asarray(np.argsort(order).reshape(case.batch, width), jnp.int32)
            laid.setdefault("lengths", jnp.full(case.batch, case.kv_len, jnp.int32))
        for name in x.keys() & self.fp8:
            laid[name] = quantize(laid[name], (None,), implementation="xla")
        return laid

    def __call__(self, x: dict[str, Any], **how: Any) -> jax.Array:
        case, options = self.case, self.case.options
        how |= {"scale": case.head_dim**-0.5, "sinks": x.get("sinks")}
        if "topk" in options:
            return sparse_attention(x["q"][:, 0], x["k"], x["indices"], value_dim=case.value_dim, **how)[:, None]
        if "window" in options:
            how["window"] = (int(options["window"]), 0)
        if "softcap" in options:
            how["softcap"] = float(options["softcap"])
        if self.page_size:
            return paged_attention(
                x["q"], x["k"], x.get("v"), x["table"], x["lengths"], value_dim=case.value_dim, **how
            )
        v = x["v"] if "v" in x else x["k"][..., : case.value_dim]
        return flash_attention(x["q"], x["k"], v, causal=case.causal, kv_lengths=x.get("lengths"), **how)

    def reference(self, x: Arrays) -> jax.Array:
        """Jitted `jnp`, on `arrays(case)`."""
        if "topk" in self.case.options:
            k = x["k"].reshape(-1, 1, self.case.head_dim)[x["indices"]]
            v = k[..., : self.case.value_dim]
            return flash_attention(x["q"], k, v, sinks=x.get("sinks"), implementation="xla")
        return Serving(self.case)(x, implementation="xla")


def arrays(case: Case) -> Arrays:
    """Random inputs, with a contiguous cache for each sequence."""
    unused = ("d_out", "v") if case.options.keys() & {"latent", "topk"} else ("d_out",)
    x = {name: value for name, value in case.arrays().items() if name not in unused}
    if "topk" in case.options:
        random, count = np.random.default_rng(0), int(case.options["topk"])
        chosen = [i * case.kv_len + random.choice(case.kv_len, count, replace=False) for i in range(case.batch)]
        x["indices"] = jnp.asarray(np.stack(chosen), jnp.int32)
    return x


def ways(case: Case) -> dict[str, Serving]:
    """The first is the one that the others are measured against."""
    if "topk" in case.options:
        return {"ours": Serving(case)}
    if "latent" in case.options:
        return {"ours": Serving(case, LATENT_PAGE)}
    if case.q_len == case.kv_len:
        return {"ours": Serving(case), "fp8": Serving(case, fp8="qkv"), "fp8_qk": Serving(case, fp8="qk")}
    paged = {f"page{size}": Serving(case, size) for size in (16, 64)}
    return {
        "ours": Serving(case),
        **paged,
        **{f"fp8_{name}": Serving(case, x.page_size, "kv") for name, x in paged.items()},
    }


def abstract(way: Serving) -> dict[str, Any]:
    return jax.eval_shape(lambda: way.inputs(arrays(way.case)))


def calls() -> Iterator[tuple[str, Callable[..., Any], tuple[Any, ...]]]:
    """The name, function and abstract arguments of every full-sized call, for the architecture in force."""
    for case in all_cases(SHAPES):
        if case.set != "small":
            yield from ((f"{case.name} {name}", way, (abstract(way),)) for name, way in ways(case).items())
