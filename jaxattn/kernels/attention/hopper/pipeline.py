"""How the warps of a persistent program hand each other buffers and tiles."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from jaxattn.kernels.attention.records import Schedule

WARPGROUP = gl.constexpr(4)
"""In warps."""


class Ring(NamedTuple):
    """Barriers for a circular queue. Writers and readers each count the items `n` that they have passed.

    An item's slot and phase follow from that count alone, so every party must pass every item, or the rest hang.
    """

    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


class Feed(NamedTuple):
    """Deals tiles at run time: one warp draws each number from `counter`, and tells the others."""

    counter: gl.tensor
    ring: Ring
    numbers: gl.shared_memory_descriptor


@gluon.jit
def _barriers(STAGES: gl.constexpr, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), count=COUNT)
    return barriers


@gluon.jit
def make_ring(STAGES: gl.constexpr, WRITER_WARPS: gl.constexpr, READER_WARPS: gl.constexpr) -> Ring:
    return Ring(_barriers(STAGES, WRITER_WARPS), _barriers(STAGES, READER_WARPS))


@gluon.jit
def stage(buffer: gl.shared_memory_descriptor, n: gl.tensor) -> gl.shared_memory_descriptor:
    return buffer.index((gl.cast(n, gl.uint32) % buffer.shape[0]).to(gl.int32))


@gluon.jit
def stages(buffers: gl.tuple, n: gl.tensor) -> tuple:
    return [stage(buffer, n) for buffer in buffers]


@gluon.jit
def resident(buffers: gl.tuple, n: gl.tensor, turn: gl.tensor) -> tuple:
    """`stages`, for an item that stays through a loop whose count is `turn`.

    The address seems to depend on the turn. Otherwise LLVM works out every MMA descriptor ahead of the loop, and they spill.
    """
    return [buffer.index((gl.cast(n, gl.uint32) % buffer.shape[0]).to(gl.int32) + (turn >> 31)) for buffer in buffers]


@gluon.jit
def _phase(ring: Ring, n: gl.tensor) -> gl.tensor:
    return (gl.cast(n, gl.uint32) // ring.full.shape[0] & 1).to(gl.int32)


@gluon.jit
def _arrive(barrier: gl.shared_memory_descriptor) -> None:
    # Once for each warp. Gluon's own arrival first makes all the warps of the group wait for one another.
    gl.inline_asm(
        "{ .reg .pred p; bar.warp.sync -1; elect.sync _|p, -1; @p mbarrier.arrive.shared::cta.b64 _, [$0]; }",
        "r,~{memory}",
        [barrier],
    )


@gluon.jit
def await_free(ring: Ring, n: gl.tensor) -> None:
    mbarrier.wait(stage(ring.free, n), _phase(ring, n) ^ 1)


@gluon.jit
def reserve(ring: Ring, n: gl.tensor, BYTES: gl.constexpr) -> gl.shared_memory_descriptor:
    """Waits for item `n`'s slot, and returns the barrier that copies of so many bytes must signal."""
    await_free(ring, n)
    mbarrier.expect(stage(ring.full, n), BYTES)
    return stage(ring.full, n)


@gluon.jit
def publish(ring: Ring, n: gl.tensor) -> None:
    _arrive(stage(ring.full, n))


@gluon.jit
def await_full(ring: Ring, n: gl.tensor, pred: gl.tensor = True) -> None:
    mbarrier.wait(stage(ring.full, n), _phase(ring, n), pred=pred)


@gluon.jit
def release(ring: Ring, n: gl.tensor) -> None:
    _arrive(stage(ring.free, n))


@gluon.jit
def make_feed(counter: gl.tensor, READER_WARPS: gl.constexpr) -> Feed:
    feed = None
    if counter is not None:
        numbers = gl.allocate_shared_memory(gl.int32, [2, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
        feed = Feed(counter, make_ring(2, 1, READER_WARPS), numbers)
    return feed


@gluon.jit
def next_tile(feed: Feed, done: gl.tensor, LEADER: gl.constexpr) -> gl.tensor:
    """The number of this program's next tile, after it has begun `done` of them. Its first is its own id."""
    programs = gl.num_programs(0)
    if feed is None:
        # There and back again, which evens out tiles that are sorted by weight.
        index = done * programs + gl.where(done & 1 == 0, gl.program_id(0), programs - 1 - gl.program_id(0))
    else:
        layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
        if LEADER:
            index = programs + gl.atomic_add(feed.counter, 1, sem="relaxed")
            await_free(feed.ring, done - 1)
            stage(feed.numbers, done - 1).store(gl.full([1], index, gl.int32, layout))
            publish(feed.ring, done - 1)
        else:
            await_full(feed.ring, done - 1)
            index = gl.max(stage(feed.numbers, done - 1).load(layout), 0)
            release(feed.ring, done - 1)
        # Tells ptxas that the warp's threads agree, so that all that follows from it can stay in uniform registers.
        index = gl.inline_asm("redux.sync.max.s32 $0, $1, -1;", "=r,r", [index], gl.int32)
    return index


@gluon.jit
def last_or(index: gl.tensor, schedule: Schedule) -> gl.tensor:
    """A tile number that is safe to look up."""
    return gl.minimum(index, schedule.total - 1)
