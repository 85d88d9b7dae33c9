"""The launches of the sm90 attention kernels."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from triton.experimental.gluon.language import NVMMASharedLayout

from jaxattn.configs.attention.hopper import BLOCK_Q, HopperAttention, HopperAttentionGrad, block_k, dq_tiling, parts
from jaxattn.configs.tiles import cdiv
from jaxattn.kernels.attention.hopper import backward as backward_kernel
from jaxattn.kernels.attention.hopper import fp8, matrices, query_major
from jaxattn.kernels.attention.hopper.dq import attention_dq_sm90
from jaxattn.kernels.attention.hopper.forward import Overlap, attention_forward_sm90
from jaxattn.kernels.attention.hopper.key_major import Inputs
from jaxattn.kernels.attention.hopper.wide_backward import attention_dkdv_wide_sm90
from jaxattn.kernels.attention.portable.statistics import Statistics
from jaxattn.kernels.attention.records import Tensor, Tiling
from jaxattn.kernels.hopper import shared_layout
from jaxattn.lowering.attention.launches.portable import statistics
from jaxattn.lowering.attention.layout import Layout
from jaxattn.lowering.attention.operands import Residuals
from jaxattn.lowering.runtime.launch import launch
from jaxattn.lowering.runtime.records import Descriptor, Output, Updated

ROWS = matrices.ROWS.value


def forward(layout: Layout, config: HopperAttention, out: Output) -> list[jax.Array]:
    """`out`, and the terms of `layout.lse`."""
    tiling, lse = Tiling(BLOCK_Q, config.block_k, key_major=False, never_empty=True), layout.lse(config.splits)
    return _persistent(
        attention_forward_sm90,
        layout,
        tiling,
        config.splits,
        config.dynamic,
        inputs=_query_major_inputs(layout, tiling, config.staged_bias),
        out=out,
        lse=lse,
        depths=query_major.Depths(config.q_stages, config.kv_stages, config.kv_stages),
        overlap=Overlap(config.take_turns, config.lazy_softmax),
    )[: 1 + len(lse)]


def backward(
    layout: Layout, config: HopperAttentionGrad, residuals: Residuals, dq: Output, dk: Output, dv: Output
) -> tuple[jax.Array, jax.Array, jax.Array, Statistics]:
    operands, problem = layout.operands, layout.problem
    qk_parts, value_parts = config.widths(problem)
    stats, dq_sums = statistics(layout, residuals, BLOCK_Q, qk_parts[0] * config.fuse_dq)
    keys = block_k(problem)
    inputs = Inputs(
        _tiled(layout, operands.q, operands.visibility.q_length, config.block_q, qk_parts),
        _tiled(layout, operands.kv.k.rows, operands.visibility.kv_length, keys, qk_parts),
        _tiled(layout, operands.kv.v.rows, operands.visibility.kv_length, keys, value_parts),
        _tiled(layout, residuals.d_out, operands.visibility.q_length, config.block_q, value_parts),
        _bias(layout, config.staged_bias, config.block_q, keys),
        _vectors(stats.data, config.block_q),
    )
    if not config.share_heads:
        dk, dv = (replace(x, shape=(*x.shape[:2], problem.q_heads, x.shape[3])) for x in (dk, dv))
    arguments: dict[str, Any] = {"inputs": inputs, "dk": dk, "dv": dv}
    kernel = attention_dkdv_wide_sm90
    if problem.widest <= 128:
        kernel, arguments["dq_sums"] = backward_kernel.attention_backward_sm90, None
    if config.fuse_dq:
        strides, plain = (dq_sums.shape[1] * 256, 256, 1), NVMMASharedLayout(0, 32, rank=3)
        arguments["dq_sums"] = Descriptor(Updated(dq_sums), dq_sums.shape, strides, (1, 16, 256), plain)
    tiling = Tiling(
        keys, config.block_q, key_major=True, never_empty=True, sharing=problem.group if config.share_heads else 1
    )
    plan = backward_kernel.Plan(config.kv_stages, config.stages)
    d_k, d_v, *rest = _persistent(kernel, layout, tiling, config.splits, config.dynamic, plan=plan, **arguments)

    scaled = "scale" not in layout.options.wanted
    if config.fuse_dq:
        [d_q] = launch(
            backward_kernel.attention_dq_cast,
            problem.query_tiles(ROWS),
            layout.arch,
            {"num_warps": 8},
            sums=rest[-1],
            scale=layout.params.scores.scale if scaled else None,
            q_size=problem.q_size,
            rows=stats.rows,
            dq=dq,
            spec=layout.spec,
            WIDTH=qk_parts[0],
        )
    else:
        step, *depths = dq_tiling(problem)
        tiling = Tiling(BLOCK_Q, step, key_major=False, never_empty=True)
        d_q, *_ = _persistent(
            attention_dq_sm90,
            layout,
            tiling,
            1,
            config.dynamic,
            inputs=_query_major_inputs(layout, tiling, config.staged_bias, residuals.d_out),
            statistics=stats,
            dq=dq,
            depths=query_major.Depths(*depths),
            SCALED=scaled,
        )
    return d_q, d_k, d_v, stats


def _persistent(
    kernel: Any, layout: Layout, tiling: Tiling, splits: int, dynamic: bool, /, **arguments: Any
) -> list[jax.Array]:
    schedule = layout.schedule(tiling, splits)
    warps = 4 if tiling.key_major else 8  # Of the first role. The others are added to it.
    return launch(
        kernel,
        min(schedule.total, layout.arch.units),
        layout.arch,
        {"num_warps": warps},
        params=layout.params,
        schedule=schedule,
        counter=Output((1,), jnp.int32, zeroed=True) if dynamic else None,
        spec=layout.spec,
        tiling=tiling,
        **arguments,
    )


def _query_major_inputs(layout: Layout, tiling: Tiling, staged_bias: bool, *more: jax.Array) -> query_major.Inputs:
    q, (k, v), scales = layout.operands.q, (x.rows for x in layout.operands.kv), layout.params.scales
    q_length, kv_length = layout.operands.visibility[:2]
    return query_major.Inputs(
        tuple(_tiled(layout, x, q_length, tiling.own, parts(x.shape[-1])) for x in (q, *more)),
        _tiled(layout, k, kv_length, tiling.step, parts(k.shape[-1])),
        _tiled(layout, v, kv_length, tiling.step, parts(v.shape[-1])) if v.itemsize > 1 else _transposed(layout, v),
        _bias(layout, staged_bias, tiling.own, tiling.step),
        Tensor(() if scales is None or scales.k is None else (_vectors(scales.k, tiling.step),), None),
    )


def _transposed(layout: Layout, v: jax.Array) -> Tensor:
    problem, keys, [width] = layout.problem, fp8.KEYS.value, parts(v.shape[-1], whole=True)
    shape = (problem.examples, problem.kv_heads, cdiv(problem.kv_size, keys), width, keys)
    [blocks] = launch(
        fp8.attention_transpose_values,
        math.prod(shape[:3]),
        layout.arch,
        {"num_warps": 4},
        v=layout.tensor(v),
        kv_size=problem.kv_size,
        kv_length=layout.params.visibility.kv_length,
        out=Output(shape, v.dtype),
        spec=layout.spec,
        WIDTH=width,
    )
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(5))
    return Tensor((Descriptor(blocks, shape, strides, (1, 1, 1, width, keys), shared_layout(keys, 5, 8)),), None)


def _vectors(x: jax.Array, block: int) -> Descriptor:
    """Of fp32 numbers, one for each token along the last axis."""
    x = x.reshape(-1, x.shape[-1])
    return Descriptor(x, x.shape, (x.shape[1], 1), (1, block), NVMMASharedLayout(0, 32, rank=2))


def _bias(layout: Layout, staged: bool, queries: int, keys: int) -> Tensor:
    if not staged:
        return Tensor((), None)
    data, examples = layout.tensor(layout.operands.scores.bias)
    strides = tuple(math.prod(data.shape[axis + 1 :]) for axis in range(4))
    descriptor = Descriptor(data, data.shape, strides, (1, 1, queries, keys), shared_layout(keys, 4))
    return Tensor((descriptor,), examples)


def _tiled(layout: Layout, x: jax.Array, lengths: jax.Array | None, rows: int, widths: tuple[int, ...]) -> Tensor:
    data, examples = layout.tensor(x)
    return Tensor(descriptors(data, rows, widths, ragged=lengths is not None), examples)


def descriptors(x: Any, rows: int, widths: tuple[int, ...], ragged: bool = False) -> tuple[Descriptor, ...]:
    """Views of `[examples, size, heads, width]`, one for each part of the width. `matrices.copy` reads them."""
    examples, size, heads, width = x.shape
    row = heads * width
    shape: tuple[int, ...] = (examples, heads, size, width)
    strides: tuple[int, ...] = (size * row, width, row, 1)
    if ragged:
        height = matrices.RAGGED_ROWS.value
        shape, strides = (height + 1, height, heads, height, width), (2**64 // height - row, row, width, row, 1)
    blocks, bits = [(1,) * (len(shape) - 2) + (rows, part) for part in widths], 8 * x.dtype.itemsize
    return tuple(Descriptor(x, shape, strides, b, shared_layout(b[-1], len(shape), bits)) for b in blocks)
