"""`jaxattn bench attention`."""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from enum import StrEnum
from typing import Annotated, Any

import jax
import jax.numpy as jnp

from jaxattn.lowering.runtime import target
from jaxattn.tools import samples
from jaxattn.tools.bench import attention_startup, listed, report
from jaxattn.tools.bench.listed import Listed
from jaxattn.tools.bench.timing import measure, on_cuda, untuned
from jaxattn.tools.workloads.attention import Attention
from jaxattn.tools.workloads.attention_varlen import Varlen
from jaxattn.tools.workloads.workload import Arrays, Peer

WORKLOADS = (Attention, Varlen)
LAYERS = 32
LARGEST_UNFUSED = 2**29
"""In scores. Unfused XLA is left out above this."""

RATIOS = ("vs_cudnn", "vs_unfused", "portable_vs_cudnn", "deterministic_vs_default")


class Set(StrEnum):
    prefill = "prefill"
    training = "training"
    options = "options"
    documents = "documents"
    small = "small"
    startup = "startup"


def all_cases() -> list[Listed]:
    return [case._replace(call=replace(case.call, grad=case.set != Set.prefill)) for case in listed.cases("attention")]


def command(
    sets: Annotated[list[Set] | None, report.SETS] = None,
    csv: report.CsvOption = None,
) -> None:
    """Attention against cuDNN and unfused XLA. Ratios named `vs` are the other's time over ours."""
    sets = sets or ([name for name in Set if name != Set.small] if target.local_gpu() else [Set.small])
    cases = [case for case in all_cases() if case.set in sets]
    report.check_csv_path(csv)
    with ThreadPoolExecutor() as pool:
        programs = dict(zip(cases, report.progress(pool.map(_compile, cases), "Compiling", len(cases)), strict=True))
    rows = report.collect(cases, lambda case: _measure(case, programs.pop(case)), csv)
    for name in Set:
        if chosen := [{k: v for k, v in row.items() if k != "set"} for row in rows if row["set"] == name]:
            report.show(f"{name}: {'forward' if name == Set.prefill else 'forward + backward'}", chosen, RATIOS)
    if Set.startup in sets:
        report.show("startup: the first call of forward + backward", attention_startup.rows())


def _even(call: Attention) -> Attention:
    """JAX refuses to differentiate cuDNN at odd lengths."""
    return replace(call, q_len=call.q_len + call.q_len % 2, kv_len=call.kv_len + call.kv_len % 2)


def _cudnn(case: Listed) -> Peer:
    call = _even(case.call)
    return Peer("cuDNN, as a mask", call.jax_nn("cudnn")) if case.set == Set.documents else call.cudnn()


def _compile(case: Listed) -> dict[str, Any]:
    call: Attention = case.call
    steps: dict[str, Any] = {"ours": call.run}
    with_cudnn = on_cuda() and call.dtype != "float32"
    if with_cudnn:
        steps["cudnn"] = functools.partial(call.step, _cudnn(case).forward)
    plain = not call.options and call.head_dim == call.value_dim
    if plain and call.batch * call.q_heads * call.q_len * call.kv_len <= LARGEST_UNFUSED:
        steps["unfused"] = functools.partial(call.step, call.jax_nn("xla"))
    if not with_cudnn or _even(call) != call or call.softcap or call.sinks or call.dropout:
        steps["reference"] = functools.partial(call.run, implementation="xla")
    if case.set == Set.training and target.local_gpu():
        steps["portable"] = functools.partial(call.run, implementation="portable")
        steps["deterministic"] = functools.partial(call.run, deterministic_grad=True)
        steps["loop"] = _layers(call.run)
    return {
        name: jax.jit(function)
        .lower((_even(call) if name == "cudnn" else call).drawn_like())
        .compile(untuned() if name == "reference" else None)
        for name, function in steps.items()
    }


def _layers(function: Any) -> Any:
    def layer(_: jax.Array, x: Arrays) -> Arrays:
        # One element of each gradient becomes the next layer's input, so that no layer can be dropped or hoisted.
        results, corner = function(x), (0, 0, 0, 0)
        return x | {name: x[name].at[corner].set(results[name][corner]) for name in "qkv"}

    return lambda x: jax.lax.fori_loop(0, LAYERS, layer, x)


@jax.jit
def _within(lengths: jax.Array, results: Arrays) -> Arrays:
    """cuDNN does not write past the lengths."""
    return jax.tree.map(
        lambda x: jnp.where((jnp.arange(x.shape[1]) < lengths[:, None])[..., None, None], x, 0), results
    )


def _peak_bytes(program: Any) -> int:
    memory = program.memory_analysis()
    return int(memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes)


def _measure(case: Listed, programs: dict[str, Any]) -> report.Row:
    call, x = case.call, case.call.draw()
    expected = (programs.pop("reference", None) or programs["cudnn"])(x)
    if call.lengths:
        expected = _within(x["lengths"], expected)
    for name in programs.keys() & {"ours", "portable", "deterministic"}:
        if not (error := float(samples.difference(programs[name](x), expected))) <= samples.LARGEST_DIFFERENCE:
            raise RuntimeError(f"{case.name}: {name} differs from the reference by {error:.3g} of its norm")
    del expected
    loop = measure(programs.pop("loop"), [x], runs=2) if "loop" in programs else None
    timings = {name: measure(run, [_even(call).draw() if name == "cudnn" else x]) for name, run in programs.items()}
    ours, cudnn = timings["ours"], timings.get("cudnn")

    def ratio(slower: str, faster: str) -> float | None:
        return timings[slower].time / timings[faster].time if {slower, faster} <= timings.keys() else None

    return {
        "set": case.set,
        "name": case.name,
        "ms": ours.time,
        "wall_ms": ours.wall,
        "TFLOP/s": call.flops() / ours.time / 1e9,
        "peer": _cudnn(case).name if cudnn else None,
        "cudnn_ms": cudnn.time if cudnn else None,
        "vs_cudnn": ratio("cudnn", "ours"),
        "vs_unfused": ratio("unfused", "ours"),
        "memory_of_cudnn": _peak_bytes(programs["ours"]) / _peak_bytes(programs["cudnn"]) if cudnn else None,
        "portable_vs_cudnn": ratio("cudnn", "portable"),
        "deterministic_vs_default": ratio("ours", "deterministic"),
        "loop_wall_of_kernels": loop.wall / loop.time if loop else None,
    }
