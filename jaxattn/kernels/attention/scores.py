"""From q·k to scores: the scale, softcap, bias, ALiBi and `score_fn`, the masks, and dropout.

Every function takes a tile's own indices as a column and the other axis's as a row, so one body serves both
orientations and both kernel families.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from jaxattn.kernels.attention.description import UserFunction
from jaxattn.kernels.attention.records import TOKEN_PADDING, Pairwise, Params, Tensor
from jaxattn.kernels.attention.tiles import LOG2E, Tile, pairwise_start
from jaxattn.kernels.batch import of_example
from jaxattn.kernels.functions import evaluate_narrow

_PADDING = tl.constexpr(TOKEN_PADDING)


class Block(NamedTuple):
    """Where a block of scores lies."""

    head: tl.tensor
    """The query head."""
    queries: tl.tensor
    keys: tl.tensor
    start: tl.tensor
    """The columns are `start + offsets`."""
    offsets: tl.tensor


@triton.jit
def block_of(head: tl.tensor, own: tl.tensor, start: tl.tensor, columns: tl.tensor, tiling: tl.constexpr) -> Block:
    """`columns` counts from 0."""
    # That leaves offsets that are constants, and so take no registers.
    start, offsets = start + (columns & tiling.lane_bits), columns & (-1 - tiling.lane_bits)
    other = tl.max_contiguous(tl.multiple_of(start + offsets, 2), 2)[None, :]
    if tiling.key_major:
        block = Block(head, other, own[:, None], start[None, :], offsets[None, :])
    else:
        block = Block(head, own[:, None], other, start[None, :], offsets[None, :])
    return block


@triton.jit
def _per_token(data: tl.tensor, sequence: tl.tensor, size: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return tl.load(data + sequence.to(tl.int64) * (tl.cdiv(size, _PADDING) * _PADDING) + tokens)


@triton.jit
def _per_pair(x: Pairwise, tile: Tile, block: Block) -> tl.tensor:
    pointers = pairwise_start(x, tile.example, block.head)
    inside = True
    if x.rows is not None:
        pointers += block.queries.to(tl.int64) * of_example(x.columns, None, 1)
        inside = block.queries < x.rows
    if x.columns is not None:
        pointers += block.keys
        inside &= block.keys < x.columns
    return tl.load(pointers, mask=inside, other=0)


@triton.jit
def _tanh(x: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    if spec.fast_tanh:
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    elif spec.folded:  # The results have 16 bits. A true division would take AMD's chips ten instructions.
        root, x2 = tl.rsqrt(tl.exp2(x * (2 * LOG2E)) + 1), x * x
        y = tl.where(x2 < 0.005, x - x * (x2 * (1 / 3)), 1 - 2 * root * root)
    else:
        # The quotient cancels near zero, where the Taylor series is exact to fp32.
        x2 = x * x
        series = ((((-1382 / 155925 * x2 + 62 / 2835) * x2 - 17 / 315) * x2 + 2 / 15) * x2 - 1 / 3) * x2 * x + x
        y = tl.where(x2 < 0.125, series, 1 - 2 / (tl.exp2(x * (2 * LOG2E)) + 1))
    return y


@triton.jit
def query_scales(rows: tl.tensor, params: Params, tile: Tile, spec: tl.constexpr) -> tl.tensor:
    return _per_token(params.scales.q, tile.example * spec.q_heads + tile.head, params.q_size, rows)


@triton.jit
def key_scales(keys: tl.tensor, params: Params, tile: Tile, spec: tl.constexpr) -> tl.tensor:
    scales = 1.0
    if params.scales.k is not None:
        head = (tile.example * spec.q_heads + tile.head) // (spec.q_heads // spec.kv_heads)
        scales = _per_token(params.scales.k, head, params.kv_size, keys)
    return scales


@triton.jit
def load_bias(params: Params, tile: Tile, block: Block) -> tl.tensor:
    bias = None
    if params.scores.bias is not None:
        bias = _per_pair(params.scores.bias, tile, block)
    return bias


@triton.jit
def call(FUNCTION: tl.constexpr, user: UserFunction, s: tl.tensor, params: Params, tile: Tile, block: Block) -> tuple:
    """The outputs of one of `user`'s functions, which broadcast to the block."""
    b = of_example(user.examples, tile.example, 0) + tile.sequence
    h = of_example(user.heads, tile.example, 0) + block.head
    p, j, arrays = block.queries, block.keys, ()
    if user.sequences is not None:
        b = _per_token(user.sequences, tile.example, params.q_size, block.queries)
    if user.positions is None:
        p += of_example(user.offset, tile.example, 0)
    else:
        p = _per_token(user.positions, tile.example, params.q_size, block.queries)
    if user.first_keys is not None:
        j -= _per_token(user.first_keys, tile.example, params.q_size, block.queries)
    for i in tl.static_range(len(user.arrays)):
        arrays += (array_start(user.arrays[i], tile.example, FUNCTION.shapes[i]),)
    return evaluate_narrow(FUNCTION, (s, b, h, p, j), arrays)


@triton.jit
def array_start(x: Tensor, example: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    offset = of_example(x.examples, example, example).to(tl.int64)
    for axis in tl.static_range(len(SHAPE)):
        offset *= SHAPE[axis]
    return x.data + offset


@triton.jit
def scores(qk: tl.tensor, bias: tl.tensor, params: Params, tile: Tile, block: Block, spec: tl.constexpr) -> tuple:
    """The scores, still to be multiplied by `tile.gain` if `spec.folded`; and their slope in the scaled q·k."""
    s, slope = built_in_scores(qk, bias, params, tile, block, spec)
    s, user_slope = user_scores(s, params, tile, block)
    return s, slope * user_slope


@triton.jit
def user_scores(s: tl.tensor, params: Params, tile: Tile, block: Block) -> tuple:
    """What `score_fn` makes of them, and its slope."""
    slope = 1.0
    if params.scores.score_fn is not None:
        if params.scores.score_fn.slope is not None:
            slope = call(params.scores.score_fn.slope, params.scores.score_fn, s, params, tile, block)[0]
        s = tl.broadcast(call(params.scores.score_fn.function, params.scores.score_fn, s, params, tile, block)[0], s)[0]
    return s, slope


@triton.jit
def sloped(p: tl.tensor, slope: tl.tensor, params: Params) -> tl.tensor:
    """`p * slope`. Where a key is hidden, the slope of `score_fn` may be anything."""
    product = p * slope
    if params.scores.score_fn is not None and params.scores.score_fn.slope is not None:
        product = tl.where(p == 0, 0.0, product)
    return product


@triton.jit
def built_in_scores(
    qk: tl.tensor, bias: tl.tensor, params: Params, tile: Tile, block: Block, spec: tl.constexpr
) -> tuple:
    """As `scores`, without `score_fn`."""
    s = qk
    slope = 1.0
    if params.scores.softcap is not None:
        s = _tanh(qk * (tile.scale / params.scores.softcap), spec)
        slope = 1 - s * s
    if not spec.folded:
        s *= of_example(params.scores.softcap, None, tile.scale)
    if bias is not None:
        s += bias.to(tl.float32)
    if params.scores.slopes is not None:
        if params.scores.positions is None:
            position = block.queries + of_example(params.scores.offset, tile.example, None)
        else:
            position = _per_token(params.scores.positions, tile.example, params.q_size, block.queries)
        distance = tl.abs(position - block.keys).to(tl.float32)
        s -= tl.load(params.scores.slopes + tile.example * spec.q_heads + block.head) * distance
    return s, slope


@triton.jit
def hide(s: tl.tensor, params: Params, tile: Tile, block: Block, tiling: tl.constexpr) -> tl.tensor:
    """`s`, with -inf wherever the key is not visible."""
    # Bounds are worked out once a row, which leaves one comparison for each element.
    own = block.keys if tiling.key_major else block.queries
    stop = tl.where(own < tile.own_length, tl.minimum(own + tile.upper + 1, tile.other_length), 0)
    if (params.visibility.upper if tiling.key_major else params.visibility.lower) is None:
        visible = block.offsets < stop - block.start
    else:
        first = own + tile.lower
        visible = (block.offsets - (first - block.start)).to(tl.uint32) < tl.maximum(stop - first, 0).to(tl.uint32)
    if params.visibility.first_key is not None:
        visible &= block.keys >= _per_token(params.visibility.first_key, tile.example, params.q_size, block.queries)
        visible &= block.keys <= _per_token(params.visibility.last_key, tile.example, params.q_size, block.queries)
    if params.visibility.q_segments is not None:
        q_segments = _per_token(params.visibility.q_segments, tile.example, params.q_size, block.queries)
        visible &= q_segments == _per_token(params.visibility.kv_segments, tile.example, params.kv_size, block.keys)
    if params.visibility.mask is not None:
        visible &= _per_pair(params.visibility.mask, tile, block) != 0
    if params.visibility.mask_fn is not None:
        visible &= shown(params, tile, block)
    return tl.where(visible, s, float("-inf"))


@triton.jit
def shown(params: Params, tile: Tile, block: Block) -> tl.tensor:
    """By `mask_fn`."""
    return call(params.visibility.mask_fn.function, params.visibility.mask_fn, 0.0, params, tile, block)[0]


@triton.jit
def dropped(x: tl.tensor, params: Params, tile: Tile, block: Block, spec: tl.constexpr) -> tl.tensor:
    """`x`, with zeros where dropout strikes. The caller applies `dropout_gain`, once."""
    if params.scores.dropout_rows is not None:
        rows = _per_token(
            params.scores.dropout_rows, tile.example * spec.q_heads + block.head, params.q_size, block.queries
        )
        columns = _per_token(params.scores.dropout_columns, tile.example, params.kv_size, block.keys)
        x = tl.where(rows * columns >= params.scores.dropout_threshold, x, 0.0)
    return x


@triton.jit
def dropout_gain(x: tl.tensor, params: Params) -> tl.tensor:
    if params.scores.dropout_rows is not None:
        x *= params.scores.dropout_gain
    return x
