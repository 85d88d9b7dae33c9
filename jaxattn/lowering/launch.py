"""A kernel launch as data, and the primitive that carries one to a GPU or to the interpreter."""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, jaxprs_in_params
from jax.interpreters import mlir

from jaxattn.configs.architectures import Architecture
from jaxattn.lowering.host import HOST

MAX_PROGRAMS = 2**31 - 1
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
class Bytes:
    """An array or `Updated` of a one-byte type, which the kernel sees as uint8. XLA might copy it to do that."""

    base: Any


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


@dataclass(frozen=True)
class Buffer:
    """An array's place in a `Launch`: its number among the operands, the results, or both."""

    shape: tuple[int, ...]
    dtype: np.dtype
    operand: int | None
    result: int | None
    zeroed: bool = False
    as_bytes: bool = False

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
    arch: Architecture, warps: int, stages: int, waves_per_eu: int, buffer_loads: bool = True
) -> dict[str, int]:
    """For a portable kernel that multiplies matrices. `buffer_loads` is our own option, and is on unless given."""
    options = {"num_warps": warps, "num_stages": stages}
    if arch.platform == "rocm":
        options |= {"waves_per_eu": waves_per_eu, "matrix_instr_nonkdim": 16, "buffer_loads": buffer_loads}
    return options


def launch(
    kernel: Any, programs: int, arch: Architecture, options: Mapping[str, Any], /, **arguments: Any
) -> list[jax.Array]:
    """Runs `kernel` on a grid of `programs`, with Triton's compiler `options`.

    Returns the `Output`s and then the `Updated` arrays, each in the order of the kernel's parameters.
    """
    if programs > MAX_PROGRAMS:
        raise ValueError(f"this call needs {programs} programs of {kernel.__name__}, and a grid holds {MAX_PROGRAMS}")
    bound = kernel.signature.bind(**arguments).args
    fresh = sum(isinstance(getattr(leaf, "base", leaf), Output) for leaf in jax.tree.leaves(bound))
    operands: list[jax.Array | np.ndarray] = []
    outputs, updates = iter(range(fresh)), iter(range(fresh, MAX_PROGRAMS))

    def place(leaf: Any) -> Any:
        if isinstance(leaf, Descriptor):
            return replace(leaf, base=place(leaf.base))
        if isinstance(leaf, Bytes):
            return replace(place(leaf.base), as_bytes=True)
        if isinstance(leaf, Output):
            return Buffer(tuple(leaf.shape), np.dtype(leaf.dtype), None, next(outputs), leaf.zeroed)
        array = leaf.array if isinstance(leaf, Updated) else leaf
        if not isinstance(array, jax.Array | np.ndarray):
            return leaf
        operands.append(array)
        return Buffer(array.shape, array.dtype, len(operands) - 1, next(updates) if array is not leaf else None)

    record = Launch(kernel, programs, jax.tree.map(place, bound), tuple(sorted(options.items())), arch)
    # jaxlib's launcher hands out buffers in the order that XLA lists them: operands, then results.
    is_output = [buffer.operand is None for buffer in record.buffers]
    if is_output != sorted(is_output):
        raise TypeError(f"{record.name} must take all of its input arrays before its first output")
    if host := HOST.get():
        return host(record, operands)
    return list(launch_p.bind(*operands, launch=record))


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Every equation of a program, those of its loops and calls included."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def launches_in(jaxpr: Jaxpr) -> list[Launch]:
    return [equation.params["launch"] for equation in equations(jaxpr) if equation.primitive is launch_p]


launch_p = Primitive("jaxattn_launch")
launch_p.multiple_results = True
launch_p.def_abstract_eval(lambda *_, launch: [jax.core.ShapedArray(b.shape, b.dtype) for b in launch.results])


# Both rules import late: `import jaxattn` and plain JAX need no Triton.
def _lower_for_gpu(ctx: mlir.LoweringRuleContext, *operands: Any, launch: Launch) -> Any:
    from jaxattn.lowering import gpu

    return gpu.lower(ctx, operands, launch)


def _interpret(*operands: jax.Array, launch: Launch) -> Any:
    from jaxattn.lowering import interpreter

    results = [jax.ShapeDtypeStruct(b.shape, b.dtype) for b in launch.results]
    return jax.pure_callback(functools.partial(interpreter.run, launch), results, *operands)


mlir.register_lowering(launch_p, _lower_for_gpu, platform="cuda")
mlir.register_lowering(launch_p, _lower_for_gpu, platform="rocm")
mlir.register_lowering(launch_p, mlir.lower_fun(_interpret, multiple_results=True))
