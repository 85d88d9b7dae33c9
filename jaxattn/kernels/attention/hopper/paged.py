"""The forward pass over pages: the multiplying warps of the dense kernel, and loading ones of its own."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jaxattn.kernels.attention.hopper.feed import announce, follow, make_feed, next_place
from jaxattn.kernels.attention.hopper.forward import attend
from jaxattn.kernels.attention.hopper.matrices import copy, size_of
from jaxattn.kernels.attention.hopper.page_loaders import Source, copy_pages, gather_rows, widen_rows
from jaxattn.kernels.attention.hopper.pages import listed, locate_run
from jaxattn.kernels.attention.hopper.query_major import Queues
from jaxattn.kernels.attention.records import Params, Schedule, Tensor
from jaxattn.kernels.attention.tiles import deal
from jaxattn.kernels.batch import of_example
from jaxattn.kernels.hopper import shared_layout
from jaxattn.kernels.pipeline import make_ring, reserve, stages


@gluon.jit
def _load(
    q: Tensor, rows: Tensor, queues: Queues, params: Params, schedule: Schedule, spec: gl.constexpr,
    tiling: gl.constexpr, loading: gl.constexpr, KEYS: gl.constexpr,
) -> None:  # fmt: skip
    """Loads the values; or, if `KEYS`, the queries and the keys."""
    caches = params.pages.caches
    store, buffers, ring = (caches.k, queues.k, queues.k_ring) if KEYS else (caches.v, queues.v, queues.v_ring)
    dealt, done, n = deal(gl.program_id(0), schedule) if KEYS else follow(queues.feed, 0), 0, 0
    if KEYS:
        announce(queues.feed, done, dealt)
    while dealt[0] >= 0:
        (tile, walk), (run, example, _holes) = locate_run(dealt, params, tiling), listed(params, dealt[1])
        if KEYS:
            TOKENS: gl.constexpr = tiling.own // tiling.sharing
            barrier = reserve(queues.own_ring, done, size_of(q) * tiling.sharing)
            stop = run.token + gl.maximum(run.q_stop - run.query, 0)
            for i in gl.static_range(tiling.sharing):
                parts = [part.slice(i * TOKENS, TOKENS) for part in stages(queues.own[0], done)]
                copy(q, parts, barrier, example, tile.head + i, run.token, stop, params.q_size)
        n -= walk.first  # A step's item is then `n + step`.
        source = Source(caches, store, example, tile.head // (spec.q_heads // spec.kv_heads), run)
        if len(rows.data) > 0:
            copy_pages(source, rows, walk, buffers, ring, n, tiling)
        elif store.scales is None:
            gather_rows(source, walk, buffers, ring, n, spec, tiling, loading)
        else:
            widen_rows(source, walk, buffers, ring, n, spec, tiling, loading)
        n += walk.stop
        done += 1
        dealt = next_place(queues.feed, schedule, done, KEYS)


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
    q: Tensor, k: Tensor, v: Tensor, params: Params, schedule: Schedule, out: gl.tensor, lse: gl.tuple,
    counter: gl.tensor, spec: gl.constexpr, tiling: gl.constexpr, depths: gl.constexpr, overlap: gl.constexpr,
    keys: gl.constexpr, values: gl.constexpr, WARPS: gl.constexpr, REGISTERS: gl.constexpr,
) -> None:  # fmt: skip
    """`k` and `v` have descriptors if the copy engine can bring them. `schedule.tiles` may be an array of one number.

    `WARPS` and `REGISTERS` are those of each loading role.
    """
    tiles = of_example(schedule.tiles, 0, None) * of_example(params.pages.splits, None, 1)
    schedule = Schedule(tiles * schedule.heads, schedule.heads, tiles, schedule.examples, schedule.group, None, None)
    queues = Queues(
        [_allocate(q.data[0].dtype, depths.own, tiling.own, keys)],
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
            (_load, (q, k, queues, params, schedule, spec, tiling, keys, True)),
            (_load, (q, v, queues, params, schedule, spec, tiling, values, False)),
        ],
        [WARPS, WARPS],
        [REGISTERS, REGISTERS],
    )
