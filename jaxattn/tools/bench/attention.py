"""`jaxattn bench attention`."""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import typer

from jaxattn.lowering.runtime import target
from jaxattn.tools import samples
from jaxattn.tools.bench import attention_startup, attention_variants, listed, report, sustained
from jaxattn.tools.bench.listed import Listed
from jaxattn.tools.bench.timing import on_cuda, untuned
from jaxattn.tools.errors import errors_as_messages
from jaxattn.tools.workloads.attention import Attention
from jaxattn.tools.workloads.attention_varlen import Varlen
from jaxattn.tools.workloads.workload import Arrays, Peer

WORKLOADS = (Attention, Varlen)
LARGEST_UNFUSED = 2**29
"""In scores. Unfused XLA is left out above this."""

RATIOS = ("vs_cudnn", "vs_unfused", "vs_built_in", "portable_vs_cudnn", "deterministic_vs_default")


class Set(StrEnum):
    prefill = "prefill"
    scores = "scores"
    training = "training"
    options = "options"
    documents = "documents"
    functions = "functions"
    small = "small"
    startup = "startup"


def all_cases(qkv: Path | None = None) -> list[Listed]:
    shapes = (x._replace(call=replace(x.call, grad=x.set != Set.prefill)) for x in listed.cases("attention"))
    return [*attention_variants.scores(qkv), *attention_variants.functions(), *shapes]


def command(
    sets: Annotated[list[Set] | None, report.SETS] = None,
    qkv: Annotated[
        Path | None, typer.Option(help="An .npz of a model's own q, k and v, for the set scores.", dir_okay=False)
    ] = None,
    csv: report.CsvOption = None,
) -> None:
    """Attention against cuDNN and unfused XLA, in sustained wall time. Ratios named `vs` are the other's over ours."""
    sets = sets or ([name for name in Set if name != Set.small] if target.local_gpu() else [Set.small])
    if qkv and Set.scores not in sets:
        raise typer.BadParameter("it needs --set scores", param_hint="--qkv")
    with errors_as_messages():
        cases = [case for case in all_cases(qkv) if case.set in sets]
    report.check_csv_path(csv)
    with ThreadPoolExecutor() as pool:
        programs = dict(zip(cases, report.progress(pool.map(_compile, cases), "Compiling", len(cases)), strict=True))
    rows = report.collect(cases, lambda case: _measure(case, programs.pop(case)), csv)
    for name, grad in itertools.product(Set, (False, True)):
        chosen = [row for case, row in zip(cases, rows, strict=True) if (case.set, case.call.grad) == (name, grad)]
        if shown := [{column: x for column, x in row.items() if column != "set"} for row in chosen]:
            report.show(f"{name}: {'forward + backward' if grad else 'forward'}", shown, RATIOS)
    if Set.startup in sets:
        report.show("startup: the first call of forward + backward", attention_startup.rows())


def _even(call: Attention) -> Attention:
    """JAX refuses to differentiate cuDNN at odd lengths."""
    return replace(call, q_len=call.q_len + call.q_len % 2, kv_len=call.kv_len + call.kv_len % 2)


def _cudnn(case: Listed) -> Peer:
    call = _even(case.call)
    return Peer("cuDNN, as a mask", call.jax_nn("cudnn")) if case.set == Set.documents else call.cudnn()


def _steps(case: Listed) -> dict[str, Any]:
    """What is timed."""
    call: Attention = case.call
    steps: dict[str, Any] = {"ours": call.run}
    if case.set == Set.functions:
        return steps | {"built_in": functools.partial(call.step, call.peer().forward)}
    if on_cuda() and call.dtype != "float32":
        steps["cudnn"] = functools.partial(call.step, _cudnn(case).forward)
    plain = not call.options and call.head_dim == call.value_dim and case.set != Set.scores
    if plain and call.batch * call.q_heads * call.q_len * call.kv_len <= LARGEST_UNFUSED:
        steps["unfused"] = functools.partial(call.step, call.jax_nn("xla"))
    if case.set == Set.training and target.local_gpu():
        steps["portable"] = functools.partial(call.run, implementation="portable")
        steps["deterministic"] = functools.partial(call.run, deterministic_grad=True)
    return steps


class Programs(NamedTuple):
    loops: dict[str, Any]
    once: dict[str, Any]
    """Ours and cuDNN as single calls, and a `"reference"` where cuDNN computes something else."""


def _compile(case: Listed) -> Programs:
    call, steps = case.call, _steps(case)
    like = {name: (_even(call) if name == "cudnn" else call).drawn_like() for name in steps}
    once = {name: jax.jit(steps[name]).lower(like[name]).compile() for name in steps.keys() & {"ours", "cudnn"}}
    if "cudnn" not in steps or _even(call) != call or call.softcap or call.sinks or call.dropout:
        reference = jax.jit(functools.partial(call.run, implementation="xla"))
        once["reference"] = reference.lower(like["ours"]).compile(untuned())
    return Programs({name: sustained.Loop(step, [like[name]]) for name, step in steps.items()}, once)


@jax.jit
def _within(lengths: jax.Array, results: Arrays) -> Arrays:
    """cuDNN does not write past the lengths."""
    return jax.tree.map(
        lambda x: jnp.where((jnp.arange(x.shape[1]) < lengths[:, None])[..., None, None], x, 0), results
    )


def _peak_bytes(program: Any) -> int:
    memory = program.memory_analysis()
    return int(memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes)


def _measure(case: Listed, programs: Programs) -> report.Row:
    call, x, (loops, once) = case.call, case.call.draw(), programs
    expected = (once.get("reference") or once["cudnn"])(x)
    if call.lengths:
        expected = _within(x["lengths"], expected)
    for name in loops.keys() & {"ours", "portable", "deterministic"}:
        if not (error := float(samples.difference(loops[name](x), expected))) <= samples.LARGEST_DIFFERENCE:
            raise RuntimeError(f"{case.name}: {name} differs from the reference by {error:.3g} of its norm")
    del expected
    calls = [(loop, [_even(call).draw() if name == "cudnn" else x]) for name, loop in loops.items()]
    ms = {name: time / 1e3 for name, time in zip(loops, sustained.race(calls), strict=True)}

    def ratio(slower: str, faster: str) -> float | None:
        return ms[slower] / ms[faster] if {slower, faster} <= ms.keys() else None

    return {
        "set": case.set,
        "name": case.name,
        "ms": ms["ours"],
        "TFLOP/s": None if "built_in" in ms else call.flops() / ms["ours"] / 1e9,
        "peer": _cudnn(case).name if "cudnn" in ms else call.peer().name if "built_in" in ms else None,
        "cudnn_ms": ms.get("cudnn"),
        "vs_cudnn": ratio("cudnn", "ours"),
        "vs_unfused": ratio("unfused", "ours"),
        "vs_built_in": ratio("built_in", "ours"),
        "memory_of_cudnn": _peak_bytes(once["ours"]) / _peak_bytes(once["cudnn"]) if "cudnn" in ms else None,
        "portable_vs_cudnn": ratio("cudnn", "portable"),
        "deterministic_vs_default": ratio("ours", "deterministic"),
    }
