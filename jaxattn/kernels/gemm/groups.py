"""The schedulers of ragged products, in which each *group* is a run of the rows of `a`.

A small kernel first turns the groups' sizes into a table. With *ragged rows* a group has weights of its own, and the
table has an entry for each tile's rows. With *ragged K*, as in the gradient of those weights, the product sums over a
group's rows, and the table lists the groups from the largest down. An entry is four integers. The first entry holds the
number of the others, and where the last group ends.

A few tokens are not worth sorting into groups. Every expert that any of them has *chosen* then multiplies them all.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from jaxattn.kernels.gemm.scheduler import Grid, Tile, locate

ENTRY = tl.constexpr(4)
UNIT = tl.constexpr(64)
"""Rows. A tile of three units may be cut short, so that no tile is left with only one."""
_BLOCK = tl.constexpr(256)
"""The sizes that a program reads at a time."""


class Chosen(NamedTuple):
    experts: tl.tensor
    """Any numbers, which may repeat."""
    slots: int
    """So many."""
    groups: int


@triton.jit
def _sizes(sizes: tl.tensor, numbers: tl.tensor, groups: tl.tensor) -> tl.tensor:
    """In 64 bits, for their sums."""
    return tl.maximum(tl.load(sizes + numbers, numbers < groups, 0), 0).to(tl.int64)


@triton.jit
def _write(table: tl.tensor, entries: tl.tensor, fields: tl.tuple, mask: tl.tensor) -> None:
    for i in tl.static_range(len(fields)):
        tl.store(table + entries.to(tl.int64) * ENTRY + i, fields[i].to(tl.int32), mask)


@triton.jit
def list_row_tiles(sizes: tl.tensor, m: tl.tensor, band: tl.tensor, table: tl.tensor, BLOCK_M: tl.constexpr) -> None:
    """A program lists one group's tiles, in even bands of at most `band`, which are walked as in a dense product.

    An entry has its group, and its band's first row, end and first entry.
    """
    group = tl.program_id(0)
    size, rows, tiles = _sizes(sizes, group, group + 1), tl.zeros([_BLOCK], tl.int64), tl.zeros([_BLOCK], tl.int64)
    for first in range(0, group, _BLOCK):
        earlier = _sizes(sizes, first + tl.arange(0, _BLOCK), group)
        rows, tiles = rows + earlier, tiles + tl.cdiv(earlier, BLOCK_M)
    before, top = tl.sum(rows), tl.sum(tiles).to(tl.int32)
    if before < m:
        start, stop = before.to(tl.int32), tl.minimum(before + size, m).to(tl.int32)
        count = tl.cdiv(stop - start, BLOCK_M)
        for done in range(0, count, 32):
            numbers, height = done + tl.arange(0, 32), tl.cdiv(count, tl.cdiv(count, band))
            above = numbers // height * height
            row = start + above * BLOCK_M
            entry = (group, row, tl.minimum(stop, row + height * BLOCK_M), top + above)
            _write(table, 1 + top + numbers, entry, numbers < count)
        _write(table, tl.cast(0, tl.int32), (top + count, stop), (stop == m) | (group == tl.num_programs(0) - 1))


@triton.jit
def list_groups(sizes: tl.tensor, m: tl.tensor, table: tl.tensor) -> None:
    """A program lists one group. An entry has its group, and that group's first row and end."""
    group, groups = tl.program_id(0), tl.num_programs(0)
    size, rows, larger = _sizes(sizes, group, groups), tl.zeros([_BLOCK], tl.int64), tl.zeros([_BLOCK], tl.int32)
    for first in range(0, groups, _BLOCK):
        numbers = first + tl.arange(0, _BLOCK)
        other = _sizes(sizes, numbers, groups)
        rows += tl.where(numbers < group, other, 0)
        larger += ((other > size) | ((other == size) & (numbers < group))).to(tl.int32)
    start = tl.sum(rows)
    _write(table, 1 + tl.sum(larger), (group, tl.minimum(start, m), tl.minimum(start + size, m)), None)


@triton.jit
def _entry(table: tl.tensor, number: tl.tensor, FIELDS: tl.constexpr) -> tuple:
    fields = ()
    for i in tl.static_range(FIELDS):
        fields += (tl.load(table + (1 + number).to(tl.int64) * ENTRY + i),)
    return fields


@triton.jit
def tile_count(table: tl.tensor, grid: Grid, plan: tl.constexpr) -> tl.tensor:
    if plan.transpose_a:
        return grid.total
    else:
        return tl.load(table) * grid.column_tiles


@triton.jit
def locate_rows(index: tl.tensor, table: tl.tensor, grid: Grid, plan: tl.constexpr) -> Tile:
    group, start, stop, top = _entry(table, index // grid.column_tiles, ENTRY)
    height, index, zero = tl.cdiv(stop - start, plan.block_m), index - top * grid.column_tiles, tl.cast(0, tl.int32)
    rank, column = index % height, index // height * plan.block_n
    if plan.block_m == 3 * UNIT:
        units = tl.cdiv(stop - start, UNIT)
        row, stop = start + rank * units // height * UNIT, tl.minimum(stop, start + (rank + 1) * units // height * UNIT)
    else:
        row = start + rank * plan.block_m
    return Tile(group, zero, row, stop, column, zero, grid.steps)


@triton.jit
def locate_in_groups(index: tl.tensor, table: tl.tensor, grid: Grid, plan: tl.constexpr) -> tuple:
    """A tile, whose example is its group, and the range that it sums over. An empty range still takes one step."""
    zero = tl.cast(0, tl.int32)
    if plan.transpose_a:
        tile = locate(index, grid, plan.block_m, plan.block_n)
        group, start, stop = _entry(table, tile.example, 3)
        steps = tl.maximum(tl.cdiv(stop - start, plan.block_k), 1)
        return Tile(group, group, tile.row, grid.m, tile.column, zero, steps), start, stop
    else:
        return locate_rows(index, table, grid, plan), zero, grid.k


@triton.jit
def tail_count(table: tl.tensor, grid: Grid, plan: tl.constexpr) -> tl.tensor:
    """The tiles of the rows past the last group."""
    return tl.cdiv(grid.m - tl.load(table + 1), plan.block_m) * grid.column_tiles


@triton.jit
def locate_in_tail(index: tl.tensor, table: tl.tensor, grid: Grid, plan: tl.constexpr) -> Tile:
    zero, row = tl.cast(0, tl.int32), tl.load(table + 1) + index // grid.column_tiles * plan.block_m
    return Tile(zero, zero, row, grid.m, index % grid.column_tiles * plan.block_n, zero, zero)


@triton.jit
def chosen_group(number: tl.tensor, chosen: Chosen, slots: tl.tensor) -> tuple:
    """A group, and whether to multiply it. `number` counts the slots or the groups, whichever are fewer.

    `slots` is a range that covers them all.
    """
    experts, by_slot = tl.load(chosen.experts + slots, slots < chosen.slots, -1), chosen.slots < chosen.groups
    group = tl.where(by_slot, tl.load(chosen.experts + number), number)
    first = tl.min(tl.where(experts == group, slots, chosen.slots), 0)
    return group, tl.where(by_slot, (first == number) & (group >= 0) & (group < chosen.groups), first < chosen.slots)
