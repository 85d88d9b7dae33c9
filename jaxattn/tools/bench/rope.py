"""`jaxattn bench rope`: the RoPE and quantising ops against jitted `jnp`, and against the bandwidth of a copy."""

import functools
from dataclasses import replace
from typing import Annotated, Any

import typer

from jaxattn.lowering.runtime import target
from jaxattn.tools import samples
from jaxattn.tools.bench import report
from jaxattn.tools.bench.listed import Listed
from jaxattn.tools.bench.sustained import Loop, race
from jaxattn.tools.bench.timing import copy_bandwidth
from jaxattn.tools.workloads.qk_norm_rope_quant import NormRope
from jaxattn.tools.workloads.quantize import BLOCKS, Quantize
from jaxattn.tools.workloads.rope import Rope
from jaxattn.tools.workloads.workload import Arrays, Forward, Workload

WORKLOADS = (NormRope, Rope, Quantize)
DECODE_TOKENS = (1, 8, 64)
TABLE_ROWS = 16384


def cases(tokens: int) -> list[Listed]:
    model = functools.partial(NormRope, 1, tokens, table_rows=TABLE_ROWS, weights="qk")

    def deepseek(heads: int, **scaling: Any) -> NormRope:
        return model(heads, 1, 512, 64, weights="k", fp8="qk", interleaved=True, rotate="last", **scaling)

    def backward(call: NormRope) -> NormRope:
        return replace(call, grad=True, fp8="", group_size=None, scale_dtype="float32")

    models = {
        "dsv4-h16-g64-e8m0": deepseek(16, group_size=64, scale_dtype="float8_e8m0fnu"),
        "dsv4-h32-g128": deepseek(32, group_size=128),
        "dsv4-h64-g32-e8m0": deepseek(64, group_size=32, scale_dtype="float8_e8m0fnu"),
        "dsv4-h128": deepseek(128),
        "qwen3-8b": model(32, 8, 128, 128, fp8="k"),
        "qwen3-235b": model(64, 4, 128, 128, fp8="k"),
    }
    llama = model(32, 8, 128, 128, weights="", norm=False)
    others = {
        "llama": llama,
        "partial-d256": model(16, 2, 256, 64),
        "d80": model(32, 8, 80, 80),
        "d96-g32": model(32, 8, 96, 96, fp8="k", group_size=32),
        "llama-backward": backward(llama),
        "rope": Rope(1, tokens, 32, 128, 128, table_rows=TABLE_ROWS),
        **{f"quantize-{block}": Quantize(tokens, 7168, block=block) for block in BLOCKS},
        "quantize-foreign": Quantize(tokens, 7168, foreign=True),
    }
    return [
        *(Listed("Forward", name, call) for name, call in models.items()),
        *(Listed("Backward", name, backward(call)) for name, call in models.items()),
        *(Listed("Decode", name, replace(call, tokens=few)) for name, call in models.items() for few in DECODE_TOKENS),
        *(Listed("Other", name, call) for name, call in others.items()),
    ]


def timed(call: Workload, forward: Forward, x: Arrays) -> Arrays:
    """With `grad`, the gradients alone: nothing uses the forward results, so they are not computed."""
    return {name: result for name, result in call.step(forward, x).items() if (name == "out") != call.grad}


def _streamed(call: Workload, x: Arrays) -> Arrays:
    """The large inputs that are read. The gradient of a bare rotation needs neither q nor k."""
    unread = isinstance(call, NormRope) and call.grad and not call.norm
    return {name: x[name] for name in ("x", "d_q", "d_k", *(() if unread else "qk")) if name in x}


def run(case: Listed, copy: float) -> report.Row:
    call, x = case.call, case.call.draw()
    ours, peer = (Loop(functools.partial(timed, call, forward), [x]) for forward in (call.forward, call.peer().forward))
    results = ours(x)
    # Two right answers differ only where a value lies on a rounding boundary.
    if not (error := float(samples.difference(results, peer(x)))) < 0.01:
        raise RuntimeError(f"{case.name}, {case.set.lower()}: the result differs from jnp's by {error:.3g}")
    time, peer_time = race([(ours, [x]), (peer, [x])])
    bandwidth = None if case.set == "Decode" else samples.size_in_bytes([_streamed(call, x), results]) / time / 1e3
    return {
        "case": case.name,
        "table": case.set,
        "tokens": call.rows if isinstance(call, Quantize) else call.tokens,
        "µs": time,
        "jnp_µs": peer_time,
        "GB/s": bandwidth,
        "of_copy": bandwidth and bandwidth / copy,
        "over_jnp": peer_time / time,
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
    for table in dict.fromkeys(case.set for case in chosen):
        report.show(table, [{**row, "table": None} for row in rows if row["table"] == table], ["of_copy", "over_jnp"])
