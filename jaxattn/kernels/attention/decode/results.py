"""Turns a stretch's sums into results, and finds their place."""

import triton
import triton.language as tl

from jaxattn.kernels.attention.decode.plan import place_of
from jaxattn.kernels.attention.decode.records import Results, Rows, Share, Stretch
from jaxattn.kernels.attention.records import Scene
from jaxattn.kernels.attention.scores import dropout_gain
from jaxattn.kernels.attention.softmax import LN2, with_sink


@triton.jit
def normalise(
    peak: tl.tensor, weight: tl.tensor, rows: Rows, stretch: Stretch, scene: Scene, spec: tl.constexpr
) -> tuple:
    """The rows' lse, and the factor for their sums of values. That is 0 for a row that is empty."""
    if spec.folded:
        peak *= LN2
    kept = 1.0
    if scene.sinks is not None:  # Only a tile's first part has it.
        sink = tl.load(scene.sinks + stretch.example * spec.q_heads + rows.heads)
        peak, weight, kept = with_sink(peak, weight, tl.where(stretch.opens, sink, float("-inf")))
    empty = (weight == 0) | ~rows.asking
    return tl.where(empty, float("-inf"), peak + tl.log(weight)), tl.where(
        empty, 0.0, dropout_gain(kept / weight, scene)
    )


@triton.jit
def scaled(acc: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """An empty row gives zeros, even if it has picked up NaN."""
    return tl.where(factor[:, None] == 0, 0.0, acc * factor[:, None])


@triton.jit
def part_start(share: tl.tensor, opens: tl.tensor, lane: tl.tensor, packing: tl.constexpr) -> tl.tensor:
    """The first row of a slot in `Parts`."""
    return ((2 * share + opens).to(tl.int64) * packing.lanes + lane) * (packing.tokens * packing.heads)


@triton.jit
def store_lse(
    lse: tl.tensor, rows: Rows, stretch: Stretch, share: Share, results: Results, scene: Scene, spec: tl.constexpr,
    packing: tl.constexpr,
) -> None:  # fmt: skip
    if stretch.whole:
        tl.store(results.lse + place_of(rows, stretch.example, stretch.run, scene.q_size, spec), lse, rows.real)
    elif results.parts is not None:
        first = part_start(share.number, stretch.opens, share.lane, packing)
        tl.store(results.parts.lse + first + rows.numbers, lse, rows.real)


@triton.jit
def left_open(tile: tl.tensor, stretch: Stretch, otherwise: tl.tensor) -> tl.tensor:
    """`tile`, if the stretch begins it and does not finish it."""
    return tl.where(stretch.opens & ~stretch.whole, tile, otherwise)


@triton.jit
def store_unfinished(tile: tl.tensor, share: Share, results: Results) -> None:
    if results.parts is not None:
        tl.store(results.parts.unfinished + share.number, tile, share.lane == 0)
