"""Bounds a function over the blocks of a grid, without looking at every point.

The grid's last four axes are `[row blocks, rows, column blocks, columns]`. A step that depends on the row alone or on
the column alone is worked out exactly, so `documents[p]` and `p % width` lose nothing. From where the two meet, steps
take intervals, which have one row and one column.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxattn.lowering.functions.elementwise import BASIC
from jaxattn.lowering.functions.plain import step_result
from jaxattn.lowering.functions.records import Function, Step

_BOUNDED = ("bool", "int32", "int64")
"""Of other types, only single values are followed."""


class Interval(NamedTuple):
    low: jax.Array
    high: jax.Array


type Value = jax.Array | Interval


def bounds(function: Function, inputs: Sequence[Value], arrays: Sequence[jax.Array]) -> Interval:
    """Of the one output. The inputs have one rank, and the arrays are as in `plain.evaluate`."""
    exact: list[Any] = [x.low if isinstance(x, Interval) else x for x in inputs]
    results: list[Value] = []
    for step in function.steps:
        operands = [results[number] for number in step.operands]
        if step.op == "input":
            results.append(inputs[int(str(step.detail))])
        elif _along_one_axis(operands):
            results.append(step_result(step, list(map(jnp.asarray, operands)), exact, arrays))
        else:
            spans = list(map(hull, operands))
            single = functools.reduce(jnp.logical_and, map(_is_single, spans))
            value = step_result(step, [x.low for x in spans], exact, arrays)
            results.append(_choose(single, Interval(value, value), _bound(step, *spans)))
    return hull(results[function.outputs[0]])


def hull(x: Value) -> Interval:
    if isinstance(x, Interval):
        return x
    axes = (-3, -1) if x.ndim else ()
    return Interval(x.min(axes, keepdims=True), x.max(axes, keepdims=True))


def _along_one_axis(operands: Sequence[Value]) -> bool:
    shapes = [x.shape for x in operands if not isinstance(x, Interval)]
    shape = jnp.broadcast_shapes((1,) * 4, *shapes)
    return len(shapes) == len(operands) and (shape[-4:-2] == (1, 1) or shape[-2:] == (1, 1))


def _is_single(x: Interval) -> jax.Array:
    """The two zeros are equal and yet differ, so floats never count."""
    return (x.low == x.high) & (not jnp.issubdtype(x.low.dtype, jnp.floating))


def _choose(condition: jax.Array, one: Interval, other: Interval) -> Interval:
    return Interval(jnp.where(condition, one.low, other.low), jnp.where(condition, one.high, other.high))


def _anything(dtype: str) -> Interval:
    if dtype == "bool" or "float" in dtype:
        return Interval(jnp.asarray(0, dtype), jnp.asarray(1, dtype))  # No rule reads the ends of floats.
    return Interval(jnp.asarray(jnp.iinfo(dtype).min, dtype), jnp.asarray(jnp.iinfo(dtype).max, dtype))


def _corners(op: str, *operands: Interval) -> Interval:
    """For an operation that is monotonic in each operand."""
    values = [BASIC[op](*jnp.broadcast_arrays(*corner)) for corner in itertools.product(*operands)]
    return Interval(functools.reduce(jnp.minimum, values), functools.reduce(jnp.maximum, values))


def _bound(step: Step, *operands: Interval) -> Interval:
    op, anything, x, y = step.op, _anything(step.dtype), operands[0], operands[-1]
    if any(dtype not in _BOUNDED for dtype in (step.dtype, *(each.low.dtype.name for each in operands))):
        return anything
    if op in ("add", "sub", "mul", "neg", "abs"):
        rough = _corners(op, *jax.tree.map(lambda end: end.astype(jnp.float32), operands))
        fits = jnp.maximum(-rough.low, rough.high) < 0.99 * jnp.iinfo(step.dtype).max
        ends = _corners(op, *operands)
        if op == "abs":
            ends = ends._replace(low=jnp.where((x.low < 0) & (x.high > 0), 0, ends.low))
        return _choose(fits, ends, anything)
    if op in ("min", "max", "lt", "le", "gt", "ge") or (op in ("and", "or", "xor", "not") and step.dtype == "bool"):
        return _corners(op, *operands)
    match op:
        case "div":
            return _choose(y.low > 0, _corners(op, x, y), anything)
        case "rem":
            largest, unbroken = y.high - 1, _is_single(_corners("div", x, y)) & _is_single(y)
            wide = Interval(jnp.where(x.low < 0, -largest, 0), jnp.where(x.high > 0, largest, 0))
            return _choose(y.low > 0, _choose(unbroken, _corners(op, x, y), wide), anything)
        case "eq" | "ne":
            apart = jnp.asarray(op == "ne")
            return _choose((x.high < y.low) | (y.high < x.low), Interval(apart, apart), anything)
        case "select":
            one, other = operands[1:]
            either = Interval(jnp.minimum(one.low, other.low), jnp.maximum(one.high, other.high))
            return _choose(x.low, one, _choose(x.high, either, other))
        case "convert" if jnp.dtype(step.dtype).itemsize > x.low.dtype.itemsize:
            return Interval(x.low.astype(step.dtype), x.high.astype(step.dtype))
    return anything
