"""`jaxattn bench attention`."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from enum import StrEnum
from typing import Annotated, Any

import jax
import jax.numpy as jnp

from jaxattn.configs.attention import portable
from jaxattn.lowering.runtime import target
from jaxattn.tools.bench import attention_peers as peers
from jaxattn.tools.bench import attention_startup, report
from jaxattn.tools.bench.attention_cases import Arrays, Case, all_cases, step
from jaxattn.tools.bench.timing import measure, on_cuda, untuned

LAYERS = 32
LARGEST_UNFUSED = 2**29
"""In scores. Unfused XLA is left out above this."""
LARGEST_DIFFERENCE = 0.02
"""Between two 16-bit results, as a share of their norm. Each is off by under 0.005."""

RATIOS = ("vs_cudnn", "vs_unfused", "portable_vs_cudnn", "deterministic_vs_default")


class Set(StrEnum):
    prefill = "prefill"
    training = "training"
    options = "options"
    documents = "documents"
    small = "small"
    startup = "startup"


def attention(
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


def _even(case: Case) -> Case:
    """JAX refuses to differentiate cuDNN at odd lengths."""
    return replace(case, q_len=case.q_len + case.q_len % 2, kv_len=case.kv_len + case.kv_len % 2)


def _compile(case: Case) -> dict[str, Any]:
    backward = case.set != Set.prefill
    steps = {"ours": step(case.ours(), backward)}
    with_cudnn = on_cuda() and case.dtype != "float32"
    if with_cudnn:
        steps["cudnn"] = step(peers.cudnn(_even(case))[1], backward)
    plain = not case.options and case.head_dim == case.value_dim
    if plain and case.batch * case.q_heads * case.q_len * case.kv_len <= LARGEST_UNFUSED:
        steps["unfused"] = step(peers.unfused(case), backward)
    comparable = with_cudnn and _even(case).q_len + _even(case).kv_len == case.q_len + case.kv_len
    if not comparable or any(name in case.options for name in peers.NOT_REPRODUCED):
        steps["reference"] = step(case.ours(implementation="xla"), backward)
    if case.set == Set.training and (gpu := target.local_gpu()):
        configs = (rule(case.problem, gpu).config for rule in (portable.forward_rule, portable.backward_rule))
        steps["portable"] = step(case.ours(config=tuple(configs)), backward)
        steps["deterministic"] = step(case.ours(deterministic_grad=True), backward)
        steps["loop"] = _layers(steps["ours"])
    shapes = {name: jax.eval_shape((_even(case) if name == "cudnn" else case).arrays) for name in steps}
    return {
        name: jax.jit(function).lower(shapes[name]).compile(untuned() if name == "reference" else None)
        for name, function in steps.items()
    }


def _layers(function: Any) -> Any:
    def layer(_: jax.Array, x: Arrays) -> Arrays:
        # One element of each gradient becomes the next layer's input, so that no layer can be dropped or hoisted.
        results, corner = function(x), (0, 0, 0, 0)
        return x | {name: x[name].at[corner].set(results[name][corner]) for name in "qkv"}

    return lambda x: jax.lax.fori_loop(0, LAYERS, layer, x)


@jax.jit
def difference(got: Arrays, expected: Arrays, lengths: jax.Array | None) -> jax.Array:
    def one(x: jax.Array, y: jax.Array) -> jax.Array:
        x, y = x.astype(jnp.float32), y.astype(jnp.float32)
        if lengths is not None:  # cuDNN does not write past the lengths.
            y = jnp.where((jnp.arange(y.shape[1]) < lengths[:, None])[..., None, None], y, 0)
        return jnp.linalg.vector_norm(x - y) / jnp.linalg.vector_norm(y)

    return jnp.stack(jax.tree.leaves(jax.tree.map(one, got, expected))).max()


def _peak_bytes(program: Any) -> int:
    memory = program.memory_analysis()
    return int(memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes)


def _measure(case: Case, programs: dict[str, Any]) -> report.Row:
    x = case.arrays()
    expected = (programs.pop("reference", None) or programs["cudnn"])(x)
    for name in programs.keys() & {"ours", "portable", "deterministic"}:
        error = float(difference(programs[name](x), expected, x.get("lengths")))
        if math.isnan(error) or error > LARGEST_DIFFERENCE:
            raise RuntimeError(f"{case.name}: {name} differs from the reference by {error:.3g} of its norm")
    del expected
    loop = measure(programs.pop("loop"), [x], runs=2) if "loop" in programs else None
    timings = {name: measure(run, [_even(case).arrays() if name == "cudnn" else x]) for name, run in programs.items()}
    ours, cudnn = timings["ours"], timings.get("cudnn")

    def ratio(slower: str, faster: str) -> float | None:
        return timings[slower].time / timings[faster].time if {slower, faster} <= timings.keys() else None

    return {
        "set": case.set,
        "name": case.name,
        "ms": ours.time,
        "wall_ms": ours.wall,
        "TFLOP/s": case.flops(case.set != Set.prefill) / ours.time / 1e9,
        "peer": peers.cudnn(case)[0] if cudnn else None,
        "cudnn_ms": cudnn.time if cudnn else None,
        "vs_cudnn": ratio("cudnn", "ours"),
        "vs_unfused": ratio("unfused", "ours"),
        "memory_of_cudnn": _peak_bytes(programs["ours"]) / _peak_bytes(programs["cudnn"]) if cudnn else None,
        "portable_vs_cudnn": ratio("cudnn", "portable"),
        "deterministic_vs_default": ratio("ours", "deterministic"),
        "loop_wall_of_kernels": loop.wall / loop.time if loop else None,
    }
