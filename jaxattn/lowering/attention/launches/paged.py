"""The launches of a paged call with prompts, on sm90."""

import math
from dataclasses import replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.configs.attention.decode import DecodeAttention, few
from jaxattn.configs.attention.hopper import BLOCK_Q, parts
from jaxattn.configs.attention.paged import HopperPagedAttention, for_few_queries, tile_heads
from jaxattn.configs.tiles import cdiv
from jaxattn.kernels.attention.decode.records import Run
from jaxattn.kernels.attention.description import Visibility
from jaxattn.kernels.attention.hopper.forward import Overlap
from jaxattn.kernels.attention.hopper.matrices import RAGGED_ROWS
from jaxattn.kernels.attention.hopper.page_loaders import Loading
from jaxattn.kernels.attention.hopper.paged import attention_paged_sm90
from jaxattn.kernels.attention.hopper.pages import Pages
from jaxattn.kernels.attention.hopper.query_major import Depths
from jaxattn.kernels.attention.records import Pairwise, Schedule, Tensor, Tiling
from jaxattn.lowering.attention import fp8, plain, visits
from jaxattn.lowering.attention.launches import decode
from jaxattn.lowering.attention.launches.hopper import descriptors
from jaxattn.lowering.attention.layout import Layout, heads_together
from jaxattn.lowering.attention.operands import AttentionOperands, Cache, DenseKV, Static
from jaxattn.lowering.attention.runs import at_places, cut, divided, narrowed_runs, runs_of
from jaxattn.lowering.runtime.launch import launch
from jaxattn.lowering.runtime.records import Output


def forward(layout: Layout, config: HopperPagedAttention) -> list[jax.Array]:
    """As the decode kernels' `forward`."""
    problem, runs = layout.problem, narrowed_runs(layout.operands)
    if layout.operands.kv.q_lengths is None and (problem.longest_run > few(problem) or not problem.invariant):
        return _prompts(layout, config, runs)
    many, rest = divided(runs, few(problem), problem.packed)
    short = cast(DecodeAttention, for_few_queries(problem, layout.arch).config)
    return decode.complete(layout, short, rest, _prompts(layout, config, many))


def _prompts(layout: Layout, config: HopperPagedAttention, runs: Run) -> list[jax.Array]:
    if config.widened:
        operands = layout.operands._replace(kv=fp8.widened_pages(layout.operands.kv, layout.options))
        options = replace(layout.options, groups=(0, 0, 0))
        layout = replace(layout, operands=operands, options=options, problem=layout.problem.widened())
    results = _parts(layout, config, runs)
    if config.splits == 1:
        return results
    outs, *lses = (x.reshape(-1, config.splits, *x.shape[1:]).swapaxes(0, 1) for x in results)
    out, lse = plain.merge(outs, lses)
    return [out.astype(layout.options.dtype), *lse]


def _parts(layout: Layout, config: HopperPagedAttention, runs: Run) -> list[jax.Array]:
    """With splits, an example's parts follow one another, in fp32."""
    problem, units, splits = layout.problem, layout.arch.units, config.splits
    tiling = Tiling(BLOCK_Q, config.block_k, False, True, sharing=tile_heads(problem), page_size=problem.page_size)
    tokens, heads = BLOCK_Q // tiling.sharing, problem.q_heads // tiling.sharing
    tiles = _tiles(layout, runs, tokens)
    listed, box, layout = _visits(layout, tiles, tiling), _box(layout), decode.in_rows(layout)
    caches, keys, values = decode.caches_of(layout)
    total, count = len(tiles) * splits * heads, cast(Any, len(tiles))
    if problem.packed and math.prod(layout.batch) == 1:  # The tiles that are left over come last.
        used = (tiles[:, Run._fields.index("size")] > 0).sum(dtype=jnp.int32)
        count = jnp.maximum(used, cdiv(min(total, units), splits * heads))[None]
    walked, readers = problem.kv_size * sum(problem.row_bytes), problem.group // tiling.sharing
    together = max(heads_together(walked, readers, 2 * units, cdiv(problem.longest_run, tokens)), readers)
    q, examples = layout.tensor(layout.operands.q)
    out, lse = decode.result_arrays(layout)
    if splits > 1:
        out, lse = jax.tree.map(lambda x: Output((x.shape[0] * splits, *x.shape[1:]), jnp.float32), (out, lse))
    warps, registers = (1, 24) if box else (4, 72) if problem.fp8 else (2, 40)

    def copied(cache: Cache) -> Tensor:
        rows, examples = layout.tensor(cache.rows)
        return Tensor(descriptors(rows, box, parts(rows.shape[-1]), ragged=True) if box else (), examples)

    return launch(
        attention_paged_sm90,
        min(total, units),
        layout.arch,
        {"num_warps": 8},
        q=Tensor(descriptors(q, tokens, parts(problem.head_dim), ragged=True), examples),
        k=copied(layout.operands.kv.k),
        v=copied(layout.operands.kv.v),
        params=layout.params._replace(pages=Pages(caches, tiles, listed, splits if splits > 1 else None)),
        schedule=Schedule(None, heads, count, 1, min(together, heads), None, None),
        out=out,
        lse=lse,
        counter=Output((1,), jnp.int32, zeroed=True) if total > units else None,
        spec=layout.spec,
        tiling=tiling,
        depths=Depths(config.q_stages, config.kv_stages, config.kv_stages),
        overlap=Overlap(take_turns=True, lazy_softmax=True),
        keys=Loading(keys, parts(problem.head_dim)),
        values=Loading(values, parts(problem.value_dim)),
        WARPS=warps,
        REGISTERS=registers,
    )[: 1 + len(lse)]


def _visits(layout: Layout, tiles: jax.Array, tiling: Tiling) -> Pairwise | None:
    """`Pages.visits`: those of a dense call whose queries are the tiles' rows."""
    operands, kv = layout.operands, layout.operands.kv
    if operands.visibility.mask_fn is None:
        return None
    tiling = tiling._replace(own=tiling.own // tiling.sharing)
    run = Run(*jnp.unstack(tiles.reshape(*layout.batch, -1, 1, tiles.shape[-1]), axis=-1)[: len(Run._fields)])
    positions = jnp.minimum(run.query + jnp.arange(tiling.own, dtype=jnp.int32), run.q_stop - 1)
    first, last = jnp.maximum(positions + run.lower, run.first_key), jnp.minimum(positions, run.stop_key - 1)
    sequences, positions, first, last = (
        jnp.broadcast_to(x, positions.shape).reshape(*layout.batch, -1) for x in (run.sequence, positions, first, last)
    )
    q, k = (
        jax.ShapeDtypeStruct((*layout.batch, size, 1, 1), operands.q.dtype)
        for size in (positions.shape[-1], kv.table.shape[-1] * layout.problem.page_size)
    )
    mask_fn = at_places(operands.visibility.mask_fn, sequences, positions)
    dense = AttentionOperands(
        q, DenseKV(Cache(k), Cache(k)), Visibility(first_key=first, last_key=last, mask_fn=mask_fn)
    )
    return layout.pairwise(visits.visit_list(*replace(layout, operands=dense).classify(tiling), tiling))


def _box(layout: Layout) -> int:
    """The rows that the copy engine takes at a time, or 0 if it cannot bring these pages."""
    (kv, visibility), problem = layout.operands[1:3], layout.problem
    box, lower = math.gcd(problem.page_size, 64), visibility.lower
    long_window = lower is None or (isinstance(lower, Static) and -lower.value >= box)
    addressable = math.prod(kv.k.rows.shape[:-2]) < RAGGED_ROWS.value > math.prod(kv.v.rows.shape[:-2])
    return box if box >= 16 and long_window and addressable and not any(layout.options.groups) else 0


def _tiles(layout: Layout, runs: Run, tokens: int) -> jax.Array:
    """`Pages.tiles`"""
    kv, batch, page_size = layout.operands.kv, layout.batch, layout.problem.page_size
    (pages, *_), width = kv.k.rows.shape[-4:], kv.table.shape[-1]
    tiles, whole = cut(runs, tokens, layout.operands.q.shape[-3]), runs_of(layout.operands)
    first, stop = (x[..., 1:-1] if layout.problem.packed else x for x in (whole.query + whole.lower, whole.stop_key))
    starts = np.arange(width, dtype=np.int32) * page_size
    seen = (starts + page_size > jnp.asarray(first)[..., None]) & (starts < jnp.asarray(stop)[..., None])
    holes = (seen & ((kv.table < 0) | (kv.table >= pages))).any(-1)
    shape = *batch, tiles.size.shape[-1]
    holes = jnp.take_along_axis(
        jnp.broadcast_to(holes, (*batch, holes.shape[-1])), jnp.broadcast_to(tiles.sequence, shape), -1
    )
    examples = np.arange(math.prod(batch), dtype=np.int32).reshape(*batch, 1)
    fields = *tiles, examples, holes | (tiles.q_stop > width * page_size)
    return jnp.stack([jnp.broadcast_to(x, shape).astype(jnp.int32).ravel() for x in fields], -1)
