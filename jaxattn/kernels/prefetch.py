"""Asks for memory before it is needed, on NVIDIA chips."""

import triton
import triton.language as tl


@triton.jit
def into_l2(pointers: tl.tensor, mask: tl.tensor) -> None:
    """Each thread's request travels alone, so mask those that repeat a 32-byte sector."""
    TEXT: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; }"
    tl.inline_asm_elementwise(TEXT, "=r,l,r", [pointers, tl.cast(mask, tl.int32)], tl.int32, False, 1)
