"""The portable kernels of ragged products. A program takes one tile, and those that find none do nothing."""

from typing import NamedTuple

import triton
import triton.language as tl

from jaxattn.kernels.chiplets import chiplet_order
from jaxattn.kernels.gemm.groups import Chosen, chosen_group, locate_in_groups, locate_in_tail, tail_count, tile_count
from jaxattn.kernels.gemm.portable.kernel import finish, product
from jaxattn.kernels.gemm.portable.loader import Matrix
from jaxattn.kernels.gemm.ragged_epilogues import repeated
from jaxattn.kernels.gemm.scheduler import Grid, Tile, locate


class Picks(NamedTuple):
    """Which row of each operand stands at each of the groups' rows. None is the row of that number."""

    a: tl.tensor
    b: tl.tensor
    height: int
    """Of `a`."""


@triton.jit
def _picked(picks: tl.tensor, rows: tl.tensor, stop: tl.tensor, other: tl.tensor) -> tl.tensor:
    if picks is None:
        return tl.where(rows < stop, rows, other)
    else:
        return tl.load(picks + rows, rows < stop, other)


@triton.jit
def ragged_rows(
    a: Matrix, b: tl.tuple, picks: Picks, table: tl.tensor, sources: tl.tuple, grid: Grid, inputs: tl.tuple,
    out: tl.tuple, EPILOGUE: tl.constexpr, FUNCTION: tl.constexpr, CLEAR: tl.constexpr, plan: tl.constexpr,
) -> None:  # fmt: skip
    """With `CLEAR` it zeroes the rows past the last group."""
    count = tile_count(table, grid, plan)
    if tl.program_id(0) < count:
        tile = locate_in_groups(chiplet_order(plan.chiplets, count), table, grid, plan)[0]
        rows = tile.row + tl.arange(0, plan.block_m)
        sums = product(a, b, tile, _picked(picks.a, rows, tile.row_stop, picks.height), picks.height, grid, plan)
        finish(sums, tile, rows, inputs, sources, 0, grid.n, out, EPILOGUE, FUNCTION, plan)
    elif CLEAR:
        if tl.program_id(0) - count < tail_count(table, grid, plan):
            tail = locate_in_tail(tl.program_id(0) - count, table, grid, plan)
            zeros = (tl.zeros([plan.block_m, plan.block_n], tl.float32),)
            finish(zeros, tail, tail.row + tl.arange(0, plan.block_m), (), (), 0, grid.n, out, repeated, len(out), plan)


@triton.jit
def _rows(
    x: Matrix, picks: tl.tensor, rows: tl.tensor, stop: tl.tensor, columns: tl.tensor, width: tl.tensor
) -> tl.tensor:
    pointers = x.array.data + _picked(picks, rows, stop, 0).to(tl.int64)[:, None] * width + columns[None, :]
    return tl.load(pointers, (rows < stop)[:, None] & (columns < width)[None, :], 0.0)


@triton.jit
def ragged_depth(
    a: Matrix, b: tl.tuple, picks: Picks, table: tl.tensor, sources: tl.tuple, grid: Grid, inputs: tl.tuple,
    out: tl.tuple, EPILOGUE: tl.constexpr, FUNCTION: tl.constexpr, plan: tl.constexpr,
) -> None:  # fmt: skip
    """Ragged K: `a.T @ b` over the rows of each group."""
    tile, start, stop = locate_in_groups(tl.program_id(0), table, grid, plan)
    rows, columns = tile.row + tl.arange(0, plan.block_m), tile.column + tl.arange(0, plan.block_n)
    acc = tl.zeros([plan.block_m, plan.block_n], tl.float32)
    for first in range(start, stop, plan.block_k):
        depths = first + tl.arange(0, plan.block_k)
        x, y = _rows(a, picks.a, depths, stop, rows, grid.m), _rows(b[0], picks.b, depths, stop, columns, grid.n)
        acc = tl.dot(x.T, y, acc, input_precision=plan.precision)
    finish((acc,), tile, rows, inputs, sources, grid.m, grid.n, out, EPILOGUE, FUNCTION, plan)


@triton.jit
def chosen_groups(
    a: Matrix, b: tl.tuple, chosen: Chosen, sources: tl.tuple, grid: Grid, inputs: tl.tuple, out: tl.tuple,
    EPILOGUE: tl.constexpr, FUNCTION: tl.constexpr, SLOTS: tl.constexpr, plan: tl.constexpr,
) -> None:  # fmt: skip
    """A dense product for each chosen group. The others' results are left unwritten."""
    at = locate(tl.program_id(0), grid, plan.block_m, plan.block_n)
    group, needed = chosen_group(at.example, chosen, tl.arange(0, SLOTS))
    if needed:
        tile = Tile(group, group, at.row, at.row_stop, at.column, at.first, at.stop)
        rows = tile.row + tl.arange(0, plan.block_m)
        sums = product(a, b, tile, rows, grid.m, grid, plan)
        finish(sums, tile, rows, inputs, sources, grid.m, grid.n, out, EPILOGUE, FUNCTION, plan)
