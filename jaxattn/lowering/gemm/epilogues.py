"""Functions that are put together from an activation, for a product's epilogue to run.

`with_slopes` is an activation that gives its value and then its derivative in each input, as `Traced` makes one.
"""

from collections.abc import Sequence
from typing import Any

from jaxattn.lowering.functions.records import Function, Steps


def adding_residual(function: Function) -> Function:
    """Takes one more input, and adds it to the first output."""
    steps = Steps()
    *inputs, residual = steps.inputs(function.inputs + 1)
    first, *rest = steps.call(function, inputs)
    total = steps.add("add", "float32", steps.add("convert", "float32", first), residual)
    return _function(steps, function.inputs + 1, function, [total, *rest])


def keeping(with_slopes: Function, dtype: Any, *, inputs: bool) -> Function:
    """Gives the value, and then as `dtype` either the `inputs` or the slopes."""
    steps = Steps()
    given = steps.inputs(with_slopes.inputs)
    value, *slopes = steps.call(with_slopes, given)
    kept = [steps.add("convert", dtype, number) for number in (given if inputs else slopes)]
    return _function(steps, with_slopes.inputs, with_slopes, [value, *kept])


def gradient_from_inputs(with_slopes: Function, dtype: Any) -> Function:
    """From a cotangent and the activation's inputs, gives their gradients and then the value again."""
    steps = Steps()
    cotangent, *inputs = steps.inputs(with_slopes.inputs + 1)
    value, *slopes = steps.call(with_slopes, inputs)
    outputs = [*(steps.add("mul", "float32", slope, cotangent) for slope in slopes), value]
    return _function(steps, len(inputs) + 1, with_slopes, [steps.add("convert", dtype, number) for number in outputs])


def gradient_from_slopes(count: int, dtype: Any) -> Function:
    """From a cotangent and so many slopes. A slope of zero stops even inf and NaN, as in `times_slope`."""
    steps = Steps()
    (cotangent, *slopes), zero = steps.inputs(count + 1), steps.constant(0, "float32")
    outputs = []
    for slope in slopes:
        # LLVM would move a later select past the rounding, which then takes a slow instruction for each number.
        stopped = steps.add("select", "float32", steps.add("eq", "bool", slope, zero), zero, cotangent)
        outputs.append(steps.add("convert", dtype, steps.add("mul", "float32", slope, stopped)))
    return _function(steps, count + 1, Function.identity(count), outputs)


def gradient_and_value(with_slopes: Function) -> Function:
    """From a cotangent, the value and the slopes, gives in fp32 the inputs' gradients and then that value."""
    steps = Steps()
    cotangent, value, *slopes = steps.inputs(with_slopes.inputs + 2)
    gradients = steps.call(gradient_from_slopes(len(slopes), "float32"), [cotangent, *slopes])
    return _function(steps, len(slopes) + 2, with_slopes, [*gradients, value])


def _function(steps: Steps, inputs: int, with_arrays_of: Function, outputs: Sequence[int]) -> Function:
    return Function(inputs, with_arrays_of.shapes, tuple(steps.listed), ()).giving(outputs)
