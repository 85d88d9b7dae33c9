"""The records of the number formats, and the kernels' casts."""

import jax
import numpy as np
import pytest
import triton
import triton.language as tl

from jaxattn import formats
from jaxattn.configs.architectures import architecture
from jaxattn.kernels import casts
from jaxattn.lowering.runtime import compiler, target
from jaxattn.lowering.runtime.launch import launch, launches_in
from jaxattn.lowering.runtime.records import Output

NARROW = pytest.mark.parametrize("name", [name for name, record in formats.FORMATS.items() if record.bits == 8])


@triton.jit
def _widen_all(codes, out, FORMAT: tl.constexpr):
    i = tl.arange(0, 256)
    tl.store(out + i, casts.widen(tl.load(codes + i), FORMAT).to(tl.float32))


def widened(codes, arch):
    return launch(_widen_all, 1, arch, {}, codes=codes, out=Output((256,), np.float32), FORMAT=formats.of(codes.dtype))


@NARROW
def test_every_code_widens_exactly(name):
    codes = np.arange(256, dtype=np.uint8).view(name)
    [got] = jax.jit(lambda codes: widened(codes, target.current().likeliest))(codes)
    np.testing.assert_array_equal(got, codes.astype(np.float32))
    assert np.nanmax(got) == formats.of(name).largest


@pytest.mark.lowering("rocm")
@NARROW
def test_widening_compiles_where_the_format_is_not_native(name):
    [record] = launches_in(jax.make_jaxpr(lambda x: widened(x, architecture("gfx90a")))(np.zeros(256, name)).jaxpr)
    assert record.buffers[0].element == np.uint8
    assert compiler.compile_launch(record).asm["hsaco"]


def test_a_widening_function_is_in_the_cache_key_of_its_callers(monkeypatch):
    def key():
        for function in (casts.widen, casts._widener):
            monkeypatch.setattr(function, "hash", None)
        return casts.widen.cache_key

    before = key()
    monkeypatch.setattr(casts, "_widen_e4m3fn", casts._widen_e4m3fnuz)
    assert key() != before


@pytest.mark.parametrize(
    ("flavour", "names"),
    [
        ("float8_e4m3fn", "sm89 sm90 sm100 sm103 sm120 gfx950 gfx1201 gfx1250"),
        ("float8_e4m3fnuz", "gfx942"),
        (None, "sm75 sm80 sm86 gfx90a gfx1100"),
    ],
)
def test_a_kernel_sees_only_its_chips_own_flavour_as_that_type(flavour, names):
    for name in names.split():
        assert architecture(name).fp8 == flavour
        typed = {dtype for dtype in formats.FORMATS if not formats.seen_as_bytes(dtype, name)}
        assert typed == {"float32", "float16", "bfloat16", flavour} - {None}


def test_sizes_in_bytes():
    assert [formats.of(name).nbytes(5) for name in ("float32", "bfloat16", "float8_e4m3fn")] == [20, 10, 5]
    assert formats.E4M3._replace(bits=4).nbytes(5) == 3
