"""What AMD's chips do in hardware, read from the machine code of the default kernels."""

import functools
import re

import jax
import pytest

import jaxattn
from jaxattn.configs.architectures import architecture
from jaxattn.lowering.runtime import compiler, target
from jaxattn.tools.chips import isa
from tests.accuracy import assert_accurate
from tests.gemm import oracle

MXFP4 = {"dtype": "float4_e2m1fn", "scale_dtype": "float8_e8m0fnu"}


def main_loop(arch, function, *shapes):
    """Of the last kernel."""
    *_, record = jaxattn.explain(function, *(jax.ShapeDtypeStruct(x, "bfloat16") for x in shapes), arch=arch)
    return isa.main_loop(isa.read_blocks(compiler.compile_launch(record.launch).asm["amdgcn"]))


def names(loop, kind):
    return {x.name for x in isa.instructions(loop, kind)}


@pytest.mark.lowering("rocm")
@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1250", "gfx1201"])
def test_each_chips_own_fp8_is_converted_and_multiplied_in_hardware(arch):
    def product(x):
        x = jaxattn.quantize(x, (128,))
        return jaxattn.gemm(x, x, transpose_b=True)

    records = jaxattn.explain(product, jax.ShapeDtypeStruct((64, 128), "bfloat16"), arch=arch)
    convert, multiply = (compiler.compile_launch(record.launch).asm["amdgcn"] for record in records)
    assert re.search(r"v_cvt_\w*pk\w*_fp8_f32", convert) or arch == "gfx1201"  # There Triton rounds in software.
    instructions = set(re.findall(r"v_(?:mfma|wmma)_\w+", multiply))
    assert instructions and all(re.search("fp8|f8f6f4", name) for name in instructions)


@pytest.mark.lowering("rocm")
@pytest.mark.parametrize("fp8", [True, False], ids=["fp8", "bfloat16"])
@pytest.mark.parametrize("arch", ["gfx950", "gfx1250"])
def test_mxfp4_is_scaled_in_hardware(arch, fp8):
    """The scaled matrix instructions take no 16-bit operand, so beside one the scaled conversions do the work."""

    def product(a, b):
        a, b = jaxattn.quantize(a, (128,)) if fp8 else a, jaxattn.quantize(b, (32,), **MXFP4)
        return jaxattn.gemm(a, b, transpose_b=True)

    loop = main_loop(arch, product, (16, 1024), (32768, 1024))
    if fp8:
        assert all(re.match(r"v_(mfma|wmma)_scale_\w+f8f6f4", name) for name in names(loop, "matrix") or [""])
    else:
        assert any(re.match(r"v_cvt_scale\w+_bf16_fp4", name) for name in names(loop, "vector"))


@pytest.mark.lowering("rocm")
@pytest.mark.parametrize("op", ["attention", "gemm"])
@pytest.mark.parametrize("arch", ["gfx950", "gfx1250"])
def test_operands_are_copied_straight_to_lds(arch, op):
    if op == "gemm":
        loop = main_loop(arch, functools.partial(jaxattn.gemm, implementation="triton"), *[(4096, 4096)] * 2)
    else:
        loop = main_loop(arch, jaxattn.flash_attention, *[(2, 4096, 32, 128)] * 3)
    assert {(x.width, x.copies_to_lds) for x in isa.instructions(loop) if x.loads} == {(16, True)}


@pytest.mark.parametrize(
    ("fp8", "dtype", "scale_dtype", "transpose_b"),
    [(False, *MXFP4.values(), True), (True, *MXFP4.values(), False), (False, "uint4", "bfloat16", False)],
)
def test_blocks_that_span_several_groups_give_right_numbers(fp8, dtype, scale_dtype, transpose_b):
    a = oracle.operand(0, (20, 160), *(architecture("gfx950").fp8, (1, 128)) if fp8 else ())
    order = -1 if transpose_b else 1
    b = oracle.operand(1, (160, 72)[::order], dtype, (32, 1)[::order], 0.1, scale_dtype)
    product = functools.partial(jaxattn.gemm, transpose_b=transpose_b)
    with target.assume("gfx950"):
        got = jax.jit(functools.partial(product, config=jaxattn.PortableGemm(32, 64, 128)))(a, b)
    exact = oracle.numbers(a) @ (oracle.numbers(b).T if transpose_b else oracle.numbers(b))
    assert_accurate("product", got, jax.jit(functools.partial(product, implementation="xla"))(a, b), exact)
