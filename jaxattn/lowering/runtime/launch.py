"""Launches a kernel from JAX, through a primitive that carries the launch to a GPU or to the interpreter."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, jaxprs_in_params
from jax.interpreters import mlir

from jaxattn.configs.architectures import Architecture
from jaxattn.formats import seen_as_bytes
from jaxattn.lowering.runtime.host import HOST
from jaxattn.lowering.runtime.imports import late
from jaxattn.lowering.runtime.records import Buffer, Descriptor, Launch, Output, Updated

MAX_PROGRAMS = 2**31 - 1


def launch(
    kernel: Any, programs: int, arch: Architecture, options: Mapping[str, Any], /, **arguments: Any
) -> list[jax.Array]:
    """Runs `kernel` on a grid of `programs`, with Triton's compiler `options`.

    Returns the `Output`s and then the `Updated` arrays, each in the order of the kernel's parameters. The kernel
    sees an array of a format that `arch` lacks as uint8.
    """
    if programs > MAX_PROGRAMS:
        raise ValueError(f"this call needs {programs} programs of {kernel.__name__}, and a grid holds {MAX_PROGRAMS}")
    bound = kernel.signature.bind(**arguments).args
    fresh = [x for leaf in jax.tree.leaves(bound) if isinstance(x := getattr(leaf, "base", leaf), Output)]
    operands: list[jax.Array | np.ndarray] = []
    outputs, updates = iter(range(len(fresh))), iter(range(len(fresh), MAX_PROGRAMS))

    def place(leaf: Any) -> Any:
        if isinstance(leaf, Descriptor):
            return replace(leaf, base=place(leaf.base))
        if isinstance(leaf, Output):
            # jax-triton cannot make a result of every type, so these are bytes until the kernel has run.
            dtype = np.uint8 if seen_as_bytes(leaf.dtype, arch.name) else leaf.dtype
            return Buffer(tuple(leaf.shape), np.dtype(dtype), None, next(outputs), leaf.zeroed)
        array = leaf.array if isinstance(leaf, Updated) else leaf
        if not isinstance(array, jax.Array | np.ndarray):
            return leaf
        operands.append(array)
        result = next(updates) if array is not leaf else None
        return Buffer(
            array.shape, array.dtype, len(operands) - 1, result, as_bytes=seen_as_bytes(array.dtype, arch.name)
        )

    record = Launch(kernel, programs, jax.tree.map(place, bound), tuple(sorted(options.items())), arch)
    # jaxlib's launcher hands out buffers in the order that XLA lists them: operands, then results.
    is_output = [buffer.operand is None for buffer in record.buffers]
    if is_output != sorted(is_output):
        raise TypeError(f"{record.name} must take all of its input arrays before its first output")
    results = host(record, operands) if (host := HOST.get()) else launch_p.bind(*operands, launch=record)
    return [*(x.view(output.dtype) for x, output in zip(results, fresh, strict=False)), *results[len(fresh) :]]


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


def _lower_for_gpu(ctx: mlir.LoweringRuleContext, *operands: Any, launch: Launch) -> Any:
    return late("jaxattn.lowering.runtime.gpu").lower(ctx, operands, launch)


def _interpret(*operands: jax.Array, launch: Launch) -> Any:
    interpreter = late("jaxattn.lowering.runtime.interpreter")
    results = [jax.ShapeDtypeStruct(b.shape, b.dtype) for b in launch.results]
    return jax.pure_callback(functools.partial(interpreter.run, launch), results, *operands)


mlir.register_lowering(launch_p, _lower_for_gpu, platform="cuda")
mlir.register_lowering(launch_p, _lower_for_gpu, platform="rocm")
mlir.register_lowering(launch_p, mlir.lower_fun(_interpret, multiple_results=True))
