"""Softmax cross-entropy of rows of logits: their statistics, and their gradient in their place."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-3.4028234663852886e38)


class Walk(NamedTuple):
    """A step along a row takes `loads` pieces of `[threads, vector]`."""

    size: int
    """Logits in a row,"""
    pitch: int
    """and with its padding."""
    threads: int
    vector: int
    loads: int
    steps: int


class Objective(NamedTuple):
    softcap: tl.tensor
    z_loss: tl.tensor
    label_share: tl.tensor
    """The target probability that only the label has,"""
    even_share: tl.tensor
    """and that which every entry has. None without label smoothing."""


@triton.jit
def cross_entropy(
    logits: tl.tensor,
    labels: tl.tensor,
    factors: tl.tensor,
    known: tl.tensor,
    objective: Objective,
    found: tl.tensor,
    WALK: tl.constexpr,
) -> None:
    """A program takes a row. It writes the row's four statistics to `found`, unless they are `known`.

    With `factors`, it overwrites the logits with that multiple of their gradient. A label may lie outside the row.
    """
    token = tl.program_id(0).to(tl.int64)
    row, label = logits + token * WALK.pitch, tl.load(labels + token)
    if known is None:
        present = (label >= 0) & (label < WALK.size)
        picked = _capped(tl.load(row + tl.where(present, label, 0)), objective)
        maximum, exponentials, total = _statistics(row, objective, WALK)
        tl.store(found + 4 * token, maximum)
        tl.store(found + 4 * token + 1, exponentials)
        tl.store(found + 4 * token + 2, tl.where(present, picked, 0.0))
        tl.store(found + 4 * token + 3, total)
    else:
        maximum, exponentials = tl.load(known + 4 * token), tl.load(known + 4 * token + 1)
    if factors is not None:
        tl.debug_barrier()  # Every thread has read the label's logit.
        _write_gradient(row, label, tl.load(factors + token), maximum, exponentials, objective, WALK)


@triton.jit
def _statistics(row: tl.tensor, objective: Objective, WALK: tl.constexpr) -> tuple:
    """Each thread keeps its own until the end, so warps never wait for each other."""
    maximum = tl.full((WALK.threads, 1), LOWEST, tl.float32)
    exponentials, total = tl.zeros((WALK.threads, 1), tl.float32), tl.zeros((WALK.threads, 1), tl.float32)
    for step in tl.range(WALK.steps, num_stages=1):
        pieces = _load(row, step, "", WALK)
        for i in tl.static_range(WALK.loads):
            inside = _columns(step, i, WALK) < WALK.size
            piece = _capped(pieces[i], objective)
            if objective.even_share is not None:
                total += tl.sum(tl.where(inside, piece, 0.0), 1, keep_dims=True)
            if objective.softcap is not None or WALK.size != WALK.pitch:
                piece = tl.where(inside, piece, float("-inf"))
            higher = tl.maximum(maximum, tl.max(piece, 1, keep_dims=True))
            exponentials = exponentials * _exp(maximum - higher) + tl.sum(_exp(piece - higher), 1, keep_dims=True)
            maximum = higher
    highest = tl.max(maximum)
    return highest, tl.sum(exponentials * _exp(maximum - highest)), tl.sum(total)


@triton.jit
def _write_gradient(
    row: tl.tensor,
    label: tl.tensor,
    factor: tl.tensor,
    maximum: tl.tensor,
    exponentials: tl.tensor,
    objective: Objective,
    WALK: tl.constexpr,
) -> None:
    """It walks backwards, since what was read last is likeliest to be in a cache."""
    multiple = factor * (1.0 + 2.0 * objective.z_loss * (maximum + tl.log(exponentials))) / exponentials
    others = 0.0 if objective.even_share is None else factor * objective.even_share
    own = others + factor * objective.label_share
    for done in tl.range(WALK.steps, num_stages=1):
        step = WALK.steps - 1 - done
        pieces = _load(row, step, "evict_first", WALK)
        for i in tl.static_range(WALK.loads):
            column, piece = _columns(step, i, WALK), _capped(pieces[i], objective)
            # As `column == label`, this compiles to 64-bit comparisons.
            is_label = _columns(0, i, WALK) == label - step * (WALK.loads * WALK.threads * WALK.vector)
            gradient = _exp(piece - maximum) * multiple - tl.where(is_label, own, others)
            if objective.softcap is not None:
                ratio = piece * (1.0 / objective.softcap)
                gradient *= 1.0 - ratio * ratio
            if WALK.size != WALK.pitch:
                gradient = tl.where(column < WALK.size, gradient, 0.0)
            tl.store(
                row + column, gradient.to(row.dtype.element_ty), column < WALK.pitch, eviction_policy="evict_first"
            )


@triton.jit
def _columns(step: tl.tensor, i: tl.constexpr, WALK: tl.constexpr) -> tl.tensor:
    within = tl.arange(0, WALK.threads)[:, None] * WALK.vector + tl.arange(0, WALK.vector)[None, :]
    return (step * WALK.loads + i) * (WALK.threads * WALK.vector) + within


@triton.jit
def _load(row: tl.tensor, step: tl.tensor, EVICTION: tl.constexpr, WALK: tl.constexpr) -> tuple:
    pieces = ()
    for i in tl.static_range(WALK.loads):
        column = _columns(step, i, WALK)
        pieces += (tl.load(row + column, column < WALK.pitch, float("-inf"), eviction_policy=EVICTION),)
    return pieces


@triton.jit
def _capped(logits: tl.tensor, objective: Objective) -> tl.tensor:
    logits = logits.to(tl.float32)
    if objective.softcap is not None:
        logits = objective.softcap * libdevice.tanh(logits * (1.0 / objective.softcap))
    return logits


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    """`tl.exp` spends three more instructions on subnormal results."""
    return tl.exp2(x * LOG2_E)
