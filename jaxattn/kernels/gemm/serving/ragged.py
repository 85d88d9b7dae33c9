"""The kernel for ragged rows, and for the groups that a few tokens have chosen. Blocks that find no tile do nothing."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jaxattn.kernels.batch import Batched, example_start
from jaxattn.kernels.gemm.groups import Chosen, chosen_group, locate_rows
from jaxattn.kernels.gemm.scales import Scales
from jaxattn.kernels.gemm.scheduler import Grid, Tile, locate
from jaxattn.kernels.gemm.serving.kernel import multiply
from jaxattn.kernels.gemm.serving.records import Operands


@gluon.jit
def _own(x: Batched, group: gl.tensor) -> Batched | None:
    if x is not None:
        return Batched(example_start(x, group), 0, None)


@gluon.jit
def _own_scales(scales: Scales, group: gl.tensor) -> Scales | None:
    if scales is not None:
        array, zero_points = _own(scales.array, group), _own(scales.zero_points, group)
        return Scales(array, scales.shift, scales.stride, scales.depth_stride, scales.depth_shift, zero_points)


@gluon.jit
def _own_split(at: Tile, group: gl.tensor, grid: Grid, plan: gl.constexpr) -> Tile:
    split = gl.program_id(0) % plan.splits
    first, stop = split * grid.steps // plan.splits, (split + 1) * grid.steps // plan.splits
    return Tile(group, split, at.row, at.row_stop, at.column, first, stop)


@gluon.jit
def ragged_serving_sm90(
    operands: Operands, scales: gl.tuple, table: gl.tensor, grid: Grid, inputs: gl.tuple, out: gl.tuple,
    EPILOGUE: gl.constexpr, FUNCTION: gl.constexpr, plan: gl.constexpr,
) -> None:  # fmt: skip
    """`grid.m` is 0, since the groups share one matrix of results."""
    index = gl.program_id(0) // plan.splits
    if index < gl.load(table) * grid.column_tiles:
        at = locate_rows(index, table, grid, plan)
        tile = _own_split(at, at.example, grid, plan)
        own = [_own_scales(half, tile.example) for half in scales]
        multiply(tile, operands, own, inputs, (), None, grid, out, EPILOGUE, FUNCTION, plan)


@gluon.jit
def chosen_serving_sm90(
    operands: Operands, scales: gl.tuple, chosen: Chosen, grid: Grid, inputs: gl.tuple, out: gl.tuple,
    EPILOGUE: gl.constexpr, FUNCTION: gl.constexpr, SLOTS: gl.constexpr, plan: gl.constexpr,
) -> None:  # fmt: skip
    at = locate(gl.program_id(0) // plan.splits, grid, plan.block_m, plan.block_n)
    # Each warp reads all the slots, so that none waits for another.
    LAYOUT: gl.constexpr = gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 32], [gl.num_warps(), 1], [1, 0]))
    group, needed = chosen_group(at.example, chosen, gl.arange(0, SLOTS, LAYOUT))
    if needed:
        tile = _own_split(at, group, grid, plan)
        own = [_own_scales(half, group) for half in scales]
        multiply(tile, operands, own, inputs, (), None, grid, out, EPILOGUE, FUNCTION, plan)
