"""The first step of every backward pass: two or three numbers for each query row.

They are stored as `[examples, q_heads, 1 + lse terms, padded rows]`. The first is delta: out·d_out - d_lse. The others
are the shifts that turn scores into weights: the terms of the lse, with +inf for a row that has no weights.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from jaxattn.kernels.attention.portable.rows import head_start, load_rows
from jaxattn.kernels.attention.tiles import LOG2E
from jaxattn.kernels.batch import of_example

ROWS = tl.constexpr(64)


class Statistics(NamedTuple):
    data: tl.tensor
    rows: tl.tensor


@triton.jit
def load_statistics(
    statistics: Statistics, example: tl.tensor, head: tl.tensor, rows: tl.tensor, spec: tl.constexpr
) -> tuple:
    """A tuple of shifts, and delta."""
    first = (
        statistics.data + (example.to(tl.int64) * spec.q_heads + head) * (1 + spec.lse_terms) * statistics.rows + rows
    )
    shifts = ()
    for term in tl.static_range(spec.lse_terms):
        shifts += (tl.load(first + (1 + term) * statistics.rows),)
    return shifts, tl.load(first)


@triton.jit
def row_block(blocks: tl.tensor, spec: tl.constexpr) -> tuple:
    """This program's example, head and first row. Neighbouring programs take neighbouring heads."""
    index = tl.program_id(0) // spec.q_heads
    return index // blocks, tl.program_id(0) % spec.q_heads, index % blocks * ROWS


@triton.jit
def attention_statistics(
    out: tl.tensor, d_out: tl.tensor, lse: tl.tuple, d_lse: tl.tensor, q_size: tl.tensor, q_length: tl.tensor,
    statistics: Statistics, dq_sums: tl.tensor, spec: tl.constexpr, DQ_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Also clears `dq_sums`, for a kernel that adds to it."""
    example, head, start = row_block(statistics.rows // ROWS, spec)
    length = of_example(q_length, example, q_size)
    out = head_start(out, example, q_size, head, spec.q_heads, spec.value_dim)
    d_out = head_start(d_out, example, q_size, head, spec.q_heads, spec.value_dim)
    outputs = load_rows(out, start, length, ROWS, spec.q_heads, spec.value_dim)
    d_outs = load_rows(d_out, start, length, ROWS, spec.q_heads, spec.value_dim)
    delta = tl.zeros([ROWS], tl.float32)
    for i in tl.static_range(len(outputs)):
        delta += tl.sum(outputs[i].to(tl.float32) * d_outs[i].to(tl.float32), 1)

    sequence, rows = example.to(tl.int64) * spec.q_heads + head, start + tl.arange(0, ROWS)
    shift = tl.load(lse[0] + sequence * q_size + rows, mask=rows < length, other=float("-inf"))
    if d_lse is not None:
        delta -= tl.load(d_lse + sequence * q_size + rows, mask=rows < length, other=0.0)
    empty = shift == float("-inf")
    if spec.folded:
        shift *= LOG2E
    first = statistics.data + sequence * (1 + spec.lse_terms) * statistics.rows + rows
    tl.store(first, tl.where(empty, 0.0, delta))
    tl.store(first + statistics.rows, tl.where(empty, float("inf"), shift))
    if spec.lse_terms == 2:
        rest = tl.load(lse[1] + sequence * q_size + rows, mask=rows < length, other=0.0)
        tl.store(first + 2 * statistics.rows, rest * LOG2E)
    if dq_sums is not None:
        tl.store(dq_sums + (sequence * statistics.rows + start) * DQ_WIDTH + tl.arange(0, ROWS * DQ_WIDTH), 0.0)
