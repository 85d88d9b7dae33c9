"""The loader of ragged products. It draws tiles from a counter, since they differ in work, and tells the warpgroups.

The copy engine cannot gather. Where an operand's rows are picked, the loader is four warps, whose threads copy them.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma

from jaxattn.kernels.gemm.groups import locate_in_groups, tile_count
from jaxattn.kernels.gemm.hopper.loader import feed_rows, part_buffer, prefetch
from jaxattn.kernels.gemm.hopper.records import ROWS, Feed, Queue, Sources, coordinates, first_column
from jaxattn.kernels.gemm.scheduler import Grid, Tile
from jaxattn.kernels.mailbox import Mailbox, receive, send, uniform
from jaxattn.kernels.pipeline import reserve, stage


class Picked(NamedTuple):
    """A matrix whose row `rows[i]` stands at the groups' row `i`."""

    data: gl.tensor
    rows: gl.tensor
    vectors: int
    """A row's length, in units of 16 bytes."""


class Operands(NamedTuple):
    a: tma.tensor_descriptor
    b: gl.tuple
    picked_a: Picked | None
    picked_b: Picked | None
    """At most one, and `b` only with ragged K. Its descriptors then give only the shapes of its blocks."""


@gluon.constexpr_function
def _copied_bytes(a: tma.tensor_descriptor, bands: int, b: tuple) -> int:
    return bands * a.block_type.nbytes + sum(part.block_type.nbytes for part in b)


@gluon.jit
def is_half(tile: Tile, grid: Grid, plan: gl.constexpr) -> gl.tensor:
    return grid.n - tile.column <= plan.block_n // 2


@gluon.jit
def _part(queue: Queue, n: gl.tensor, tile: Tile, grid: Grid, PART: gl.constexpr, plan: gl.constexpr) -> tuple:
    """The first column of a part of the weights, and its buffer."""
    if plan.ends_in_half:
        WIDTH: gl.constexpr = plan.block_n // 2
        return tile.column + PART * WIDTH, stage(queue.b[0], n).slice(PART * WIDTH, WIDTH, 0 if plan.transpose_b else 1)
    else:
        return first_column(tile, grid, PART, plan), part_buffer(queue, n, PART, plan)


@gluon.jit
def _look_up(matrix: Picked, first: gl.tensor, stop: gl.tensor, COUNT: gl.constexpr) -> gl.tensor:
    """-1 from `stop` on."""
    VECTOR: gl.constexpr = 128 // matrix.data.dtype.element_ty.primitive_bitwidth
    rows = first + gl.arange(0, COUNT, gl.SliceLayout(1, gl.BlockedLayout([1, VECTOR], [4, 8], [4, 1], [1, 0])))
    return gl.load(matrix.rows + rows, rows < stop, -1)


@gluon.jit
def _gather(matrix: Picked, rows: gl.tensor, column: gl.tensor, buffer: gl.shared_memory_descriptor) -> None:
    VECTOR: gl.constexpr = 128 // buffer.dtype.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.SliceLayout(0, gl.BlockedLayout([1, VECTOR], [4, 8], [4, 1], [1, 0]))
    columns, width = column // VECTOR * VECTOR + gl.arange(0, buffer.shape[1], LAYOUT), matrix.vectors * VECTOR
    pointers = matrix.data + rows.to(gl.int64)[:, None] * width + columns[None, :]
    async_copy.async_load(buffer, pointers, (rows >= 0)[:, None] & (columns < width)[None, :], cache_modifier=".cg")


@gluon.jit
def _load_rows(
    operands: Operands, queue: Queue, n: gl.tensor, tile: Tile, sources: Sources, grid: Grid, BANDS: gl.constexpr,
    plan: gl.constexpr,
) -> None:  # fmt: skip
    """The first `BANDS` of a tile of ragged rows."""
    HEIGHT: gl.constexpr = min(plan.block_m, ROWS)
    PICKED: gl.constexpr = operands.picked_a is not None
    picks = ()
    for band in gl.static_range(BANDS if PICKED else 0):
        picks += (_look_up(operands.picked_a, tile.row + band * ROWS, tile.row_stop, HEIGHT),)
    for step in range(tile.stop):
        item, depth = n + step, step * plan.block_k
        barrier = reserve(queue.ring, item, _copied_bytes(operands.a, 0 if PICKED else BANDS, operands.b))
        for part in gl.static_range(len(operands.b)):
            column, weights = _part(queue, item, tile, grid, part, plan)
            place = [tile.example, column, depth] if plan.transpose_b else [tile.example, depth, column]
            tma.async_load(operands.b[part], place, barrier, weights)
        for band in gl.static_range(BANDS):
            buffer = stage(queue.a[band], item)
            if HEIGHT < ROWS:
                buffer = buffer.slice(0, HEIGHT)
            if PICKED:
                _gather(operands.picked_a, picks[band], depth, buffer)
            else:
                tma.async_load(operands.a, [tile.row + band * ROWS, depth], barrier, buffer)
        if PICKED:
            async_copy.mbarrier_arrive(barrier, increment_count=False)
        if plan.prefetch:
            prefetch(sources.pointers, tile, step, grid, plan)


@gluon.jit
def _copy_rows(
    matrix: tma.tensor_descriptor, picked: Picked, rows: gl.tuple, column: gl.tensor,
    barrier: gl.shared_memory_descriptor, buffer: gl.shared_memory_descriptor,
) -> None:  # fmt: skip
    """`rows` has the first, the group's end and their picks. From that end on they are zeros."""
    if picked is None:
        tma.async_load(matrix, coordinates(matrix, 0, rows[0], rows[1], column), barrier, buffer)
    else:
        _gather(picked, rows[2], column, buffer)


@gluon.jit
def _load_depths(
    operands: Operands, queue: Queue, n: gl.tensor, tile: Tile, start: gl.tensor, stop: gl.tensor, grid: Grid,
    plan: gl.constexpr,
) -> None:  # fmt: skip
    """A tile of ragged K. Picks are looked up a step ahead."""
    picked = operands.picked_b if operands.picked_a is None else operands.picked_a
    BYTES: gl.constexpr = _copied_bytes(
        operands.a, len(queue.a) if operands.picked_a is None else 0, operands.b if operands.picked_b is None else ()
    )
    ahead = start if picked is None else _look_up(picked, start, stop, plan.block_k)
    for step in range(tile.stop):
        item, rows = n + step, (start + step * plan.block_k, stop, ahead)
        if picked is not None:
            ahead = _look_up(picked, rows[0] + plan.block_k, stop, plan.block_k)
        barrier = reserve(queue.ring, item, BYTES)
        for part in gl.static_range(len(operands.b)):
            column, buffer = _part(queue, item, tile, grid, part, plan)
            _copy_rows(operands.b[part], operands.picked_b, rows, column, barrier, buffer)
        for band in gl.static_range(len(queue.a)):
            _copy_rows(operands.a, operands.picked_a, rows, tile.row + band * ROWS, barrier, stage(queue.a[band], item))
        if picked is not None:
            async_copy.mbarrier_arrive(barrier, increment_count=False)


@gluon.jit
def _load_steps(
    operands: Operands, queue: Queue, n: gl.tensor, tile: Tile, depths: gl.tuple, sources: Sources, grid: Grid,
    plan: gl.constexpr,
) -> None:  # fmt: skip
    if plan.transpose_a:
        _load_depths(operands, queue, n, tile, depths[0], depths[1], grid, plan)
    else:  # Rows past the group's end hold anything, and their products are never stored.
        bands = gl.minimum(gl.cdiv(tile.row_stop - tile.row, ROWS), len(queue.a))
        for count in gl.static_range(1, len(queue.a) + 1):
            if bands == count:
                _load_rows(operands, queue, n, tile, sources, grid, count, plan)


@gluon.jit
def _announce(
    mailbox: Mailbox, done: gl.tensor, index: gl.tensor, table: gl.tensor, grid: Grid, plan: gl.constexpr
) -> list:
    """The numbers of a tile, and the range that it sums over. Past the last tile the first number is -1."""
    zero = gl.cast(0, gl.int32)
    numbers = (zero - 1, zero, zero, zero, zero, zero, zero)
    if index < tile_count(table, grid, plan):
        tile, start, stop = locate_in_groups(index, table, grid, plan)
        numbers = (tile.example, tile.row, tile.row_stop, tile.column, tile.stop, start, stop)
    send(mailbox, done, numbers[:5])
    return [uniform(number) for number in numbers]


@gluon.jit
def announced(mailbox: Mailbox, done: gl.tensor) -> tuple:
    """The numbers of the tile that follows `done` others."""
    return receive(mailbox, done, 5)


@gluon.jit
def as_tile(numbers: gl.tuple, plan: gl.constexpr) -> Tile:
    zero = gl.cast(0, gl.int32)
    slab = numbers[0] if plan.transpose_a else zero
    return Tile(numbers[0], slab, numbers[1], numbers[2], numbers[3], zero, numbers[4])


@gluon.jit
def load(
    operands: Operands, queue: Queue, sources: Sources, feed: Feed, mailbox: Mailbox, table: gl.tensor,
    counter: gl.tensor, grid: Grid, plan: gl.constexpr,
) -> None:  # fmt: skip
    n, done = 0, 0
    numbers = _announce(mailbox, done, gl.program_id(0), table, grid, plan)
    while numbers[0] >= 0:
        tile = as_tile(numbers, plan)
        if plan.ends_in_half and is_half(tile, grid, plan):
            first_part = Operands(operands.a, operands.b[:1], operands.picked_a, operands.picked_b)
            _load_steps(first_part, queue, n, tile, numbers[5:], sources, grid, plan)
        else:
            _load_steps(operands, queue, n, tile, numbers[5:], sources, grid, plan)
        n, done = n + tile.stop, done + 1
        # Now, while the queue is at its fullest.
        index = gl.num_programs(0) + uniform(gl.atomic_add(counter, 1, sem="relaxed"))
        numbers = _announce(mailbox, done, index, table, grid, plan)
        if len(feed.buffers):
            if plan.ends_in_half and is_half(tile, grid, plan):
                n = feed_rows(sources.descriptors, feed, n, tile, grid, plan.half)
            else:
                n = feed_rows(sources.descriptors, feed, n, tile, grid, plan)
    if gl.num_warps() > 1:
        async_copy.commit_group()
        async_copy.wait_group(0)
