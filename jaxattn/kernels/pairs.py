"""Widens weights two at a time, on NVIDIA chips from sm90 on.

A *pair* is a uint32 that holds two 16-bit floats, as the matrix units take them. Written on 16-bit tensors, the same
steps compile to several times as many instructions.
"""

import triton
import triton.language as tl

_BOTH = tl.constexpr(0x10001)
"""Times 16 bits, this repeats them in both halves."""


@triton.jit
def pack(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Of two uint16."""
    return tl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", [low, high], tl.uint32, True, 1)


@triton.jit
def unpack(pair: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`[rows, columns]` pairs, as `[rows, 2 * columns]` numbers."""
    low, high = tl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [pair], (tl.uint16, tl.uint16), True, 1)
    return tl.join(low, high).reshape([pair.shape[0], 2 * pair.shape[1]]).to(dtype, bitcast=True)


@triton.jit
def twice(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    bits = x.to(dtype).to(tl.uint16, bitcast=True)
    return pack(bits, bits)


@triton.constexpr_function
def _instruction(name: str, dtype: tl.dtype) -> str:
    return f"{name}.rn.{'bf16' if dtype.is_bf16() else 'f16'}x2 $0, $1, $2{', $3' * (name == 'fma')};"


@triton.jit
def subtract(a: tl.tensor, b: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise(_instruction("sub", dtype), "=r,r,r", [a, b], tl.uint32, True, 1)


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise(_instruction("mul", dtype), "=r,r,r", [a, b], tl.uint32, True, 1)


@triton.jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise(_instruction("fma", dtype), "=r,r,r,r", [a, b, c], tl.uint32, True, 1)


@triton.jit
def _constant(bits: tl.constexpr) -> tl.tensor:
    return tl.cast(bits * _BOTH, tl.uint32)


@triton.jit
def _masked(word: tl.tensor, MASK: tl.constexpr, FLIPS: tl.constexpr) -> tl.tensor:
    """`word & MASK ^ FLIPS` in each half. ptxas would make two instructions of two constants."""
    operands = [word, _constant(MASK), _constant(FLIPS)]
    return tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0x6a;", "=r,r,r,r", operands, tl.uint32, True, 1)


@triton.jit
def _bytes(word: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    """Each hexadecimal digit of `ORDER` names the byte of `word` that takes its place."""
    operands = [word, tl.cast(ORDER, tl.uint32)]
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, 0, $2;", "=r,r,r", operands, tl.uint32, True, 1)


@triton.constexpr_function
def offset(FORMAT: tl.constexpr, dtype: tl.dtype) -> int:
    """What `widen` leaves added to each value, so that one subtraction can take off both that and a zero point."""
    if not FORMAT.integer:
        return 0
    if dtype.is_bf16() and FORMAT.bits == 8:
        return FORMAT.sign_bit - 128
    return (128 if dtype.is_bf16() else 1024) + FORMAT.sign_bit


@triton.jit
def widen(
    word: tl.tensor, LOW: tl.constexpr, HIGH: tl.constexpr, FORMAT: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """The exact values, plus their `offset`, of the codes that begin at the bits `LOW` and `HIGH` of a uint32.

    Those are 16 apart, or else the word holds nothing but its two codes.
    """
    if FORMAT.name == "float8_e4m3fn":
        return _widen_e4m3(word if HIGH == 8 else _bytes(word, LOW // 8 + 16 * (HIGH // 8)), dtype)
    else:
        if HIGH == 4:
            word *= 0x1001
        elif HIGH == 8:
            word = _bytes(word, 0x100)
        if FORMAT.integer:
            return _widen_integers(word >> LOW, FORMAT, dtype)
        else:
            return _widen_e2m1(word >> LOW // 8 * 8, LOW % 8, dtype)


@triton.jit
def _widen_integers(word: tl.tensor, FORMAT: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """A code becomes the last bits of a power of two whose last bit is worth 1: 128 in bf16, and 1024 in fp16."""
    POWER: tl.constexpr = 0x4300 if dtype.is_bf16() else 0x6400
    SIGN: tl.constexpr = FORMAT.sign_bit
    if dtype.is_bf16() and FORMAT.bits == 8:  # Seven bits fit. The eighth makes 256 of the 128 that is taken off.
        return subtract(_masked(word, 0x7F, POWER), _masked(word, 0x80, POWER + 0x80 - SIGN), dtype)
    else:
        return _masked(word, (1 << FORMAT.bits) - 1, POWER + SIGN)


@triton.jit
def _widen_e2m1(word: tl.tensor, AT: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """One multiplication copies the code to where the sign belongs, and to where the other bits do.

    The number is then off by the difference of the exponents' biases.
    """
    codes = word & _constant(0xF << AT)
    if dtype.is_bf16():
        return multiply(codes * (0x1040 >> AT) & _constant(0x81C0), _constant(0x7E80), dtype)
    else:  # Here the two copies would overlap.
        bits = (codes << 12 - AT) & _constant(0x8000) | (codes << 9 - AT) & _constant(0x0E00)
        return multiply(bits, _constant(0x7400), dtype)


@triton.jit
def _widen_e4m3(word: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Of the two low bytes."""
    pair = tl.inline_asm_elementwise("cvt.rn.f16x2.e4m3x2 $0, $1;", "=r,h", [word.to(tl.uint16)], tl.uint32, True, 1)
    if dtype.is_bf16():
        pair = tl.inline_asm_elementwise(
            """{
                .reg .b16 low, high;
                .reg .f32 x, y;
                mov.b32 {low, high}, $1;
                cvt.f32.f16 x, low;
                cvt.f32.f16 y, high;
                cvt.rn.bf16x2.f32 $0, y, x;
            }""",
            "=r,r",
            [pair],
            tl.uint32,
            True,
            1,
        )
    return pair
