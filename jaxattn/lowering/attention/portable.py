"""The launches of the portable attention kernels."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.configs.attention.portable import Loop, PortableAttention, PortableAttentionGrad, bias_loop
from jaxattn.configs.tiles import cdiv
from jaxattn.kernels.attention.portable import statistics as statistics_kernel
from jaxattn.kernels.attention.portable.backward import attention_dkdv, attention_dq
from jaxattn.kernels.attention.portable.bias import attention_dbias
from jaxattn.kernels.attention.portable.forward import attention_forward
from jaxattn.kernels.attention.portable.statistics import Statistics, attention_statistics
from jaxattn.kernels.attention.records import Tiling
from jaxattn.lowering.attention import visits
from jaxattn.lowering.attention.layout import Layout
from jaxattn.lowering.attention.operands import Residuals
from jaxattn.lowering.runtime.batch import per_example
from jaxattn.lowering.runtime.launch import launch
from jaxattn.lowering.runtime.records import Output, Stride, compiler_options

ROWS = statistics_kernel.ROWS.value

type PortableConfig = PortableAttention | PortableAttentionGrad


def forward(layout: Layout, config: PortableAttention, out: Output, lse: Output | None) -> tuple[jax.Array, Any]:
    results = _walk(attention_forward, layout, config, config.loop, False, config.splits, out=out, lse=lse)
    return results[0], lse and results[1]


def backward(
    layout: Layout, config: PortableAttentionGrad, residuals: Residuals, dq: Output, dk: Output, dv: Output
) -> tuple[jax.Array, jax.Array, jax.Array, Statistics]:
    stats, _ = statistics(layout, residuals, max(config.dq.own, config.dkdv.step))
    shared = {"d_out": layout.operand(residuals.d_out), "statistics": stats}
    scaled = "scale" not in layout.options.wanted
    [d_q] = _walk(attention_dq, layout, config, config.dq, False, 1, dq=dq, SCALED=scaled, **shared)
    walk = functools.partial(_walk, attention_dkdv, layout, config, config.dkdv, True, config.splits)
    if config.separate_dv:
        d_k, d_v = walk(dk=dk, dv=None, **shared) + walk(dk=None, dv=dv, **shared)
    else:
        d_k, d_v = walk(dk=dk, dv=dv, **shared)
    return d_q, d_k, d_v, stats


def statistics(layout: Layout, residuals: Residuals, block: int, dq_width: int = 0) -> tuple[Statistics, Any]:
    """Row statistics that can be read in whole blocks; and, given their width, cleared sums for dQ."""
    problem, block = layout.problem, max(block, ROWS, bias_loop(layout.problem, layout.arch).own)
    rows, sequences = cdiv(problem.q_size, block) * block, problem.examples * problem.q_heads
    out, lse, d_out, d_lse = (None if x is None else per_example(x, layout.batch) for x in residuals[1:])
    data, *dq_sums = launch(
        *(attention_statistics, sequences * rows // ROWS, layout.arch, {"num_warps": 8}),
        out=out,
        d_out=d_out,
        lse=lse,
        d_lse=d_lse,
        q_size=problem.q_size,
        q_length=layout.small("q_length"),
        statistics=Statistics(Output((2 * sequences, rows), jnp.float32), Stride(rows)),
        dq_sums=Output((sequences, rows * dq_width // 256, 256), jnp.float32) if dq_width else None,
        spec=layout.spec,
        DQ_WIDTH=dq_width,
    )
    return Statistics(data, Stride(rows)), dq_sums[0] if dq_sums else None


def bias_gradient(layout: Layout, d_out: jax.Array, stats: Statistics, shape: tuple[int, ...]) -> jax.Array:
    """The gradient, summed to `shape`."""
    operands, problem = layout.operands, layout.problem
    loop = bias_loop(problem, layout.arch)
    full = (*layout.batch, problem.q_heads)
    rows, columns = shape[-2:]
    # A bias that lacks queries or keys has few blocks. There each head gets its own programs, and XLA adds those up.
    planes = shape[:-2] if (rows, columns) == (problem.q_size, problem.kv_size) else full
    plane_of = np.broadcast_to(np.arange(math.prod(planes)).reshape(planes), full).ravel()
    sharers = np.argsort(plane_of, kind="stable").astype(np.int32).reshape(math.prod(planes), -1)
    seen = None
    if problem.uneven:
        seen = layout.plane(visits.classify(operands, layout.options, loop.own, loop.step)[0])
    [d_bias] = launch(
        *(attention_dbias, len(sharers) * cdiv(rows, loop.own) * cdiv(columns, loop.step), layout.arch),
        compiler_options(layout.arch, loop.warps, loop.stages, 0),
        **_inputs(layout, loop, key_major=False),
        d_out=layout.operand(d_out),
        statistics=stats,
        sharers=sharers,
        count=sharers.shape[1],
        seen=seen,
        d_bias=Output((*planes, rows, columns), operands.bias.dtype if planes == shape[:-2] else jnp.float32),
    )
    summed = tuple(axis for axis, size in enumerate(planes) if size != shape[axis])
    return d_bias.sum(summed, keepdims=True).astype(operands.bias.dtype) if summed else d_bias


def _inputs(layout: Layout, loop: Loop, key_major: bool) -> dict[str, Any]:
    q, k, v = map(layout.operand, layout.operands[:3])
    tiling = Tiling(loop.own, loop.step, key_major, never_empty=False, sharing=layout.problem.group if key_major else 1)
    return {"q": q, "k": k, "v": v, "scene": layout.scene, "spec": layout.spec, "tiling": tiling}


def _walk(
    kernel: Any, layout: Layout, config: PortableConfig, loop: Loop, key_major: bool, splits: int, **arguments: Any
) -> list[jax.Array]:
    inputs = _inputs(layout, loop, key_major)
    reverse = config.reverse and not key_major
    inputs["tiling"] = inputs["tiling"]._replace(chiplets=config.chiplets, paired=config.paired, reverse=reverse)
    schedule = layout.schedule(inputs["tiling"], splits)
    options = compiler_options(layout.arch, loop.warps, loop.stages, config.waves_per_eu, config.buffer_loads)
    return launch(kernel, schedule.total, layout.arch, options, schedule=schedule, **inputs, **arguments)
