"""An online softmax that seldom rescales.

A row's shift need not be its maximum, only close to it. It is set `HEADROOM` powers of 2 above the maximum so far, and
stays there until some score in the warp reaches it. Until then a block needs no row maxima, shuffles or rescaling: just
a test that every exponent is negative.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jaxattn.kernels.attention.softmax import advance, finite
from jaxattn.kernels.attention.tiles import Tile

HEADROOM = gl.constexpr(4)
"""More would push float16 weights towards the subnormals."""


@gluon.constexpr_function
def _vote(outputs: tuple, inputs: tuple) -> str:
    exponents, peaks = inputs
    signs = "".join(f"and.b32 signs, signs, {x}; " for x in exponents)
    unset = "".join(f"setp.eq.or.f32 p, {peak}, 0fFF800000, p; " for peak in peaks)
    return (
        f"{{ .reg .b32 signs; .reg .pred p; mov.b32 signs, -1; {signs} setp.ge.s32 p, signs, 0; {unset}"
        f"vote.sync.any.pred p, p, -1; selp.b32 {outputs[0][0]}, 1, 0, p; }}"
    )


@gluon.jit
def _outgrown(exponents: gl.tensor, peak: gl.tensor) -> gl.tensor:
    """Whether this warp has an exponent that is not negative, or a row with no shift yet. Warps may disagree."""
    return gl.inline_asm(_vote, ("=r", "f", "f"), [exponents, peak], gl.int32) != 0


@gluon.jit
def lazy_advance(
    s: gl.tensor, peak: gl.tensor, tile: Tile, spec: gl.constexpr, LAZY: gl.constexpr, FIRST: gl.constexpr
) -> tuple:
    """What `advance` returns, and whether the decay must be applied. A tile's `FIRST` block sets the shift."""
    if FIRST or not (LAZY and spec.folded):
        p, peak, decay = advance(s, peak, tile, spec, HEADROOM if LAZY else 0)
        moved = True
    else:
        shift = finite(peak)
        exponents = s * tile.gain - shift[:, None]
        moved, decay = _outgrown(exponents, peak), shift
        if moved:
            # Only rows that need it move, so that no row's rounding depends on its neighbours.
            rise = gl.max(exponents, 1)
            top = gl.where((rise > 0) | (peak == float("-inf")), rise + (shift + HEADROOM), peak)
            exponents -= (finite(top) - shift)[:, None]
            peak, decay = top, gl.exp2(peak - finite(top))
        p = gl.exp2(exponents)
    return p, peak, decay, moved
