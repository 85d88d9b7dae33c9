"""An online softmax that seldom rescales.

A row's shift need not be its maximum, only close to it. So a block's weights are taken with the shift that the row has,
and kept unless their sum shows that a score has far outgrown it. That needs no maxima, shuffles or rescaling, and lets
all the arithmetic run between the exponentials, which are the slow part.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jaxattn.kernels.attention.hopper.matrices import as_operand, as_rows, pinned
from jaxattn.kernels.attention.records import Params
from jaxattn.kernels.attention.scores import Block, dropped
from jaxattn.kernels.attention.softmax import finite
from jaxattn.kernels.attention.tiles import Tile

LARGEST_SUM = gl.constexpr(4096.0)
"""Of the weights that one thread has of a row. Each must fit float16."""


@gluon.jit
def thread_sums(p: gl.tensor) -> gl.tensor:
    """Four threads hold a row. Each keeps a sum of its own, and they meet only at the end of a tile."""
    return gl.sum(gl.sum(p.reshape([p.shape[0], p.shape[1] // 8, 4, 2]), 3), 1)


@gluon.constexpr_function
def _vote(outputs: tuple, inputs: tuple) -> str:
    sums, peaks = inputs
    large = "".join(f"setp.ge.or.f32 p, {x}, {LARGEST_SUM.value}, p; " for x in sums)
    unset = "".join(f"setp.eq.or.f32 p, {peak}, 0fFF800000, p; " for peak in peaks)
    return (
        f"{{ .reg .pred p; setp.ne.b32 p, 0, 0; {large}{unset}"
        f"vote.sync.any.pred p, p, -1; selp.b32 {outputs[0][0]}, 1, 0, p; }}"
    )


@gluon.jit
def _outgrown(sums: gl.tensor, peak: gl.tensor) -> gl.tensor:
    """Whether this warp has a sum that is too large, or a row with no shift yet. Warps may disagree."""
    return gl.inline_asm(_vote, ("=r", "f", "f"), [sums, peak], gl.int32) != 0


@gluon.jit
def _weigh(
    exponents: gl.tensor, values: gl.tuple, params: Params, tile: Tile, block: Block, spec: gl.constexpr
) -> tuple:
    """Rounded at once, since the registers cannot hold the exponents and the weights too in fp32."""
    weights = gl.exp2(exponents)
    return pinned(as_operand(dropped(weights, params, tile, block, spec), values)), thread_sums(weights)


@gluon.jit
def lazy_advance(
    s: gl.tensor, gain: gl.tensor, peak: gl.tensor, values: gl.tuple, params: Params, tile: Tile, block: Block,
    spec: gl.constexpr,
) -> tuple:  # fmt: skip
    """The weights for `values`, their `thread_sums`, the new peaks, the decay, and whether that must be applied."""
    shift = finite(peak)
    exponents = s * gain - shift[:, None]
    p, sums = _weigh(exponents, values, params, tile, block, spec)
    moved, decay = _outgrown(sums, peak), shift
    if moved:
        # Only rows that need it move, so that no row's rounding depends on its neighbours.
        rescaled = (as_rows(gl.max(sums, 1), s) >= LARGEST_SUM) | (peak == float("-inf"))
        top = gl.where(rescaled, gl.max(exponents, 1) + shift, peak)
        p, sums = _weigh(exponents - (finite(top) - shift)[:, None], values, params, tile, block, spec)
        peak, decay = top, gl.exp2(peak - finite(top))
    return p, sums, peak, decay, moved
