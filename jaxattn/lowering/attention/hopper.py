"""The launches of the sm90 attention kernels."""

from typing import Any

import jax
import jax.numpy as jnp
from triton.experimental.gluon.language import NVMMASharedLayout

from jaxattn.configs.attention.hopper import HopperAttention, HopperAttentionGrad, block_k, dq_tiling, parts
from jaxattn.kernels.attention.hopper import backward as backward_kernel
from jaxattn.kernels.attention.hopper import dq as dq_kernel
from jaxattn.kernels.attention.hopper import forward as forward_kernel
from jaxattn.kernels.attention.hopper import matrices
from jaxattn.kernels.attention.hopper.key_major import Inputs
from jaxattn.kernels.attention.hopper.wide_backward import attention_dkdv_wide_sm90
from jaxattn.kernels.attention.portable.statistics import Statistics
from jaxattn.kernels.attention.records import Operand, Tiling
from jaxattn.lowering.attention.layout import Layout
from jaxattn.lowering.attention.operands import Residuals
from jaxattn.lowering.attention.portable import statistics
from jaxattn.lowering.launch import Descriptor, Output, Updated, launch

ROWS = matrices.ROWS.value


def forward(layout: Layout, config: HopperAttention, out: Output, lse: Output) -> list[jax.Array]:
    stages = config.q_stages, config.kv_stages, config.kv_stages
    return _persistent(
        forward_kernel.attention_forward_sm90,
        layout,
        Tiling(config.block_q, config.block_k, key_major=False, never_empty=True),
        config.splits,
        config.dynamic,
        **_query_major_inputs(layout, config.block_k),
        out=Operand(_descriptors(out, ROWS, parts(out.shape[-1])), None) if config.staged_output else out,
        lse=lse,
        plan=forward_kernel.Plan(*stages, config.q_in_registers, config.take_turns, config.pin),
        STAGED=config.staged_output,
    )[:2]


def backward(
    layout: Layout, config: HopperAttentionGrad, residuals: Residuals, dq: Output, dk: Output, dv: Output
) -> tuple[jax.Array, jax.Array, jax.Array, Statistics]:
    operands, problem = layout.operands, layout.problem
    qk_parts, value_parts = config.widths(problem)
    stats, dq_sums = statistics(layout, residuals, 2 * ROWS, qk_parts[0] * config.fuse_dq)
    keys, unswizzled = block_k(problem), NVMMASharedLayout(0, 32, rank=2)
    inputs = Inputs(
        _tiled(layout, operands.q, operands.q_length, config.block_q, qk_parts),
        _tiled(layout, operands.k, operands.kv_length, keys, qk_parts),
        _tiled(layout, operands.v, operands.kv_length, keys, value_parts),
        _tiled(layout, residuals.d_out, operands.q_length, config.block_q, value_parts),
        Descriptor(stats.data, stats.data.shape, (int(stats.rows), 1), (1, config.block_q), unswizzled),
    )
    arguments: dict[str, Any] = {"inputs": inputs, "dk": dk, "dv": dv}
    kernel = attention_dkdv_wide_sm90
    if problem.widest <= 128:
        kernel, arguments["dq_sums"] = backward_kernel.attention_backward_sm90, None
    if config.fuse_dq:
        strides, plain = (dq_sums.shape[1] * 256, 256, 1), NVMMASharedLayout(0, 32, rank=3)
        arguments["dq_sums"] = Descriptor(Updated(dq_sums), dq_sums.shape, strides, (1, 16, 256), plain)
    tiling = Tiling(keys, config.block_q, key_major=True, never_empty=True)
    plan = backward_kernel.Plan(config.kv_stages, config.stages, config.variant)
    d_k, d_v, *rest = _persistent(kernel, layout, tiling, config.splits, config.dynamic, plan=plan, **arguments)

    scaled = "scale" not in layout.options.wanted
    if config.fuse_dq:
        [d_q] = launch(
            *(backward_kernel.attention_dq_cast, problem.query_tiles(ROWS), layout.arch, {"num_warps": 8}),
            sums=rest[-1],
            scale=layout.small("scale") if scaled else None,
            q_size=problem.q_size,
            rows=stats.rows,
            dq=dq,
            spec=layout.spec,
            WIDTH=qk_parts[0],
        )
    else:
        step, *stages = dq_tiling(problem)
        d_q, *_ = _persistent(
            *(dq_kernel.attention_dq_sm90, layout, Tiling(2 * ROWS, step, False, never_empty=False), 1, config.dynamic),
            **_query_major_inputs(layout, step),
            d_out=_tiled(layout, residuals.d_out, operands.q_length, ROWS, parts(problem.value_dim)),
            statistics=stats,
            dq=dq,
            plan=dq_kernel.Plan(*stages, scaled),
        )
    return d_q, d_k, d_v, stats


def _persistent(
    kernel: Any, layout: Layout, tiling: Tiling, splits: int, dynamic: bool, /, **arguments: Any
) -> list[jax.Array]:
    schedule = layout.schedule(tiling, splits)
    return launch(
        *(kernel, min(schedule.total, layout.arch.units), layout.arch, {"num_warps": 4}),
        scene=layout.scene,
        schedule=schedule,
        counter=Output((1,), jnp.int32, zeroed=True) if dynamic else None,
        spec=layout.spec,
        tiling=tiling,
        **arguments,
    )


def _query_major_inputs(layout: Layout, step: int) -> dict[str, Operand]:
    q, k, v, q_length, kv_length = layout.operands[:5]
    return {
        "q": _tiled(layout, q, q_length, ROWS, parts(q.shape[-1])),
        "k": _tiled(layout, k, kv_length, step, parts(k.shape[-1])),
        "v": _tiled(layout, v, kv_length, step, parts(v.shape[-1])),
    }


def _tiled(layout: Layout, x: jax.Array, lengths: jax.Array | None, rows: int, widths: tuple[int, ...]) -> Operand:
    data, examples = layout.operand(x)
    return Operand(_descriptors(data, rows, widths, ragged=lengths is not None), examples)


def _descriptors(x: Any, rows: int, widths: tuple[int, ...], ragged: bool = False) -> tuple[Descriptor, ...]:
    """Views of `[examples, size, heads, width]`, one for each part of the width. `matrices.copy` reads them."""
    examples, size, heads, width = x.shape
    row = heads * width
    shape: tuple[int, ...] = (examples, heads, size, width)
    strides: tuple[int, ...] = (size * row, width, row, 1)
    if ragged:
        height = matrices.RAGGED_ROWS.value
        shape, strides = (height + 1, height, heads, height, width), (2**64 // height - row, row, width, row, 1)
    blocks = [(1,) * (len(shape) - 2) + (rows, part) for part in widths]
    return tuple(Descriptor(x, shape, strides, b, matrices.shared_layout(b[-1], len(shape))) for b in blocks)
