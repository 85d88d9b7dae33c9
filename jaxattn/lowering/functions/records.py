"""A scalar function as data, and how its steps are collected."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"),
    *("float16", "bfloat16", "float32", "float64"),
)


class Untranslatable(TypeError):
    """The function does something that no kernel can."""


@dataclass(frozen=True)
class Step:
    op: str
    """`"input"`, `"constant"`, `"load"`, `"convert"`, `"bitcast"`, `"select"`, or one of `elementwise.BASIC`."""
    dtype: str
    operands: tuple[int, ...] = ()
    """Earlier steps. Those of a load are an index for each axis, always within bounds."""
    detail: int | str | None = None
    """The number of an input or an array, or a constant's value. That is text, since NaN equals nothing and -0 is 0."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class Function:
    """Equal functions share a kernel. The arrays that one indexes are no part of it: they are operands."""

    inputs: int
    shapes: tuple[tuple[int, ...], ...]
    """Of the arrays."""
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]

    def __repr__(self) -> str:
        """Triton's cache key and a call's fingerprint are made of this, so it covers every field."""
        return f"Function({self._digest})"

    @cached_property
    def _digest(self) -> str:
        return hashlib.sha256(repr((self.inputs, self.shapes, self.steps, self.outputs)).encode()).hexdigest()[:32]

    @classmethod
    def identity(cls, inputs: int) -> "Function":
        return cls(inputs, (), tuple(Step("input", "float32", detail=i) for i in range(inputs)), tuple(range(inputs)))

    @property
    def dtypes(self) -> tuple[str, ...]:
        """Of the outputs."""
        return tuple(self.steps[number].dtype for number in self.outputs)

    def reads(self, number: int) -> bool:
        """Whether an output may depend on that input."""
        return any(step.op == "input" and step.detail == number for step in self.steps)

    def giving(self, outputs: Sequence[int]) -> "Function":
        """With only the steps that lead to `outputs`."""
        needed = set(outputs)
        for number in reversed(range(len(self.steps))):
            if number in needed:
                needed.update(self.steps[number].operands)
        new = {old: number for number, old in enumerate(sorted(needed))}
        steps = (
            replace(self.steps[old], operands=tuple(map(new.__getitem__, self.steps[old].operands))) for old in new
        )
        return replace(self, steps=tuple(steps), outputs=tuple(map(new.__getitem__, outputs)))


_FOLDED = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum, "lt": np.less}
"""What static indices go through."""


class Steps:
    """A growing list of steps, which are known by their numbers. One that is there already is not added again."""

    def __init__(self) -> None:
        self.listed: list[Step] = []
        self._numbers: dict[Step, int] = {}

    def add(self, op: str, dtype: Any, *operands: int, detail: int | str | None = None) -> int:
        step = Step(op, np.dtype(dtype).name, operands, detail)
        if (simpler := self._simplified(step)) is not None:
            return simpler
        if step not in self._numbers:
            self._numbers[step] = len(self.listed)
            self.listed.append(step)
        return self._numbers[step]

    def constant(self, value: Any, dtype: Any = np.int32) -> int:
        number = np.asarray(value, dtype).item()
        return self.add("constant", dtype, detail=repr(int(number) if isinstance(number, bool) else number))

    def inputs(self, count: int) -> list[int]:
        return [self.add("input", "float32", detail=number) for number in range(count)]

    def call(self, function: Function, inputs: Sequence[int]) -> list[int]:
        """The outputs of a function that indexes the same arrays as these steps do."""
        numbers: list[int] = []
        for step in function.steps:
            if step.op == "input":
                numbers.append(inputs[int(str(step.detail))])
            else:
                numbers.append(self.add(step.op, step.dtype, *(numbers[i] for i in step.operands), detail=step.detail))
        return [numbers[number] for number in function.outputs]

    def dtype(self, number: int) -> str:
        return self.listed[number].dtype

    def _value(self, number: int) -> float | None:
        step = self.listed[number]
        return float(str(step.detail)) if step.op == "constant" else None

    def _partner(self, step: Step, op: str, value: float) -> int | None:
        """If `step` is `op` of the constant `value` and something else, that other operand."""
        pairs = (step.operands, step.operands[::-1]) if step.op == op else ()
        return next((other for one, other in pairs if self._value(one) == value), None)

    def _simplified(self, step: Step) -> int | None:
        values = [self._value(number) for number in step.operands]
        if step.op == "convert" and self.dtype(step.operands[0]) == step.dtype:
            return step.operands[0]
        if step.op == "select" and values[0] is not None:
            return step.operands[1 if values[0] else 2]
        if step.op in _FOLDED and None not in values and self.dtype(step.operands[0]) == "int32":
            return self.constant(_FOLDED[step.op](*np.array(values, np.int32)), step.dtype)
        if step.dtype == "int32" and (other := self._partner(step, "add", 0)) is not None:
            return other
        # The tanh form of GELU has (1 + tanh u) / 2. As sigmoid 2u it is cheaper, and nothing cancels.
        if step.dtype == "float32" and (halved := self._partner(step, "mul", 0.5)) is not None:
            tanh = self._partner(self.listed[halved], "add", 1)
            if tanh is not None and self.listed[tanh].op == "tanh":
                return self.add("logistic", step.dtype, self.add("add", step.dtype, *self.listed[tanh].operands * 2))
        return self._partner(step, "mul", 1)


def continuous(function: Function) -> Function:
    """The function itself if it cannot jump, and otherwise a smooth one with the same inputs, arrays and outputs."""
    if all("float" in step.dtype and step.op not in ("floor", "ceil", "round", "rem") for step in function.steps):
        return function
    steps = Steps()
    first, last = (steps.add("input", "float32", detail=number) for number in (0, function.inputs - 1))
    smooth = steps.add("mul", "float32", steps.add("logistic", "float32", first), last)
    outputs = [smooth, *(steps.add("convert", dtype, smooth) for dtype in function.dtypes[1:])]
    return replace(function, steps=tuple(steps.listed), outputs=tuple(outputs))
