"""A kernel launch as data. GPU lowering, the interpreter and the tools all read the same record."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.configs.architectures import Architecture

L2_LINE = 128
"""Bytes, on NVIDIA. With our own option `whole_lines`, a kernel's asynchronous copies bring whole lines into L2."""

TRITON_TYPES = {
    jnp.dtype(name): triton_name
    for name, triton_name in {
        "float32": "fp32",
        "float16": "fp16",
        "bfloat16": "bf16",
        "float8_e4m3fn": "fp8e4nv",
        "float8_e4m3fnuz": "fp8e4b8",
        "int64": "i64",
        "int32": "i32",
        "uint32": "u32",
        "uint16": "u16",
        "uint8": "u8",
        "bool": "u8",
    }.items()
}


def scalar_dtype(value: float) -> np.dtype:
    """The type that a run-time number has in a kernel. A bool is an integer."""
    return np.dtype(np.float32 if isinstance(value, float) else np.int32 if -(2**31) <= value < 2**31 else np.int64)


@dataclass(frozen=True)
class Output:
    """An argument that the kernel writes."""

    shape: tuple[int, ...]
    dtype: Any
    zeroed: bool = False


@dataclass(frozen=True)
class Updated:
    """An argument that the kernel changes in place. Its new value is a result."""

    array: jax.Array


@dataclass(frozen=True)
class Descriptor:
    """An array, `Output` or `Updated`, handed to Hopper's copy engine (TMA). Strides count elements."""

    base: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]
    layout: Any


class Stride(int):
    """A run-time integer whose divisibility the compiler may rely on to vectorise. Plain integers promise nothing."""


class NibbleStride(Stride):
    """One that counts 4-bit values, so that it takes 32 to make 16 bytes."""


@dataclass(frozen=True)
class Buffer:
    """An array's place in a `Launch`: its number among the operands, the results, or both."""

    shape: tuple[int, ...]
    dtype: np.dtype
    operand: int | None
    result: int | None
    zeroed: bool = False
    as_bytes: bool = False
    """Whether its format is one that the chip lacks. A bitcast around the launch might make XLA copy the array."""

    @property
    def element(self) -> np.dtype:
        """As the kernel sees it."""
        return np.dtype(np.uint8) if self.as_bytes else self.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Launch:
    kernel: Any
    programs: int
    """The grid has one axis, because a second and third would stop at 65,535."""
    arguments: tuple[Any, ...]
    """One per kernel parameter: a `Buffer`, `Descriptor`, number or None, or nested (named) tuples of those."""
    options: tuple[tuple[str, Any], ...]
    arch: Architecture

    @property
    def name(self) -> str:
        return str(self.kernel.__name__)

    @property
    def buffers(self) -> list[Buffer]:
        leaves = (leaf.base if isinstance(leaf, Descriptor) else leaf for leaf in jax.tree.leaves(self.arguments))
        return [leaf for leaf in leaves if isinstance(leaf, Buffer)]

    @property
    def results(self) -> list[Buffer]:
        return sorted((b for b in self.buffers if b.result is not None), key=lambda b: b.result or 0)


def compiler_options(
    arch: Architecture, warps: int, stages: int, waves_per_eu: int, buffer_loads: bool = True, matrix_side: int = 16
) -> dict[str, int]:
    """For a portable kernel that multiplies matrices. `buffer_loads` is our own option, and is on unless given."""
    options = {"num_warps": warps, "num_stages": stages}
    if arch.platform == "rocm":
        options |= {"waves_per_eu": waves_per_eu, "matrix_instr_nonkdim": matrix_side, "buffer_loads": buffer_loads}
    return options
