"""From a step's quantised weights in shared memory to the first operand of an MMA.

That operand has a row for each column of the weights, and a thread holds two neighbours along K in one register.
Widening is cheapest when their codes lie 16 bits apart.

- With K first in memory, a thread reads `interleaved` columns at once from each of two rows, and takes them all. So the
  operand's rows, and those of the sums, are the columns in another order.
- With K last, a thread reads 32 bits of one column. That shuffles K, so `inputs` reads the other operand to match.
- A warpgroup's MMA reads the other operand itself, so there a thread reads just two neighbours at a time.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jaxattn.kernels import pairs
from jaxattn.kernels.casts import widen_scale
from jaxattn.kernels.gemm.epilogue import cut
from jaxattn.kernels.hopper import product_layout, shared_layout


@gluon.constexpr_function
def _doubling(axis: int, start: int, stop: int) -> list[list[int]]:
    """The bases of a linear layout that count along one of two axes, in steps of `start`."""
    return [[0, 1 << bit][:: 1 if axis else -1] for bit in range(start.bit_length() - 1, stop.bit_length() - 1)]


@gluon.constexpr_function
def columns_layout(columns: int, groups: int | None, warps: int, interleaved: int) -> gl.DistributedLinearLayout:
    """Of a tile's columns, and perhaps several `groups` for each. A thread holds those whose sums it does."""
    if interleaved == 1:
        own, lanes, warp = [[8, 0]], _doubling(0, 1, 8), 16
    else:
        own, lanes, warp = _doubling(0, 1, interleaved), _doubling(0, interleaved, 8 * interleaved), 8 * interleaved
    registers = _doubling(1, 1, groups or 1) + own + _doubling(0, warps * warp, columns)
    rank, bases = 2 if groups else 1, (registers, [[0, 0], [0, 0], *lanes], _doubling(0, warp, warps * warp))
    registers, lanes, warp_bases = ([base[:rank] for base in each] for each in bases)
    return gl.DistributedLinearLayout(registers, lanes, warp_bases, [], [columns, groups][:rank])


@gluon.constexpr_function
def _fragments(rows: int, columns: int, warps: int, warp_rows: int, together: int) -> gl.DistributedLinearLayout:
    """Like an MMA's first operand: a warp has `warp_rows` rows at a time, and a thread `together` columns."""
    return gl.DistributedLinearLayout(
        reg_bases=_doubling(1, 1, together)
        + _doubling(0, 8, warp_rows)
        + _doubling(1, 4 * together, columns)
        + _doubling(0, warps * warp_rows, rows),
        lane_bases=_doubling(1, together, 4 * together) + _doubling(0, 1, 8),
        warp_bases=_doubling(0, warp_rows, warps * warp_rows),
        block_bases=[],
        shape=[rows, columns],
    )


@gluon.jit
def sums_layout(plan: gl.constexpr) -> gl.constexpr:
    if plan.synchronous:
        return gl.NVMMADistributedLayout([2, 0], [gl.num_warps(), 1], [16, 8])
    else:
        return product_layout(plan.block_m)


@gluon.constexpr_function
def _runs(rows: int, columns: int, warps: int, run: int) -> gl.DistributedLinearLayout:
    """Every warp holds all of an MMA's second operand, transposed, and a thread has runs of so many columns."""
    return gl.DistributedLinearLayout(
        reg_bases=_doubling(1, 1, run) + _doubling(1, 4 * run, columns) + _doubling(0, 8, rows),
        lane_bases=_doubling(1, run, 4 * run) + _doubling(0, 1, 8),
        warp_bases=[[0, 0]] * (warps.bit_length() - 1),
        block_bases=[],
        shape=[rows, columns],
    )


@gluon.jit
def _as(buffer: gl.shared_memory_descriptor, BITS: gl.constexpr) -> gl.shared_memory_descriptor:
    """Bytes, as unsigned integers of so many bits."""
    if BITS == 8:
        return buffer
    else:
        WIDTH: gl.constexpr = buffer.shape[1] * 8 // BITS
        dtype: gl.constexpr = gl.uint16 if BITS == 16 else gl.uint32
        return buffer.reinterpret(dtype, [buffer.shape[0], WIDTH], shared_layout(WIDTH, 2, BITS))


@gluon.jit
def read(buffer: gl.shared_memory_descriptor, plan: gl.constexpr) -> tuple:
    """For each chunk, its codes in uint32 words."""
    if plan.transpose_b:
        buffer = _as(buffer, 32 if plan.synchronous else 2 * plan.format.bits)
        words = buffer.load(_fragments(plan.block_n, buffer.shape[1], gl.num_warps(), 16, 1)).to(gl.uint32)
    else:
        buffer = _as(buffer, plan.interleaved * plan.format.bits)
        units = buffer.permute((1, 0)).load(_fragments(buffer.shape[1], plan.block_k, gl.num_warps(), 8, 2))
        even, odd = units.to(gl.uint16).reshape([buffer.shape[1], plan.block_k // 2, 2]).split()
        words = pairs.pack(even, odd)
    return cut(words, words.shape[1] * plan.chunk // plan.block_k)


@gluon.jit
def inputs(rows: gl.shared_memory_descriptor, plan: gl.constexpr) -> gl.tensor:
    """A chunk of `a`, as the second operand of a warp's MMA."""
    layout: gl.constexpr = gl.DotOperandLayout(1, sums_layout(plan), 2)
    if plan.transpose_b:
        RUN: gl.constexpr = 32 // plan.format.bits
        x = rows.load(_runs(plan.block_m, plan.chunk, gl.num_warps(), RUN))
        x = x.reshape([plan.block_m, plan.chunk // (4 * RUN), 4, 2, RUN // 2]).permute(1, 4, 2, 3, 0)
        return gl.convert_layout(x.reshape([plan.chunk, plan.block_m]), layout, assert_trivial=True)
    else:
        return rows.permute((1, 0)).load(layout)


@gluon.jit
def _all_pairs(words: gl.tensor, COUNT: gl.constexpr, dtype: gl.constexpr, plan: gl.constexpr) -> gl.tensor:
    """Each word's two or four, along new axes that count the lowest bit first."""
    each = ()
    for i in gl.static_range(COUNT):
        each += (pairs.widen(words, i * plan.format.bits, i * plan.format.bits + 16, plan.format, dtype),)
    return gl.join(each[0], each[1]) if COUNT == 2 else gl.join(gl.join(each[0], each[1]), gl.join(each[2], each[3]))


@gluon.jit
def _widened(words: gl.tensor, dtype: gl.constexpr, plan: gl.constexpr) -> gl.tensor:
    WARPS: gl.constexpr = gl.num_warps()
    if not plan.transpose_b:
        x = _all_pairs(words, plan.interleaved, dtype, plan)
        x = x.reshape([words.shape[0] // (8 * WARPS), WARPS, 8, words.shape[1], 2, plan.interleaved // 2])
        return x.permute(0, 5, 1, 4, 2, 3).reshape([plan.block_n, plan.chunk // 2])
    elif plan.synchronous:
        x = _all_pairs(words, 16 // plan.format.bits, dtype, plan)
        x = x.reshape([plan.block_n, words.shape[1] // 4, 4, 2, 8 // plan.format.bits])
        return x.permute(0, 1, 4, 3, 2).reshape([plan.block_n, plan.chunk // 2])
    else:
        return pairs.widen(words, 0, plan.format.bits, plan.format, dtype)


@gluon.jit
def in_order(x: gl.tensor, plan: gl.constexpr) -> gl.tensor:
    """From the sums' `[columns, rows]` to the result's `[rows, columns]`."""
    if plan.interleaved == 1:
        return x.permute(1, 0)
    else:
        WARPS: gl.constexpr = gl.num_warps()
        RUNS: gl.constexpr = plan.block_n // (8 * WARPS * plan.interleaved)
        parts = x.reshape([RUNS, plan.interleaved // 2, WARPS, 2, 8, x.shape[1]])
        return parts.permute(5, 0, 2, 4, 1, 3).reshape([x.shape[1], plan.block_n])


@gluon.jit
def as_rows(x: gl.tensor, plan: gl.constexpr) -> gl.tensor:
    """From a number for each of the tile's columns, to one for each row of the sums."""
    if plan.interleaved > 1:
        WARPS: gl.constexpr = gl.num_warps()
        parts = x.reshape([plan.block_n // (8 * WARPS * plan.interleaved), WARPS, 8, plan.interleaved // 2, 2])
        x = parts.permute(0, 3, 1, 4, 2).reshape([plan.block_n])
    return gl.convert_layout(x, gl.SliceLayout(1, sums_layout(plan)), assert_trivial=True)


@gluon.jit
def _for_each_row(x: gl.tensor, like: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(pairs.twice(x, dtype), gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def operand(
    words: gl.tensor, factors: gl.tuple, GROUP: gl.constexpr, dtype: gl.constexpr, plan: gl.constexpr
) -> gl.tensor:
    """One chunk, less its zero points, and times its scales if they go with the weights."""
    x = _widened(words, dtype, plan)
    OFFSET: gl.constexpr = pairs.offset(plan.format, dtype)
    if len(factors.zero_points):
        x = pairs.subtract(x, _for_each_row(factors.zero_points[GROUP].to(gl.float32) + OFFSET, x, dtype), dtype)
    elif OFFSET != 0:
        x = pairs.subtract(x, pairs.twice(gl.cast(OFFSET, gl.float32), dtype), dtype)
    if plan.scaling == "weights":
        scale = factors.scales[GROUP]
        wide = widen_scale(scale)
        if scale.dtype == dtype or scale.dtype == gl.uint8:
            x = pairs.multiply(x, _for_each_row(wide, x, dtype), dtype)
        else:  # In two parts, so that a weight is rounded once, and its scale not at all.
            rest = pairs.multiply(x, _for_each_row(wide - wide.to(dtype).to(gl.float32), x, dtype), dtype)
            x = pairs.fma(x, _for_each_row(wide, x, dtype), rest, dtype)
    layout: gl.constexpr = gl.DotOperandLayout(0, sums_layout(plan), 2)
    return gl.convert_layout(pairs.unpack(x, dtype), layout, assert_trivial=True)
