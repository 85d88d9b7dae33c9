"""Finds and reads a block of a cache, one piece of its channels at a time."""

import triton
import triton.language as tl

from jaxattn.kernels.attention.decode.records import Caches, Run, Store
from jaxattn.kernels.attention.portable.rows import padded, tensor_start
from jaxattn.kernels.batch import of_example
from jaxattn.kernels.casts import widen, widen_e4m3fn_pairs, widen_scale
from jaxattn.kernels.pinning import pinned


@triton.jit
def pages_of(caches: Caches, example: tl.tensor, run: Run) -> tl.tensor:
    """The sequence's row of the table."""
    pages = None
    if caches.table is not None:
        example = of_example(caches.table.examples, example, example).to(tl.int64)
        pages = caches.table.data + (example * caches.sequences + run.sequence) * caches.width
    return pages


@triton.jit
def look_up(
    start: tl.tensor, columns: tl.tensor, pages: tl.tensor, caches: Caches, run: Run, PAGE: tl.constexpr
) -> tuple:
    """The rows that hold a block's keys, and which of them may be read. `columns` counts from 0."""
    STEP: tl.constexpr = columns.shape[0]
    rows = start + columns
    live = (rows - run.first_key).to(tl.uint32) < (run.stop_key - run.first_key).to(tl.uint32)
    if pages is not None:
        # A block inside one page takes one look.
        keys = tl.cast(start if PAGE % STEP == 0 else rows, tl.uint32)
        page = tl.load(pages + (keys // PAGE).to(tl.int32), start < run.stop_key if PAGE % STEP == 0 else live, -1)
        rows = page * PAGE + (keys % PAGE).to(tl.int32)
        found = page.to(tl.uint32) < (caches.size // PAGE).to(tl.uint32)
        if PAGE % STEP == 0:
            rows, live = rows + columns, live & (columns * 0 < found.to(tl.int32))
        else:
            live = found
    return rows, live


@triton.jit
def on_no_page(keys: tl.tensor, caches: Caches, example: tl.tensor, run: Run, PAGE: tl.constexpr) -> tl.tensor:
    """Whether each key lies past the table, or its entry outside the cache. Keys before the first count as found."""
    entries = (keys.to(tl.uint32) // PAGE).to(tl.int32)
    page = tl.load(pages_of(caches, example, run) + entries, (keys >= 0) & (entries < caches.width), -1)
    return (keys >= 0) & (page.to(tl.uint32) >= (caches.size // PAGE).to(tl.uint32))


@triton.jit
def at_head(
    store: Store, example: tl.tensor, head: tl.tensor, size: tl.tensor, HEADS: tl.constexpr, form: tl.constexpr
) -> Store:
    """Pointers to one head of one example."""
    scales = None
    if store.scales is not None:
        tokens = size if form.token_scales else 1
        scales = tensor_start(store.scales, example, tokens, head % form.scale_heads, form.scale_heads, form.groups)
    return Store(tensor_start(store.rows, example, size, head, HEADS, form.width), scales)


@triton.jit
def _columns(
    starts: tl.tensor, live: tl.tensor, FIRST: tl.constexpr, SIZE: tl.constexpr, STRIDE: tl.constexpr
) -> tuple:
    columns = tl.arange(0, padded(SIZE))[None, :]
    inside = live[:, None]
    if padded(SIZE) > SIZE:
        inside &= columns < SIZE
    return starts + (FIRST + columns * STRIDE), inside


@triton.jit
def load_piece(starts: tl.tensor, live: tl.tensor, piece: tl.constexpr, form: tl.constexpr) -> tl.tensor:
    STORED: tl.constexpr = starts.dtype.element_ty
    if STORED.primitive_bitwidth == 8 and piece.stride == 2:
        pointers, inside = _columns(starts.to(tl.pointer_type(tl.uint16)), live, piece.start // 2, piece.size, 1)
        pairs = tl.load(pointers, inside, 0, eviction_policy=form.eviction)
        if form.ptx and tl.float8e4nv == STORED:
            x = widen_e4m3fn_pairs(pairs)[piece.start % 2]
        else:
            x = (pairs >> (piece.start % 2 * 8)).to(tl.uint8).to(STORED, bitcast=True)
    else:
        pointers, inside = _columns(starts, live, piece.start, piece.size, piece.stride)
        x = tl.load(pointers, inside, 0.0, eviction_policy=form.eviction)
    return widen(x, form.format)


@triton.jit
def load_pieces(starts: tl.tensor, live: tl.tensor, form: tl.constexpr, dtype: tl.constexpr) -> tuple:
    """The rows that begin at a column of pointers, still to be scaled. Those that are not `live` read as zeros."""
    pieces = ()
    for i in tl.static_range(len(form.pieces)):
        piece = load_piece(starts, live, form.pieces[i], form).to(dtype)
        pieces += (pinned(piece) if form.pinned else piece,)
    return pieces


@triton.jit
def store_pieces(pieces: tl.tuple, starts: tl.tensor, live: tl.tensor, form: tl.constexpr) -> None:
    for i in tl.static_range(len(form.pieces)):
        pointers, inside = _columns(starts, live, form.pieces[i].start, form.pieces[i].size, form.pieces[i].stride)
        tl.store(pointers, pieces[i].to(starts.dtype.element_ty), inside)


@triton.jit
def load_block(
    head: Store, rows: tl.tensor, live: tl.tensor, HEADS: tl.constexpr, form: tl.constexpr, dtype: tl.constexpr
) -> tuple:
    """Its pieces, and a vector of scales for each; or none at all."""
    # fp16 holds FP8 exactly, and takes a quarter of the instructions that bf16 does to make from it.
    DTYPE: tl.constexpr = tl.float16 if head.scales is not None and dtype == tl.bfloat16 else dtype
    rows, scales = rows.to(tl.int64), ()
    if head.scales is not None:
        for i in tl.static_range(len(form.pieces)):
            if form.token_scales:
                scale = tl.load(head.scales + form.pieces[i].group + rows * (form.scale_heads * form.groups), live, 0)
            else:
                scale = tl.load(head.scales + form.pieces[i].group).broadcast_to(rows.shape)
            scales += (widen_scale(scale),)
    return load_pieces(head.rows + rows[:, None] * (HEADS * form.width), live, form, DTYPE), scales
