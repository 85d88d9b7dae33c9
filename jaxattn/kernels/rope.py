"""RMS norm, rotary embedding and FP8 quantisation in one pass over q and k, and the gradient of the first two.

A thread block takes a few tiles `[tokens, heads, slots]` of q or of k. They hold the same tokens, so a thread reads
its angles and weights once. `HEAD` is a `HeadLayout`, which deals a head's channels into slots, and `TILING` is a
`Tiling`; both are described with the kernels' config.

Angles and weights are loaded in the tile's full shape. Triton gives a smaller load a register layout of its own, and
then moves the whole tile into that layout through shared memory.

The `size` of a `Batched` counts whole examples here. Offsets then end in a product with a constant, from which the
compiler knows how rows are aligned.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from jaxattn.kernels import casts, norm
from jaxattn.kernels.batch import Batched, example_offset


class Tables(NamedTuple):
    cos: Batched
    sin: Batched
    rows: int
    positions: Batched | None


class Source(NamedTuple):
    """q or k."""

    x: Batched | None
    """A gradient needs it only for the norm and the weight."""
    weight: Batched | None
    cotangent: Batched | None


class Result(NamedTuple):
    y: Any
    scales: Any


class Gradient(NamedTuple):
    x: Any
    weight: Any
    """Each thread block's own sum, in fp32."""


class Tile(NamedTuple):
    example: Any
    length: Any
    token: Any
    head: Any
    """The first of each."""
    channel: Any
    real: Any
    """Which slots hold a channel."""


@triton.jit
def rope_forward(
    q: Source,
    k: Source | None,
    angles: Tables,
    length: tl.tensor,
    eps: tl.tensor | None,
    q_programs: tl.tensor,
    q_out: Result,
    k_out: Result | None,
    HEAD: tl.constexpr,
    Q: tl.constexpr,
    K: tl.constexpr,
    INVERSE: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    if k is None or program < q_programs:
        _forward(program, q, angles, length, eps, q_out, HEAD, Q, INVERSE)
    else:
        _forward(program - q_programs, k, angles, length, eps, k_out, HEAD, K, INVERSE)


@triton.jit
def rope_backward(
    q: Source,
    k: Source | None,
    angles: Tables,
    length: tl.tensor,
    eps: tl.tensor | None,
    q_programs: tl.tensor,
    q_out: Gradient,
    k_out: Gradient | None,
    HEAD: tl.constexpr,
    Q: tl.constexpr,
    K: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    if k is None or program < q_programs:
        _backward(program, q, angles, length, eps, q_out, HEAD, Q)
    else:
        _backward(program - q_programs, k, angles, length, eps, k_out, HEAD, K)


@triton.jit
def _forward(
    program: tl.tensor,
    source: Source,
    angles: Tables,
    length: tl.tensor,
    eps: tl.tensor | None,
    out: Result,
    HEAD: tl.constexpr,
    TILING: tl.constexpr,
    INVERSE: tl.constexpr,
) -> None:
    tile = _locate(program, length, HEAD, TILING)
    xs = _load_steps(source.x, tile, HEAD, TILING)
    if source.weight is not None:
        weight = load_weight(source.weight, tile, HEAD, TILING)
    cos, sin, turns = _load_angles(angles, tile, HEAD, TILING, INVERSE)
    for step in tl.static_range(TILING.steps):
        x = xs[step].to(tl.float32)
        if eps is not None:
            x *= norm.inverse_rms(norm.sum_of_squares(x), eps, HEAD.dim)
        if source.weight is not None:
            x *= weight
        x = rotate(x, cos, sin, turns, HEAD)
        rows, live = _rows(out.y, tile.example, tile, step, HEAD.dim, TILING)
        if out.scales is None:
            tl.store(rows + tile.channel, x, live & tile.real)
        else:
            scales, _ = _rows(out.scales, tile.example, tile, step, HEAD.dim // HEAD.group, TILING)
            x = _scale(x, scales, live, HEAD, TILING.output)
            casts.store(rows + tile.channel, x, live & tile.real, TILING.output)


@triton.jit
def _backward(
    program: tl.tensor,
    source: Source,
    angles: Tables,
    length: tl.tensor,
    eps: tl.tensor | None,
    out: Gradient,
    HEAD: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    tile = _locate(program, length, HEAD, TILING)
    cotangents = _load_steps(source.cotangent, tile, HEAD, TILING)
    if source.x is not None:
        xs = _load_steps(source.x, tile, HEAD, TILING)
    if source.weight is not None:
        weight = load_weight(source.weight, tile, HEAD, TILING)
    cos, sin, turns = _load_angles(angles, tile, HEAD, TILING, True)
    weight_grad = tl.zeros_like(cos)
    for step in tl.static_range(TILING.steps):
        rows, live = _rows(out.x, tile.example, tile, step, HEAD.dim, TILING)
        grad = rotate(cotangents[step].to(tl.float32), cos, sin, turns, HEAD)
        if source.x is not None:
            x = xs[step].to(tl.float32)
        if eps is not None:
            inverse_rms = norm.inverse_rms(norm.sum_of_squares(x), eps, HEAD.dim)
            inverse_rms = tl.where(live, inverse_rms, 0.0)  # Padding gives infinity if eps is 0.
            x *= inverse_rms
        if source.weight is not None:
            weight_grad += grad * x
            grad *= weight
        if eps is not None:
            grad = norm.input_gradient(grad, x, inverse_rms, HEAD.dim)
        tl.store(rows + tile.channel, grad, live & tile.real)
    if out.weight is not None:
        total = tl.sum(tl.reshape(weight_grad, (1, TILING.tokens * TILING.heads, HEAD.slots)), 1, keep_dims=True)
        tl.store(out.weight + program.to(tl.int64) * HEAD.dim + tile.channel, total, tile.real)


@triton.jit
def _scale(x: tl.tensor, scales: tl.tensor, live: tl.tensor, HEAD: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    """Stores each group's scale, and divides by it."""
    GROUPS: tl.constexpr = HEAD.slots // HEAD.group_slots
    groups = tl.reshape(x, (x.shape[0], x.shape[1], GROUPS, HEAD.group_slots))
    first, real = channels(tl.arange(0, GROUPS)[None, None, :] * HEAD.group_slots, HEAD)
    inverse = casts.store_scale(scales + first // HEAD.group, tl.max(casts.magnitude(groups), 3), live & real, FORMAT)
    return tl.reshape(groups * inverse[:, :, :, None], x.shape)


@triton.jit
def rotate(x: tl.tensor, cos: tl.tensor, sin: tl.tensor, turns: tl.tensor, HEAD: tl.constexpr) -> tl.tensor:
    if HEAD.span > 0:  # a ^ (a ^ b) is b, and compiles to a move between registers or to one shuffle.
        pairs = tl.reshape(x, (x.shape[0], x.shape[1], HEAD.slots // (2 * HEAD.span), 2, HEAD.span))
        bits = pairs.to(tl.int32, bitcast=True)
        partner = tl.reshape(bits ^ tl.xor_sum(bits, 3, keep_dims=True), x.shape).to(tl.float32, bitcast=True)
    else:
        channel, _ = channels(tl.arange(0, HEAD.slots)[None, None, :], HEAD)
        DISTANCE: tl.constexpr = 1 if HEAD.interleaved else HEAD.rotary // 2
        other = tl.minimum(tl.maximum(channel + tl.where(leads(channel, HEAD), DISTANCE, -DISTANCE), 0), HEAD.dim - 1)
        partner = tl.gather(x, tl.broadcast_to(other // HEAD.run * HEAD.pitch + other % HEAD.run, x.shape), 2)
    # A select, since a sine of zero would still let in a neighbour's NaN.
    return tl.where(turns, x * cos + partner * sin, x)


@triton.jit
def leads(channel: tl.tensor, HEAD: tl.constexpr) -> tl.tensor:
    """Whether a channel that turns is the first of its pair."""
    if HEAD.interleaved:
        return (channel & 1) == HEAD.start % 2
    else:
        return channel < HEAD.start + HEAD.rotary // 2


@triton.jit
def _load_angles(
    angles: Tables, tile: Tile, HEAD: tl.constexpr, TILING: tl.constexpr, INVERSE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each slot's cosine, the sine that multiplies its partner, and whether it turns."""
    token = tile.token + tl.arange(0, TILING.tokens)[:, None, None]
    if angles.positions is None:
        position = tl.where(token < tile.length, token, -1)
    else:
        positions = angles.positions.data + example_offset(angles.positions, tile.example) * tile.length
        position = tl.load(positions + token, token < tile.length, -1)
    turns = (position >= 0) & tile.real & (tile.channel >= HEAD.start) & (tile.channel < HEAD.start + HEAD.rotary)
    known = turns & (position < angles.rows)
    cos = load_table(angles.cos, angles.rows, position, known, tile, HEAD, TILING)
    sin = load_table(angles.sin, angles.rows, position, known, tile, HEAD, TILING)
    return cos, tl.where(leads(tile.channel, HEAD) != INVERSE, -sin, sin), turns


@triton.jit
def load_table(
    table: Batched,
    rows: tl.tensor,
    position: tl.tensor,
    known: tl.tensor,
    tile: Tile,
    HEAD: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tensor:
    HALF: tl.constexpr = HEAD.rotary // 2
    row = table.data + (example_offset(table, tile.example) * rows + position) * HALF
    if HEAD.interleaved:
        row += -((HEAD.start + 1) // 2)
        column = (tile.channel + HEAD.start % 2) >> 1
    elif HEAD.span > 0:  # Each run is half of the rotary channels. In this form the compiler sees 16-byte loads.
        column = tl.arange(0, HEAD.slots)[None, None, :] % HEAD.pitch
    else:
        column = (tile.channel - HEAD.start) % HALF
    return tl.load(row + _in_full(column, HEAD, TILING), known, float("nan")).to(tl.float32)


@triton.jit
def _locate(program: tl.tensor, length: tl.tensor, HEAD: tl.constexpr, TILING: tl.constexpr) -> Tile:
    """Thread blocks run through heads, then tokens, then examples, as memory does."""
    HEADS: tl.constexpr = TILING.steps * TILING.heads
    ACROSS: tl.constexpr = (TILING.all_heads + HEADS - 1) // HEADS
    down = tl.cdiv(length, TILING.tokens)
    example, token = program // ACROSS // down, program // ACROSS % down * TILING.tokens
    channel, real = channels(tl.arange(0, HEAD.slots)[None, None, :], HEAD)
    return Tile(example.to(tl.int64), length, token, program % ACROSS * HEADS, channel, real)


@triton.jit
def channels(slot: tl.tensor, HEAD: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if HEAD.run == HEAD.pitch:
        return slot, slot < HEAD.dim
    else:
        channel = slot // HEAD.pitch * HEAD.run + slot % HEAD.pitch
        return channel, (slot % HEAD.pitch < HEAD.run) & (channel < HEAD.dim)


@triton.jit
def _rows(
    base: tl.tensor, item: tl.tensor, tile: Tile, step: tl.constexpr, WIDTH: tl.constexpr, TILING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where a step's rows start in an array `[items, length, heads, WIDTH]`, and which of them exist."""
    token = tl.arange(0, TILING.tokens)[:, None, None]
    head = tile.head + step * TILING.heads + tl.arange(0, TILING.heads)[None, :, None]
    start = base + (item * tile.length + tile.token) * (TILING.all_heads * WIDTH)  # Only this needs 64 bits.
    live = (token < tile.length - tile.token) & (head < TILING.all_heads)
    return start + (token * TILING.all_heads + head) * WIDTH, live


@triton.jit
def _load_steps(x: Batched, tile: Tile, HEAD: tl.constexpr, TILING: tl.constexpr) -> tl.tuple:
    """All at once, since no compiler may move a load above an earlier step's store."""
    item = example_offset(x, tile.example)
    steps: tl.tuple = ()
    for step in tl.static_range(TILING.steps):
        rows, live = _rows(x.data, item, tile, step, HEAD.dim, TILING)
        steps = steps + (tl.load(rows + tile.channel, live & tile.real, 0.0),)
    return steps


@triton.jit
def load_weight(weight: Batched, tile: Tile, HEAD: tl.constexpr, TILING: tl.constexpr) -> tl.tensor:
    start = weight.data + example_offset(weight, tile.example) * HEAD.dim
    return tl.load(start + _in_full(tile.channel, HEAD, TILING), tile.real, 0.0).to(tl.float32)


@triton.jit
def _in_full(column: tl.tensor, HEAD: tl.constexpr, TILING: tl.constexpr) -> tl.tensor:
    return tl.broadcast_to(column, (TILING.tokens, TILING.heads, HEAD.slots))
