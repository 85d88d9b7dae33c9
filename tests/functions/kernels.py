"""Runs a function on a grid of inputs: in a Triton kernel, and in a Gluon one with the layout of sm90's products."""

import contextlib

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.interpreters.partial_eval import convert_constvars_jaxpr
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jaxattn.kernels.functions import evaluate
from jaxattn.kernels.hopper import product_layout
from jaxattn.lowering.functions.tracing import loadable
from jaxattn.lowering.functions.translation import translate
from jaxattn.lowering.runtime import target
from jaxattn.lowering.runtime.launch import launch
from jaxattn.lowering.runtime.records import TRITON_TYPES, Output
from tests import simulator

ROWS, COLUMNS = tl.constexpr(64), tl.constexpr(8)


@triton.jit
def _apply(x, i, j, arrays, out, rows, columns, FUNCTION: tl.constexpr):
    places = rows * COLUMNS + columns
    outputs = evaluate(FUNCTION, (tl.load(x + places), tl.load(i + rows), tl.load(j + columns)), arrays)
    for number in tl.static_range(len(out)):
        tl.store(out[number] + places, outputs[number].to(out[number].dtype.element_ty))


@triton.jit
def portable(x, i, j, arrays, out, FUNCTION: tl.constexpr):
    _apply(x, i, j, arrays, out, tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :], FUNCTION)


@gluon.jit
def hopper(x, i, j, arrays, out, FUNCTION: gl.constexpr):
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, product_layout(COLUMNS)))
    columns = gl.arange(0, COLUMNS, gl.SliceLayout(0, product_layout(COLUMNS)))
    _apply(x, i, j, arrays, out, rows[:, None], columns[None, :], FUNCTION)


def translated_from(outputs):
    """The steps and arrays of a function of `x`, `i` and `j`, which may give any number of scalars."""
    closed = jax.make_jaxpr(outputs)(*(jax.ShapeDtypeStruct((), dtype) for dtype in ("float32", "int32", "int32")))
    function, inner = translate(convert_constvars_jaxpr(closed.jaxpr), len(closed.consts))
    return function, [jnp.asarray(x) for x in (*closed.consts, *inner)]


def launched(kernel, translated, x, i, j):
    """For float32 `x [64, 8]`, int32 `i [64, 1]` and int32 `j [1, 8]`."""
    function, arrays = translated
    dtypes = [jnp.dtype(name) for name in function.dtypes]
    out = tuple(Output(x.shape, dtype if dtype in TRITON_TYPES else jnp.int32) for dtype in dtypes)
    arrays, arch = tuple(map(loadable, arrays)), target.current().likeliest
    results = launch(kernel, 1, arch, {"num_warps": 4}, x=x, i=i, j=j, arrays=arrays, out=out, FUNCTION=function)
    return [result.astype(dtype) for result, dtype in zip(results, dtypes, strict=True)]


def run(translated, *inputs):
    """The outputs from each kernel that this machine can run."""
    gpu, results = target.local_gpu(), {}
    for kernel in [portable, hopper] if not gpu or gpu.name == "sm90" else [portable]:
        with simulator.hopper() if kernel is hopper and not gpu else contextlib.nullcontext():
            results[kernel.__name__] = jax.device_get(jax.jit(lambda k=kernel: launched(k, translated, *inputs))())
    return results
