"""What the parts of the kernel share."""

from typing import Any, NamedTuple

from triton.experimental.gluon import language as gl

from jaxattn.formats import Format


class Plan(NamedTuple):
    block_m: int
    block_n: int
    """Columns of the result."""
    block_k: int
    chunk: int
    """A step is widened and multiplied so much of K at a time,"""
    group: int
    """and so much of it has one scale for each column."""
    stages: int
    splits: int
    one_row_tile: bool
    """Then each weight is read once, and should not push out of L2 what the next launches need."""
    halves: int
    """Of the weights, for each column of the result: 2 in a gated product, and otherwise 1."""
    apart: bool
    """Each half is a matrix of its own."""
    transpose_b: bool
    format: Format
    """Of the weights."""
    interleaved: int
    """Neighbouring columns that a thread reads as one integer."""
    scaling: str | None
    """What the scales multiply: the `"result"`, each group's `"sums"`, or the `"weights"`."""
    scale_depth: int
    """So much of K has one scale, which may be more than a step."""
    scale_run: int
    """With K last, the scales of so many groups are read at once. 0 takes any layout."""
    synchronous: bool
    """Whether each warp multiplies on its own. With weights from registers, a warpgroup's MMA holds up its warps for
    some 25 cycles however few the rows, which is longer than widening them takes."""
    whole_words: bool
    """With K last, a thread reads eight 4-bit codes at once. Its inputs must then be in registers, to follow them."""
    piece: int
    """The epilogue takes so many rows at a time."""


class Operands(NamedTuple):
    """Descriptors in the kernel's arguments, and their buffers in its queue."""

    a: Any
    b: gl.tuple
    """One for each half."""
    norm_weight: Any
    """`[1, K]`, or None."""
    scales: gl.tuple
    zero_points: gl.tuple
    """With K first and a scale for each column's group, one for each half. Otherwise empty."""
