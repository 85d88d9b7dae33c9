"""Where a quantised operand's scales lie."""

from typing import NamedTuple

import triton
import triton.language as tl

from jaxattn.kernels.batch import Batched, example_start


class Scales(NamedTuple):
    """Line `i`'s scale at depth `k` is at `(i >> shift) * stride + (k >> depth_shift) * depth_stride`."""

    array: Batched
    shift: int
    stride: int
    depth_stride: int
    depth_shift: int
    zero_points: Batched | None
    """They lie as the scales do."""


@triton.jit
def scale_offsets(scales: Scales, index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """At depth 0. An index past `size` reads the last scale, so that no load needs a mask."""
    return (tl.minimum(index, size - 1) >> scales.shift).to(tl.int64) * scales.stride


@triton.jit
def scale_pointers(scales: Scales, example: tl.tensor, index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return example_start(scales.array, example) + scale_offsets(scales, index, size)
