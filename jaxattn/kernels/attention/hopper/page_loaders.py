"""Three ways to bring a tile's keys or values from their pages. Each zeroes the rows that are not in use.

The copy engine is the fastest, and takes pages of 16-bit rows in multiples of 16. Plain asynchronous copies serve any
page size. FP8 rows pass through registers, to be widened.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, tma

from jaxattn.kernels.attention.decode.cache import at_head, look_up, pages_of
from jaxattn.kernels.attention.decode.records import Caches, Run, Store
from jaxattn.kernels.attention.hopper.matrices import RAGGED_ROWS, size_of
from jaxattn.kernels.attention.records import Tensor
from jaxattn.kernels.attention.tiles import Walk, block_start, steps
from jaxattn.kernels.batch import of_example
from jaxattn.kernels.casts import widen, widen_scale
from jaxattn.kernels.pipeline import Ring, await_free, publish, reserve, stage


class Source(NamedTuple):
    """One head of one sequence."""

    caches: Caches
    store: Store
    example: gl.tensor
    kv_head: gl.tensor
    run: Run


class Loading(NamedTuple):
    """Of keys or values."""

    form: Any
    """Their `CacheLayout`."""
    parts: tuple[int, ...]


@gluon.constexpr_function
def _copy_layout(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


@gluon.constexpr_function
def _lookup_layout(rows: int, warps: int) -> gl.DistributedLinearLayout:
    """Each warp has the rows that it copies, but spread over all its threads."""
    later = [[1 << bit] for bit in range(warps.bit_length() + 1, rows.bit_length() - 1)]
    own = [[4 << bit] for bit in range(warps.bit_length() - 1)]
    return gl.DistributedLinearLayout(later[3:], [*later, [0], [0], [0]][:3] + [[1], [2]], own, [], [rows])


@gluon.jit
def _part_of(starts: gl.tensor, live: gl.tensor, PART: gl.constexpr, loading: gl.constexpr) -> tuple:
    columns = PART * loading.parts[0] + gl.arange(0, loading.parts[PART], gl.SliceLayout(0, starts.type.layout))
    return starts + columns[None, :], live & (columns < loading.form.width)[None, :]


@gluon.jit
def _place(row: gl.tensor, key: gl.tensor, found: gl.tensor, source: Source, BOX: gl.constexpr) -> tuple:
    """Cuts a box off at its end, as `matrices.copy` does; or at its start, by entering before the first row."""
    early, late = key < source.run.first_key, gl.minimum(source.run.stop_key - key, BOX)
    edge = gl.where(found, gl.where(early, source.run.first_key - key, late), 0)
    back = gl.where(early & found, 0, RAGGED_ROWS)
    return back, gl.where(found, row + edge, 0), source.kv_head, back - edge


@gluon.jit
def _copy_block(
    source: Source, rows: Tensor, start: gl.tensor, buffers: gl.tuple, ring: Ring, n: gl.tensor, tiling: gl.constexpr,
    EDGE: gl.constexpr,
) -> None:  # fmt: skip
    BOX: gl.constexpr = rows.data[0].block_shape[-2]
    PAGE: gl.constexpr = tiling.page_size
    run, table, pages = source.run, pages_of(source.caches, source.example, source.run), ()
    first_row = of_example(rows.examples, source.example, source.example) * source.caches.size
    for box in gl.static_range(tiling.step // BOX):
        key = start + box * BOX
        used = (key + BOX > run.first_key) & (key < run.stop_key) if EDGE else True
        pages += (gl.load(table + (key.to(gl.uint32) // PAGE).to(gl.int32), used, -1),)
    barrier = reserve(ring, n, size_of(rows) * (tiling.step // BOX))
    for box in gl.static_range(tiling.step // BOX):
        key = start + box * BOX
        row = first_row + pages[box] * PAGE + (key.to(gl.uint32) % PAGE).to(gl.int32)
        if EDGE:
            place = _place(row, key, pages[box].to(gl.uint32) < source.caches.size.to(gl.uint32) // PAGE, source, BOX)
        else:
            place = (0, row, source.kv_head, 0)
        for i in gl.static_range(len(buffers)):
            buffer = stage(buffers[i], n).slice(box * BOX, BOX)
            tma.async_load(rows.data[i], place + (i * buffers[0].shape[2],), barrier, buffer)


@gluon.jit
def copy_pages(
    source: Source, rows: Tensor, walk: Walk, buffers: gl.tuple, ring: Ring, n: gl.tensor, tiling: gl.constexpr
) -> None:
    """`rows` has ragged descriptors, whose *boxes* each lie inside a page. Only one end of a box can be cut off."""
    first, middle = steps(walk, True)
    for step in range(first, middle):
        _copy_block(source, rows, block_start(walk, step, tiling), buffers, ring, n + step, tiling, True)
    for step in range(middle, walk.stop):
        _copy_block(source, rows, block_start(walk, step, tiling), buffers, ring, n + step, tiling, False)


@gluon.jit
def _slots(source: Source, walk: Walk, step: gl.tensor, tiling: gl.constexpr) -> gl.tensor:
    """The rows that hold a block's keys, or -1."""
    columns = gl.arange(0, tiling.step, _lookup_layout(tiling.step, gl.num_warps()))
    start, table = block_start(walk, step, tiling), pages_of(source.caches, source.example, source.run)
    slots, live = look_up(start, columns, table, source.caches, source.run, tiling.page_size)
    return gl.where(live, slots, -1)


@gluon.jit
def _by_row(x: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, _copy_layout(gl.num_warps())))[:, None]


@gluon.jit
def _starts(head: Store, slots: gl.tensor, spec: gl.constexpr, loading: gl.constexpr) -> tuple:
    rows = _by_row(slots)
    return head.rows + rows.to(gl.int64) * (spec.kv_heads * loading.form.width), rows >= 0


@gluon.jit
def gather_rows(
    source: Source, walk: Walk, buffers: gl.tuple, ring: Ring, n: gl.tensor, spec: gl.constexpr, tiling: gl.constexpr,
    loading: gl.constexpr,
) -> None:  # fmt: skip
    head = at_head(source.store, source.example, source.kv_head, source.caches.size, spec.kv_heads, loading.form)
    for step in range(walk.first, walk.stop):
        starts, live = _starts(head, _slots(source, walk, step, tiling), spec, loading)
        await_free(ring, n + step)
        for i in gl.static_range(len(buffers)):
            pointers, inside = _part_of(starts, live, i, loading)
            async_copy.async_load(stage(buffers[i], n + step), pointers, inside, cache_modifier=".cg")
        async_copy.commit_group()
        async_copy.wait_group(0)
        fence_async_shared()
        publish(ring, n + step)


@gluon.jit
def widen_rows(
    source: Source, walk: Walk, buffers: gl.tuple, ring: Ring, n: gl.tensor, spec: gl.constexpr, tiling: gl.constexpr,
    loading: gl.constexpr,
) -> None:  # fmt: skip
    form: gl.constexpr = loading.form
    head = at_head(source.store, source.example, source.kv_head, source.caches.size, spec.kv_heads, form)
    slots = _slots(source, walk, walk.first, tiling)
    for step in range(walk.first, walk.stop):
        (starts, live), parts = _starts(head, slots, spec, loading), ()
        for i in gl.static_range(len(buffers)):
            parts += (gl.load(*_part_of(starts, live, i, loading), 0.0, cache_modifier=".cg"),)
        scales = gl.load(head.scales + slots.to(gl.int64) * (form.token_scales * form.scale_heads), slots >= 0, 0)
        slots = _slots(source, walk, gl.minimum(step + 1, walk.stop - 1), tiling)
        scales = _by_row(widen_scale(scales))
        await_free(ring, n + step)
        for i in gl.static_range(len(buffers)):
            rows = widen(parts[i], form.format).to(gl.float32) * scales
            stage(buffers[i], n + step).store(rows.to(buffers[i].dtype))
        fence_async_shared()
        publish(ring, n + step)
