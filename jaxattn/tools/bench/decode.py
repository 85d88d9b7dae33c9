"""`jaxattn bench decode`."""

import functools
from dataclasses import asdict, replace
from enum import StrEnum
from typing import Annotated, Any

import jax
import typer

from jaxattn.lowering.runtime import target
from jaxattn.tools import samples
from jaxattn.tools.bench import listed, report, sustained
from jaxattn.tools.bench.listed import Listed
from jaxattn.tools.bench.timing import copy_bandwidth, on_cuda, untuned
from jaxattn.tools.workloads.attention import Attention
from jaxattn.tools.workloads.paged_attention import Paged
from jaxattn.tools.workloads.sparse_attention import Sparse

WORKLOADS = (Paged, Sparse)
LARGE_CACHE = 256 * 10**6
"""Bytes. FP8 pages are summed up only from here on: with less, launching takes much of the time."""

RATIOS = (
    "vs_cudnn",
    "vs_jnp",
    "page16_of_contiguous",
    "page64_of_contiguous",
    "fp8_over_page16",
    "fp8_over_page64",
    "fp8_by_head_over_16_bit",
    "fp8_v_by_head_over_16_bit",
    "fp8_over_16_bit",
    "fp8_qk_over_16_bit",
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
    cases = [case for case in listed.cases("decode") if case.set in sets]
    rows = report.collect(cases, functools.partial(measure, copy=copy), csv)
    typer.echo(f"Copy bandwidth: {copy:.0f} GB/s")
    for name in Set:
        if chosen := [{k: v for k, v in row.items() if k != "set"} for row in rows if row["set"] == name]:
            report.show(name, chosen, RATIOS)


def ways(call: Attention) -> dict[str, Attention]:
    """One shape's keys, laid out in each way that it can be served. The others are measured against the first."""
    if type(call) is not Attention:
        return {"ours": call}
    if call.q_len == call.kv_len:
        fp8 = replace(call, fp8="qkv")
        coarse = {"fp8_by_head": replace(fp8, head_scaled="qkv"), "fp8_v_by_head": replace(fp8, head_scaled="v")}
        return {"ours": call, **coarse, "fp8": fp8, "fp8_qk": replace(call, fp8="qk")}
    paged = {f"page{size}": Paged(**asdict(call), page=size) for size in (16, 64)}
    return {"ours": call, **paged, **{f"fp8_{name}": replace(way, fp8="kv") for name, way in paged.items()}}


def _times(case: Listed) -> dict[str, float]:
    """The microseconds of each way and each peer. A wrong result is not timed."""
    call: Attention = case.call
    x, plain, prefill = call.draw(), call.peer().forward, call.q_len == call.kv_len
    calls: dict[str, Any] = {name: (way.forward, way.sample()) for name, way in ways(call).items()}
    if on_cuda() and "v" in x and not prefill:
        calls["cudnn"] = call.jax_nn("cudnn"), x
    elif not prefill:
        calls["jnp"] = plain, x
    programs = {name: (sustained.Loop(function, [inputs]), [inputs]) for name, (function, inputs) in calls.items()}
    expected = jax.jit(plain, compiler_options=untuned())(x)
    for name, (program, inputs) in programs.items():
        error = float(samples.difference(program(*inputs), expected))
        limit = samples.LARGEST_FP8_DIFFERENCE if "fp8" in name else samples.LARGEST_DIFFERENCE
        if not error <= limit and (name != "cudnn" or call.q_len == 1):
            raise RuntimeError(f"{case.name}: {name} differs from jnp by {error:.3g} of its norm")
    return dict(zip(programs, sustained.race(list(programs.values())), strict=True))


def measure(case: Listed, copy: float) -> report.Row:
    call: Attention = case.call
    times = _times(case)
    cache, prefill = call.cache_bytes(), call.q_len == call.kv_len
    bandwidth = None if prefill else call.bytes_moved() / times["ours"] / 1e3

    def ratio(slower: str, faster: str, counts: bool = True) -> float | None:
        return times[slower] / times[faster] if counts and {slower, faster} <= times.keys() else None

    large = cache >= LARGE_CACHE or case.set == Set.small
    return {
        "set": case.set,
        "name": case.name,
        "cache_MB": None if prefill else cache / 1e6,
        "µs": times["ours"],
        "GB/s": bandwidth,
        "of_copy": bandwidth and bandwidth / copy,
        "TFLOP/s": call.flops() / times["ours"] / 1e6,
        "vs_cudnn": ratio("cudnn", "ours"),
        "vs_jnp": ratio("jnp", "ours"),
        "page16_of_contiguous": ratio("ours", "page16"),
        "page64_of_contiguous": ratio("ours", "page64"),
        "fp8_over_page16": ratio("page16", "fp8_page16", large),
        "fp8_over_page64": ratio("page64", "fp8_page64", large),
        "fp8_by_head_over_16_bit": ratio("ours", "fp8_by_head"),
        "fp8_v_by_head_over_16_bit": ratio("ours", "fp8_v_by_head"),
        "fp8_over_16_bit": ratio("ours", "fp8"),
        "fp8_qk_over_16_bit": ratio("ours", "fp8_qk"),
    }
