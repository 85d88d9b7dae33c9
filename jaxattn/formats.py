"""One record for each number format. Every layer reads these, so they know neither JAX nor Triton.

A new format takes a record here, and a function in `kernels/casts.py` that widens it.
"""

from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

SCALE_BLOCK = 128
"""The elements along K that share a scale in a block-scaled product."""
WEIGHT_GROUPS = (32, 64, SCALE_BLOCK)
"""Those that may share one in a product's weights."""
SMALLEST_AMAX = 1e-12
"""A block's largest magnitude counts as at least this, so that no scale is zero."""


class Format(NamedTuple):
    """A kernel takes one as a constexpr, alone or inside another record."""

    name: str
    """Of its dtype."""
    bits: int
    """Values of fewer than 8 are packed, with the first in a byte's low bits."""
    largest: float
    native: tuple[str, ...]
    """Patterns for the names of the architectures that convert it in hardware."""
    integer: bool
    sign_bit: int
    """What it is worth in a code, or 0 if there is none. A kernel sees fields, and no properties."""

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.name)

    def nbytes(self, count: int) -> int:
        return -(-count * self.bits // 8)

    def native_on(self, arch_name: str) -> bool:
        return any(fnmatchcase(arch_name, pattern) for pattern in self.native)


FORMATS: dict[str, Format] = {}


def _define(name: str, *native: str) -> Format:
    limits = ml_dtypes.iinfo(name) if "int" in name else ml_dtypes.finfo(name)
    sign_bit = 1 << limits.bits - 1 if float(limits.min) < 0 else 0
    FORMATS[name] = Format(name, limits.bits, float(limits.max), native, "int" in name, sign_bit)
    return FORMATS[name]


FP32 = _define("float32", "*")
FP16 = _define("float16", "*")
BF16 = _define("bfloat16", "*")
E4M3 = _define("float8_e4m3fn", "sm89", "sm9?", "sm???", "gfx950", "gfx1201", "gfx1250")
E4M3_FNUZ = _define("float8_e4m3fnuz", "gfx942")
E8M0 = _define("float8_e8m0fnu")
E2M1 = _define("float4_e2m1fn")
INT8, UINT8, INT4, UINT4 = map(_define, ("int8", "uint8", "int4", "uint4"))

FP8 = (E4M3, E4M3_FNUZ)
SCALES = (FP32, E8M0)
"""Of FP8 activations and caches."""
MXFP4 = (E2M1, E8M0, 32)
"""Its values, its scales, and the elements that share one."""
UNSIGNED = (UINT8, UINT4)
"""These may have zero points."""
WEIGHTS = (*FP8, INT8, INT4, E2M1, *UNSIGNED)
WEIGHT_SCALES = (*SCALES, BF16, FP16)


def of(dtype: Any) -> Format:
    """The record for a dtype or its name."""
    return FORMATS[np.dtype(dtype).name]


def seen_as_bytes(dtype: Any, arch_name: str) -> bool:
    """Whether a kernel takes an array as uint8. Triton refuses, or slowly emulates, a format that the chip lacks."""
    record = FORMATS.get(np.dtype(dtype).name)
    return record is not None and not record.native_on(arch_name)
