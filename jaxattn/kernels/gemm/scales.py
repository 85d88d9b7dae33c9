"""Where a quantised operand's scales lie."""

from typing import NamedTuple

import triton
import triton.language as tl

from jaxattn.kernels.batch import Batched, example_start


class Scales(NamedTuple):
    """The scale of row (or column) `i` at depth `k` is at `(i >> shift) * stride + k // 128 * depth_stride`."""

    array: Batched
    shift: int
    stride: int
    depth_stride: int


@triton.jit
def scale_pointers(scales: Scales, example: tl.tensor, index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """At depth 0. An index past `size` reads the last scale, so that no load needs a mask."""
    first = example_start(scales.array, example)
    return first + (tl.minimum(index, size - 1) >> scales.shift).to(tl.int64) * scales.stride
