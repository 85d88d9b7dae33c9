"""`jaxattn bench rope`: the RoPE and quantising ops against jitted `jnp`, and against the bandwidth of a copy."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import typer

from jaxattn.lowering.quantize.operands import FP8_DTYPES, Block, Quantized, fp8_dtype
from jaxattn.lowering.runtime import target
from jaxattn.ops.quantize import quantize
from jaxattn.ops.rope import qk_norm_rope_quant, rope
from jaxattn.tools.bench import report
from jaxattn.tools.bench.timing import RUNS, copy_bandwidth, measure

DECODE_TOKENS = (1, 8, 64)
TABLE_ROWS = 16384
BEYOND_CACHE = 2**28
"""Bytes of inputs to rotate through."""


@dataclass(frozen=True)
class Model:
    heads: tuple[int, int]
    dim: int
    rotary: int
    weights: str = "qk"
    fp8: str = ""
    """`weights` and `fp8` name the operands that have them."""
    options: dict[str, Any] = field(default_factory=dict)
    scaling: dict[str, Any] = field(default_factory=dict)


def _deepseek(heads: int, **scaling: Any) -> Model:
    return Model((heads, 1), 512, 64, "k", "qk", {"interleaved": True, "rotate": "last"}, scaling)


MODELS = {
    "dsv4-h16-g64-e8m0": _deepseek(16, group_size=64, scale_dtype=jnp.float8_e8m0fnu),
    "dsv4-h32-g128": _deepseek(32, group_size=128),
    "dsv4-h64-g32-e8m0": _deepseek(64, group_size=32, scale_dtype=jnp.float8_e8m0fnu),
    "dsv4-h128": _deepseek(128),
    "qwen3-8b": Model((32, 8), 128, 128, fp8="k"),
    "qwen3-235b": Model((64, 4), 128, 128, fp8="k"),
}
OTHER_MODELS = {
    "llama": Model((32, 8), 128, 128, weights="", options={"norm": False}),
    "partial-d256": Model((16, 2), 256, 64),
    "d80": Model((32, 8), 80, 80),
    "d96-g32": Model((32, 8), 96, 96, fp8="k", scaling={"group_size": 32}),
}
BLOCKS: dict[str, Block] = {"row": (None,), "group": (128,), "weight": (128, 128), "tensor": (None, None)}


@dataclass(frozen=True)
class Case:
    name: str
    table: str
    tokens: int
    function: Callable[..., Any]
    """Of the large bf16 arrays, then the small ones, then the keywords that every op takes."""
    shapes: Sequence[tuple[int, ...]]
    model: Model | None = None

    def inputs(self) -> list[list[jax.Array]]:
        copies = min(math.ceil(BEYOND_CACHE / (2 * sum(map(math.prod, self.shapes)))), RUNS)
        small = _small_inputs(self.model, self.tokens) if self.model else []
        return [[*_normal(seed, tuple(self.shapes)), *small] for seed in range(copies)]


@functools.partial(jax.jit, static_argnums=1)
def _normal(seed: int, shapes: tuple[tuple[int, ...], ...]) -> list[jax.Array]:
    keys = jax.random.split(jax.random.key(seed), len(shapes))
    return [jax.random.normal(key, shape).astype(jnp.bfloat16) for key, shape in zip(keys, shapes, strict=True)]


def _small_inputs(model: Model, tokens: int) -> list[jax.Array]:
    rng = np.random.default_rng(0)
    angles = np.arange(TABLE_ROWS)[:, None] * 1e4 ** -np.linspace(0, 1, model.rotary // 2, endpoint=False)
    weights = rng.uniform(0.5, 1.5, (2, model.dim)).astype(jnp.bfloat16)
    positions = np.resize(rng.permutation(TABLE_ROWS), tokens).astype(np.int32)
    return jax.device_put([*weights, np.cos(angles, dtype=np.float32), np.sin(angles, dtype=np.float32), positions])


def _forward(model: Model, q: Any, k: Any, *small: Any, **how: Any) -> Any:
    q_weight, k_weight, cos, sin, positions = small
    weights = {f"{name}_weight": {"q": q_weight, "k": k_weight}[name] for name in model.weights}
    dtypes = {f"{name}_dtype": fp8_dtype() for name in model.fp8}
    options = {**weights, **dtypes, **model.options, **model.scaling, **how}
    return qk_norm_rope_quant(q, k, cos, sin, positions=positions, **options)


def _backward(model: Model, dq: Any, dk: Any, *rest: Any, **how: Any) -> Any:
    """The gradients alone: nothing uses the forward results, so they are not computed."""
    *large, q_weight, k_weight, cos, sin, positions = rest

    def forward(q: Any, k: Any, weights: dict[str, Any]) -> Any:
        unquantised = replace(model, fp8="", scaling={})
        return _forward(unquantised, q, k, weights.get("q"), weights.get("k"), cos, sin, positions, **how)

    weights = {name: {"q": q_weight, "k": k_weight}[name] for name in model.weights}
    return jax.vjp(forward, *(large or (dq, dk)), weights)[1]((dq, dk))


def _rope(x: Any, *small: Any, **how: Any) -> Any:
    *_, cos, sin, positions = small
    return rope(x, cos, sin, positions=positions, **how)


def cases(tokens: int) -> list[Case]:
    def fused(name: str, model: Model, table: str, tokens: int, backward: bool = False) -> Case:
        shapes = [(tokens, heads, model.dim) for heads in model.heads]
        reads_inputs = backward and model.options.get("norm", True)  # A rotation's gradient needs none.
        function = functools.partial(_backward if backward else _forward, model)
        return Case(name, table, tokens, function, shapes * (2 if reads_inputs else 1), model)

    [foreign] = set(FP8_DTYPES) - {fp8_dtype()}
    return [
        *(fused(name, model, "Forward", tokens) for name, model in MODELS.items()),
        *(fused(name, model, "Backward", tokens, backward=True) for name, model in MODELS.items()),
        *(fused(name, model, "Decode", few) for name, model in MODELS.items() for few in DECODE_TOKENS),
        *(fused(name, model, "Other", tokens) for name, model in OTHER_MODELS.items()),
        fused("llama-backward", OTHER_MODELS["llama"], "Other", tokens, backward=True),
        Case("rope", "Other", tokens, _rope, [(tokens, 32, 128)], OTHER_MODELS["llama"]),
        *(
            Case(f"quantize-{name}", "Other", tokens, functools.partial(quantize, block=block), [(tokens, 7168)])
            for name, block in BLOCKS.items()
        ),
        Case(
            "quantize-foreign",
            "Other",
            tokens,
            functools.partial(quantize, block=(128,), dtype=foreign),
            [(tokens, 7168)],
        ),
    ]


@jax.jit
def _difference(ours: Any, peer: Any) -> jax.Array:
    """The largest relative error of any result."""

    def numbers(results: Any) -> list[jax.Array]:
        leaves = jax.tree.leaves(results, is_leaf=lambda x: isinstance(x, Quantized))
        return [x.dequantize() if isinstance(x, Quantized) else x.astype(jnp.float32) for x in leaves]

    pairs = zip(numbers(ours), numbers(peer), strict=True)
    return jnp.stack([jnp.linalg.vector_norm(a - b) / jnp.linalg.vector_norm(b) for a, b in pairs]).max()


def run(case: Case, copy: float) -> report.Row:
    inputs = case.inputs()
    ours, peer = jax.jit(case.function), jax.jit(functools.partial(case.function, implementation="xla"))
    results = ours(*inputs[0])
    # Two right answers differ only where a value lies on a rounding boundary.
    if not (error := float(_difference(results, peer(*inputs[0])))) < 0.01:
        raise RuntimeError(f"{case.name}, {case.table.lower()}: the result differs from jnp's by {error:.3g}")
    moved = sum(x.nbytes for x in jax.tree.leaves([inputs[0][: len(case.shapes)], results]))
    timing, peer_timing = measure(ours, *inputs), measure(peer, *inputs)
    bandwidth = None if case.table == "Decode" else moved / timing.time / 1e6
    return {
        "case": case.name,
        "table": case.table,
        "tokens": case.tokens,
        "µs": timing.time * 1e3,
        "wall_µs": timing.wall * 1e3,
        "jnp_µs": peer_timing.time * 1e3,
        "GB/s": bandwidth,
        "of_copy": bandwidth and bandwidth / copy,
        "over_jnp": peer_timing.time / timing.time,
    }


def command(
    tokens: Annotated[
        int | None, typer.Option(min=1, help="Tokens in the large cases. The default is 8192, or 64 without a GPU.")
    ] = None,
    only: Annotated[str, typer.Option(help="Run the cases whose name holds this text.")] = "",
    csv: report.CsvOption = None,
) -> None:
    """Fused norm, RoPE and FP8 quantisation, against jitted jnp and the bandwidth of a copy."""
    everything = cases(tokens or (8192 if target.local_gpu() else 64))
    if not (chosen := [case for case in everything if only in case.name]):
        names = ", ".join(dict.fromkeys(case.name for case in everything))
        raise typer.BadParameter(f"no case has {only!r} in its name; the cases are {names}", param_hint="--only")
    copy = copy_bandwidth()
    rows = report.collect(chosen, functools.partial(run, copy=copy), csv)
    typer.echo(f"Copy bandwidth: {copy:.0f} GB/s")
    for table in dict.fromkeys(case.table for case in chosen):
        report.show(table, [{**row, "table": None} for row in rows if row["table"] == table], ["of_copy", "over_jnp"])
