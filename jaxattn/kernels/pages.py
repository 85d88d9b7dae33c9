"""Writes tokens into pages, and quantises them on the way if the pages are FP8."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from jaxattn.kernels import casts


class Source(NamedTuple):
    rows: Any
    """`[tokens, heads, width]`"""
    scales: Any
    """`[tokens, heads, groups]`, if the rows are quantised already."""
    fixed_scales: Any
    """`[examples, heads, groups]`, if the pages have none for each token."""
    slots: Any
    tokens: Any
    tokens_each: Any
    """Of one example. Each has pages of its own."""


class Shape(NamedTuple):
    """A thread block takes `rows` heads, each as `groups` groups of `pitch` channels: powers of two that cover it."""

    rows: int
    heads: int
    width: int
    group: int
    groups: int
    pitch: int


@triton.jit
def write_rows(
    source: Source, capacity: tl.tensor, pages: tl.tensor, scales: tl.tensor, shape: tl.constexpr, FORMAT: tl.constexpr
) -> None:
    GROUPS: tl.constexpr = (shape.width + shape.group - 1) // shape.group
    row = tl.program_id(0).to(tl.int64) * shape.rows + tl.arange(0, shape.rows)[:, None, None]
    token, head = (row // shape.heads).to(tl.int32), row % shape.heads
    example = (token // source.tokens_each).to(tl.int64)
    slot = tl.load(source.slots + token, token < source.tokens, -1)
    live = (slot >= 0) & (slot < capacity)
    target = (example * capacity + slot) * shape.heads + head

    group, within = tl.arange(0, shape.groups)[None, :, None], tl.arange(0, shape.pitch)[None, None, :]
    column = group * shape.group + within
    inside, has_scale = live & (within < shape.group) & (column < shape.width), live & (group < GROUPS)
    pages += target * shape.width + column
    x = tl.load(source.rows + row * shape.width + column, inside, 0.0)
    if x.dtype == pages.dtype.element_ty:
        tl.store(pages, x, inside)
        if scales is not None:
            given = tl.load(source.scales + row * GROUPS + group, has_scale)
            tl.store(scales + target * GROUPS + group, given, has_scale)
    else:
        x = x.to(tl.float32)
        if scales is None:
            x /= tl.load(source.fixed_scales + (example * shape.heads + head) * GROUPS + group, has_scale, 1.0)
            x = casts.saturate(x, FORMAT)
        else:
            amax = tl.max(casts.magnitude(x), 2, keep_dims=True)
            x *= casts.store_scale(scales + target * GROUPS + group, amax, has_scale, FORMAT)
        casts.store(pages, x, inside, FORMAT)
