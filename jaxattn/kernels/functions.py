"""A user's scalar function inside a Triton or Gluon kernel, with JAX's meaning of each operation.

The function arrives as a constexpr list of steps (`jaxattn.lowering.functions`), and the compiler unrolls it. Nothing
here makes a tensor of its own: constants are scalars, and so every result takes the layout of the inputs.
"""

import math
from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.constexpr_function
def _dtype(name: str) -> tl.dtype:
    """Under `jax_enable_x64` Python's floats are float64, which would be very slow here."""
    return getattr(tl, {"bool": "int1", "float64": "float32"}.get(name, name))


@triton.constexpr_function
def _constant(step: Any) -> float:
    return float(step.detail) if "float" in step.dtype else int(step.detail)


@triton.constexpr_function
def _integers(dtype: tl.dtype, signed: bool) -> tl.dtype:
    return tl.core.get_int_dtype(dtype.primitive_bitwidth, signed)


@triton.constexpr_function
def _offset_dtype(shape: tuple[int, ...]) -> tl.dtype:
    return tl.int32 if math.prod(shape) < 2**31 else tl.int64


@triton.constexpr_function
def _limit(dtype: tl.dtype, upper: bool) -> int:
    return dtype.get_int_max_value() if upper else dtype.get_int_min_value()


@triton.jit
def _load(pointer: tl.tensor, index: tl.tuple, SHAPE: tl.constexpr) -> tl.tensor:
    offset = tl.cast(0, _offset_dtype(SHAPE))
    for axis in tl.static_range(len(index)):
        offset = offset * SHAPE[axis] + index[axis]
    return tl.load(pointer + offset)


@triton.jit
def _converted(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    y = x.to(DTYPE)
    if x.dtype.is_floating() and DTYPE.is_int() and not DTYPE.is_bool():  # JAX saturates, and takes NaN to 0.
        y = tl.where(x >= float(_limit(DTYPE, True)), tl.cast(_limit(DTYPE, True), DTYPE), y)
        y = tl.where(x <= float(_limit(DTYPE, False)), tl.cast(_limit(DTYPE, False), DTYPE), y)
        y = tl.where(x != x, tl.cast(0, DTYPE), y)
    return y


@triton.jit
def _divided(OP: tl.constexpr, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Of integers. LLVM leaves two cases undefined: in JAX x / 0 has all bits set, and the overflow wraps."""
    undefined = y == 0
    if x.dtype.is_int_signed():
        undefined |= (y == -1) & (x == _limit(x.dtype, False))
    divisor = tl.where(undefined, tl.cast(1, y.dtype), y)
    if OP == "div":
        return tl.where(y == 0, ~tl.cast(0, x.dtype), x // divisor)
    else:
        return tl.where(y == 0, x, x % divisor)


@triton.jit
def _shifted(OP: tl.constexpr, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """By the width or more, LLVM's shift is undefined, and JAX's moves every bit out."""
    BITS: tl.constexpr = x.dtype.primitive_bitwidth
    DTYPE: tl.constexpr = _integers(x.dtype, OP == "shift_right_arithmetic")
    bits, distance = x.to(DTYPE, bitcast=True), y.to(_integers(y.dtype, False), bitcast=True)
    within = tl.where(distance < BITS, distance, BITS - 1).to(DTYPE)
    shifted = bits << within if OP == "shift_left" else bits >> within
    if OP != "shift_right_arithmetic":
        shifted = tl.where(distance < BITS, shifted, 0)
    return shifted.to(x.dtype, bitcast=True)


@triton.constexpr_function
def _is_built_in(op: str) -> bool:
    return op in ("abs", "floor", "ceil", "sqrt", "rsqrt", "exp", "exp2", "log", "log2", "erf", "sin", "cos")


@triton.jit
def _unary(OP: tl.constexpr, x: tl.tensor) -> tl.tensor:
    if OP == "neg":
        return -x
    elif OP == "not":
        return ~x
    elif OP == "logistic":  # The fast division is wrong only where the quotient is under 2^-126.
        return tl.fdiv(1.0, 1 + tl.exp2(x * -1.4426950408889634), approx=True)
    elif OP == "round":
        return libdevice.rint(x)
    elif _is_built_in(OP):
        return getattr(tl, OP)(x)
    else:
        return getattr(libdevice, OP)(x)


@triton.jit
def _binary(OP: tl.constexpr, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    x, y = tl.broadcast(x, y)
    if OP == "add":
        return x + y
    elif OP == "sub":
        return x - y
    elif OP == "mul":
        return x * y
    elif x.dtype.is_int() and (OP == "div" or OP == "rem"):
        return _divided(OP, x, y)
    elif OP == "div":
        return x / y
    elif OP == "rem":  # Triton's own loses bits where x is much larger than y.
        return libdevice.fmod(x, y)
    elif OP == "max":
        return tl.maximum(x, y, tl.PropagateNan.ALL)
    elif OP == "min":
        return tl.minimum(x, y, tl.PropagateNan.ALL)
    elif OP == "eq":
        return x == y
    elif OP == "ne":
        return x != y
    elif OP == "lt":
        return x < y
    elif OP == "le":
        return x <= y
    elif OP == "gt":
        return x > y
    elif OP == "ge":
        return x >= y
    elif OP == "and":
        return x & y
    elif OP == "or":
        return x | y
    elif OP == "xor":
        return x ^ y
    elif x.dtype.is_int():
        return _shifted(OP, x, y)
    else:
        return getattr(libdevice, OP)(x, y)


@triton.jit
def _widened(x: tl.tensor) -> tl.tensor:
    """Like XLA, work on 16-bit floats in fp32."""
    if x.dtype.is_floating():
        x = x.to(tl.float32)
    return x


@triton.jit
def _result(
    STEP: tl.constexpr, SHAPES: tl.constexpr, operands: tl.tuple, inputs: tl.tuple, arrays: tl.tuple
) -> tl.tensor:
    DTYPE: tl.constexpr = _dtype(STEP.dtype)
    if STEP.op == "input":
        result = inputs[STEP.detail]
    elif STEP.op == "constant":
        result = tl.cast(_constant(STEP), DTYPE)
    elif STEP.op == "load":
        result = _load(arrays[STEP.detail], operands, SHAPES[STEP.detail])
    elif STEP.op == "bitcast":
        result = operands[0].to(DTYPE, bitcast=True)
    elif STEP.op == "convert":
        result = _converted(_widened(operands[0]), DTYPE)
    elif STEP.op == "select":
        result = tl.where(operands[0], operands[1], operands[2])
    elif len(operands) == 1:
        result = _unary(STEP.op, _widened(operands[0]))
    else:
        result = _binary(STEP.op, _widened(operands[0]), _widened(operands[1]))
    return tl.cast(result, DTYPE)


@triton.jit
def evaluate_narrow(FUNCTION: tl.constexpr, inputs: tl.tuple, arrays: tl.tuple) -> tuple:
    """As `evaluate`, but an output has only the axes of the inputs that it depends on."""
    results = ()
    for i in tl.static_range(len(FUNCTION.steps)):
        operands = ()
        for j in tl.static_range(len(FUNCTION.steps[i].operands)):
            operands += (results[FUNCTION.steps[i].operands[j]],)
        results += (_result(FUNCTION.steps[i], FUNCTION.shapes, operands, inputs, arrays),)
    outputs = ()
    for i in tl.static_range(len(FUNCTION.outputs)):
        outputs += (results[FUNCTION.outputs[i]],)
    return outputs


@triton.jit
def evaluate(FUNCTION: tl.constexpr, inputs: tl.tuple, arrays: tl.tuple) -> tuple:
    """The outputs for each element of `inputs`: scalars, or tensors of one rank and layout that broadcast together.

    `arrays` has a pointer to each array that the function indexes. No input can make it read outside them.
    """
    narrow, outputs = evaluate_narrow(FUNCTION, inputs, arrays), ()
    for i in tl.static_range(len(narrow)):
        output = narrow[i]
        for j in tl.static_range(len(inputs)):
            output = tl.broadcast(output, inputs[j])[0]
        outputs += (output,)
    return outputs
