"""RMS norm over the last axis of an fp32 tile, and its gradient. Padding must hold zeros, and `size` leaves it out."""

import triton
import triton.language as tl


@triton.jit
def sum_of_squares(x: tl.tensor) -> tl.tensor:
    """A kernel that sees a row in several tiles adds these up."""
    return tl.sum(x * x, -1, keep_dims=True)


@triton.jit
def inverse_rms(squares: tl.tensor, eps: tl.tensor, size: tl.tensor) -> tl.tensor:
    """What normalises a row with this `sum_of_squares`."""
    return tl.rsqrt(squares * (1.0 / size) + eps)


@triton.jit
def input_gradient(grad: tl.tensor, normed: tl.tensor, inverse: tl.tensor, size: tl.tensor) -> tl.tensor:
    """The gradient of whole rows `x`, from that of `normed = x * inverse`."""
    return (grad - normed * (tl.sum(grad * normed, -1, keep_dims=True) * (1.0 / size))) * inverse
