"""The shapes that `jaxattn bench attention` measures, and their inputs."""

import csv
import functools
from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.configs.attention.problem import AttentionProblem
from jaxattn.ops.attention.dense import flash_attention
from jaxattn.ops.attention.varlen import flash_attention_varlen

type Arrays = dict[str, jax.Array]
type Attention = Callable[[Arrays], jax.Array]

DIFFERENTIATED = ("q", "k", "v", "bias", "sinks")


@dataclass(frozen=True, eq=False)
class Case:
    set: str
    name: str
    batch: int
    q_len: int
    kv_len: int
    q_heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    dtype: str
    causal: bool
    options: dict[str, str]

    @functools.cached_property
    def documents(self) -> list[list[int]] | None:
        """The lengths of the documents in each example, if it is packed or padded."""
        random = np.random.default_rng(0)
        if "lengths" in self.options:
            low, high = map(int, self.options["lengths"].split(".."))
            return random.integers(low, high + 1, (self.batch, 1)).tolist()
        if span := self.options.get("segments") or self.options.get("varlen"):
            low, high = int(span.split("..")[0]), int(span.split("..")[-1])
            ends = np.minimum(random.integers(low, high + 1, (self.batch, self.q_len // low + 1)).cumsum(1), self.q_len)
            return [np.diff(np.unique(row), prepend=0).tolist() for row in ends]
        return None

    @property
    def problem(self) -> AttentionProblem:
        """Of a case that has no options."""
        sizes = self.batch, self.q_len, self.kv_len, self.q_heads, self.kv_heads, self.head_dim, self.value_dim
        return AttentionProblem(*sizes, jnp.dtype(self.dtype).itemsize, upper=0 if self.causal else None)

    def flops(self, backward: bool) -> float:
        """Of the visible pairs. The backward pass counts five products to the forward pass's two."""
        if self.documents:
            pairs = sum(length * length / 2 for row in self.documents for length in row)
        elif "window" in self.options:
            window = int(self.options["window"]) + 1
            pairs = self.batch * window * (self.q_len - window / 2)
        else:
            pairs = self.batch * self.q_len * self.kv_len / (2 if self.causal or "mask" in self.options else 1)
        width = 4 * self.head_dim + 3 * self.value_dim if backward else self.head_dim + self.value_dim
        return 2 * pairs * self.q_heads * width

    def arrays(self) -> Arrays:
        """Random inputs, with `d_out` for the backward pass."""
        shapes: dict[str, tuple[int, ...]] = {
            "q": (self.batch, self.q_len, self.q_heads, self.head_dim),
            "k": (self.batch, self.kv_len, self.kv_heads, self.head_dim),
            "v": (self.batch, self.kv_len, self.kv_heads, self.value_dim),
            "d_out": (self.batch, self.q_len, self.q_heads, self.value_dim),
        }
        if "bias" in self.options:
            shapes["bias"] = (1, self.q_heads, self.q_len, self.kv_len)
        if "sinks" in self.options:
            shapes["sinks"] = (self.q_heads,)
        arrays = {name: _normal(seed, shape, self.dtype) for seed, (name, shape) in enumerate(shapes.items())}
        documents = self.documents or []
        if "lengths" in self.options:
            arrays["lengths"] = jnp.asarray(np.ravel(documents), jnp.int32)
        if "segments" in self.options:
            arrays["segment_ids"] = jnp.asarray(
                np.stack([np.repeat(range(len(row)), row) for row in documents]), "int32"
            )
        if "varlen" in self.options:
            arrays["cu_seqlens"] = jnp.asarray(np.cumsum([0, *np.concatenate(documents)]), jnp.int32)
        if "mask" in self.options:
            arrays["mask"] = jnp.asarray(np.tile(np.tri(self.q_len, dtype=bool), (self.batch, 1, 1, 1)))
        if "dropout" in self.options:
            arrays["dropout_key"] = jax.random.PRNGKey(0)
        return arrays

    def ours(self, **how: Any) -> Attention:
        options: dict[str, Any] = {"causal": self.causal, "dropout_rate": float(self.options.get("dropout", 0)), **how}
        if "window" in self.options:
            options["window"] = (int(self.options["window"]), 0)
        if "softcap" in self.options:
            options["softcap"] = float(self.options["softcap"])

        def attention(x: Arrays) -> jax.Array:
            if "cu_seqlens" in x:
                q, k, v = (x[name].reshape(-1, *x[name].shape[2:]) for name in "qkv")
                out = flash_attention_varlen(q, k, v, x["cu_seqlens"], x["cu_seqlens"], **options)
                return out.reshape(x["d_out"].shape)
            traced: dict[str, Any] = {
                name: x.get(name) for name in ("segment_ids", "mask", "bias", "sinks", "dropout_key")
            }
            lengths = x.get("lengths")
            return flash_attention(x["q"], x["k"], x["v"], q_lengths=lengths, kv_lengths=lengths, **traced, **options)

        return attention


@functools.partial(jax.jit, static_argnums=(1, 2))
def _normal(seed: int, shape: tuple[int, ...], dtype: str) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape).astype(dtype)


def step(attention: Attention, backward: bool) -> Callable[[Arrays], Arrays]:
    """The output, and the gradients too if `backward`."""

    def run(x: Arrays) -> Arrays:
        if not backward:
            return {"out": attention(x)}
        out, pull = jax.vjp(lambda y: attention(x | y), {name: x[name] for name in DIFFERENTIATED if name in x})
        return {"out": out, **pull(x["d_out"])[0]}

    return run


def all_cases(file: str = "attention_shapes.csv") -> list[Case]:
    lines = resources.files(__package__).joinpath(file).read_text().splitlines()
    cases = []
    for group, name, *sizes, dtype, causal, options in list(csv.reader(lines))[1:]:
        fields: list[Any] = [group, name, *map(int, sizes), dtype, causal == "1"]
        fields.append(dict(option.partition("=")[::2] for option in options.split()))
        cases.append(Case(*fields))
    return cases
