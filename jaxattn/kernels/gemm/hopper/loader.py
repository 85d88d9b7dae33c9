"""The warp that feeds the queue. The copy engine fills whatever lies past an edge with zeros."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jaxattn.kernels.gemm.hopper.records import ROWS, BothScales, Queue, first_column, part_scale_pointer
from jaxattn.kernels.gemm.scheduler import Grid, locate
from jaxattn.kernels.pipeline import reserve, stage


@gluon.constexpr_function
def _step_bytes(a: tma.tensor_descriptor, b: tuple, groups: int) -> int:
    return groups * a.block_type.nbytes + sum(part.block_type.nbytes for part in b)


@gluon.jit
def load(
    a: tma.tensor_descriptor, b: gl.tuple, queue: Queue, scales: BothScales, grid: Grid, plan: gl.constexpr
) -> None:
    n = 0
    for index in range(gl.program_id(0), grid.total, gl.num_programs(0)):
        tile = locate(index, grid, plan.block_m, plan.block_n)
        if scales.b is not None:  # Or each tile would begin by waiting for memory.
            for part in gl.static_range(len(b)):
                gl.inline_asm("prefetch.global.L1 [$0];", "l", [part_scale_pointer(scales, tile, grid, part, plan)])
        for step in range(tile.first, tile.stop):
            depth = step * plan.block_k
            barrier = reserve(queue.ring, n, _step_bytes(a, b, len(queue.a)))
            for part in gl.static_range(len(b)):
                column = first_column(tile, grid, part, plan)
                place = [column, depth] if plan.transpose_b else [depth, column]
                tma.async_load(b[part], place, barrier, stage(queue.b[part], n))
            for group in gl.static_range(len(queue.a)):
                row, buffer = tile.row + group * ROWS, stage(queue.a[group], n)
                if plan.block_m < ROWS:  # The other rows hold anything. Their products are never stored.
                    buffer = buffer.slice(0, plan.block_m)
                tma.async_load(a, [depth, row] if plan.transpose_a else [row, depth], barrier, buffer)
            n += 1
