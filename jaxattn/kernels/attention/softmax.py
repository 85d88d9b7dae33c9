"""The online softmax, and its gradient."""

import triton
import triton.language as tl

from jaxattn.kernels.attention.records import Params
from jaxattn.kernels.attention.scores import Block, dropout_gain, dropped
from jaxattn.kernels.attention.tiles import LOG2E, Tile
from jaxattn.kernels.batch import of_example

LN2 = tl.constexpr(0.6931471805599453)


@triton.jit
def finite(x: tl.tensor) -> tl.tensor:
    """A shift that leaves a row of -inf at -inf."""
    return tl.where(x == float("-inf"), 0.0, x)


@triton.jit
def weights(s: tl.tensor, shift: tl.tensor, tile: Tile, spec: tl.constexpr) -> tl.tensor:
    """exp(score - shift). The shift counts powers of 2 if `spec.folded`, and of e otherwise."""
    if spec.folded:
        p = tl.exp2(s * tile.gain - shift)
    else:  # Subtracting first is exact for the huge biases that stand in for masks.
        p = tl.exp2((s - shift) * LOG2E)
    return p


@triton.jit
def rebuilt_weights(s: tl.tensor, shifts: tl.tuple, tile: Tile, spec: tl.constexpr) -> tl.tensor:
    """The normalised weights, from the rows' statistics: a shift for each term of the lse."""
    if len(shifts) == 1:
        p = weights(s, shifts[0], tile, spec)
    else:
        p = tl.exp2((s - shifts[0]) * LOG2E - shifts[1])
    return p


@triton.jit
def advance(s: tl.tensor, peak: tl.tensor, tile: Tile, spec: tl.constexpr, sizes: tl.tensor = None) -> tuple:
    """Takes in a block of scores. Returns its weights, the rows' new peaks, and the decay of all earlier weights.

    A row's peak is its maximum so far. Given a size for each key, the peak is such that the largest weight *times its
    size* is 1 to 2, so that a narrow type can hold those products.
    """
    if sizes is not None:
        lift = (tl.maximum(sizes.to(tl.int32, bitcast=True) >> 23, 64) - 127).to(tl.float32)[None, :]  # About log2
        top = tl.max(s * tile.gain + lift if spec.folded else s + lift * LN2, 1)
    else:
        top = tl.max(s, 1)
        if spec.folded:
            top *= tile.gain
    top = tl.maximum(peak, top)
    return weights(s, finite(top)[:, None], tile, spec), top, decay_of(peak, top, spec)


@triton.jit
def decay_of(peak: tl.tensor, top: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Of the weights that were taken before `peak` rose to `top`."""
    drop = peak - finite(top)
    if not spec.folded:
        drop *= LOG2E
    return tl.exp2(drop)


@triton.jit
def normalise(
    peak: tl.tensor, total: tl.tensor, head: tl.tensor, first_part: tl.tensor, asking: tl.tensor, lost: tl.tensor,
    example: tl.tensor, params: Params, spec: tl.constexpr,
) -> tuple:  # fmt: skip
    """The terms of the rows' lse, and the factor for their sums of values.

    A row that is empty or not `asking` gets -inf and 0, and one that is `lost` gets NaN. `lost` may be None.
    """
    if spec.folded:
        peak *= LN2
    kept = 1.0
    if params.scores.sinks is not None:
        sink = tl.where(first_part, tl.load(params.scores.sinks + example * spec.q_heads + head), float("-inf"))
        top = tl.maximum(peak, sink)
        kept = tl.exp(peak - finite(top))
        peak, total = top, total * kept + tl.exp(sink - finite(top))
    if lost is not None:
        peak, total = tl.where(lost, float("nan"), peak), tl.where(lost, float("nan"), total)
    empty = (total == 0) | ~asking
    return lse_terms(peak, total, empty, spec), tl.where(empty, 0.0, dropout_gain(kept / total, params))


@triton.jit
def lse_terms(peak: tl.tensor, total: tl.tensor, empty: tl.tensor, spec: tl.constexpr) -> tuple:
    if spec.lse_terms == 1:
        terms = (tl.where(empty, float("-inf"), peak + tl.log(total)),)
    else:
        terms = (tl.where(empty, float("-inf"), peak), tl.where(empty, 0.0, tl.log(total)))
    return terms


@triton.jit
def store_lse(lse: tl.tuple, offsets: tl.tensor, terms: tl.tuple, mask: tl.tensor) -> None:
    """`lse` has a pointer for each term, or none if it is not wanted."""
    for i in tl.static_range(len(lse)):
        tl.store(lse[i] + offsets, terms[i], mask)


@triton.jit
def past_the_keys(rows: tl.tensor, example: tl.tensor, params: Params) -> tl.tensor:
    lost = None
    if params.visibility.first_lost is not None:
        lost = rows >= of_example(params.visibility.first_lost, example, None)
    return lost


@triton.jit
def conclude(
    peak: tl.tensor, total: tl.tensor, rows: tl.tensor, lse: tl.tuple, params: Params, tile: Tile, slot: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Stores a tile's lse in example `slot`, and returns the factor that normalises its output."""
    lost, asking = past_the_keys(rows, tile.example, params), rows < tile.own_length
    terms, factor = normalise(peak, total, tile.head, slot == tile.example, asking, lost, tile.example, params, spec)
    start = (slot.to(tl.int64) * spec.q_heads + tile.head) * params.q_size
    store_lse([term + start for term in lse], rows, terms, rows < params.q_size)
    return factor


@triton.jit
def within_length(x: tl.tensor, rows: tl.tensor, length: tl.tensor, params: Params) -> tl.tensor:
    """Rows past the length go unmasked through visible blocks, where they may pick up NaN from a bias or `score_fn`."""
    if (
        params.scores.bias is not None or params.scores.score_fn is not None
    ) and params.visibility.q_length is not None:
        x = tl.where(rows[:, None] < length, x, 0.0)
    return x


@triton.jit
def score_gradient(
    p: tl.tensor, dp: tl.tensor, delta: tl.tensor, params: Params, tile: Tile, block: Block, spec: tl.constexpr
) -> tl.tensor:
    return p * (dropout_gain(dropped(dp, params, tile, block, spec), params) - delta)
