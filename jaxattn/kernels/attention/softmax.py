"""The online softmax, and its gradient."""

import triton
import triton.language as tl

from jaxattn.kernels.attention.records import Scene
from jaxattn.kernels.attention.scores import Block, dropout_gain, dropped
from jaxattn.kernels.attention.tiles import LOG2E, Tile, Walk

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
    shift = finite(top)
    drop = peak - shift
    if not spec.folded:
        drop *= LOG2E
    return weights(s, shift[:, None], tile, spec), top, tl.exp2(drop)


@triton.jit
def with_sink(peak: tl.tensor, total: tl.tensor, sink: tl.tensor) -> tuple:
    """The rows' new peaks and totals, and the decay of their earlier weights."""
    top = tl.maximum(peak, sink)
    decay = tl.exp(peak - finite(top))
    return top, total * decay + tl.exp(sink - finite(top)), decay


@triton.jit
def conclude(
    peak: tl.tensor, total: tl.tensor, rows: tl.tensor, lse: tl.tensor, scene: Scene, tile: Tile, walk: Walk,
    spec: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Stores the rows' lse unless that is None, and returns the factor that normalises their output."""
    if spec.folded:
        peak *= LN2
    share = 1.0
    if scene.sinks is not None:
        sink = tl.load(scene.sinks + tile.example * spec.q_heads + tile.head)
        sink = tl.where(walk.slot == tile.example, sink, float("-inf"))  # Only the first part of a split has it.
        peak, total, share = with_sink(peak, total, sink)
    empty = (total == 0) | (rows >= tile.own_length)
    if lse is not None:
        lse += (walk.slot.to(tl.int64) * spec.q_heads + tile.head) * scene.q_size
        tl.store(lse + rows, tl.where(empty, float("-inf"), peak + tl.log(total)), mask=rows < scene.q_size)
    return tl.where(empty, 0.0, dropout_gain(share / total, scene))


@triton.jit
def within_length(x: tl.tensor, rows: tl.tensor, length: tl.tensor, scene: Scene) -> tl.tensor:
    """Rows past the length go unmasked through visible blocks, where they may pick up NaN from a bias."""
    if scene.bias is not None and scene.q_length is not None:
        x = tl.where(rows[:, None] < length, x, 0.0)
    return x


@triton.jit
def score_gradient(
    p: tl.tensor, dp: tl.tensor, delta: tl.tensor, scene: Scene, tile: Tile, block: Block, spec: tl.constexpr
) -> tl.tensor:
    return p * (dropout_gain(dropped(dp, scene, tile, block, spec), scene) - delta)
