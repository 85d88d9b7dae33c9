"""From a step's quantised weights in shared memory to the first operand of an MMA.

That operand has a row for each column of the weights, and a thread holds neighbours along K in one register. With K
last in memory those are neighbours there too. With K first, a thread reads `interleaved` columns at once and takes them
all, so the operand's rows, and those of the sums, are the columns in another order. With `whole_words` it likewise
takes eight codes along K, and the second operand follows their order.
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


@gluon.constexpr_function
def _eights(rows: int, warps: int) -> gl.DistributedLinearLayout:
    """Each warp has all of `[rows, 32]`, and a thread eight neighbours."""
    registers, lanes = _doubling(1, 1, 8) + _doubling(0, 8, rows), _doubling(1, 8, 32) + _doubling(0, 1, 8)
    return gl.DistributedLinearLayout(registers, lanes, [[0, 0]] * (warps.bit_length() - 1), [], [rows, 32])


@gluon.jit
def sums_layout(plan: gl.constexpr) -> gl.constexpr:
    if plan.synchronous:
        return gl.NVMMADistributedLayout([2, 0], [gl.num_warps(), 1], [16, 8])
    else:
        return product_layout(plan.block_m)


@gluon.jit
def read(buffer: gl.shared_memory_descriptor, plan: gl.constexpr) -> tuple:
    """For each chunk, the uint32 words that hold the codes of two neighbours along K, or of eight."""
    if plan.whole_words:
        COUNT: gl.constexpr = plan.block_k // 8
        buffer = buffer.reinterpret(gl.uint32, [plan.block_n, COUNT], shared_layout(COUNT, bits=32))
        return cut(buffer.load(_fragments(plan.block_n, COUNT, gl.num_warps(), 16, 1)), plan.chunk // 8)
    else:
        return cut(_in_pairs(buffer, plan), plan.chunk // 2)


@gluon.jit
def _in_pairs(buffer: gl.shared_memory_descriptor, plan: gl.constexpr) -> gl.tensor:
    BITS: gl.constexpr = plan.format.bits * (2 if plan.transpose_b else plan.interleaved)
    if BITS == 16:
        WIDTH: gl.constexpr = buffer.shape[1] // 2
        buffer = buffer.reinterpret(gl.uint16, [buffer.shape[0], WIDTH], shared_layout(WIDTH))
    if plan.transpose_b:
        words = buffer.load(_fragments(plan.block_n, plan.block_k // 2, gl.num_warps(), 16, 1)).to(gl.uint32)
    else:
        units = buffer.permute((1, 0)).load(_fragments(buffer.shape[1], plan.block_k, gl.num_warps(), 8, 2))
        even, odd = units.to(gl.uint16).reshape([buffer.shape[1], plan.block_k // 2, 2]).split()
        words = pairs.pack(even, odd)
    return words


@gluon.jit
def inputs(rows: gl.shared_memory_descriptor, plan: gl.constexpr) -> gl.tensor:
    """One chunk's second operand, in registers."""
    layout: gl.constexpr = gl.DotOperandLayout(1, sums_layout(plan), 2)
    if plan.whole_words:
        x = rows.load(_eights(plan.block_m, gl.num_warps())).reshape([plan.block_m, 4, 2, 4]).permute(3, 1, 2, 0)
        return gl.convert_layout(x.reshape([plan.chunk, plan.block_m]), layout, assert_trivial=True)
    else:
        return rows.permute((1, 0)).load(layout)


@gluon.jit
def _each_pair(words: gl.tensor, COUNT: gl.constexpr, dtype: gl.constexpr, plan: gl.constexpr) -> gl.tensor:
    """Pairs the codes of a word's low half with those of its high half. Each bit of their number adds an axis."""
    BITS: gl.constexpr = plan.format.bits
    each = ()
    for i in gl.static_range(COUNT):
        each += (pairs.widen(words, i * BITS, i * BITS + 16, plan.format, dtype),)
    x = gl.join(each[0], each[1])
    if COUNT == 4:
        x = gl.join(x, gl.join(each[2], each[3]))
    return x


@gluon.jit
def _widened(words: gl.tensor, dtype: gl.constexpr, plan: gl.constexpr) -> gl.tensor:
    if plan.whole_words:
        return _each_pair(words, 4, dtype, plan).permute(0, 3, 2, 1).reshape([plan.block_n, plan.chunk // 2])
    elif plan.transpose_b:
        return pairs.widen(words, 0, plan.format.bits, plan.format, dtype)
    else:
        WARPS: gl.constexpr = gl.num_warps()
        x = _each_pair(words, plan.interleaved, dtype, plan)
        x = x.reshape([words.shape[0] // (8 * WARPS), WARPS, 8, words.shape[1], 2, plan.interleaved // 2])
        return x.permute(0, 5, 1, 4, 2, 3).reshape([plan.block_n, words.shape[1]])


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
        if plan.format.bits == 4 or scale.dtype == dtype or scale.dtype == gl.uint8:
            x = pairs.multiply(x, _for_each_row(wide, x, dtype), dtype)
        else:  # Beside 8 bits a rounded scale would show. Taking it in two parts costs a tenth more time.
            rest = pairs.multiply(x, _for_each_row(wide - wide.to(dtype).to(gl.float32), x, dtype), dtype)
            x = pairs.fma(x, _for_each_row(wide, x, dtype), rest, dtype)
    layout: gl.constexpr = gl.DotOperandLayout(0, sums_layout(plan), 2)
    return gl.convert_layout(pairs.unpack(x, dtype), layout, assert_trivial=True)
