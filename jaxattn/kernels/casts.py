"""Widens and narrows the formats of `jaxattn.formats`, and finds their scales.

An array reaches a kernel in its own type where the chip converts that, and as uint8 where it does not. `widen` and
`store` take either, so a kernel need not know which it has. `FORMAT` is the array's record. A 4-bit array comes as
bytes too, whose `nibbles` are what `widen` takes.
"""

from typing import Any

import triton
import triton.language as tl

from jaxattn import formats

SCALE_BLOCK = tl.constexpr(formats.SCALE_BLOCK)
SMALLEST_AMAX = tl.constexpr(formats.SMALLEST_AMAX)
_WHOLE = tl.constexpr(1.5 * 2**23)
"""Added to a small fp32 number, this rounds it to an integer and leaves that in the last bits."""


@triton.jit
def widen(x: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The exact numbers that a loaded `x` stands for, in a type that `.to` converts."""
    if x.dtype == tl.uint8:
        x = _widener(FORMAT.name)(x)
    return x


@triton.jit
def nibbles(packed: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """A byte for each 4-bit code. `AXIS`, -1 or -2, is the one that is packed, and doubles."""
    pairs = tl.join(packed & 0xF, packed >> 4)
    if AXIS == -1:
        return pairs.reshape(packed.shape[:-1] + (2 * packed.shape[-1],))
    else:
        return pairs.trans().reshape(packed.shape[:-2] + (2 * packed.shape[-2], packed.shape[-1]))


@triton.jit
def widen_scale(scale: tl.tensor) -> tl.tensor:
    """A loaded scale, in fp32. Only e8m0 scales come as bytes."""
    if scale.dtype == tl.uint8:
        scale = _widen_e8m0(scale)
    return scale.to(tl.float32)


@triton.jit
def store(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor, FORMAT: tl.constexpr) -> None:
    """Rounds fp32 `x` to nearest even. It must not be out of range by more than a rounding error.

    A 4-bit code takes a byte.
    """
    if FORMAT.integer:
        tl.store(pointers, _bits(x + _WHOLE).to(tl.uint8), mask)
    elif pointers.dtype.element_ty == tl.uint8:
        tl.store(pointers, _narrower(FORMAT.name)(x), mask)
    else:
        tl.store(pointers, x.to(pointers.dtype.element_ty), mask)


@triton.jit
def nearest_integer(x: tl.tensor) -> tl.tensor:
    """For fp32 under 2**22. Ties go to the even one."""
    return (x + _WHOLE) - _WHOLE


@triton.jit
def saturate(x: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Clamps finite numbers to the format's range. It has no infinity, so that becomes NaN, as `inf * 0` is."""
    return tl.fma(x, 0.0, tl.clamp(x, -FORMAT.largest, FORMAT.largest, tl.PropagateNan.ALL))


@triton.jit
def magnitude(x: tl.tensor) -> tl.tensor:
    """The bits of |x|. They sort as the numbers do, with NaN on top, where a floating-point maximum would drop it."""
    return _bits(x) & 0x7FFFFFFF


@triton.jit
def store_scale(pointers: tl.tensor, amax: tl.tensor, mask: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Stores the scales of blocks of `FORMAT` whose largest `magnitude` is `amax`, and returns their reciprocals."""
    amax = tl.maximum(amax, _bits(SMALLEST_AMAX))
    if pointers.dtype.element_ty == tl.float32:
        scale = amax.to(tl.float32, bitcast=True) * (1.0 / FORMAT.largest)
        tl.store(pointers, scale, mask)
        return 1.0 / scale
    else:
        # ceil(log2(amax / largest)), in integers: a rounded quotient could land on the power of two below.
        exponent = (amax - _bits(FORMAT.largest) + 0x7FFFFF) >> 23
        finite = amax < 0x7F800000
        tl.store(pointers, tl.where(finite, 127 + exponent, 0xFF).to(tl.uint8), mask)
        return tl.where(finite, (127 - exponent) << 23, 0x7FC00000).to(tl.float32, bitcast=True)


# These two name their functions in their own source, which is how those reach Triton's cache key. A function that a
# record carried would not, and a kernel would stay stale after a change to it.
@triton.constexpr_function
def _widener(name: str) -> Any:
    return {
        "float8_e4m3fn": _widen_e4m3fn,
        "float8_e4m3fnuz": _widen_e4m3fnuz,
        "float8_e8m0fnu": _widen_e8m0,
        "float4_e2m1fn": _widen_e2m1,
        "int8": _widen_int8,
        "int4": _widen_int4,
        "uint8": _widen_unsigned,
        "uint4": _widen_unsigned,
    }[name]


@triton.constexpr_function
def _narrower(name: str) -> Any:
    return {"float8_e4m3fn": _narrow_e4m3fn, "float8_e4m3fnuz": _narrow_e4m3fnuz, "float4_e2m1fn": _narrow_e2m1}[name]


@triton.jit
def _widen_unsigned(code: tl.tensor) -> tl.tensor:
    """NVIDIA chips convert integers at an eighth of the rate at which they add."""
    return (code.to(tl.int32) | _bits(_WHOLE)).to(tl.float32, bitcast=True) - _WHOLE


@triton.jit
def _widen_int8(code: tl.tensor) -> tl.tensor:
    return (code.to(tl.int32) ^ _bits(_WHOLE + 128)).to(tl.float32, bitcast=True) - (_WHOLE + 128)


@triton.jit
def _widen_int4(code: tl.tensor) -> tl.tensor:
    return (code.to(tl.int32) ^ _bits(_WHOLE + 8)).to(tl.float32, bitcast=True) - (_WHOLE + 8)


@triton.jit
def _widen_e2m1(code: tl.tensor) -> tl.tensor:
    """Moved into an fp16, the bits are off by the difference of the exponents' biases."""
    bits = code.to(tl.uint16)
    return (((bits & 8) << 12) | ((bits & 7) << 9)).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * (
        1 << 14
    )


@triton.jit
def _narrow_e2m1(x: tl.tensor) -> tl.tensor:
    """The codes count halves up to 2, then ones up to 4, then twos."""
    size = tl.abs(x)
    code = _bits(tl.minimum(tl.minimum(2 * size + _WHOLE, size + (_WHOLE + 2)), 0.5 * size + (_WHOLE + 4))) & 7
    return (code | ((_bits(x) >> 28) & 8)).to(tl.uint8)


@triton.jit
def _widen_e4m3fn(code: tl.tensor) -> tl.tensor:
    bits = code.to(tl.uint16)
    return tl.where(bits & 0x7F == 0x7F, float("nan"), _e4m3_value(bits, 7))


@triton.jit
def _widen_e4m3fnuz(code: tl.tensor) -> tl.tensor:
    bits = code.to(tl.uint16)
    return tl.where(bits == 0x80, float("nan"), _e4m3_value(bits, 8))


@triton.jit
def _widen_e8m0(code: tl.tensor) -> tl.tensor:
    """Its least value is subnormal in fp32, and its greatest code is NaN."""
    power = tl.maximum(code.to(tl.int32) << 23, 0x400000).to(tl.float32, bitcast=True)
    return tl.fma(power, 0.0, power)


@triton.jit
def widen_e4m3fn_pairs(pairs: tl.tensor) -> tuple:
    """The fp16 values of the low and of the high bytes of 16-bit `pairs`, on NVIDIA chips that convert them.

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


@triton.jit
def _narrow_e4m3fn(x: tl.tensor) -> tl.tensor:
    code, sign = _e4m3_code(x, 7)
    return tl.where(x != x, 0x7F, code | sign).to(tl.uint8)


@triton.jit
def _narrow_e4m3fnuz(x: tl.tensor) -> tl.tensor:
    """It has no negative zero: that byte is its NaN."""
    code, sign = _e4m3_code(x, 8)
    return tl.where(x != x, 0x80, tl.where(code == 0, 0, code | sign)).to(tl.uint8)


@triton.jit
def _e4m3_value(bits: tl.tensor, BIAS: tl.constexpr) -> tl.tensor:
    """Moved into an fp16, the bits are off by the difference of the exponents' biases."""
    half = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True)
    return half.to(tl.float32) * (1 << (15 - BIAS))


@triton.jit
def _e4m3_code(x: tl.tensor, BIAS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The byte of |x|, and the sign bit."""
    size = magnitude(x)
    # Adding 2**20 times the binade of |x| (the lowest, for a subnormal) leaves |x| in the sum's last bits, rounded by
    # the adder to a whole number of FP8 steps.
    binade = tl.maximum(size >> 23, 128 - BIAS)
    offset = (binade + 20) << 23
    steps = _bits(size.to(tl.float32, bitcast=True) + offset.to(tl.float32, bitcast=True)) - offset
    return ((binade - (128 - BIAS)) << 3) + steps, (_bits(x) >> 24) & 0x80


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return tl.cast(x, tl.float32).to(tl.int32, bitcast=True)
