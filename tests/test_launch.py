"""The launch machinery, on small kernels of its own."""

import os
import subprocess
import sys
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import triton
import triton.language as tl

from jaxattn.configs.architectures import architecture
from jaxattn.lowering.runtime import compiler, gpu, interpreter, target
from jaxattn.lowering.runtime.launch import launch, launches_in
from jaxattn.lowering.runtime.records import Output, Stride, Updated


class Line(NamedTuple):
    slope: float
    intercept: float | None


@triton.jit
def _line(x, line):
    y = x * line.slope
    if line.intercept is not None:
        y += line.intercept
    return y


@triton.jit
def _apply(SIZE: tl.constexpr, shift, x, line, total, y):
    i = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    values = _line(tl.load(x + shift + i), line)
    tl.store(y + i, values)
    tl.store(total + i, tl.load(total + i) + values)


@triton.jit
def _echo(number, out):
    if number.dtype == tl.float32:
        number = number.to(tl.int32, bitcast=True)
    tl.store(out, number.to(tl.int32))
    tl.store(out + 1, (number.to(tl.int64) >> 32).to(tl.int32))


def apply(x, *, line=Line(2.0, None), shift=0, programs=2, arch=None, warps=4):  # noqa: B008
    return launch(
        _apply,
        programs,
        arch or target.current().likeliest,
        {"num_warps": warps},
        SIZE=1024,
        shift=shift,
        x=x,
        line=line,
        total=Updated(jnp.ones(2048)),
        y=Output((2048,), x.dtype),
    )


def recorded(**options):
    [record] = launches_in(jax.make_jaxpr(lambda x: apply(x, **options))(X).jaxpr)
    return record


X = np.linspace(-3, 3, 2048, dtype=np.float32)


@pytest.mark.parametrize("line", [Line(1.0, None), Line(2.0, 1.0)])
def test_named_tuples_outputs_and_updates(line):
    y, total = jax.jit(lambda x: apply(x, line=line))(X)
    np.testing.assert_array_equal(y, X * line.slope + (line.intercept or 0))
    np.testing.assert_array_equal(total, y + 1)


@pytest.mark.parametrize("number", [1, 1.0, True, -5, 2**31, 2**32 + 7, pytest.param(1e-40, marks=pytest.mark.gpu)])
def test_scalars_arrive_unchanged(number):
    arch = target.current().likeliest
    [words] = jax.jit(lambda: launch(_echo, 1, arch, {}, number=number, out=Output((2,), jnp.int32)))()
    expected = np.float32(number).view(np.int32) if isinstance(number, float) else number
    assert np.asarray(words).view(np.int64)[0] == expected


@triton.jit
def _double(scales):
    i = tl.arange(0, 16)
    tl.store(scales + i, tl.load(scales + i) + 1)


def double(scales, arch):
    return launch(_double, 1, arch, {}, scales=Updated(scales))[0]


POWERS = (2.0 ** np.arange(16)).astype(jnp.float8_e8m0fnu)


def test_bytes_reach_the_kernel_and_keep_their_type():
    doubled = jax.jit(lambda x: double(x, target.current().likeliest))(POWERS)
    assert doubled.dtype == POWERS.dtype
    np.testing.assert_array_equal(np.float32(doubled), 2.0 ** np.arange(1, 17))


@pytest.mark.lowering("rocm")
def test_bytes_are_updated_in_place_with_no_cast():
    traced = jax.jit(lambda x: double(x, architecture("gfx942"))).trace(POWERS)
    text = traced.lower(lowering_platforms=("rocm",)).as_text()
    assert "bitcast" not in text and "output_operand_alias" in text and "ui8" not in text


def test_interpreter_rounds_bf16_to_nearest():
    x = X.astype(jnp.bfloat16)
    y, _ = interpreter.run(*launches_in(jax.make_jaxpr(lambda x: apply(x, line=Line(1.7, None)))(x).jaxpr), x, X)
    np.testing.assert_array_equal(y, (x.astype(np.float32) * np.float32(1.7)).astype(jnp.bfloat16))


def test_interpreter_catches_an_overrun():
    with pytest.raises(IndexError, match="out-of-bounds load in program 1"):
        interpreter.run(recorded(shift=1), X, X)


def test_interpreter_shows_unwritten_outputs():
    y, _ = interpreter.run(recorded(programs=1), X, X)
    assert np.isfinite(y[:1024]).all() and np.isnan(y[1024:]).all()


@pytest.mark.parametrize(("shift", "vectorised"), [(Stride(16), True), (Stride(3), False), (16, False)])
def test_only_strides_get_an_alignment_hint_even_after_a_constexpr(shift, vectorised):
    ptx = compiler.compile_launch(recorded(shift=shift, arch=architecture("sm80"))).asm["ptx"]
    assert ("ld.global.b32" not in ptx) == vectorised


@pytest.mark.lowering("rocm")
@pytest.mark.parametrize(("name", "warps"), [("gfx942", 4), ("gfx1100", 2), ("gfx1250", 2)])
def test_rocm_launcher_starts_as_many_threads_as_the_binary_expects(name, warps, monkeypatch):
    launcher, seen = gpu.triton_lib.triton_kernel_call_lib, []
    real = launcher.TritonKernel
    monkeypatch.setattr(launcher, "TritonKernel", lambda *args: seen.append(args[1]) or real(*args))
    jax.jit(lambda x: apply(x, arch=architecture(name))).trace(X).lower(lowering_platforms=("rocm",))
    assert seen == [warps]


@pytest.mark.lowering("rocm")
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"arch": replace(architecture("gfx1100"), wave_size=64)},
            RuntimeError,
            "compiled for waves of 32, and gfx1100 has 64",
        ),
        ({"arch": architecture("gfx1100"), "warps": 1}, ValueError, "at least 2 warps"),
        ({"arch": architecture("gfx942"), "programs": 2**24}, ValueError, "a grid on ROCm holds 16777215"),
    ],
)
def test_a_launch_that_does_not_match_its_code_object_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        jax.jit(lambda x: apply(x, **options)).trace(X).lower(lowering_platforms=("rocm",))


@pytest.mark.lowering("rocm")
@pytest.mark.parametrize(("size", "buffers"), [(2**29 - 4, 2), (2**29, 1)])
def test_only_arrays_under_2_gib_get_buffer_loads(size, buffers):
    x = jax.ShapeDtypeStruct((size,), jnp.float32)
    [record] = launches_in(jax.make_jaxpr(lambda x: apply(x, shift=Stride(0), arch=architecture("gfx942")))(x).jaxpr)
    code = compiler.compile_launch(record).asm["amdgcn"]
    assert (code.count("buffer_load"), code.count("global_load")) == (buffers, 2 - buffers)


def test_jax_triton_is_left_as_it_is_and_the_cache_folder_survives(tmp_path):
    script = """
import os, jaxattn.lowering.runtime.gpu, jax_triton.triton_lib as lib
assert os.environ["TRITON_CACHE_DIR"]
members = [*vars(lib).values(), *vars(lib.TritonFunction).values()]
assert not [m for m in members if "jaxattn" in str(getattr(m, "__module__", ""))]
"""
    subprocess.run([sys.executable, "-c", script], env={**os.environ, "TRITON_CACHE_DIR": str(tmp_path)}, check=True)
