"""Moves and multiplies matrices whose width is a head dim.

Gluon's shapes are powers of two, so such a matrix is a tuple of one or two *parts*: 192 columns are 128 and 64. The
copy engine fills whatever lies past the head dim, or past a sequence's end, with zeros.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from jaxattn.kernels.attention.records import Params, Tensor
from jaxattn.kernels.attention.scores import Block, block_of
from jaxattn.kernels.attention.tiles import Tile
from jaxattn.kernels.batch import of_example
from jaxattn.kernels.hopper import product_layout, shared_layout

ROWS = gl.constexpr(64)
"""Of a warpgroup's share of a product."""

RAGGED_ROWS = gl.constexpr(2**30)
"""The height of a ragged descriptor: see `copy`."""


@gluon.jit
def _blank(COLUMNS: gl.constexpr, BITS: gl.constexpr = 16) -> gl.tensor:
    return gl.zeros([16 * gl.num_warps(), COLUMNS], gl.float32, product_layout(COLUMNS, BITS))


@gluon.constexpr_function
def _sector_layout(rows: int, columns: int) -> gl.DistributedLinearLayout:
    """A product's layout after one shuffle, which gives each row of four threads 32 adjacent bytes."""
    registers = [[0, 1], [0, 2], [8, 0]] + [[0, 1 << bit] for bit in range(4, columns.bit_length() - 1)]
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    warps = [[1 << bit, 0] for bit in range(4, rows.bit_length() - 1)]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [rows, columns])


@gluon.jit
def _allocate_part(descriptor: tma.tensor_descriptor, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    shape: gl.constexpr = descriptor.block_shape
    layout: gl.constexpr = shared_layout(shape[-1], 2, descriptor.dtype.primitive_bitwidth)
    return gl.allocate_shared_memory(descriptor.dtype, [STAGES, shape[-2], shape[-1]], layout)


@gluon.jit
def allocate(operand: Tensor, STAGES: gl.constexpr) -> list:
    """Buffers `[STAGES, rows, columns]` for each part."""
    return [_allocate_part(descriptor, STAGES) for descriptor in operand.data]


@gluon.constexpr_function
def size_of(*operands: Tensor) -> int:
    """The bytes in one block of each."""
    return sum(descriptor.block_type.nbytes for operand in operands for descriptor in operand[0])


@gluon.jit
def copy(
    operand: Tensor, parts: gl.tuple, barrier: gl.shared_memory_descriptor, example: gl.tensor, head: gl.tensor,
    start: gl.tensor, length: gl.tensor, size: gl.tensor,
) -> None:  # fmt: skip
    """Starts to copy one block into `parts`.

    A descriptor is `[examples, heads, rows, width]`, or *ragged* where lengths are only known at run time. A ragged one
    is entered `length` rows short of its end, so that the hardware's own bounds check zeroes the rows past the length.
    Two more axes move the address back to the example: the first by -RAGGED_ROWS rows, wrapping at 64 bits.
    """
    example = of_example(operand.examples, example, example)
    if len(operand.data[0].block_shape) == 4:
        place = (example, head, start)
    else:
        place = (RAGGED_ROWS, example * size + length, head, RAGGED_ROWS - length + start)
    for part in gl.static_range(len(parts)):
        tma.async_load(operand.data[part], place + (part * parts[0].shape[1],), barrier, parts[part])


@gluon.jit
def copy_bias(
    bias: Tensor, buffers: gl.tuple, barrier: gl.shared_memory_descriptor, params: Params, example: gl.tensor,
    head: gl.tensor, query: gl.tensor, key: gl.tensor,
) -> None:  # fmt: skip
    """`bias` is an operand of one part, or of none if the kernel reads the bias from global memory or has none."""
    if len(buffers) > 0:
        place = (
            of_example(bias.examples, example, example),
            head if params.scores.bias.heads is not None else 0,
            query,
            key,
        )
        tma.async_load(bias.data[0], place, barrier, buffers[0])


@gluon.jit
def zeros(buffers: gl.tuple) -> list:
    """An accumulator as wide as the matrices in `buffers`."""
    return [_blank(part.shape[-1]) for part in buffers]


def finish(behind: int, deps: Any, _semantic: Any = None) -> Any:
    """`warpgroup_mma_wait`, less the barrier that it puts between the warpgroups of a role. Rings guard our buffers."""
    results = warpgroup_mma_wait(behind, deps=deps, _semantic=_semantic)
    first = results[0] if isinstance(results, tuple) else results
    first.handle.set_attr("warpGroupLocal", _semantic.builder.get_unit_attr())
    return results


setattr(finish, "__triton_builtin__", True)  # noqa: B010


@gluon.jit
def start_inner(a: gl.tuple, b: gl.tuple) -> gl.tensor:
    """Starts a · bᵀ, which takes one place in the MMA queue for each part."""
    product = _blank(b[0].shape[0], b[0].dtype.primitive_bitwidth)
    for part in gl.static_range(len(b)):
        product = warpgroup_mma(a[part], b[part].permute((1, 0)), product, use_acc=part > 0, is_async=True)
    return product


@gluon.jit
def as_operand(x: gl.tensor, parts: gl.tuple) -> gl.tensor:
    """`x`, rounded and laid out to multiply `parts`."""
    layout: gl.constexpr = gl.DotOperandLayout(0, product_layout(parts[0].shape[-1]), 2)
    return gl.convert_layout(x.to(parts[0].dtype), layout, assert_trivial=True)


@gluon.jit
def start_outer(acc: gl.tuple, a: gl.tensor, b: gl.tuple) -> tuple:
    """Starts acc + a · b, which takes one place in the MMA queue for each part."""
    started = ()
    for part in gl.static_range(len(b)):
        started += (warpgroup_mma(as_operand(a, b[part:]), b[part], acc[part], is_async=True),)
    return started


@gluon.jit
def finish_outer(started: gl.tuple, a: gl.tensor, BEHIND: gl.constexpr) -> tuple:
    """Waits until only `BEHIND` MMAs are left in the queue. `a` must stay in its registers until then."""
    return finish(BEHIND, deps=started + (a,))[: len(started)]


@gluon.jit
def as_rows(x: gl.tensor, part: gl.tensor) -> gl.tensor:
    """A vector with a number for each row, laid out for `part`."""
    return gl.convert_layout(x, gl.SliceLayout(1, part.type.layout), assert_trivial=True)


@gluon.jit
def row_numbers(start: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    return start + gl.arange(0, 16 * gl.num_warps(), gl.SliceLayout(1, product_layout(COLUMNS)))


@gluon.jit
def tile_rows(tile: Tile, tiling: gl.constexpr) -> tuple:
    """Each row's head, or one for all; and each row's query."""
    if tiling.sharing == 1:
        return tile.head, row_numbers(tile.start, tiling.step)
    else:
        numbers, EACH = row_numbers(0, tiling.step), tiling.own // tiling.sharing
        return tile.head + numbers // EACH, tile.start + numbers % EACH


@gluon.jit
def block_at(head: gl.tensor, rows: gl.tensor, start: gl.tensor, tiling: gl.constexpr) -> Block:
    COLUMNS: gl.constexpr = ROWS if tiling.key_major else tiling.step
    return block_of(head, rows, start, gl.arange(0, COLUMNS, gl.SliceLayout(0, product_layout(COLUMNS))), tiling)


@gluon.jit
def storable(x: gl.tensor, pointer: gl.tensor) -> tuple:
    """A product, rounded and laid out to be stored there; and the numbers of its rows and columns."""
    x = x.to(pointer.dtype.element_ty)
    if x.dtype != gl.float32:
        x = gl.convert_layout(x, _sector_layout(x.shape[0], x.shape[1]))
    rows = gl.arange(0, x.shape[0], gl.SliceLayout(1, x.type.layout))
    return x, rows, gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))


@gluon.jit
def store(
    parts: gl.tuple, head: gl.tensor, start: gl.tensor, size: gl.tensor, HEADS: gl.constexpr, WIDTH: gl.constexpr,
    SHARING: gl.constexpr = 1,
) -> None:  # fmt: skip
    """From registers to the rows of `SHARING` heads in turn, in an array `[examples, size, HEADS, WIDTH]`."""
    EACH: gl.constexpr = parts[0].shape[0] // SHARING
    head += start.to(gl.int64) * (HEADS * WIDTH)
    for part in gl.static_range(len(parts)):
        x, rows, columns = storable(parts[part], head)
        rows, columns = rows[:, None], part * parts[0].shape[1] + columns[None, :]
        offsets = rows * (HEADS * WIDTH)
        if SHARING > 1:
            rows, offsets = rows % EACH, (rows % EACH * HEADS + rows // EACH) * WIDTH
        gl.store(head + offsets + columns, x, mask=(rows < size - start) & (columns < WIDTH))
