"""Keeps AMD's compiler from moving work to where it takes more registers."""

import triton
import triton.language as tl


@triton.jit
def pinned(x: tl.tensor) -> tl.tensor:
    """`x`, worked out here and in the layout that it has. It costs no instruction.

    Otherwise products are put off while their operands pile up. And weights are widened only after they are in a
    matrix instruction's layout, in which a Radeon holds each of them several times.
    """
    PACK: tl.constexpr = 32 // x.dtype.primitive_bitwidth
    return tl.inline_asm_elementwise("; pinned", "=v,0", [x], x.dtype, is_pure=False, pack=PACK)
