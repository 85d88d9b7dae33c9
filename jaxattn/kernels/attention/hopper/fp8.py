"""p·v on FP8 matrix units, for values that have one scale for each head.

Those units read both operands along the keys, so a first kernel transposes the values. It also shuffles the keys of
each 16, in the way that the weights' registers are shuffled when a product becomes an FP8 operand.

The units keep only about 14 bits of a running sum, which would lose whole blocks of a long sequence. So each block's
product starts from zero, and is added up outside them.

The products are so short that the exponentials set the pace. So a block's are put off until the next block's q·k has
started, and one warpgroup takes them while the other finds its maxima.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma

from jaxattn.kernels.attention.hopper.lazy_softmax import maxima, thread_sums
from jaxattn.kernels.attention.hopper.matrices import as_rows, finish
from jaxattn.kernels.attention.portable.rows import tensor_start
from jaxattn.kernels.attention.records import Tensor
from jaxattn.kernels.attention.softmax import LN2
from jaxattn.kernels.batch import of_example
from jaxattn.kernels.hopper import pinned, product_layout

KEYS = tl.constexpr(128)
"""Of a block."""
LIFT = gl.constexpr(8)
"""A row's largest weight in a block is 2 to this power, near the top of e4m3's range."""
_DEPTH = gl.constexpr(32)
"""The most powers of 2 by which a block's shift lies below its row's maximum. The sums grow by as much."""


@triton.jit
def attention_transpose_values(
    v: Tensor, kv_size: tl.tensor, kv_length: tl.tensor, out: tl.tensor, spec: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """`out` is `[examples, kv_heads, blocks, WIDTH, KEYS]`, with zeros past the length and the value dim."""
    blocks, head, index = tl.cdiv(kv_size, KEYS), tl.program_id(0) % spec.kv_heads, tl.program_id(0) // spec.kv_heads
    example, block = index // blocks, index % blocks
    places, channels = tl.arange(0, KEYS)[:, None], tl.arange(0, WIDTH)[None, :]
    keys = block * KEYS + (places & -15 | (places & 12) >> 1 | (places & 2) << 2)
    source = tensor_start(v, example, kv_size, head, spec.kv_heads, spec.value_dim)
    inside = (keys < of_example(kv_length, example, kv_size)) & (channels < spec.value_dim)
    x = tl.load(source + keys.to(tl.int64) * (spec.kv_heads * spec.value_dim) + channels, inside, 0.0)
    out += ((example * spec.kv_heads + head).to(tl.int64) * blocks + block) * (WIDTH * KEYS)
    tl.store(out + channels * KEYS + places, x)


@gluon.jit
def copy_transposed(
    v: Tensor, buffers: gl.tuple, barrier: gl.shared_memory_descriptor, example: gl.tensor, head: gl.tensor,
    start: gl.tensor,
) -> None:  # fmt: skip
    tma.async_load(v.data[0], (example, head, start // KEYS, 0, 0), barrier, buffers[0])


@gluon.jit
def block_shift(s: gl.tensor, gain: gl.tensor, top: gl.tensor, spec: gl.constexpr) -> tuple:
    """The shift for a block's weights, and the rows' new maxima.

    The shift is the block's own maximum, so that one large score, such as a sink's, does not round all others to 0.
    """
    own = maxima(s, gain, spec)
    top = gl.maximum(top, own)
    return gl.maximum(own, top - (_DEPTH if spec.folded else _DEPTH * LN2)), top


@gluon.jit
def weigh(powers: gl.tensor, values: gl.tuple) -> tuple:
    """From exponents with `LIFT` added: the weights for `values`, and the `thread_sums` of those without it."""
    ROWS: gl.constexpr = powers.shape[0]
    weights = gl.exp2(powers)
    shuffled = weights.reshape([ROWS, KEYS // 16, 2, 4, 2]).permute((0, 1, 3, 2, 4)).reshape([ROWS, KEYS])
    layout: gl.constexpr = gl.DotOperandLayout(0, product_layout(values[0].shape[-2], 8), 4)
    p = gl.convert_layout(shuffled, layout, assert_trivial=True).to(values[0].dtype)
    return p, pinned(thread_sums(weights)) * 2.0**-LIFT


@gluon.jit
def blank_sums(values: gl.tuple) -> list:
    WIDTH: gl.constexpr = values[0].shape[-2]
    return [gl.zeros([16 * gl.num_warps(), WIDTH], gl.float32, product_layout(WIDTH, 8))]


@gluon.jit
def start_block(p: gl.tensor, values: gl.tuple) -> tuple:
    return (warpgroup_mma(p, values[0].permute((1, 0)), blank_sums(values)[0], use_acc=False, is_async=True),)


@gluon.jit
def add_block(acc: gl.tuple, decay: gl.tensor, started: gl.tuple) -> list:
    return [pinned(gl.fma(acc[0], as_rows(decay, acc[0])[:, None], finish(0, deps=started)))]
