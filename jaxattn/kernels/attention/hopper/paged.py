"""The forward pass over pages.

The multiplying warps are those of the dense kernel. The loading warps gather rows with plain asynchronous copies, which
serve any page size and zero the rows that are not in use. FP8 rows pass through their registers, to be widened.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared

from jaxattn.kernels.attention.decode.cache import at_head, look_up, pages_of
from jaxattn.kernels.attention.decode.records import Store
from jaxattn.kernels.attention.hopper.feed import announce, draw, follow, make_feed
from jaxattn.kernels.attention.hopper.forward import attend
from jaxattn.kernels.attention.hopper.matrices import allocate, copy, size_of
from jaxattn.kernels.attention.hopper.pages import listed, locate_run
from jaxattn.kernels.attention.hopper.query_major import Queues
from jaxattn.kernels.attention.records import Params, Schedule, Tensor
from jaxattn.kernels.attention.tiles import block_start, deal
from jaxattn.kernels.batch import of_example
from jaxattn.kernels.casts import widen, widen_scale
from jaxattn.kernels.hopper import shared_layout
from jaxattn.kernels.pipeline import Ring, await_free, make_ring, publish, reserve, stage, stages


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
def _gather(
    head: Store, slots: gl.tensor, buffers: gl.tuple, ring: Ring, n: gl.tensor, spec: gl.constexpr,
    loading: gl.constexpr,
) -> None:  # fmt: skip
    """A slot of -1 reads as zeros."""
    form: gl.constexpr = loading.form
    ROWS: gl.constexpr = gl.SliceLayout(1, _copy_layout(gl.num_warps()))
    rows = gl.convert_layout(slots, ROWS)[:, None]
    starts, live = head.rows + rows.to(gl.int64) * (spec.kv_heads * form.width), rows >= 0
    if head.scales is None:
        await_free(ring, n)
        for i in gl.static_range(len(buffers)):
            async_copy.async_load(stage(buffers[i], n), *_part_of(starts, live, i, loading), cache_modifier=".cg")
        async_copy.commit_group()
        async_copy.wait_group(0)
    else:
        narrow = ()
        for i in gl.static_range(len(buffers)):
            narrow += (gl.load(*_part_of(starts, live, i, loading), 0.0, cache_modifier=".cg"),)
        scales = gl.load(head.scales + slots.to(gl.int64) * (form.token_scales * form.scale_heads), slots >= 0, 0)
        scales = gl.convert_layout(widen_scale(scales), ROWS)[:, None]
        await_free(ring, n)
        for i in gl.static_range(len(buffers)):
            stage(buffers[i], n).store((widen(narrow[i], form.format).to(gl.float32) * scales).to(buffers[i].dtype))
    fence_async_shared()
    publish(ring, n)


@gluon.jit
def _load(
    q: Tensor, queues: Queues, params: Params, schedule: Schedule, spec: gl.constexpr, tiling: gl.constexpr,
    loading: gl.constexpr, KEYS: gl.constexpr,
) -> None:  # fmt: skip
    """Loads the values; or, if `KEYS`, the queries and the keys."""
    caches, columns = params.pages.caches, gl.arange(0, tiling.step, _lookup_layout(tiling.step, gl.num_warps()))
    store, buffers, ring = (caches.k, queues.k, queues.k_ring) if KEYS else (caches.v, queues.v, queues.v_ring)
    dealt, done, n = deal(gl.program_id(0), schedule) if KEYS else follow(queues.feed, 0), 0, 0
    if KEYS:
        announce(queues.feed, done, dealt)
    while dealt[0] >= 0:
        (tile, walk), (run, example, _holes) = locate_run(dealt, params, tiling), listed(params, dealt[1])
        if KEYS:
            barrier, stop = (
                reserve(queues.own_ring, done, size_of(q)),
                run.token + gl.maximum(run.q_stop - run.query, 0),
            )
            copy(q, stages(queues.own[0], done), barrier, example, tile.head, run.token, stop, params.q_size)
        pages, kv_head = pages_of(caches, example, run), tile.head // (spec.q_heads // spec.kv_heads)
        head = at_head(store, example, kv_head, caches.size, spec.kv_heads, loading.form)
        for step in range(walk.stop):
            slots, live = look_up(block_start(walk, step, tiling), columns, pages, caches, run, tiling.page_size)
            _gather(head, gl.where(live, slots, -1), buffers, ring, n, spec, loading)
            n += 1
        done += 1
        if KEYS:
            dealt = draw(queues.feed, schedule, done)
            announce(queues.feed, done, dealt)
        else:
            dealt = follow(queues.feed, done)


@gluon.jit
def _allocate(dtype: gl.constexpr, STAGES: gl.constexpr, ROWS: gl.constexpr, loading: gl.constexpr) -> tuple:
    buffers = ()
    for i in gl.static_range(len(loading.parts)):
        buffers += (
            gl.allocate_shared_memory(dtype, [STAGES, ROWS, loading.parts[i]], shared_layout(loading.parts[i])),
        )
    return buffers


@gluon.jit
def attention_paged_sm90(
    q: Tensor, params: Params, schedule: Schedule, out: gl.tensor, lse: gl.tuple, counter: gl.tensor,
    spec: gl.constexpr, tiling: gl.constexpr, depths: gl.constexpr, overlap: gl.constexpr, keys: gl.constexpr,
    values: gl.constexpr, WARPS: gl.constexpr, REGISTERS: gl.constexpr,
) -> None:  # fmt: skip
    """`WARPS` and `REGISTERS` are those of each loading role. `schedule.tiles` may be an array of one number."""
    tiles = of_example(schedule.tiles, 0, None)
    schedule = Schedule(tiles * schedule.heads, schedule.heads, tiles, schedule.examples, schedule.group, None, None)
    queues = Queues(
        [allocate(q, depths.own)],
        make_ring(depths.own, 1, gl.num_warps()),
        _allocate(q.data[0].dtype, depths.k, tiling.step, keys),
        [],
        [],
        make_ring(depths.k, WARPS, gl.num_warps()),
        _allocate(q.data[0].dtype, depths.v, tiling.step, values),
        make_ring(depths.v, WARPS, gl.num_warps()),
        make_feed(counter, gl.num_warps() + WARPS, WARPS),
    )
    gl.warp_specialize(
        [
            (attend, (queues, (out, lse), params, schedule, spec, tiling, overlap)),
            (_load, (q, queues, params, schedule, spec, tiling, keys, True)),
            (_load, (q, queues, params, schedule, spec, tiling, values, False)),
        ],
        [WARPS, WARPS],
        [REGISTERS, REGISTERS],
    )
