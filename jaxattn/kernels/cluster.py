"""Sums over the thread blocks of an sm90 cluster, through each other's shared memory.

Triton sees single thread blocks: the launch option `cluster` groups so many neighbours. Each of them opens the same
mailboxes and calls `opened`, then posts to each mailbox and collects from it once, and ends with `leave`. Shapes are
powers of two, so in a cluster of another size only the first `owners` get a share of the sums.

An address in shared memory holds the rank of its thread block, and Triton clears that in those it hands to inline
assembly. So they all go through `mapa` here, and a cluster cannot use the waits of `pipeline`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

_ROWS = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))

_SEND = gl.constexpr(
    """{
        .reg .pred p;
        .reg .b32 to, rank, target, source, barrier;
        mov.u32 to, %tid.x;
        mov.u32 rank, %cluster_ctarank;
        setp.lt.u32 p, to, $4;
        setp.ne.and.u32 p, to, rank, p;
        mad.lo.u32 target, rank, $3, $0;
        mad.lo.u32 source, to, $3, $1;
        @p mapa.shared::cluster.u32 source, source, rank;
        @p mapa.shared::cluster.u32 target, target, to;
        @p mapa.shared::cluster.u32 barrier, $2, to;
        @p cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [target], [source], $3, [barrier];
    }"""
)


class Mailbox(NamedTuple):
    inbox: gl.shared_memory_descriptor
    """A row of fp32 from each thread block. Its own stays empty: a bulk copy must go to another block."""
    full: gl.shared_memory_descriptor


@gluon.constexpr_function
def owners(blocks: int) -> int:
    return 1 << blocks.bit_length() - 1


@gluon.jit
def open_mailbox(BLOCKS: gl.constexpr, SIZE: gl.constexpr) -> Mailbox:
    full = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(full, count=1)
    mbarrier.expect(full, 4 * (BLOCKS - 1) * SIZE)
    return Mailbox(gl.allocate_shared_memory(gl.float32, [owners(2 * BLOCKS - 1), SIZE], _ROWS), full)


@gluon.jit
def opened() -> None:
    gl.inline_asm("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;", "~{memory}")


@gluon.jit
def post(mailboxes: gl.tuple, tiles: gl.tuple) -> tuple:
    """Sends row `i` of each tile to thread block `i`. Returns the buffers that they leave from."""
    outboxes = ()
    for i in gl.static_range(len(tiles)):
        outboxes += (gl.allocate_shared_memory(gl.float32, tiles[i].shape, _ROWS),)
        outboxes[i].store(tiles[i])
    fence_async_shared()
    gl.barrier()
    gl.inline_asm("barrier.cluster.wait;", "~{memory}")
    for i in gl.static_range(len(tiles)):
        size, count = gl.to_tensor(4 * tiles[i].shape[1]), gl.to_tensor(tiles[i].shape[0])
        gl.inline_asm(_SEND, "r,r,r,r,r,~{memory}", [mailboxes[i].inbox, outboxes[i], mailboxes[i].full, size, count])
    return outboxes


@gluon.jit
def _row_numbers(x: gl.tensor) -> gl.tensor:
    return gl.arange(0, x.shape[0], gl.SliceLayout(1, x.type.layout))[:, None]


@gluon.jit
def collect(mailboxes: gl.tuple, outboxes: gl.tuple, BLOCKS: gl.constexpr) -> tuple:
    """The sum of each one's rows, in a fixed order. To a thread block that is no owner it means nothing."""
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [1, gl.num_warps()], [1, 0])
    rank, sums = gl.program_id(0) % BLOCKS, ()
    for i in gl.static_range(len(mailboxes)):
        kept = outboxes[i].load(layout)
        own = gl.sum(gl.where(_row_numbers(kept) == rank, kept, 0.0), 0)
        mbarrier.wait(mailboxes[i].full, 0, rank < owners(BLOCKS))
        sent = mailboxes[i].inbox.load(layout)
        senders = _row_numbers(sent)
        sums += (own + gl.sum(gl.where((senders < BLOCKS) & (senders != rank), sent, 0.0), 0),)
    gl.inline_asm("barrier.cluster.arrive.relaxed;", "~{memory}")
    return sums


@gluon.jit
def leave(outboxes: gl.tuple) -> None:
    """Waits until all have collected. Naming the buffers keeps Triton from using their memory again before that."""
    gl.inline_asm("barrier.cluster.wait;", "~{memory}")
    for i in gl.static_range(len(outboxes)):
        gl.inline_asm("// $0", "r", [outboxes[i]])
