"""The former names of `casts`, for the kernels that have yet to take a `Format`."""

import triton
import triton.language as tl

from jaxattn.kernels.casts import _widen_e4m3fn, _widen_e4m3fnuz, magnitude
from jaxattn.kernels.casts import widen_e4m3fn_pairs as decode_pairs

__all__ = ["decode", "decode_pairs", "magnitude"]


@triton.jit
def decode(code: tl.tensor, FNUZ: tl.constexpr) -> tl.tensor:
    """Use `casts.widen(code, FORMAT)`."""
    return _widen_e4m3fnuz(code) if FNUZ else _widen_e4m3fn(code)
