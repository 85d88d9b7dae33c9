"""The launches of the decode kernels."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn import formats
from jaxattn.configs.attention.decode import INVARIANT_SHARE, LEAST_SHARE, DecodeAttention, few, for_prompts, reloads
from jaxattn.configs.attention.decode_problem import Piece, narrowed
from jaxattn.configs.attention.latent import HopperLatentAttention
from jaxattn.configs.attention.portable import RELOADED_BYTES
from jaxattn.configs.tiles import cdiv, power_of_two
from jaxattn.kernels.attention.decode.forward import attention_decode
from jaxattn.kernels.attention.decode.merge import attention_decode_merge
from jaxattn.kernels.attention.decode.records import (
    CacheLayout,
    Caches,
    Lengths,
    Packing,
    Parts,
    Plan,
    Results,
    Run,
    Store,
)
from jaxattn.kernels.attention.hopper.latent import attention_latent_sm90
from jaxattn.kernels.attention.records import Tensor, Tiling
from jaxattn.lowering.attention.layout import Layout
from jaxattn.lowering.attention.operands import Cache, PagedKV
from jaxattn.lowering.attention.runs import cut, divided, namespace, narrowed_runs
from jaxattn.lowering.runtime import compiler
from jaxattn.lowering.runtime.batch import example_table, per_example
from jaxattn.lowering.runtime.launch import launch
from jaxattn.lowering.runtime.records import L2_LINE, Output, Updated, compiler_options

type DecodeConfig = DecodeAttention | HopperLatentAttention

_MERGED = 32
"""The numbers that a thread holds at once in the second kernel's merge. In a fused one it holds twice as many."""
_MERGE_THREADS = 128
"""Of the second kernel."""


def forward(layout: Layout, config: DecodeConfig) -> list[jax.Array]:
    """`out [examples, tokens, Hq, Dv]`, and the terms of `lse [examples, tokens, Hq]`, from any KV source."""
    problem, runs = layout.problem, narrowed_runs(layout.operands)
    if not problem.invariant or problem.longest_run <= few(problem):
        return _attend(layout, config, runs, _lengths(layout))
    many, rest = divided(runs, few(problem), problem.packed)
    return complete(layout, config, rest, _attend(layout, for_prompts(problem, layout.arch), many))


def complete(layout: Layout, config: DecodeConfig, runs: Run, results: Sequence[jax.Array]) -> list[jax.Array]:
    """Adds the runs of few queries to the `results` of the others."""
    problem = layout.problem.with_runs_of(few(layout.problem))
    return _attend(replace(layout, problem=problem), config, runs, earlier=results)


def in_rows(layout: Layout) -> Layout:
    """With the tokens of q and of the cache on one axis each, and without the bounds that runs hold."""
    operands, visibility = layout.operands, layout.operands.visibility
    band = {name: None if getattr(visibility, name) is None else 0 for name in ("lower", "upper")}
    operands = operands._replace(visibility=visibility._replace(q_length=None, kv_length=None, **band))
    if isinstance(kv := operands.kv, PagedKV):
        q, k, v = jax.tree.map(lambda x: jax.lax.collapse(x, -4, -2), (operands.q, kv.k, kv.v))
        operands = operands._replace(q=q, kv=kv._replace(k=k, v=v))
    return replace(layout, operands=operands)


def caches_of(layout: Layout) -> tuple[Caches, CacheLayout, CacheLayout]:
    """Of a layout `in_rows`."""
    kv, problem = layout.operands.kv, layout.problem
    # For a copy with a policy, CUDA 12's assembler names registers that it never sets.
    eviction = "evict_first" if layout.arch.name == "sm90" and not compiler.for_cuda_12(layout.arch) else ""

    def store(cache: Cache | None) -> Any:
        return cache and Store(*(x if x is None else Tensor(x, example_table(x.shape, layout.batch)) for x in cache))

    def form(cache: Cache, pieces: tuple[Piece, ...]) -> CacheLayout:
        tokens, heads, groups = (1, 1, 1) if cache.scales is None else cache.scales.shape[-3:]
        numbers, ptx = formats.of(cache.rows.dtype), layout.arch.platform == "cuda"
        pinned = layout.arch.radeon and numbers.bits == 8
        return CacheLayout(cache.rows.shape[-1], pieces, numbers, tokens > 1, heads, groups, ptx, pinned, eviction)

    listed = (layout.tensor(kv.table), *kv.table.shape[-2:]) if isinstance(kv, PagedKV) else (None,) * 3
    caches = Caches(store(kv.k), store(kv.v), kv.k.rows.shape[-3], *listed)
    return caches, form(kv.k, problem.key_pieces), form(kv.v or kv.k, problem.value_pieces)


def result_arrays(layout: Layout) -> tuple[Output, tuple[Output, ...]]:
    """Of a layout `in_rows`."""
    rows = math.prod(layout.batch), *layout.operands.q.shape[-3:-1]
    lse = (Output(rows, jnp.float32),) * layout.operands.lse_terms
    return Output((*rows, layout.problem.value_dim), layout.options.dtype), lse


def _attend(
    layout: Layout, config: DecodeConfig, runs: Run, lengths: Lengths | None = None, earlier: Sequence[jax.Array] = ()
) -> list[jax.Array]:
    arch, problem, plan = layout.arch, layout.problem, _plan(layout, config, runs, lengths)
    layout = in_rows(layout)
    caches, keys, values = caches_of(layout)
    tokens, heads = problem.packing(config.block_rows)
    tiling = Tiling(config.block_rows, config.block_k, key_major=False, never_empty=True)
    if isinstance(config, DecodeAttention):
        kernel, tiling, more = attention_decode, tiling._replace(chiplets=config.chiplets), {}
        if reloads(problem, arch):
            tiling, part = tiling._replace(reload=True), RELOADED_BYTES // problem.itemsize
            keys, values = (x._replace(pieces=narrowed(x.pieces, part)) for x in (keys, values))
        stages = config.compiler_stages(problem, arch)
        options = compiler_options(arch, config.warps, stages, config.waves_per_eu, config.buffer_loads)
        if arch.name == "sm90" and problem.kv_heads > 1 and problem.row_bytes[0] < L2_LINE:
            options["whole_lines"] = True  # Neighbouring heads share a line, and different programs read them.
        branch = config.block_rows < 16 * config.warps and (arch.platform != "cuda" or config.block_rows >= 64)
    else:
        kernel, options, more, branch = attention_latent_sm90, {"num_warps": 4}, {"STAGES": config.stages}, True
    lanes, shares = problem.lanes(config.block_rows), config.splits * plan.tiles or config.shares
    held = _MERGED * (2 * 32 * options["num_warps"] if config.fused_merge else _MERGE_THREADS)
    room = held // max(16, power_of_two(problem.value_dim))
    together = min(power_of_two(config.splits or cdiv(shares, plan.tiles) + 1), room, _MERGED)
    # The shape of a merge decides the order of its sums.
    band = min(room // together, power_of_two(heads if problem.invariant else tokens * heads))
    packing = Packing(
        tokens,
        heads,
        lanes,
        problem.page_size,
        keys,
        values,
        branch,
        whole_rows=arch.name == "sm90" and config.block_rows >= 16 * options["num_warps"] >= 64,
        by_tile=config.splits > 0,
        searched=32 if config.splits or plan.tiles <= 32 else 512,  # One warp's worth takes no barriers.
        merged_rows=band,
        merged_parts=together,
    )

    out, lse = result_arrays(layout)
    slots = shares * (1 if config.splits else 2), lanes, tokens * heads
    parts = Parts(
        Output((*slots, problem.value_dim), jnp.float32),
        (Output(slots, jnp.float32),) * len(lse),
        Output((plan.tiles * lanes, 2), jnp.int32) if config.fused_merge else None,
        None if config.fused_merge else Output((shares, 2), jnp.int32),
    )
    results = Results(out, lse, parts if _may_split(plan, runs, tokens, config) else None)
    if earlier:
        results = results._replace(out=Updated(earlier[0]), lse=tuple(map(Updated, earlier[1:])))
    arrays = launch(
        kernel,
        shares * lanes,
        arch,
        options,
        q=layout.tensor(layout.operands.q),
        caches=caches,
        params=layout.params,
        plan=plan,
        results=results,
        spec=layout.spec,
        tiling=tiling,
        packing=packing,
        **more,
    )
    size = 1 + len(lse)
    final, rest = (arrays[-size:], arrays[:-size]) if earlier else (arrays[:size], arrays[size:])
    if results.parts is None or config.fused_merge:
        return final
    return launch(
        attention_decode_merge,
        (plan.tiles if config.splits else shares) * lanes * cdiv(tokens * heads, band),
        arch,
        {"num_warps": _MERGE_THREADS // arch.wave_size},
        parts=jax.tree.unflatten(jax.tree.structure(parts), rest),
        plan=plan,
        q_size=layout.operands.q.shape[-3],
        out=Updated(final[0]),
        lse=tuple(map(Updated, final[1:])),
        spec=layout.spec,
        packing=packing,
    )


def _lengths(layout: Layout) -> Lengths | None:
    kv, batch = layout.operands.kv, layout.batch
    if not isinstance(kv, PagedKV) or kv.kv_lengths is None or kv.bounds is not None:
        return None
    queries, keys = jax.tree.map(lambda x: per_example(x, batch), (kv.q_lengths, kv.kv_lengths))
    return Lengths(queries, keys, kv.table.shape[-1] * layout.problem.page_size)


def _plan(layout: Layout, config: DecodeConfig, runs: Run, lengths: Lengths | None) -> Plan:
    problem, batch = layout.problem, layout.batch
    tokens, _ = problem.packing(config.block_rows)
    if problem.packed:
        runs = cut(runs, tokens, layout.operands.q.shape[-3])
    count = np.broadcast_shapes(*map(np.shape, runs))[-1]
    each = 1 if problem.packed else cdiv(problem.longest_run, tokens)
    if isinstance(runs.size, int):
        runs = runs._replace(sequence=None, token=None)
    if lengths:
        runs = runs._replace(query=None, q_stop=None, stop_key=None)

    def laid_out(x: Any) -> Any:
        if isinstance(x, jax.Array) or np.size(x) > 1:
            return jnp.broadcast_to(x, (*batch, count)).ravel()
        return int(np.ravel(x)[0])

    least = cdiv(INVARIANT_SHARE, config.block_k) if problem.invariant else LEAST_SHARE
    tiles = math.prod(batch) * count * each
    divisors = count if math.prod(batch) > 1 else None, each if each > 1 else None
    return Plan(jax.tree.map(laid_out, runs), lengths, *divisors, tiles, config.splits or config.shares, least)


def _may_split(plan: Plan, runs: Run, tokens: int, config: DecodeConfig) -> bool:
    if plan.shares == 1 or config.splits or namespace(runs) is jnp:
        return bool(plan.shares > 1)
    tiles = cut(runs, tokens, 0)
    steps = np.maximum(cdiv(tiles.stop_key, config.block_k) - tiles.first_key // config.block_k, 1)
    ends = np.resize(steps, plan.tiles).cumsum()
    size = max(cdiv(ends[-1], plan.shares), plan.least)
    return not np.isin(np.arange(size, ends[-1], size), ends).all()
