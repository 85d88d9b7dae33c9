"""JAX's primitives that pick or move elements. An array is never built: each element is worked out when it is read.

So `table[i][j]` is one load, though its jaxpr slices a whole row first.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import lax

from jaxattn.lowering.functions.records import Steps, Untranslatable

type Index = tuple[int, ...]
"""An int32 step for each axis, always within bounds."""


@dataclass(frozen=True)
class Value:
    shape: tuple[int, ...]
    at: Callable[[Index], int]
    """Gives the step that is one element."""

    def broadcast_at(self, steps: Steps, index: Index) -> int:
        """An elementwise primitive stretches scalars and axes of size 1."""
        return self.at(tuple(steps.constant(0) if n == 1 else i for n, i in zip(self.shape, index, strict=False)))


def _plus(steps: Steps, index: int, offset: int, factor: int = 1) -> int:
    return steps.add("add", "int32", steps.add("mul", "int32", index, steps.constant(factor)), steps.constant(offset))


def _clamped(steps: Steps, start: int, last: int) -> tuple[int, int]:
    """An integer step of any type, brought into `0 … last`, and whether it was there."""
    dtype = steps.dtype(start)
    low, high = steps.constant(0, dtype), steps.constant(min(last, np.iinfo(dtype).max), dtype)
    clamped = steps.add("min", dtype, steps.add("max", dtype, start, low), high)
    return steps.add("convert", "int32", clamped), steps.add("eq", "bool", clamped, start)


def _broadcast_in_dim(steps: Steps, index: Index, x: Value, *, broadcast_dimensions: Sequence[int], **_: Any) -> int:
    return x.broadcast_at(steps, tuple(index[axis] for axis in broadcast_dimensions))


def _squeeze(steps: Steps, index: Index, x: Value, *, dimensions: Sequence[int]) -> int:
    kept = iter(index)
    return x.at(tuple(steps.constant(0) if axis in dimensions else next(kept) for axis in range(len(x.shape))))


def _transpose(steps: Steps, index: Index, x: Value, *, permutation: Sequence[int]) -> int:
    return x.at(tuple(index[axis] for axis in np.argsort(permutation)))


def _reshape(steps: Steps, index: Index, x: Value, *, new_sizes: Sequence[int], dimensions: Any, **_: Any) -> int:
    if dimensions is not None or math.prod(new_sizes) >= 2**31:
        raise Untranslatable("reshape, with dimensions or of 2^31 elements")
    flat, own = steps.constant(0), []
    for i, size in zip(index, new_sizes, strict=True):
        flat = steps.add("add", "int32", _plus(steps, flat, 0, size), i)
    for size in map(steps.constant, reversed(x.shape)):
        own.append(steps.add("rem", "int32", flat, size))
        flat = steps.add("div", "int32", flat, size)
    return x.at(tuple(reversed(own)))


def _slice(steps: Steps, index: Index, x: Value, *, start_indices: Sequence[int], strides: Any, **_: Any) -> int:
    axes = zip(index, start_indices, strides or [1] * len(index), strict=True)
    return x.at(tuple(_plus(steps, i, start, stride) for i, start, stride in axes))


def _rev(steps: Steps, index: Index, x: Value, *, dimensions: Sequence[int]) -> int:
    flipped = {axis: _plus(steps, index[axis], x.shape[axis] - 1, -1) for axis in dimensions}
    return x.at(tuple(flipped.get(axis, i) for axis, i in enumerate(index)))


def _dynamic_slice(steps: Steps, index: Index, x: Value, *starts: Value, slice_sizes: Sequence[int]) -> int:
    axes = zip(starts, x.shape, slice_sizes, strict=True)
    firsts = [_clamped(steps, start.at(()), whole - part)[0] for start, whole, part in axes]
    return x.at(tuple(steps.add("add", "int32", first, i) for first, i in zip(firsts, index, strict=True)))


def _gather(
    steps: Steps,
    index: Index,
    x: Value,
    starts: Value,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    mode: lax.GatherScatterMode,
    fill_value: Any,
    **_: Any,
) -> int:
    axes = dimension_numbers
    which = tuple(i for axis, i in enumerate(index) if axis not in axes.offset_dims)
    offsets, dropped = (
        (index[axis] for axis in axes.offset_dims),
        axes.collapsed_slice_dims + axes.operand_batching_dims,
    )
    own = [steps.constant(0) if axis in dropped else next(offsets) for axis in range(len(x.shape))]
    for axis, source in zip(axes.operand_batching_dims, axes.start_indices_batching_dims, strict=True):
        own[axis] = which[source]
    checks = []
    for place, axis in enumerate(axes.start_index_map):
        first, inside = _clamped(steps, starts.at((*which, steps.constant(place))), x.shape[axis] - slice_sizes[axis])
        own[axis] = steps.add("add", "int32", first, own[axis])
        checks.append(inside)
    element = x.at(tuple(own))
    dtype = steps.dtype(element)
    for inside in checks if mode == lax.GatherScatterMode.FILL_OR_DROP else ():
        element = steps.add("select", dtype, inside, element, steps.constant(fill_value, dtype))
    return element


def _concatenate(steps: Steps, index: Index, *pieces: Value, dimension: int) -> int:
    element, first = None, 0
    for piece in (piece for piece in pieces if piece.shape[dimension]):
        own, _ = _clamped(steps, _plus(steps, index[dimension], -first), piece.shape[dimension] - 1)
        here = piece.at((*index[:dimension], own, *index[dimension + 1 :]))
        earlier = steps.add("lt", "bool", index[dimension], steps.constant(first))
        element = here if element is None else steps.add("select", steps.dtype(here), earlier, element, here)
        first += piece.shape[dimension]
    assert element is not None  # Nothing reads an element of an empty array.
    return element


def _stack(steps: Steps, index: Index, *pieces: Value, axis: int) -> int:
    def widened(x: Value) -> Value:
        return Value((*x.shape[:axis], 1, *x.shape[axis:]), lambda i: x.at(i[:axis] + i[axis + 1 :]))

    return _concatenate(steps, index, *map(widened, pieces), dimension=axis)


def _iota(steps: Steps, index: Index, *, dtype: Any, dimension: int, **_: Any) -> int:
    return steps.add("convert", dtype, index[dimension])


RULES: dict[str, Callable[..., int]] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": _concatenate,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "iota": _iota,
    "reshape": _reshape,
    "rev": _rev,
    "slice": _slice,
    "squeeze": _squeeze,
    "stack": _stack,
    "transpose": _transpose,
}
"""They take an index into a primitive's result, its operands and its parameters, and give that element."""
