"""Runs the sm90 Gluon kernels on the CPU, on top of the interpreter, to check their indexing and their barriers.

Each warp role is a thread that runs until it has to wait. Timing is as hostile as the hardware allows: a copy lands the
moment it is issued, while an MMA or a store reads its buffers only when it is waited for. So a buffer that is released
early gives wrong numbers, and a barrier that never completes raises. Layouts are ignored.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import threading
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import triton.language as tl
from triton.experimental.gluon import GluonJITFunction

from jaxattn.configs.architectures import architecture
from jaxattn.lowering import primitive
from jaxattn.lowering.runtime import interpreter, target
from jaxattn.lowering.runtime.records import TRITON_TYPES, Descriptor

NUMPY_TYPES = {name: dtype for dtype, name in TRITON_TYPES.items()} | {
    name: np.dtype(name) for name in ("int32", "int64", "uint8", "uint16", "uint32")
}
ROLE = threading.local()


def numbers(x):
    return x.array if isinstance(x, Shared) else interpreter.decode(x.handle)


def integer(x):
    return int(x.handle.data.item() if isinstance(x, tl.tensor) else getattr(x, "value", x))


class Shared:
    def __init__(self, array, dtype):
        self.array, self.dtype, self.shape = array, dtype, array.shape

    def index(self, i):
        assert 0 <= integer(i) < self.shape[0]
        return Shared(self.array[integer(i)], self.dtype)

    def slice(self, start, length, dim=0):
        return Shared(self.array[(slice(None),) * dim + (slice(integer(start), integer(start + length)),)], self.dtype)

    def permute(self, order):
        return Shared(self.array.transpose(order), self.dtype)

    def reinterpret(self, dtype, shape, layout):
        return Shared(self.array.view(NUMPY_TYPES[dtype.name]).reshape([integer(size) for size in shape]), dtype)

    def load(self, layout):
        return interpreter.as_tensor(self.array.copy())

    def store(self, x):
        assert x.dtype == self.dtype
        self.array[...] = numbers(x)


def allocate_shared_memory(dtype, shape, layout):
    shape, numpy_type = [integer(size) for size in shape], NUMPY_TYPES[dtype.name]
    if dtype == tl.int64:
        return Shared(np.empty(shape, object), dtype)
    return Shared(np.full(shape, np.nan if dtype.is_floating() else -1).astype(numpy_type), dtype)


@dataclasses.dataclass
class Barrier:
    count: int
    arrived: int = 0
    bytes: int = 0
    phase: int = 0

    def signal(self, arrivals=0, size=0):
        self.arrived += arrivals
        self.bytes += size
        assert self.arrived <= self.count and self.bytes >= 0
        if self.arrived == self.count and not self.bytes:
            self.arrived, self.phase = 0, self.phase ^ 1


class Program:
    """Passes a baton among the roles of one program."""

    def __init__(self):
        self.changed, self.waiting, self.running, self.errors = threading.Condition(), {}, 0, []

    def wait_until(self, ready):
        self.waiting[threading.current_thread()] = ready
        while not ready():
            self.changed.notify_all()
            if self.errors or (len(self.waiting) == self.running and not any(r() for r in self.waiting.values())):
                raise RuntimeError("deadlock")
            self.changed.wait()
        del self.waiting[threading.current_thread()]

    def role(self, function, arguments, warps):
        ROLE.program, ROLE.warps, ROLE.mmas, ROLE.stores = self, warps, [], []
        with self.changed, np.errstate(all="ignore"):
            try:
                function(*arguments)
                assert not ROLE.mmas and not ROLE.stores, "the role ended with work in flight"
            except Exception as error:
                self.errors.append(error)
            self.running -= 1
            self.changed.notify_all()


def warp_specialize(roles, warps, registers):
    program = Program()
    program.running = len(roles)
    threads = [
        threading.Thread(target=program.role, args=(*r, w)) for r, w in zip(roles, [ROLE.warps, *warps], strict=True)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if program.errors:
        raise program.errors[0]


def inline_asm(text, constraints="", arguments=(), result_type=None, is_pure=False):
    text = getattr(text, "value", text)
    if not isinstance(text, str):  # The lazy softmax's vote.
        return interpreter.as_tensor(np.array(any((numbers(x) > 0).any() for x in arguments), np.int32))
    if "cp.async.bulk.shared::cluster" in text:
        return exchange(*arguments[:3])
    if "barrier.cluster" in text or text.startswith("//"):
        return None
    if text.startswith("redux"):
        return arguments[0]
    if "%tid.x" in text or "prefetch" in text:  # The first takes turns within one role, which here is one thread.
        return None
    if "never" in text:
        return None
    if "try_wait" in text:
        barrier, phase = arguments[0].array[0], integer(arguments[1])
        return ROLE.program.wait_until(lambda: barrier.phase != phase)
    assert "mbarrier.arrive" in text
    return arguments[0].array[0].signal(ROLE.warps)


def exchange(inbox, outbox, barrier):
    """A cluster's programs run one after another, twice. The second time each finds what all have sent."""
    rank, sent = ROLE.rank, ROLE.mail.setdefault(next(ROLE.exchanges), {})
    sent[rank] = outbox.array.copy()
    if rank < outbox.shape[0]:
        for sender in sent.keys() - {rank}:
            inbox.array[sender] = sent[sender][rank]
        barrier.array[0].signal(size=-(ROLE.blocks - 1) * inbox.array[0].nbytes)


def pair_assembly(others, text, constraints, arguments, *more, **named):
    """The instructions of `kernels.pairs`."""
    name, x = text.split()[0], np.broadcast_arrays(*(each.handle.data.astype(np.uint32) for each in arguments))

    def halves(word, dtype):
        return np.ascontiguousarray(word[..., None]).view(dtype).astype(np.float64)

    def pair(numbers, dtype):
        return np.ascontiguousarray(numbers.astype(dtype)).view(np.uint32)[..., 0]

    if text.startswith("mov.b32 {"):
        return tuple(interpreter.as_tensor(half.astype(np.uint16)) for half in (x[0], x[0] >> 16))
    if name == "mov.b32":
        word = x[0] | x[1] << 16
    elif text.endswith("0x6a;"):
        word = x[0] & x[1] ^ x[2]
    elif name == "prmt.b32":
        word = sum((x[0] >> 8 * (x[1] >> 4 * i & 3) & 0xFF) << 8 * i for i in range(4))
    elif name == "cvt.rn.f16x2.e4m3x2":
        word = pair(halves(x[0], jnp.float8_e4m3fn)[..., :2], np.float16)
    elif "cvt.rn.bf16x2.f32 $0, y, x" in text:
        word = pair(halves(x[0], np.float16), jnp.bfloat16)
    elif name.endswith("16x2"):
        dtype = jnp.bfloat16 if "bf16" in name else np.float16
        operation = {"sub": np.subtract, "mul": np.multiply, "fma": lambda a, b, c: a * b + c}[name[:3]]
        word = pair(operation(*(halves(each, dtype) for each in x)), dtype)
    else:
        return others(text, constraints, arguments, *more, **named)
    return interpreter.as_tensor(word if any(each.shape for each in arguments) else word[0])


def mma_v2(a, b, acc):
    """Rounds once for each instruction's 16 along K. In fp32, NumPy's order of sums would depend on the shapes."""
    a, b, total = np.float64(numbers(a)), np.float64(numbers(b)), numbers(acc)
    for k in range(0, len(b), 16):
        total = np.float32(a[:, k : k + 16] @ b[k : k + 16] + total)
    return interpreter.as_tensor(total)


class Mma:
    def __init__(self, a, b, acc, use_acc=True, is_async=False):
        assert is_async
        self.operands, self.use_acc = (a, b, acc), bool(use_acc)
        ROLE.mmas.append(self)

    def finish(self):
        a, b, acc = self.operands
        product = numbers(a).astype(np.float32) @ numbers(b).astype(np.float32)
        self.result = interpreter.as_tensor(product + numbers(getattr(acc, "result", acc)) if self.use_acc else product)


def warpgroup_mma_wait(outstanding, deps):
    while len(ROLE.mmas) > outstanding:
        ROLE.mmas.pop(0).finish()
    results = tuple(x.result if isinstance(x, Mma) else x for x in deps)
    return results if len(results) > 1 else results[0]


class TensorMap:
    def __init__(self, descriptor, array):
        assert all(stride * array.itemsize % 16 == 0 for stride in descriptor.strides[:-1])
        self.descriptor, self.flat, self.block_shape = descriptor, array.reshape(-1), descriptor.block
        self.dtype = tl.str_to_ty(TRITON_TYPES[array.dtype], None)
        self.layout = descriptor.layout
        self.block_type = types.SimpleNamespace(nbytes=math.prod(descriptor.block) * array.itemsize)

    def box(self, place):
        """Which elements of a block are within bounds, and where those lie."""
        axes = np.ix_(*(integer(at) + np.arange(size) for at, size in zip(place, self.block_shape, strict=True)))
        inside, offsets = True, np.uint64(0)
        for axis, size, stride in zip(axes, self.descriptor.shape, self.descriptor.strides, strict=True):
            inside, offsets = inside & (axis >= 0) & (axis < size), offsets + axis.astype(np.uint64) * np.uint64(stride)
        assert (offsets[inside] < self.flat.size).all(), "the copy engine was sent out of bounds"
        return inside, offsets[inside]


def async_load(tensor_map, place, barrier, buffer, cache_policy=None):
    inside, offsets = tensor_map.box(place)
    block = np.zeros(inside.shape, buffer.array.dtype)
    block[inside] = tensor_map.flat[offsets]
    buffer.array[...] = block.reshape(buffer.shape)
    barrier.array[0].signal(size=-block.nbytes)


def async_store(tensor_map, place, buffer, add=False):
    inside, offsets = tensor_map.box(place)

    def finish():
        values = buffer.array.reshape(inside.shape)[inside]
        tensor_map.flat[offsets] = tensor_map.flat[offsets] + values if add else values

    ROLE.stores.append(finish)


def store_wait(outstanding):
    while len(ROLE.stores) > outstanding:
        ROLE.stores.pop(0)()


def gather(buffer, pointers, mask, cache_modifier):
    buffer.store(tl.load(pointers, mask, 0.0))


class Language(types.SimpleNamespace):
    """Gluon's language: Triton's, less the layouts."""

    def __getattr__(self, name):
        return (lambda *_, **__: None) if name.endswith("Layout") else getattr(tl, name)


STAND_INS = {
    "gl": Language(
        allocate_shared_memory=allocate_shared_memory,
        arange=lambda start, stop, layout: tl.arange(start, stop),
        barrier=lambda: None,
        convert_layout=lambda x, layout, **_: x,
        full_like=lambda x, value: tl.full(x.shape, value, x.dtype),
        full=lambda shape, value, dtype, layout: tl.full(shape, value, dtype),
        inline_asm=inline_asm,
        inline_asm_elementwise=lambda text, constraints, arguments, *_, **__: arguments[0],
        num_warps=lambda: ROLE.warps,
        shared_memory_descriptor=Shared,
        to_tensor=lambda x: tl.cast(x, tl.int32),
        warp_specialize=warp_specialize,
        zeros=lambda shape, dtype, layout: tl.full(shape, 0, dtype),
    ),
    "mbarrier": Language(
        init=lambda barrier, count: barrier.array.fill(Barrier(integer(count))),
        expect=lambda barrier, size: barrier.array[0].signal(1, integer(size)),
        wait=lambda barrier, phase, pred=True: pred and inline_asm("try_wait", arguments=(barrier, phase)),
    ),
    "tma": Language(
        async_load=async_load,
        async_store=async_store,
        async_atomic_add=functools.partial(async_store, add=True),
        store_wait=store_wait,
    ),
    "async_copy": Language(
        async_load=gather,
        mbarrier_arrive=lambda barrier, increment_count: barrier.array[0].signal(32 * ROLE.warps),
        commit_group=lambda: None,
        wait_group=lambda outstanding: None,
    ),
    "fence_async_shared": lambda: None,
    "mma_v2": mma_v2,
    "warpgroup_mma": Mma,
    "warpgroup_mma_init": lambda acc: acc,
    "warpgroup_mma_wait": warpgroup_mma_wait,
    "finish": warpgroup_mma_wait,
}


@functools.cache
def simulated(function):
    rewritten = interpreter.interpreted(function)
    rewritten.__globals__.update(STAND_INS)
    return rewritten


def run(launch, *operands):
    arrays = interpreter.allocate(launch, operands)
    with interpreter.interpreting(arrays) as scope:
        scope.set_attr(GluonJITFunction, "__call__", lambda self, *args, **kw: simulated(self.fn)(*args, **kw))
        scope.set_attr(tl.block_type, "layout", None)
        scope.set_attr(tl, "inline_asm_elementwise", functools.partial(pair_assembly, tl.inline_asm_elementwise))
        arguments = jax.tree.map(
            lambda x: TensorMap(x, arrays[x.base].view(x.base.element)) if isinstance(x, Descriptor) else x,
            interpreter.kernel_arguments(launch, arrays),
        )
        options = dict(launch.options)
        blocks = options.get("cluster", 1)
        for first in range(0, launch.programs, blocks):
            ROLE.mail, ROLE.blocks = {}, blocks
            for rank in [*range(blocks)] * min(blocks, 2):
                interpreter.enter_program(first + rank, launch.programs)
                ROLE.rank, ROLE.exchanges, program = rank, itertools.count(), Program()
                program.running = 1
                program.role(launch.kernel, arguments, options["num_warps"])
                if program.errors:
                    raise program.errors[0]
    return [arrays[buffer] for buffer in launch.results]


@contextlib.contextmanager
def hopper(units=3):
    """Inside, calls on the CPU choose and run kernels as an sm90 chip with so few units would."""
    chip, choose = target.Target((architecture("sm90", units),)), primitive.Op.choose
    with (
        mock.patch.object(target, "current", lambda: chip),
        mock.patch.object(primitive.Op, "choose", lambda *args, interpreted=False: choose(*args)),
        mock.patch.object(interpreter, "run", run),
    ):
        yield
