"""The launches of the decode kernels."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn import formats
from jaxattn.configs.architectures import Architecture
from jaxattn.configs.attention.decode import LEAST_SHARE, DecodeAttention
from jaxattn.configs.attention.decode_problem import Piece
from jaxattn.configs.attention.latent import HopperLatentAttention
from jaxattn.configs.tiles import cdiv, power_of_two
from jaxattn.kernels.attention.decode.forward import attention_decode
from jaxattn.kernels.attention.decode.merge import attention_decode_merge
from jaxattn.kernels.attention.decode.records import CacheLayout, Caches, Packing, Parts, Plan, Results, Run, Store
from jaxattn.kernels.attention.hopper.latent import attention_latent_sm90
from jaxattn.kernels.attention.records import Tensor, Tiling
from jaxattn.lowering.attention.layout import Layout
from jaxattn.lowering.attention.operands import AttentionOperands, Cache, PagedKV
from jaxattn.lowering.attention.runs import cut, namespace, running_sum, runs_of
from jaxattn.lowering.runtime.batch import example_table
from jaxattn.lowering.runtime.launch import launch
from jaxattn.lowering.runtime.records import L2_LINE, Output, Updated, compiler_options

type DecodeConfig = DecodeAttention | HopperLatentAttention

_MERGED = 4096
"""The numbers that a program of the merge holds at once."""


def forward(layout: Layout, config: DecodeConfig) -> list[jax.Array]:
    """`out [examples, tokens, Hq, Dv]`, and the terms of `lse [examples, tokens, Hq]`, from any KV source."""
    runs, layout = runs_of(layout.operands), replace(layout, operands=_in_rows(layout.operands))
    arch, batch, problem, q, kv = layout.arch, layout.batch, layout.problem, layout.operands.q, layout.operands.kv
    k, v = kv[:2]
    tokens, heads = problem.packing(config.block_rows)
    stored = _cache_layout(k, problem.key_pieces, arch), _cache_layout(v or k, problem.value_pieces, arch)
    tiling = Tiling(config.block_rows, config.block_k, key_major=False, never_empty=True)
    if isinstance(config, DecodeAttention):
        kernel, tiling, more = attention_decode, tiling._replace(chiplets=config.chiplets), {}
        stages = config.compiler_stages(problem, arch)
        options = compiler_options(arch, config.warps, stages, config.waves_per_eu, config.buffer_loads)
        if arch.name == "sm90" and problem.kv_heads > 1 and problem.row_bytes[0] < L2_LINE:
            options["whole_lines"] = True  # Neighbouring heads share a line, and different programs read them.
        branch = config.block_rows < 16 * config.warps and (arch.platform != "cuda" or config.block_rows >= 64)
    else:
        kernel, options, more, branch = attention_latent_sm90, {"num_warps": 4}, {"STAGES": config.stages}, True
    packing = Packing(tokens, heads, problem.lanes(config.block_rows), problem.page_size, *stored, branch)
    plan = _plan(cut(runs, tokens, q.shape[-3]), batch, config)

    def store(cache: Cache | None) -> Any:
        return cache and Store(*(x if x is None else Tensor(x, example_table(x.shape, batch)) for x in cache))

    listed = (layout.tensor(kv.table), *kv.table.shape[-2:]) if isinstance(kv, PagedKV) else (None,) * 3
    rows, slots = (math.prod(batch), *q.shape[-3:-1]), (2 * config.shares, packing.lanes, tokens * heads)
    terms = layout.operands.lse_terms
    parts = Parts(
        Output((*slots, problem.value_dim), jnp.float32),
        (Output(slots, jnp.float32),) * terms,
        Output((config.shares,), jnp.int32),
    )
    results = Results(
        Output((*rows, problem.value_dim), layout.options.dtype),
        (Output(rows, jnp.float32),) * terms,
        parts if _may_split(plan) else None,
    )
    arrays = launch(
        kernel,
        config.shares * packing.lanes,
        arch,
        options,
        q=layout.tensor(q),
        caches=Caches(store(k), store(v), k.rows.shape[-3], *listed),
        params=layout.params,
        plan=plan,
        results=results,
        spec=layout.spec,
        tiling=tiling,
        packing=packing,
        **more,
    )
    if results.parts is None:
        return arrays
    out, lse, parts = jax.tree.unflatten(jax.tree.structure(results), arrays)
    room = _MERGED // max(16, power_of_two(problem.value_dim))
    together = min(power_of_two(cdiv(config.shares, plan.tiles) + 1), room)
    band = min(room // together, power_of_two(tokens * heads))
    return launch(
        attention_decode_merge,
        config.shares * packing.lanes * cdiv(tokens * heads, band),
        arch,
        {"num_warps": 4},
        parts=parts,
        plan=plan,
        q_size=q.shape[-3],
        out=Updated(out),
        lse=tuple(map(Updated, lse)),
        spec=layout.spec,
        packing=packing,
        ROWS=band,
        PARTS=together,
    )


def _in_rows(operands: AttentionOperands) -> AttentionOperands:
    """With the tokens of q and of the cache on one axis each, and without the bounds that the runs now hold."""
    visibility = operands.visibility
    band = {name: None if getattr(visibility, name) is None else 0 for name in ("lower", "upper")}
    operands = operands._replace(visibility=visibility._replace(q_length=None, kv_length=None, **band))
    if not isinstance(kv := operands.kv, PagedKV):
        return operands
    q, k, v = jax.tree.map(lambda x: jax.lax.collapse(x, -4, -2), (operands.q, kv.k, kv.v))
    return operands._replace(q=q, kv=kv._replace(k=k, v=v))


def _cache_layout(cache: Cache, pieces: tuple[Piece, ...], arch: Architecture) -> CacheLayout:
    tokens, heads, groups = (1, 1, 1) if cache.scales is None else cache.scales.shape[-3:]
    numbers, ptx = formats.of(cache.rows.dtype), arch.platform == "cuda"
    return CacheLayout(cache.rows.shape[-1], pieces, numbers, tokens > 1, heads, groups, ptx)


def _plan(tiles: Run, batch: tuple[int, ...], config: DecodeConfig) -> Plan:
    xp, each = namespace(tiles), tiles.size.shape[-1]
    tiles = Run(*(xp.broadcast_to(x, (*batch, each)).ravel() for x in tiles))
    # A tile that sees nothing takes one step too, so that some program writes its zeros.
    steps = xp.maximum(cdiv(tiles.stop_key, config.block_k) - tiles.first_key // config.block_k, 1)
    table = xp.stack([running_sum(steps), *tiles]).astype(np.int32)
    return Plan(table, steps.size, each, config.shares, LEAST_SHARE)


def _may_split(plan: Plan) -> bool:
    if plan.shares == 1 or not isinstance(plan.table, np.ndarray):
        return bool(plan.shares > 1)
    ends = plan.table[0]
    size = max(cdiv(ends[-1], plan.shares), plan.least)
    return not np.isin(np.arange(size, ends[-1], size), ends).all()
