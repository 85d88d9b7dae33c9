"""How a kernel finds what belongs to one example of its batch."""

from typing import NamedTuple

import triton
import triton.language as tl


class Batched(NamedTuple):
    """An array that examples may share."""

    data: tl.tensor
    size: int
    """Of one example, or 0 if all share one. It counts elements, unless the kernel calls `example_offset` itself."""
    places: tl.tensor
    """Each example's place in `data`, or None if that is its own number."""


@triton.jit
def of_example(value: tl.tensor, example: tl.tensor, default: tl.tensor) -> tl.tensor:
    """`value` is an array with a number for each example, one number for all, or None for `default`."""
    if value is None:
        result = default
    elif value.dtype.is_ptr():
        result = tl.load(value + example)
    else:
        result = value
    return result


@triton.jit
def example_offset(x: Batched, example: tl.tensor) -> tl.tensor:
    return of_example(x.places, example, example).to(tl.int64) * x.size


@triton.jit
def example_start(x: Batched, example: tl.tensor) -> tl.tensor:
    return x.data + example_offset(x, example)
