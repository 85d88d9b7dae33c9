"""Selection and compilation for chips that are not here."""

import functools

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxattn import HopperGemm, PortableGemm, explain, gemm, mlp, quantize
from jaxattn.configs.architectures import ARCHITECTURES, architecture
from jaxattn.configs.candidates import candidates
from jaxattn.configs.gemm.problem import GemmProblem
from jaxattn.lowering.gemm.primitive import REGISTRY
from jaxattn.lowering.runtime import compiler
from tests.targets import lowered_for, on

CHIPS = ("sm80", "sm90", "gfx90a", "gfx942", "gfx950", "gfx1250", "gfx1100", "gfx1201")
FP8 = ("float8_e4m3fn", "float8_e4m3fnuz")


def operands(m, n, k, dtype="bfloat16", fp8=None):
    a, b = jax.ShapeDtypeStruct((m, k), dtype), jax.ShapeDtypeStruct((n, k), dtype)
    if fp8:
        a, b = jax.eval_shape(lambda a, b: (quantize(a, (128,), dtype=fp8), quantize(b, (128, 128), dtype=fp8)), a, b)
    return a, b


sizes = st.integers(1, 300) | st.sampled_from([1024, 2880, 4096, 70_000, 129_280])


@given(
    st.sampled_from([*ARCHITECTURES, "sm75", "gfx1030"]).map(architecture),
    st.builds(
        GemmProblem,
        sizes,
        sizes.map(lambda n: 2 * n),
        sizes,
        st.sampled_from(["bfloat16", "float16", "float32", *FP8]),
        b_dtype=st.sampled_from([None, *FP8, "int8", "uint4"]),
        b_group=st.sampled_from([32, 128]),
        out_dtype=st.sampled_from([None, "float32"]),
        invariant=st.booleans(),
        examples=st.integers(1, 2),
        transpose_a=st.booleans(),
        transpose_b=st.booleans(),
        epilogue=st.sampled_from([None, "swiglu"]),
        b_scales=st.sampled_from(["column", "group", "block"]),
    ),
)
def test_every_problem_gets_legal_candidates(arch, problem):
    configs = candidates(REGISTRY, problem, arch)
    assert configs[0] == REGISTRY.select(problem, arch).config
    assert not any(config.broken_limit(problem, arch) for config in configs)


@pytest.mark.parametrize("arch", ["sm80", "sm90", "gfx942"])
def test_xla_is_the_default_unless_something_is_fused(arch):
    def config(arrays, **options):
        return explain(functools.partial(gemm, transpose_b=True, **options), *arrays, arch=arch)[0].config

    kind = HopperGemm if arch == "sm90" else PortableGemm
    assert config(operands(512, 1008, 1008)) is None
    assert isinstance(config(operands(512, 1008, 1008), implementation="triton"), kind)
    assert isinstance(config(operands(512, 1008, 1008), activation="swiglu"), kind)
    assert isinstance(config(operands(512, 1008, 1008, fp8=FP8[0])), kind)


@pytest.mark.parametrize("arch", on(*CHIPS))
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((8, 256, 8200), {"activation": "swiglu"}),
        ((4096, 4096, 4096), {"activation": "gelu"}),
        ((100, 127, 1000, "float32"), {}),
        ((100, 512, 1024, "bfloat16", FP8[0]), {}),
    ],
    ids=["few rows", "large", "fp32", "fp8"],
)
def test_kernels_compile_and_fit(arch, shape, options):
    function = functools.partial(gemm, transpose_b=True, implementation="triton", **options)
    records = explain(function, *operands(*shape), arch=arch)
    assert all(
        compiler.compile_launch(record.launch).metadata.shared <= architecture(arch).shared_memory for record in records
    )


@pytest.mark.parametrize("arch", on(*CHIPS[1:]))
def test_lowers_with_its_gradient(arch, monkeypatch):
    def loss(a, b):
        return gemm(a, b, transpose_b=True, activation="silu", implementation="triton").astype(jnp.float32).sum()

    text = lowered_for(arch, jax.jit(jax.grad(loss, (0, 1))), operands(256, 384, 128), monkeypatch).as_text()
    assert text.count("@triton_kernel_call") == 3
    assert "dot_general" not in text and "stablehlo.transpose" not in text


def weights_like(k, n, dtype, block, **options):
    return jax.eval_shape(
        lambda w: quantize(w, block, dtype=dtype, **options), jax.ShapeDtypeStruct((k, n), "bfloat16")
    )


@pytest.mark.parametrize("dtype", [None, "int8", "uint4"])
def test_a_decoding_product_is_one_launch(dtype):
    def layer(x, up, down, norm_weight):
        return mlp(x, up, down, norm_weight=norm_weight, residual=x)

    x, norm_weight = jax.ShapeDtypeStruct((8, 1, 1024), "bfloat16"), jax.ShapeDtypeStruct((1024,), "bfloat16")
    shapes = (1024, 6144), (3072, 1024)
    weights = (weights_like(*x, dtype, (128, 1)) if dtype else jax.ShapeDtypeStruct(x, "bfloat16") for x in shapes)
    records = explain(layer, x, *weights, norm_weight, arch="sm90")
    assert [record.kernel for record in records] == ["gemm_serving_sm90"] * 2
    assert all(record.config.splits > 1 for record in records)
    assert not any(buffer.zeroed for record in records for buffer in record.launch.buffers)


@pytest.mark.lowering("cuda")
@pytest.mark.parametrize("transpose_b", [False, True])
def test_the_widest_tile_for_few_rows_does_not_spill(transpose_b):
    shape, block = ((28672, 4096), (32,)) if transpose_b else ((4096, 28672), (32, 1))
    weights = weights_like(*shape, "float4_e2m1fn", block, scale_dtype="float8_e8m0fnu")
    product = functools.partial(gemm, activation="swiglu", transpose_b=transpose_b)
    [record] = explain(product, operands(16, 1, 4096)[0], weights, arch="sm90")
    assert record.config.block_n == 256 and "STL" not in compiler.compile_launch(record.launch).asm["sass"]


@pytest.mark.parametrize("n", [2048, 4096, 5120, 8192])
def test_large_clusters_leave_no_sm_a_third_thread_block(n):
    """On a chip that runs them on six GPCs of 18 SMs and one of 16, as their places on an H200 suggest."""
    [record] = explain(gemm, operands(1, 1, 8192)[0], weights_like(8192, n, "int4", (128, 1)), arch="sm90")
    size, blocks = record.config.splits, record.launch.programs
    assert size > 2 and 132 < blocks <= size * sum(2 * sms // size for sms in [18] * 6 + [16])


@pytest.mark.lowering("cuda")
@pytest.mark.parametrize("transpose_b", [False, True])
def test_a_step_of_few_rows_has_one_barrier_and_reads_no_single_bytes(transpose_b):
    weights = weights_like(4096, 4096, "int4", (128,) if transpose_b else (128, 1))
    product = functools.partial(gemm, transpose_b=transpose_b)
    [record] = explain(product, operands(1, 1, 4096)[0], weights, arch="sm90")
    sass = compiler.compile_launch(record.launch).asm["sass"]
    step = sass[sass.index("TRYWAIT") : sass.rindex("UTMALDG")]
    assert "HMMA" in step and step.count("BAR.SYNC") == 1 and "LDS.U8" not in step


@pytest.mark.lowering("cuda")
def test_weights_are_widened_while_an_mma_is_in_flight():
    [record] = explain(gemm, operands(4096, 1, 4096)[0], weights_like(4096, 4096, "int4", (128, 1)), arch="sm90")
    sass = compiler.compile_launch(record.launch).asm["sass"]
    assert 2 * sass.count("WARPGROUP.DEPBAR") < sass.count("HGMMA")
