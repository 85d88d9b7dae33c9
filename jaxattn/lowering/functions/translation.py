"""From a scalar jaxpr to a `Function`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from jaxattn.lowering.functions import elementwise, indexing
from jaxattn.lowering.functions.indexing import Index, Value
from jaxattn.lowering.functions.records import DTYPES, Function, Steps, Untranslatable

_CALLS = {"checkpoint", "closed_call", "custom_jvp_call", "custom_vjp_call", "jit", "remat2"}
_CASTS = {"convert_element_type": "convert", "bitcast_convert_type": "bitcast"}


def translate(jaxpr: Jaxpr, arrays: int) -> tuple[Function, list[Any]]:
    """The jaxpr takes so many `arrays` and then scalars, and gives scalars.

    Returns the function, and the further arrays that it reads: those that jitted functions inside it close over.
    """
    types: list[Any] = [variable.aval for variable in jaxpr.invars]
    walk = _Walk(types[:arrays])
    inputs = [_scalar(walk.steps.add("input", x.dtype, detail=number)) for number, x in enumerate(types[arrays:])]
    outputs = [value.at(()) for value in walk.call(jaxpr, [*map(walk.array, range(arrays)), *inputs])]
    shapes = tuple(x.shape for x in walk.arrays)
    function = Function(len(inputs), shapes, tuple(walk.steps.listed), ()).giving(outputs)
    if unknown := {step.dtype for step in function.steps} - set(DTYPES):
        raise Untranslatable(f"the dtype {min(unknown)}")
    return function, walk.arrays[arrays:]


def _scalar(number: int) -> Value:
    return Value((), lambda _: number)


def _value(shape: tuple[int, ...], at: Callable[[Index], int]) -> Value:
    """A scalar is worked out now, so that a long function does not recurse."""
    return Value(shape, functools.cache(at)) if shape else _scalar(at(()))


class _Walk:
    def __init__(self, arrays: Sequence[Any]) -> None:
        self.steps, self.arrays = Steps(), list(arrays)

    def array(self, number: int) -> Value:
        like = self.arrays[number]
        return Value(like.shape, lambda index: self.steps.add("load", like.dtype, *index, detail=number))

    def call(self, jaxpr: Any, operands: Sequence[Value]) -> list[Value]:
        jaxpr, consts = (jaxpr.jaxpr, jaxpr.consts) if isinstance(jaxpr, ClosedJaxpr) else (jaxpr, ())
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(self._closed_over, consts), *operands], strict=True))

        def read(atom: Any) -> Value:
            if not isinstance(atom, Literal):
                return values[atom]
            like: Any = atom.aval
            return self._closed_over(atom.val) if like.shape else _scalar(self.steps.constant(atom.val, like.dtype))

        for equation in jaxpr.eqns:
            values.update(zip(equation.outvars, self._results(equation, list(map(read, equation.invars))), strict=True))
        return list(map(read, jaxpr.outvars))

    def _closed_over(self, array: Any) -> Value:
        if all(array is not known for known in self.arrays):
            self.arrays.append(array)
        return self.array(next(number for number, known in enumerate(self.arrays) if known is array))

    def _results(self, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        if name in elementwise.UNCHANGED:
            return operands
        if name in _CALLS:
            return self.call(params["jaxpr" if "jaxpr" in params else "call_jaxpr"], operands)
        if name == "cond":  # Every branch is evaluated, as under `vmap`.
            branches = zip(*(self.call(branch, operands[1:]) for branch in params["branches"]), strict=True)
            return [
                self._elementwise("select_n", {}, [operands[0], *cases], result.aval)
                for cases, result in zip(branches, equation.outvars, strict=True)
            ]
        if name not in {*indexing.RULES, *elementwise.BASIC, *elementwise.COMPOUND, *_CASTS}:
            raise Untranslatable(name)
        like: Any = equation.outvars[0].aval
        if rule := indexing.RULES.get(name):
            return [_value(like.shape, lambda index: rule(self.steps, index, *operands, **params))]
        return [self._elementwise(name, params, operands, like)]

    def _elementwise(self, name: str, params: Any, operands: list[Value], like: Any) -> Value:
        if name == "bitcast_convert_type" and (like.shape != operands[0].shape or like.dtype.itemsize == 8):
            raise Untranslatable(f"{name} between widths or of 64 bits")
        return _value(
            like.shape,
            lambda index: self._step(name, params, [x.broadcast_at(self.steps, index) for x in operands], like.dtype),
        )

    def _step(self, name: str, params: Any, operands: list[int], dtype: Any) -> int:
        steps = self.steps
        if name == "select_n" and len(operands) == 3 and steps.dtype(operands[0]) == "bool":
            return steps.add("select", dtype, operands[0], operands[2], operands[1])
        ties_to_even = params.get("rounding_method") == jax.lax.RoundingMethod.TO_NEAREST_EVEN
        if name in elementwise.COMPOUND and not ties_to_even:
            likes = [jax.ShapeDtypeStruct((), steps.dtype(number)) for number in operands]
            parts = jax.make_jaxpr(functools.partial(elementwise.COMPOUND[name], **params))(*likes)
            return self.call(parts, list(map(_scalar, operands)))[0].at(())
        if name in ("mul", "pow"):  # A product may be wider than its factors, and an exponent may be an integer.
            operands = [steps.add("convert", dtype, number) for number in operands]
        return steps.add(_CASTS.get(name, name), dtype, *operands)
