"""The launches of the decode kernels."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.attention.decode import LEAST_SHARE, DecodeAttention
from jaxattn.configs.attention.decode_problem import DecodeProblem, Piece
from jaxattn.configs.attention.latent import HopperLatentAttention
from jaxattn.configs.tiles import cdiv, power_of_two
from jaxattn.kernels.attention.decode.forward import attention_decode
from jaxattn.kernels.attention.decode.merge import attention_decode_merge
from jaxattn.kernels.attention.decode.records import Caches, Format, Packing, Parts, Plan, Results, Run, Store
from jaxattn.kernels.attention.hopper.latent import attention_latent_sm90
from jaxattn.kernels.attention.records import Operand, Tiling
from jaxattn.lowering.attention.layout import Layout
from jaxattn.lowering.quantize.operands import E4M3_FNUZ
from jaxattn.lowering.runtime.batch import example_table
from jaxattn.lowering.runtime.launch import launch
from jaxattn.lowering.runtime.records import L2_LINE, Output, Updated, compiler_options
from jaxattn.lowering.serving.operands import Cache
from jaxattn.lowering.serving.runs import cut, namespace, running_sum

type DecodeConfig = DecodeAttention | HopperLatentAttention

_MERGED = 4096
"""The numbers that a program of the merge holds at once."""


def decode(
    layout: Layout, problem: DecodeProblem, config: DecodeConfig, runs: Run, k: Cache, v: Cache | None, table: Any
) -> list[jax.Array]:
    """`out [examples, tokens, Hq, Dv]` and `lse [examples, tokens, Hq]`.

    `layout` gives q and the options. The caches are `[..., rows, Hkv, D]`, with `[..., rows or 1, Hkv or 1, groups]`
    scales. `table` is `[..., sequences, pages]`, or None if the rows are in order.
    """
    arch, batch, q = layout.arch, layout.batch, layout.operands.q
    tokens, heads = problem.packing(config.block_rows)
    formats = _format(k, problem.key_pieces, arch), _format(v or k, problem.value_pieces, arch)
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
    packing = Packing(tokens, heads, problem.lanes(config.block_rows), problem.page_size, *formats, branch)
    plan = _plan(cut(runs, tokens, q.shape[-3]), batch, config)

    def store(cache: Cache | None) -> Any:
        return cache and Store(*(x if x is None else Operand(x, example_table(x.shape, batch)) for x in cache))

    listed = (None,) * 3 if table is None else (layout.operand(table), *table.shape[-2:])
    rows, slots = (math.prod(batch), *q.shape[-3:-1]), (2 * config.shares, packing.lanes, tokens * heads)
    parts = Parts(
        Output((*slots, problem.value_dim), jnp.float32),
        Output(slots, jnp.float32),
        Output((config.shares,), jnp.int32),
    )
    out, lse, *left = launch(
        *(kernel, config.shares * packing.lanes, arch, options),
        q=layout.operand(q),
        caches=Caches(store(k), store(v), k.rows.shape[-3], *listed),
        scene=layout.scene,
        plan=plan,
        results=Results(
            Output((*rows, problem.value_dim), q.dtype), Output(rows, jnp.float32), parts if _may_split(plan) else None
        ),
        spec=layout.spec,
        tiling=tiling,
        packing=packing,
        **more,
    )
    if not left:
        return [out, lse]
    room = _MERGED // max(16, power_of_two(problem.value_dim))
    together = min(power_of_two(cdiv(config.shares, plan.tiles) + 1), room)
    band = min(room // together, power_of_two(tokens * heads))
    return launch(
        *(attention_decode_merge, config.shares * packing.lanes * cdiv(tokens * heads, band), arch, {"num_warps": 4}),
        parts=Parts(*left),
        plan=plan,
        q_size=q.shape[-3],
        out=Updated(out),
        lse=Updated(lse),
        spec=layout.spec,
        packing=packing,
        ROWS=band,
        PARTS=together,
    )


def _format(cache: Cache, pieces: tuple[Piece, ...], arch: Architecture) -> Format:
    tokens, heads, groups = (1, 1, 1) if cache.scales is None else cache.scales.shape[-3:]
    fnuz, ptx = cache.rows.dtype == E4M3_FNUZ, arch.platform == "cuda"
    return Format(cache.rows.shape[-1], pieces, fnuz, tokens > 1, heads, groups, ptx)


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
