"""All that lies between a layer's qkv product and paged attention: QK norm, RoPE and the writes to the cache.

A thread block takes a tile `[tokens, heads, slots]` of one sequence's keys, the same of its values, and one of queries
for each query head that a KV head has. All share their angles. `HEAD` and `TILING` are as in the RoPE kernels.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from jaxattn.kernels import casts, norm, rope
from jaxattn.kernels.batch import Batched

UNREACHABLE = tl.constexpr(2**30)
"""A length past every table."""
SCANNED = tl.constexpr(256)
"""The entries of the table that are checked at once."""
TURN = tl.constexpr(float(np.float32(math.tau)))
TURN_REST = tl.constexpr(math.tau - TURN.value)


class Tokens(NamedTuple):
    q: Any
    k: Any
    v: Any
    """If they are merged, `q` holds all three."""
    positions: Any
    counts: Any
    length: Any


class Rotary(NamedTuple):
    frequencies: Batched | None
    q_weight: Batched | None
    k_weight: Batched | None
    eps: Any


class Table(NamedTuple):
    entries: Any
    sequences: Any
    width: Any
    pages: Any
    """`sequences` and `pages` are those of one example."""
    room: Any
    left: Any
    ring: Any


class Extent(NamedTuple):
    lengths: Any
    oldest: Any


class Pages(NamedTuple):
    rows: Any
    scales: Any


class Shape(NamedTuple):
    q_heads: int
    group: int
    """The query heads that go with a KV head, rounded up."""
    page_size: int
    fast_sines: bool
    """Whether to use NVIDIA's instructions, whose error of 2**-21 is far below the rounding of 16 bits."""


@triton.jit
def rope_append(
    x: Tokens,
    rotary: Rotary,
    table: Table,
    keys: Pages,
    value_pages: Pages,
    extent: Extent,
    q_out: tl.tensor,
    grown: Extent | None,
    HEAD: tl.constexpr,
    TILING: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """With no `grown`, each sequence has one thread block, which updates `extent` in place."""
    HEADS: tl.constexpr = TILING.all_heads
    ACROSS: tl.constexpr = (HEADS + TILING.heads - 1) // TILING.heads
    program, down = tl.program_id(0), tl.cdiv(x.length, TILING.tokens)
    sequence = program // ACROSS // down
    example, sequence = (sequence // table.sequences).to(tl.int64), sequence.to(tl.int64)
    channel, real = rope.channels(tl.arange(0, HEAD.slots)[None, None, :], HEAD)
    tile = rope.Tile(example, x.length, None, None, channel, real)
    token = program // ACROSS % down * TILING.tokens + tl.arange(0, TILING.tokens)[:, None, None]
    head = program % ACROSS * TILING.heads + tl.arange(0, TILING.heads)[None, :, None]
    row, live = sequence * x.length + token, (token < x.length) & (head < HEADS)

    # Every load that needs no length goes first, so that they all wait for memory together.
    before = tl.load(extent.lengths + sequence)
    count = x.length if x.counts is None else tl.load(x.counts + sequence)
    if x.k is None:
        k_rows = x.q + ((row * HEADS + head) * (SHAPE.group + 2) + SHAPE.group) * HEAD.dim
        v_rows = k_rows + HEAD.dim
    else:
        k_rows, v_rows = x.k + (row * HEADS + head) * HEAD.dim, x.v + (row * HEADS + head) * HEAD.dim
    k, v = tl.load(k_rows + channel, live & real, 0.0), tl.load(v_rows + channel, live & real, 0.0)
    qs = _load_queries(x, row, head, 0, live, tile, HEAD, TILING, SHAPE)
    frequencies, q_weight, k_weight = None, None, None
    turns = real & (channel < HEAD.rotary)
    if rotary.frequencies is not None:
        frequencies = rope.load_table(rotary.frequencies, 1, 0, turns, tile, HEAD, TILING)
    if rotary.eps is not None:
        q_weight = rope.load_weight(rotary.q_weight, tile, HEAD, TILING)
        k_weight = rope.load_weight(rotary.k_weight, tile, HEAD, TILING)

    before = tl.where(before.to(tl.uint32) < UNREACHABLE, before, UNREACHABLE)
    after, place = before + count, before + token
    entries = table.entries + sequence * table.width
    stored = live & (token < count) & (place < table.room)
    page = tl.load(entries + place // SHAPE.page_size, (token < count) & (place < table.room), -1)
    stored &= (page >= 0) & (page < table.pages)
    target = ((example * table.pages + page) * SHAPE.page_size + place % SHAPE.page_size) * HEADS + head

    first, oldest = 0 if table.left is None else tl.maximum(before - table.left, 0), None
    lost = (after > table.room) | _lacks_a_page(entries, first, tl.minimum(after, table.room), table, SHAPE)
    if extent.oldest is not None:
        oldest = tl.maximum(tl.minimum(tl.load(extent.oldest + sequence), before), after - table.ring)
        lost |= first < oldest

    angles = None
    if frequencies is not None:
        position = place if x.positions is None else tl.load(x.positions + row, token < x.length, 0)
        cos, sin = _cos_and_sin(position.to(tl.float32) * frequencies, SHAPE)
        angles = cos, tl.where(rope.leads(channel, HEAD), -sin, sin), turns
    _store(value_pages, v.to(tl.float32), target, stored, tile, HEAD, TILING)
    _store(keys, _turned(k, k_weight, rotary, angles, HEAD), target, stored, tile, HEAD, TILING)
    for member in range(0, SHAPE.group, TILING.steps):
        for step in tl.static_range(TILING.steps):
            q = tl.where(lost, float("nan"), _turned(qs[step], q_weight, rotary, angles, HEAD))
            q_head = head * SHAPE.group + (member + step)
            q_rows = q_out + (row * SHAPE.q_heads + q_head) * HEAD.dim
            tl.store(q_rows + channel, q, live & (q_head < SHAPE.q_heads) & real)
        if SHAPE.group > TILING.steps:
            more = live & (member + TILING.steps < SHAPE.group)
            qs = _load_queries(x, row, head, member + TILING.steps, more, tile, HEAD, TILING, SHAPE)

    if grown is None:
        tl.debug_barrier()  # Every warp has read the old ones.
        _store_extent(extent, sequence, after, oldest)
    elif program % (ACROSS * down) == 0:
        _store_extent(grown, sequence, after, oldest)


@triton.jit
def _load_queries(
    x: Tokens,
    row: tl.tensor,
    head: tl.tensor,
    member: tl.tensor,
    live: tl.tensor,
    tile: rope.Tile,
    HEAD: tl.constexpr,
    TILING: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tl.tuple:
    """A tile for each of the next query heads of these KV heads."""
    steps: tl.tuple = ()
    for step in tl.static_range(TILING.steps):
        q_head = head * SHAPE.group + (member + step)
        if x.k is None:
            rows = x.q + ((row * TILING.all_heads + head) * (SHAPE.group + 2) + (member + step)) * HEAD.dim
        else:
            rows = x.q + (row * SHAPE.q_heads + q_head) * HEAD.dim
        steps = steps + (tl.load(rows + tile.channel, live & (q_head < SHAPE.q_heads) & tile.real, 0.0),)
    return steps


@triton.jit
def _lacks_a_page(
    entries: tl.tensor, first: tl.tensor, stop: tl.tensor, table: Table, SHAPE: tl.constexpr
) -> tl.tensor:
    """Whether any key from `first` up to `stop` has its entry outside the cache."""
    missing, stop = 0, tl.cdiv(stop, SHAPE.page_size)
    for start in range(first // SHAPE.page_size, stop, SCANNED):
        numbers = start + tl.arange(0, SCANNED)
        pages = tl.load(entries + numbers, numbers < stop, 0)
        missing += tl.sum(((pages < 0) | (pages >= table.pages)).to(tl.int32))
    return missing > 0


@triton.jit
def _cos_and_sin(angle: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """The library's take more code than the rest of the kernel, and in decoding all of it is fetched from memory."""
    if SHAPE.fast_sines:
        whole = -tl.floor(tl.fma(angle, 1 / TURN, 0.5))
        angle = tl.fma(whole, TURN_REST, tl.fma(whole, TURN, angle))
        cos = tl.inline_asm_elementwise("cos.approx.f32 $0, $1;", "=f,f", [angle], tl.float32, True, 1)
        sin = tl.inline_asm_elementwise("sin.approx.f32 $0, $1;", "=f,f", [angle], tl.float32, True, 1)
    else:
        cos, sin = tl.cos(angle), tl.sin(angle)
    return cos, sin


@triton.jit
def _turned(x: tl.tensor, weight: tl.tensor, rotary: Rotary, angles: tl.tuple, HEAD: tl.constexpr) -> tl.tensor:
    """Rounded as it would be without a cache."""
    y = x.to(tl.float32)
    if weight is not None:
        y = y * norm.inverse_rms(norm.sum_of_squares(y), rotary.eps, HEAD.dim) * weight
    if angles is not None:
        y = rope.rotate(y, angles[0], angles[1], angles[2], HEAD)
    return y.to(x.dtype).to(tl.float32)


@triton.jit
def _store(
    pages: Pages,
    x: tl.tensor,
    target: tl.tensor,
    stored: tl.tensor,
    tile: rope.Tile,
    HEAD: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    if pages.scales is not None:
        amax = tl.max(tl.where(tile.real, casts.magnitude(x), 0), 2, keep_dims=True)
        x *= casts.store_scale(pages.scales + target, amax, stored, TILING.output)
    casts.store(pages.rows + target * HEAD.dim + tile.channel, x, stored & tile.real, TILING.output)


@triton.jit
def _store_extent(extent: Extent, sequence: tl.tensor, length: tl.tensor, oldest: tl.tensor) -> None:
    tl.store(extent.lengths + sequence, length)
    if oldest is not None:
        tl.store(extent.oldest + sequence, oldest)
