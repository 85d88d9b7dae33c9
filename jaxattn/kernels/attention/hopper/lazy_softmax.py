"""An online softmax that seldom rescales.

A row's shift need not be its maximum, only close to it: it moves when a score outgrows it by more than the weights
have room for. So a warp may take a block's weights with the shifts that it has, and keep them unless their sum shows
that one should have moved. That needs no maxima, and lets all the arithmetic run between the exponentials, which are
the slow part. But a wrong guess costs them twice, so a warp whose rows often move looks at the maxima first.
Both ways give the same bits, so no row's rounding depends on its neighbours.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jaxattn.kernels.attention.hopper.matrices import as_operand
from jaxattn.kernels.attention.records import Params
from jaxattn.kernels.attention.scores import Block, dropped
from jaxattn.kernels.attention.softmax import finite
from jaxattn.kernels.attention.tiles import LOG2E, Tile
from jaxattn.kernels.hopper import pinned

PATIENCE = gl.constexpr(16)
"""A warp whose rows move more often than once in so many blocks looks at the maxima first."""


class Weighed(NamedTuple):
    p: gl.tensor
    sums: gl.tensor
    peak: gl.tensor
    moved: gl.tensor
    """Whether any of the warp's peaks may have moved."""
    wary: gl.tensor
    """Rises by `PATIENCE` with each move, and falls by one with each block."""


@gluon.constexpr_function
def _headroom(dtype: gl.dtype) -> int:
    """In powers of 2. bfloat16 would hold more, but the sums of values need their share of fp32's range."""
    return 50 if dtype.is_bf16() else 15


@gluon.jit
def thread_sums(p: gl.tensor) -> gl.tensor:
    """Four threads hold a row. Each keeps a sum of its own, and they meet only at the end of a tile."""
    return gl.sum(gl.sum(p.reshape([p.shape[0], p.shape[1] // 8, 4, 2]), 3), 1)


@gluon.constexpr_function
def _vote(outputs: tuple, inputs: tuple) -> str:
    tests = "".join(f"setp.gt.or.f32 p, {x}, 0f00000000, p; " for registers in inputs for x in registers)
    return (
        f"{{ .reg .pred p; setp.ne.b32 p, 0, 0; {tests}"
        f"vote.sync.any.pred p, p, -1; selp.b32 {outputs[0][0]}, 1, 0, p; }}"
    )


@gluon.jit
def any_positive(x: gl.tensor, y: gl.tensor, PURE: gl.constexpr = False) -> gl.tensor:
    """In this warp. Warps may disagree."""
    return gl.inline_asm(_vote, ("=r", "f", "f"), [x, y], gl.int32, PURE) != 0


@gluon.jit
def exponents(s: gl.tensor, gain: gl.tensor, peak: gl.tensor, spec: gl.constexpr, LIFT: gl.constexpr = 0) -> gl.tensor:
    """As in `softmax.weights`, plus `LIFT`."""
    shift = finite(peak)[:, None]
    if spec.folded:
        return gl.fma(s, gain[:, None] if len(gain.shape) > 0 else gain, LIFT - shift)
    else:
        return gl.fma(s - shift, LOG2E, LIFT)


@gluon.jit
def _weigh(powers: gl.tensor, values: gl.tuple, params: Params, tile: Tile, block: Block, spec: gl.constexpr) -> tuple:
    """Rounded at once, since the registers cannot hold the scores and the weights too in fp32."""
    weights = gl.exp2(powers)
    return pinned(as_operand(dropped(weights, params, tile, block, spec), values)), thread_sums(weights)


@gluon.jit
def maxima(s: gl.tensor, gain: gl.tensor, spec: gl.constexpr) -> gl.tensor:
    return gl.max(s, 1) * gain if spec.folded else gl.max(s, 1)


@gluon.jit
def _raised(s: gl.tensor, gain: gl.tensor, peak: gl.tensor, HEADROOM: gl.constexpr, spec: gl.constexpr) -> gl.tensor:
    """The peaks, of which those that a score has outgrown are now that score."""
    top = maxima(s, gain, spec)
    return gl.where(top - peak > (HEADROOM if spec.folded else HEADROOM / LOG2E), top, peak)


@gluon.jit
def lazy_advance(
    s: gl.tensor, gain: gl.tensor, peak: gl.tensor, wary: gl.tensor, second: gl.tensor, values: gl.tuple,
    params: Params, tile: Tile, block: Block, spec: gl.constexpr,
) -> Weighed:  # fmt: skip
    """The weights for `values`, and their `thread_sums`. `gain` is positive: one number, or one for each row.

    A move in a tile's `second` block tells nothing of later ones: a causal first block has few keys, and no sink.
    """
    HEADROOM: gl.constexpr = _headroom(values[0].dtype)
    top, moved = peak, False
    if wary > PATIENCE:
        top = _raised(s, gain, peak, HEADROOM, spec)
        moved = any_positive(top - peak, top - peak)
    p, sums = _weigh(exponents(s, gain, top, spec), values, params, tile, block, spec)
    if any_positive(sums - 0.9 * 2**HEADROOM, gl.where(top == float("-inf"), 1.0, 0.0)):
        top, moved = _raised(s, gain, top, HEADROOM, spec), True
        p, sums = _weigh(exponents(s, gain, top, spec), values, params, tile, block, spec)
    wary = gl.where(moved & ~second, gl.minimum(wary + PATIENCE, 4 * PATIENCE), gl.maximum(wary - 1, 0))
    return Weighed(p, sums, top, moved, wary)
