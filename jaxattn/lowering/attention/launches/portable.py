"""The launches of the portable attention kernels."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.configs.attention import amd
from jaxattn.configs.attention.portable import (
    BLOCKS,
    RELOADED_BYTES,
    Loop,
    PortableAttention,
    PortableAttentionGrad,
    bias_splits,
    block_loop,
)
from jaxattn.configs.tiles import cdiv
from jaxattn.kernels.attention.portable import repair as repair_kernel
from jaxattn.kernels.attention.portable import statistics as statistics_kernel
from jaxattn.kernels.attention.portable.backward import attention_dkdv, attention_dq
from jaxattn.kernels.attention.portable.bias import attention_dbias
from jaxattn.kernels.attention.portable.block import Inputs
from jaxattn.kernels.attention.portable.closure import attention_dclosure
from jaxattn.kernels.attention.portable.forward import attention_forward
from jaxattn.kernels.attention.portable.statistics import Statistics, attention_statistics
from jaxattn.kernels.attention.records import Tensor, Tiling
from jaxattn.lowering.attention.layout import Layout
from jaxattn.lowering.attention.operands import Residuals
from jaxattn.lowering.runtime.batch import per_example
from jaxattn.lowering.runtime.launch import launch
from jaxattn.lowering.runtime.records import Output, Stride, Updated, compiler_options

ROWS = statistics_kernel.ROWS.value

type PortableConfig = PortableAttention | PortableAttentionGrad


def forward(layout: Layout, config: PortableAttention, out: Output) -> list[jax.Array]:
    """`out`, and the terms of `layout.lse`."""
    lse = layout.lse(config.splits)
    return _walk(attention_forward, layout, config, config.loop, False, config.splits, out=out, lse=lse)


def backward(
    layout: Layout, config: PortableAttentionGrad, residuals: Residuals, dq: Output, dk: Output, dv: Output
) -> tuple[jax.Array, jax.Array, jax.Array, Statistics]:
    stats, _ = statistics(layout, residuals, max(config.dq.own, config.dkdv.step))
    shared = {"d_out": layout.tensor(residuals.d_out), "statistics": stats}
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
    problem, block = layout.problem, max(block, ROWS, block_loop(layout.problem, layout.arch).own)
    rows, sequences = cdiv(problem.q_size, block) * block, problem.examples * problem.q_heads
    out, lse, d_out, d_lse = jax.tree.map(lambda x: per_example(x, layout.batch), residuals[1:])
    data, *dq_sums = launch(
        attention_statistics,
        sequences * rows // ROWS,
        layout.arch,
        {"num_warps": 8},
        out=out,
        d_out=d_out,
        lse=lse,
        d_lse=d_lse,
        q_size=problem.q_size,
        q_length=layout.params.visibility.q_length,
        statistics=Statistics(Output(((1 + len(lse)) * sequences, rows), jnp.float32), Stride(rows)),
        dq_sums=Output((sequences, rows * dq_width // 256, 256), jnp.float32) if dq_width else None,
        spec=layout.spec,
        DQ_WIDTH=dq_width,
    )
    return Statistics(data, Stride(rows)), dq_sums[0] if dq_sums else None


def bias_gradient(layout: Layout, d_out: jax.Array, stats: Statistics, shape: tuple[int, ...]) -> jax.Array:
    """The gradient, summed to `shape`."""
    operands, problem = layout.operands, layout.problem
    loop = block_loop(problem, layout.arch)
    full = (*layout.batch, problem.q_heads)
    rows, columns = shape[-2:]
    # A bias that lacks queries or keys has few blocks. There each head gets its own programs, and XLA adds those up.
    planes = shape[:-2] if (rows, columns) == (problem.q_size, problem.kv_size) else full
    plane_of = np.broadcast_to(np.arange(math.prod(planes)).reshape(planes), full).ravel()
    sharers = np.argsort(plane_of, kind="stable").astype(np.int32).reshape(math.prod(planes), -1)
    seen = None
    if problem.uneven:
        seen = layout.pairwise(layout.classify(Tiling(loop.own, loop.step, key_major=False, never_empty=False))[0])
    blocks, count = len(sharers) * cdiv(rows, loop.own) * cdiv(columns, loop.step), sharers.shape[1]
    splits = bias_splits(blocks, count, layout.arch)
    whole = planes == shape[:-2] and splits == 1
    options = compiler_options(layout.arch, loop.warps, loop.stages, 0)
    if layout.arch.name == "sm90" and problem.itemsize == 2 and problem.widest <= 64 and not problem.dropout:
        options["maxnreg"] = 168  # Room for a third program on each SM, which hides more of the wait for L2.
    [d_bias] = launch(
        attention_dbias,
        blocks * splits,
        layout.arch,
        options,
        **_blockwise(layout, loop, d_out, stats),
        sharers=sharers,
        count=count,
        splits=splits,
        seen=seen,
        d_bias=Output((*planes, splits, rows, columns), operands.scores.bias.dtype if whole else jnp.float32),
    )
    summed = tuple(axis for axis, size in enumerate(planes) if size != shape[axis])
    return (d_bias if whole else d_bias.sum((*summed, -3), keepdims=True)).reshape(shape)


def closure_gradients(layout: Layout, d_out: jax.Array, stats: Statistics, like: tuple[Any, ...]) -> tuple[Any, ...]:
    """Of the arrays that `score_fn` closes over, summed to the shapes in `like`. None there gives None."""
    problem, reads, loop = (
        layout.problem,
        layout.operands.scores.score_fn.reads,
        block_loop(layout.problem, layout.arch),
    )
    shapes, rank = [like[number].shape for number in reads.arrays], len(layout.batch)
    batch, arguments = shapes[0][:rank], _blockwise(layout, loop, d_out, stats)
    owners = np.broadcast_to(np.arange(math.prod(batch), dtype=np.int32).reshape(batch), layout.batch).ravel()
    arguments |= {"schedule": layout.schedule(arguments["tiling"]), "owners": owners, "READS": reads}
    options = compiler_options(layout.arch, loop.warps, 1, 0)

    def run(shapes: list[Any], dtype: Any, units: tuple[jax.Array, ...] = (), largest: bool = False) -> list[jax.Array]:
        sums, programs = tuple(Output(shape, dtype, zeroed=True) for shape in shapes), arguments["schedule"].total
        return launch(
            attention_dclosure, programs, layout.arch, options, units=units, sums=sums, LARGEST=largest, **arguments
        )

    if problem.deterministic:
        pairs = problem.examples * problem.q_heads * problem.q_size * problem.kv_size
        largest = (x.view(jnp.float32) for x in run([batch] * len(shapes), jnp.int32, largest=True))
        units = tuple(jnp.maximum(x * (pairs / 2**62), jnp.finfo(jnp.float32).tiny) for x in largest)
        counts = run([(*shape, 2) for shape in shapes], jnp.int32, units)
        parts = [
            _from_words(x) * jnp.expand_dims(unit, range(rank, x.ndim - 1))
            for x, unit in zip(counts, units, strict=True)
        ]
    else:
        parts = run(shapes, jnp.float32)
    by_array = list(zip(reads.arrays, parts, strict=True))
    return tuple(x and sum(part for read, part in by_array if read == number) for number, x in enumerate(like))


def _from_words(x: jax.Array) -> jax.Array:
    """From the two int32 halves of each int64, which JAX may not have, to fp32."""
    low, high = x[..., 0], x[..., 1]
    return (high + (low < 0)).astype(jnp.float32) * 2.0**32 + low


def repair(layout: Layout, out: jax.Array, whole_tiles: bool) -> jax.Array:
    """`out`, with no sequence spoilt by another's inf or NaN. If `whole_tiles`, no merge has passed over it."""
    stride = min(BLOCKS) if whole_tiles else 1
    programs = _repair_programs(layout, out, stride)
    return _repair(repair_kernel.attention_repair, programs, layout, None, None, out=Updated(out), STRIDE=stride)[0]


def repair_gradients(layout: Layout, d_out: jax.Array, stats: Statistics, *gradients: jax.Array) -> list[jax.Array]:
    """As `repair`, for dQ, dK and dV."""
    stride = min(BLOCKS)
    q_programs, kv_programs = (_repair_programs(layout, x, stride) for x in gradients[:2])
    updated = dict(zip(("dq", "dk", "dv"), map(Updated, gradients), strict=True))
    kernel, scaled = repair_kernel.attention_repair_grad, "scale" not in layout.options.wanted
    programs = q_programs + kv_programs
    return _repair(
        kernel, programs, layout, d_out, stats, q_programs=q_programs, STRIDE=stride, SCALED=scaled, **updated
    )


def _repair_programs(layout: Layout, x: jax.Array, stride: int) -> int:
    return layout.problem.examples * x.shape[-2] * cdiv(x.shape[-3], repair_kernel.SAMPLES.value * stride)


def _repair(kernel: Any, programs: int, layout: Layout, d_out: Any, stats: Any, /, **arguments: Any) -> list[jax.Array]:
    """In small tiles and with no pipelining, which compile soonest."""
    loop = block_loop(layout.problem, layout.arch)
    side, warps = (16, 4) if layout.arch.radeon else (min(loop.own, 32), loop.warps)
    options = compiler_options(layout.arch, warps, 1, 0)
    blockwise = _blockwise(layout, loop._replace(own=side, step=side), d_out, stats)
    return launch(kernel, programs, layout.arch, options, **blockwise, **arguments)


def _qkv(layout: Layout) -> list[Tensor]:
    return [layout.tensor(x) for x in (layout.operands.q, *(cache.rows for cache in layout.operands.kv))]


def _reloading(tiling: Tiling, layout: Layout) -> Tiling:
    return tiling._replace(reload=True, part=RELOADED_BYTES // layout.problem.itemsize)


def _blockwise(layout: Layout, loop: Loop, d_out: jax.Array | None, stats: Statistics | None) -> dict[str, Any]:
    q, k, v = _qkv(layout)
    inputs = Inputs(q, k, v, None if d_out is None else layout.tensor(d_out), stats)
    tiling = Tiling(loop.own, loop.step, key_major=False, never_empty=False)
    if layout.arch.radeon:
        tiling = _reloading(tiling, layout)
    return {"inputs": inputs, "params": layout.params, "spec": layout.spec, "tiling": tiling}


def _walk(
    kernel: Any, layout: Layout, config: PortableConfig, loop: Loop, key_major: bool, splits: int, **arguments: Any
) -> list[jax.Array]:
    arch = layout.arch
    tiling = Tiling(
        loop.own,
        loop.step,
        key_major,
        never_empty=False,
        sharing=layout.problem.group if key_major else 1,
        chiplets=config.chiplets,
        paired=config.paired,
        reverse=config.reverse and not key_major,
    )
    if config.reload:
        tiling = _reloading(tiling, layout)
    if arch.platform == "rocm":
        tiling = tiling._replace(phases=amd.phases(arch), lane_bits=amd.lane_bits(arch, config.matrix_side))
    schedule = layout.schedule(tiling, splits)
    options = compiler_options(
        arch, loop.warps, loop.stages, config.waves_per_eu, config.buffer_loads, config.matrix_side
    )
    arguments |= dict(zip("qkv", _qkv(layout), strict=True), params=layout.params, spec=layout.spec, tiling=tiling)
    return launch(kernel, schedule.total, layout.arch, options, schedule=schedule, **arguments)
