"""Scales and FP8 casts, for every kernel that quantises.

An output's pointer type says how to write it. Values are FP8 where the chip converts that flavour, and bytes where it
does not. Scales are fp32, or bytes that hold an e8m0 exponent.
"""

import triton
import triton.language as tl


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return tl.cast(x, tl.float32).to(tl.int32, bitcast=True)


@triton.constexpr_function
def largest(fnuz: bool) -> float:
    return 240.0 if fnuz else 448.0


@triton.jit
def magnitude(x: tl.tensor) -> tl.tensor:
    """The bits of |x|. They sort as the numbers do, with NaN on top, where a floating-point maximum would drop it."""
    return _bits(x) & 0x7FFFFFFF


@triton.jit
def store_scale(pointers: tl.tensor, amax: tl.tensor, mask: tl.tensor, FNUZ: tl.constexpr) -> tl.tensor:
    """Stores the scales of blocks whose largest `magnitude` is `amax`, and returns their reciprocals."""
    amax = tl.maximum(amax, _bits(1e-12))
    if pointers.dtype.element_ty == tl.float32:
        scale = amax.to(tl.float32, bitcast=True) * (1.0 / largest(FNUZ))
        tl.store(pointers, scale, mask)
        return 1.0 / scale
    else:
        # ceil(log2(amax / largest)), in integers: a rounded quotient could land on the power of two below.
        exponent = (amax - _bits(largest(FNUZ)) + 0x7FFFFF) >> 23
        finite = amax < 0x7F800000
        tl.store(pointers, tl.where(finite, 127 + exponent, 0xFF).to(tl.uint8), mask)
        return tl.where(finite, (127 - exponent) << 23, 0x7FC00000).to(tl.float32, bitcast=True)


@triton.jit
def store_values(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor, FNUZ: tl.constexpr) -> None:
    """Rounds fp32 `x` to nearest even. It must not be out of range by more than a rounding error."""
    if pointers.dtype.element_ty == tl.uint8:
        tl.store(pointers, _encode(x, FNUZ), mask)
    else:
        tl.store(pointers, x.to(pointers.dtype.element_ty), mask)


@triton.jit
def _encode(x: tl.tensor, FNUZ: tl.constexpr) -> tl.tensor:
    """The e4m3 byte of `x`, without the chip's help."""
    BIAS: tl.constexpr = 8 if FNUZ else 7
    size = magnitude(x)
    # Adding 2**20 times the binade of |x| (the lowest, for a subnormal) leaves |x| in the sum's last bits, rounded by
    # the adder to a whole number of FP8 steps.
    binade = tl.maximum(size >> 23, 128 - BIAS)
    offset = (binade + 20) << 23
    steps = _bits(size.to(tl.float32, bitcast=True) + offset.to(tl.float32, bitcast=True)) - offset
    code = ((binade - (128 - BIAS)) << 3) + steps
    sign = (_bits(x) >> 24) & 0x80
    if FNUZ:  # It has no negative zero: that byte is its NaN.
        code = tl.where(x != x, 0x80, tl.where(code == 0, 0, code | sign))
    else:
        code = tl.where(x != x, 0x7F, code | sign)
    return code.to(tl.uint8)


@triton.jit
def decode(code: tl.tensor, FNUZ: tl.constexpr) -> tl.tensor:
    """The value of an e4m3 byte, without the chip's help. Its bits, moved into an fp16, are off by a power of two."""
    bits = code.to(tl.uint16)
    small = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    if FNUZ:
        return tl.where(bits == 0x80, float("nan"), small * 128)
    else:
        return tl.where(bits & 0x7F == 0x7F, float("nan"), small * 256)


@triton.jit
def decode_pairs(pairs: tl.tensor) -> tuple:
    """The fp16 values of the low and of the high e4m3fn bytes of 16-bit `pairs`, on NVIDIA chips that convert them.

    Four bytes take three instructions. Shifts and casts compile to ten.
    """
    return tl.inline_asm_elementwise(
        """{
            .reg .b32 sorted;
            .reg .b16 low, high;
            prmt.b32 sorted, $2, 0, 0x3120;
            mov.b32 {low, high}, sorted;
            cvt.rn.f16x2.e4m3x2 $0, low;
            cvt.rn.f16x2.e4m3x2 $1, high;
        }""",
        "=r,=r,r",
        [pairs],
        (tl.float16, tl.float16),
        is_pure=True,
        pack=2,
    )
