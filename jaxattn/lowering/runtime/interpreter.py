"""Runs a launch on the CPU under Triton's interpreter. Only this and `interpreter_memory` talk to that interpreter.

As it ships, the interpreter does bf16 arithmetic on raw bits, truncates where GPUs round, cannot call one kernel from
another unless TRITON_INTERPRET is set for the whole process, and checks no bounds. The repairs last for one launch.
"""

import contextlib
import dataclasses
import functools
import math
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import ml_dtypes
import numpy as np

# Gluon copies functions out of `triton.language` on import, so it must not be first imported while that is patched.
import triton.experimental.gluon.language  # noqa: F401
import triton.language as tl
from triton.language.extra import libdevice

# Private: the public way in needs TRITON_INTERPRET and PyTorch tensors.
from triton.runtime import interpreter as stock
from triton.runtime.jit import JITFunction

from jaxattn.lowering.runtime.imports import TRITON_LOCK
from jaxattn.lowering.runtime.interpreter_memory import remember_types
from jaxattn.lowering.runtime.records import TRITON_TYPES, Buffer, Launch, scalar_dtype

# The interpreter stores these as unsigned integers.
_NARROW = {name: dtype for dtype, name in TRITON_TYPES.items() if name.startswith(("bf", "fp8"))}


def run(launch: Launch, *operands: jax.Array) -> list[np.ndarray]:
    arrays = allocate(launch, operands)
    with interpreting(arrays):
        kernel = interpreted(launch.kernel.fn)
        arguments = kernel_arguments(launch, arrays)
        for program in range(launch.programs):
            enter_program(program, launch.programs)
            kernel(*arguments)
    return [arrays[buffer] for buffer in launch.results]


def allocate(launch: Launch, operands: Sequence[Any]) -> dict[Buffer, np.ndarray]:
    """Host memory for a launch. Outputs start as NaN, so that an element that no program writes shows."""
    arrays = {}
    for buffer in launch.buffers:
        if buffer.operand is None:
            fill = np.full(buffer.nbytes, 0 if buffer.zeroed else 0x80 if "fnuz" in buffer.dtype.name else 0xFF, "u1")
            arrays[buffer] = fill.view(buffer.dtype).reshape(buffer.shape)
        else:
            arrays[buffer] = np.array(operands[buffer.operand], order="C")
    return arrays


def kernel_arguments(launch: Launch, arrays: dict[Buffer, np.ndarray]) -> list[Any]:
    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Buffer):
            pointer = tl.pointer_type(_element_type(leaf.element))
            return tl.tensor(stock.TensorHandle(np.array([arrays[leaf].ctypes.data], np.uint64), pointer), pointer)
        return as_tensor(np.array(leaf, scalar_dtype(leaf))) if isinstance(leaf, int | float) else leaf

    return [
        value if parameter.is_constexpr else jax.tree.map(convert, value)
        for parameter, value in zip(launch.kernel.params, launch.arguments, strict=True)
    ]


def as_tensor(array: np.ndarray) -> tl.tensor:
    element = _element_type(array.dtype)
    handle = stock.TensorHandle(np.atleast_1d(array).view(stock._get_np_dtype(element)), element)
    return tl.tensor(handle, tl.block_type(element, list(array.shape)) if array.ndim else element)


def enter_program(program: int, programs: int) -> None:
    stock.interpreter_builder.set_grid_dim(programs, 1, 1)
    stock.interpreter_builder.set_grid_idx(program, 0, 0)


@functools.cache
def interpreted(function: Any) -> Callable[..., Any]:
    # The rewriter adds its own names to the function's globals, so it gets a copy of them.
    copy = types.FunctionType(function.__code__, dict(function.__globals__), function.__name__, function.__defaults__)
    return stock.FunctionRewriter(copy).rewrite_ast()


@contextlib.contextmanager
def interpreting(arrays: dict[Buffer, np.ndarray]) -> Iterator[Any]:
    """Patches Triton so that kernels run as Python on `arrays`. Yields the scope that undoes the patches."""
    with TRITON_LOCK, np.errstate(all="ignore"):
        scope = stock._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        try:
            scope.set_attr(JITFunction, "__call__", lambda self, *args, **kw: interpreted(self.fn)(*args, **kw))
            builder = stock.interpreter_builder
            precisions = (*builder.options.allowed_dot_input_precisions, "bf16x3")
            options = dataclasses.replace(
                builder.options, sanitize_overflow=False, allowed_dot_input_precisions=precisions
            )
            scope.set_attr(builder, "options", options)
            scope.set_attr(tl, "inline_asm_elementwise", _inline_assembly)
            scope.set_attr(tl.constexpr, "__rmod__", lambda self, other: other % self.value)
            scope.set_attr(tl, "xor_sum", _xor_sum)
            _stand_in_for_libdevice(scope)
            remember_types(scope)
            _repair_narrow_floats(scope)
            _check_bounds(scope, arrays)
            yield scope
        finally:
            scope.restore()


def decode(handle: Any) -> np.ndarray:
    """The numbers that a tensor's handle stands for."""
    narrow = _NARROW.get(handle.dtype.scalar.name)
    return handle.data if narrow is None else handle.data.view(narrow).astype(np.float32)


def _inline_assembly(text: str, _constraints: str, arguments: Sequence[tl.tensor], *_: Any, **__: Any) -> Any:
    if text == "; pinned" or "prefetch." in text:
        return arguments[0]
    [x] = (decode(argument.handle) for argument in arguments)
    if text.startswith(("tanh.approx.f32", "sin.approx.f32", "cos.approx.f32")):
        return as_tensor(getattr(np, text.partition(".")[0])(x))
    if "cvt.rn.f16x2.e4m3x2" in text:
        halves = (np.uint8(x >> shift).view(ml_dtypes.float8_e4m3fn) for shift in (0, 8))
        return tuple(as_tensor(half.astype(np.float16)) for half in halves)
    raise NotImplementedError(f"the interpreter has no stand-in for {text}")


def _stand_in_for_libdevice(scope: Any) -> None:
    """NumPy knows most of these functions by their C names."""

    def call(function: Callable[..., np.ndarray], *operands: tl.tensor) -> tl.tensor:
        result = function(*(x.handle.data.astype(np.float64) for x in operands))
        return tl.tensor(_encode(result, tl.float32), operands[0].type)

    functions = {name: getattr(np, name) for name in dir(libdevice) if isinstance(vars(np).get(name), np.ufunc)}
    for name, function in (functions | {"erfc": np.vectorize(math.erfc)}).items():
        scope.set_attr(libdevice, name, functools.partial(call, function))


def _xor_sum(x: tl.tensor, axis: int, keep_dims: bool = False) -> tl.tensor:
    """The interpreter's own goes through the elements one by one."""
    sums = np.bitwise_xor.reduce(x.handle.data, axis)
    return as_tensor(np.expand_dims(sums, axis) if keep_dims else sums)


def _element_type(dtype: np.dtype) -> tl.dtype:
    return tl.str_to_ty(TRITON_TYPES[dtype], None)


def _encode(values: np.ndarray, element: tl.dtype) -> Any:
    storage = stock._get_np_dtype(element)
    narrow = _NARROW.get(element.name)
    if narrow is None:
        return stock.TensorHandle(values.astype(storage), element)
    values = values.astype(np.float32)
    if element.is_fp8():  # GPUs saturate
        largest = float(ml_dtypes.finfo(narrow).max)
        values = np.clip(values, -largest, largest)
    return stock.TensorHandle(values.astype(narrow).view(storage), element)


def _repair_narrow_floats(scope: Any) -> None:
    builder = stock.InterpreterBuilder
    stock_binary = builder.binary_op

    def cast(_: Any, source: Any, to: Any, *rounding: Any) -> Any:
        return _encode(decode(source), to.scalar)

    def binary(self: Any, a: Any, b: Any, operation: Any) -> Any:
        if a.dtype.scalar.name not in _NARROW:
            handle = stock_binary(self, a, b, operation)  # It labels a comparison with the type of its operands.
            return stock.TensorHandle(handle.data, tl.int1) if handle.data.dtype == bool else handle
        result = operation(decode(a), decode(b))
        return stock.TensorHandle(result, tl.int1) if result.dtype == bool else _encode(result, a.dtype.scalar)

    def dot(_: Any, a: Any, b: Any, accumulator: Any, *precision: Any) -> Any:
        product = np.matmul(decode(a).astype(np.float32), decode(b).astype(np.float32))
        return _encode(product + accumulator.data, accumulator.dtype.scalar)

    scope.set_attr(builder, "cast_impl", cast)
    scope.set_attr(builder, "create_fp_to_fp", cast)
    scope.set_attr(builder, "binary_op", binary)
    scope.set_attr(builder, "create_dot", dot)
    scope.set_attr(builder, "create_fneg", lambda _, a: _encode(-decode(a), a.dtype.scalar))


def _check_bounds(scope: Any, arrays: dict[Buffer, np.ndarray]) -> None:
    """Each load must lie inside one of the launch's arrays, and each store inside one of its results."""

    def guard(method: str, pointers_at: int, mask_at: int, writes: bool) -> None:
        spans = [
            (array.ctypes.data, array.ctypes.data + array.nbytes)
            for buffer, array in arrays.items()
            if buffer.result is not None or not writes
        ]
        unguarded = getattr(stock.InterpreterBuilder, method)

        def guarded(self: Any, *args: Any) -> Any:
            addresses = args[pointers_at].data
            addresses = addresses[np.broadcast_to(args[mask_at].data, addresses.shape).astype(bool)]
            if addresses.size:
                low, high = addresses.min(), addresses.max()
                if not any(start <= low and high < stop for start, stop in spans):
                    raise IndexError(f"out-of-bounds {'store' if writes else 'load'} in program {self.grid_idx[0]}")
            return unguarded(self, *args)

        scope.set_attr(stock.InterpreterBuilder, method, guarded)

    guard("create_masked_load", 0, 1, writes=False)
    guard("create_masked_store", 0, 2, writes=True)
    guard("create_atomic_rmw", 1, 3, writes=True)
