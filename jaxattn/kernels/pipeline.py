"""How the warps of an sm90 program hand each other buffers.

Waits and arrivals are written in PTX. Around its own, Gluon makes all the warps of a role wait for one another, which
would keep two warpgroups from running out of step.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

WARPGROUP = gl.constexpr(4)
"""In warps."""
NO_BARRIERS = gl.constexpr(("// no barriers from here", "// to here"))
"""As inline assembly, these enclose code with no branches, from which our compile step drops Triton's own barriers."""


class Ring(NamedTuple):
    """Barriers for a circular queue. Writers and readers each count the items `n` that they have passed.

    An item's slot and phase follow from that count alone, so every party must pass every item, or the rest hang.
    """

    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


@gluon.jit
def barriers(STAGES: gl.constexpr, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), count=COUNT)
    return barriers


@gluon.jit
def make_ring(STAGES: gl.constexpr, WRITER_WARPS: gl.constexpr, READER_WARPS: gl.constexpr) -> Ring:
    return Ring(barriers(STAGES, WRITER_WARPS), barriers(STAGES, READER_WARPS))


@gluon.jit
def stage(buffer: gl.shared_memory_descriptor, n: gl.tensor) -> gl.shared_memory_descriptor:
    return buffer.index((gl.cast(n, gl.uint32) % buffer.shape[0]).to(gl.int32))


@gluon.jit
def stages(buffers: gl.tuple, n: gl.tensor) -> list:
    return [stage(buffer, n) for buffer in buffers]


@gluon.jit
def resident(buffers: gl.tuple, n: gl.tensor, turn: gl.tensor) -> list:
    """`stages`, for an item that stays through a loop whose count is `turn`.

    The address seems to depend on the turn. Otherwise LLVM works out every MMA descriptor ahead of the loop, and they
    spill.
    """
    return [buffer.index((gl.cast(n, gl.uint32) % buffer.shape[0]).to(gl.int32) + (turn >> 31)) for buffer in buffers]


@gluon.jit
def _phase(ring: Ring, n: gl.tensor) -> gl.tensor:
    return (gl.cast(n, gl.uint32) // ring.full.shape[0] & 1).to(gl.int32)


@gluon.jit
def _arrive(barrier: gl.shared_memory_descriptor) -> None:
    """Once for each warp."""
    gl.inline_asm(
        "{ .reg .pred p; bar.warp.sync -1; elect.sync _|p, -1; @p mbarrier.arrive.shared::cta.b64 _, [$0]; }",
        "r,~{memory}",
        [barrier],
    )


@gluon.jit
def _wait(barrier: gl.shared_memory_descriptor, phase: gl.tensor) -> None:
    gl.inline_asm(
        "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @!p bra.uni again; }",
        "r,r,~{memory}",
        [barrier, phase],
    )


@gluon.jit
def await_free(ring: Ring, n: gl.tensor) -> None:
    _wait(stage(ring.free, n), _phase(ring, n) ^ 1)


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
    if pred:
        _wait(stage(ring.full, n), _phase(ring, n))


@gluon.jit
def release(ring: Ring, n: gl.tensor) -> None:
    _arrive(stage(ring.free, n))
