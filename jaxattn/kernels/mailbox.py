"""How one role of an sm90 program tells the others a few integers, such as where the next tile lies."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jaxattn.kernels.pipeline import Ring, await_free, await_full, make_ring, publish, release, stage


class Mailbox(NamedTuple):
    ring: Ring
    numbers: gl.shared_memory_descriptor


@gluon.jit
def make_mailbox(SIZE: gl.constexpr, WRITER_WARPS: gl.constexpr, READER_WARPS: gl.constexpr) -> Mailbox:
    """For two messages of up to `SIZE` numbers, which is a power of two."""
    numbers = gl.allocate_shared_memory(gl.int32, [2, SIZE], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Mailbox(make_ring(2, WRITER_WARPS, READER_WARPS), numbers)


@gluon.jit
def uniform(x: gl.tensor, PURE: gl.constexpr = False) -> gl.tensor:
    """Tells ptxas that a warp's threads agree, so that all that follows from `x` can stay in uniform registers."""
    return gl.inline_asm("redux.sync.max.s32 $0, $1, -1;", "=r,r", [x], gl.int32, PURE)


@gluon.jit
def _places(mailbox: Mailbox) -> gl.tensor:
    """Each thread holds a whole message."""
    SIZE: gl.constexpr = mailbox.numbers.shape[1]
    return gl.arange(0, SIZE, gl.BlockedLayout([SIZE], [32], [gl.num_warps()], [0]))


@gluon.jit
def send(mailbox: Mailbox, n: gl.tensor, numbers: gl.tuple) -> None:
    places = _places(mailbox)
    message = places * 0
    for i in gl.static_range(len(numbers)):
        message = gl.where(places == i, numbers[i], message)
    await_free(mailbox.ring, n)
    stage(mailbox.numbers, n).store(message)
    publish(mailbox.ring, n)


@gluon.jit
def receive(mailbox: Mailbox, n: gl.tensor, COUNT: gl.constexpr) -> tuple:
    await_full(mailbox.ring, n)
    places, numbers = _places(mailbox), ()
    message = stage(mailbox.numbers, n).load(places.type.layout)
    for i in gl.static_range(COUNT):
        numbers += (uniform(gl.sum(gl.where(places == i, message, 0), 0)),)
    release(mailbox.ring, n)
    return numbers
