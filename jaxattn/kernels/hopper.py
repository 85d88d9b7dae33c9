"""The layouts that sm90's matrix units and copy engine work in."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def product_layout(COLUMNS: gl.constexpr, BITS: gl.constexpr = 16) -> gl.constexpr:
    """Each of the role's warps holds 16 rows. The operands' `BITS` change only the layout's name."""
    return gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, COLUMNS, 256 // BITS])


@gluon.constexpr_function
def shared_layout(columns: int, rank: int = 2, bits: int = 16) -> gl.NVMMASharedLayout:
    """With the widest swizzle that a row holds."""
    return gl.NVMMASharedLayout(min(128, columns * bits // 8), bits, rank=rank)


@gluon.jit
def pinned(x: gl.tensor) -> gl.tensor:
    """`x`, packed into registers here and now. LLVM can neither see through this nor put it off."""
    BITS: gl.constexpr = x.dtype.primitive_bitwidth
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=False, pack=32 // BITS)
