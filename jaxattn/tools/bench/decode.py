"""`jaxattn bench decode`."""

import functools
from collections.abc import Callable
from enum import StrEnum
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import typer

from jaxattn.lowering.runtime import target
from jaxattn.tools.bench import cold, report
from jaxattn.tools.bench.attention import LARGEST_DIFFERENCE, difference
from jaxattn.tools.bench.attention_cases import Arrays, Case, all_cases
from jaxattn.tools.bench.decode_cases import SHAPES, arrays, ways
from jaxattn.tools.bench.timing import copy_bandwidth, on_cuda, untuned

LARGEST_FP8_DIFFERENCE = 0.08
"""From the result on the 16-bit inputs, as a share of its norm. Rounding one operand to FP8 moves it by about 0.027."""
LARGE_CACHE = 256 * 10**6
"""Bytes. FP8 pages are summed up only from here on: with less, launching takes much of the time."""

RATIOS = (
    *("vs_cudnn", "vs_jnp", "page16_of_contiguous", "page64_of_contiguous"),
    *("fp8_over_page16", "fp8_over_page64", "fp8_over_16_bit", "fp8_qk_over_16_bit"),
)


class Set(StrEnum):
    decode = "decode"
    latent = "latent"
    fp8 = "fp8"
    small = "small"


def command(
    sets: Annotated[list[Set] | None, report.SETS] = None,
    csv: report.CsvOption = None,
) -> None:
    """Decoding from contiguous, paged, FP8, latent and sparse caches, and FP8 prefill. Ratios above 1 are gains."""
    sets = sets or ([name for name in Set if name != Set.small] if target.local_gpu() else [Set.small])
    report.check_csv_path(csv)
    copy = copy_bandwidth()
    cases = [case for case in all_cases(SHAPES) if case.set in sets]
    rows = report.collect(cases, functools.partial(measure, copy=copy), csv)
    typer.echo(f"Copy bandwidth: {copy:.0f} GB/s")
    for name in Set:
        if chosen := [{k: v for k, v in row.items() if k != "set"} for row in rows if row["set"] == name]:
            report.show(name, chosen, RATIOS)


def _cudnn(case: Case, x: Arrays) -> jax.Array:
    """Its causal mask is top-left, so it goes without: that is the same work, and for one query the same result."""
    lengths = x.get("lengths")
    return jax.nn.dot_product_attention(
        *(x["q"], x["k"], x["v"]),
        query_seq_lengths=None if lengths is None else jnp.full_like(lengths, case.q_len),
        key_value_seq_lengths=lengths,
        implementation="cudnn",
    )


def _times(case: Case, x: Arrays) -> tuple[dict[str, float], float]:
    """The microseconds of each way and each peer, and the wall time of the first. A wrong result is not timed."""
    served, prefill = ways(case), case.q_len == case.kv_len
    calls: dict[str, tuple[Callable[..., Any], Any]] = {
        name: (way, jax.jit(way.inputs)(x)) for name, way in served.items()
    }
    if on_cuda() and "v" in x and not prefill:
        calls["cudnn"] = functools.partial(_cudnn, case), x
    elif not prefill:
        calls["jnp"] = served["ours"].reference, x
    programs = {name: (cold.Program(function, [inputs]), [inputs]) for name, (function, inputs) in calls.items()}
    expected = jax.jit(served["ours"].reference, compiler_options=untuned())(x)
    for name, (program, inputs) in programs.items():
        error = float(difference(program(*inputs), expected, None))
        limit = LARGEST_FP8_DIFFERENCE if "fp8" in name else LARGEST_DIFFERENCE
        if not error <= limit and (name != "cudnn" or case.q_len == 1):
            raise RuntimeError(f"{case.name}: {name} differs from jnp by {error:.3g} of its norm")
    ours, inputs = programs["ours"]
    return dict(zip(programs, cold.race(list(programs.values())), strict=True)), ours.wall_time(inputs, cold.ROUNDS)


def measure(case: Case, copy: float) -> report.Row:
    x = jax.jit(functools.partial(arrays, case))()
    times, wall = _times(case, x)
    itemsize, prefill = x["q"].dtype.itemsize, case.q_len == case.kv_len
    keys = int(np.sum(case.documents or case.batch * int(case.options.get("topk", case.kv_len))))
    cache = keys * case.kv_heads * (case.head_dim + case.value_dim * ("v" in x)) * itemsize
    moved = cache + case.batch * case.q_len * case.q_heads * (case.head_dim + case.value_dim) * itemsize
    flops = case.flops(False) if prefill else 2 * keys * case.q_len * case.q_heads * (case.head_dim + case.value_dim)
    bandwidth = None if prefill else moved / times["ours"] / 1e3

    def ratio(slower: str, faster: str, counts: bool = True) -> float | None:
        return times[slower] / times[faster] if counts and {slower, faster} <= times.keys() else None

    large = cache >= LARGE_CACHE or case.set == Set.small
    return {
        "set": case.set,
        "name": case.name,
        "cache_MB": None if prefill else cache / 1e6,
        "µs": times["ours"],
        "wall_µs": wall,
        "GB/s": bandwidth,
        "of_copy": bandwidth and bandwidth / copy,
        "TFLOP/s": flops / times["ours"] / 1e6,
        "vs_cudnn": ratio("cudnn", "ours"),
        "vs_jnp": ratio("jnp", "ours"),
        "page16_of_contiguous": ratio("ours", "page16"),
        "page64_of_contiguous": ratio("ours", "page64"),
        "fp8_over_page16": ratio("page16", "fp8_page16", large),
        "fp8_over_page64": ratio("page64", "fp8_page64", large),
        "fp8_over_16_bit": ratio("ours", "fp8"),
        "fp8_qk_over_16_bit": ratio("ours", "fp8_qk"),
    }
