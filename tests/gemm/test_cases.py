"""One table of cases, over plain JAX and every kernel that is eligible. Without a GPU, sm90's runs in the simulator."""

import contextlib
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn import HopperGemm, HopperServingGemm, PortableGemm, gemm
from jaxattn.lowering.runtime import target
from jaxattn.ops.activations import is_gated
from tests import simulator
from tests.accuracy import assert_accurate
from tests.gemm import oracle

FN, FNUZ = "float8_e4m3fn", "float8_e4m3fnuz"


class Case(NamedTuple):
    a: tuple[int, ...]
    n: int
    configs: tuple[Any, ...] = ()
    """To try next to the rule's."""
    dtype: str = "bfloat16"
    a_format: Any = None
    b_format: Any = None
    """A dtype and a block."""
    bias: str | None = None
    options: Any = None
    scale_dtype: str = "float32"
    residual: str | None = None
    norm: str | None = None

    def arguments(self):
        options, k = dict(self.options or {}), self.a[-1]
        shape = (self.n, k) if options.get("transpose_b") else (k, self.n)
        a = oracle.operand(0, self.a, *(self.a_format or [self.dtype]), scale_dtype=self.scale_dtype)
        b = oracle.operand(1, shape, *(self.b_format or [self.dtype]), size=k**-0.5, scale_dtype=self.scale_dtype)
        if self.residual:
            width = self.n // (1 + is_gated(options.get("activation")))
            options["residual"] = oracle.operand(3, (*self.a[:-1], width), self.residual)
        if self.norm:
            options |= {"norm_weight": oracle.operand(4, (k,), self.norm), "eps": 0.1}
        return a, b, self.bias and oracle.operand(2, (self.n,), self.bias), options


P, H, S, T = PortableGemm, HopperGemm, HopperServingGemm, {"transpose_b": True}
GATED, TO_FP32 = {"activation": "swiglu"}, {"out_dtype": "float32"}
MXFP4 = {"b_format": ("float4_e2m1fn", (32,)), "scale_dtype": "float8_e8m0fnu"}
DEEPSEEK = {"a_format": (FN, (128,)), "b_format": (FN, (128, 128))}
CASES = {
    "one row, long K": Case((1, 2880), 127, (P(16, 128, 64, splits=3, slices=4),)),
    "15 rows, wide N": Case((15, 1), 2880),
    "17 rows": Case((17, 1), 127, dtype="float16", options=T),
    "33 rows": Case((33, 2880), 24, (H(64, 16, 256, 2, 4),), options=T),
    "fp32": Case((33, 70), 50, (P(32, 32, 16, splits=2),), "float32", bias="float32"),
    "batch axes": Case((2, 3, 25, 72), 40, (H(128, 48, 64, 2),), "float16"),
    "many tiles": Case((260, 136), 328, (H(), H(128, 160, 64, 2), H(64, 192, 64, 3, 2)), bias="bfloat16"),
    "few rows on sm90": Case((5, 520), 104, (H(16, 32, 128, 3), H(16, 16, 256, 2, 2), S(8, 64, 128, 2, 2)), options=T),
    "relu": Case((20, 64), 72, (H(64, 128, 64, 2),), bias="float16", options={"activation": "relu"}),
    "gelu": Case((3, 136), 40, (H(16, 64, 64, 2), P(splits=2)), options={"activation": "gelu"}),
    "in pieces": Case((70, 64), 392, (H(), H(64, 192), P(64, 256)), bias="float32", options={"activation": "gelu"}),
    "gelu in fp32": Case((20, 16), 20, dtype="float32", options={"activation": "gelu"}),
    "gelu_tanh": Case((20, 16), 20, dtype="float32", bias="bfloat16", options={"activation": "gelu_tanh"}),
    "silu, to fp32": Case((70, 64), 136, (H(128, 128),), options={"activation": "silu"} | TO_FP32),
    "swiglu": Case((130, 136), 304, (H(), H(64, 192), H(64, 64, splits=2)), bias="float32", options=GATED),
    "swiglu, odd halves": Case((4, 300), 70, (P(16, 32, 32, slices=4), P(splits=3)), bias="float32", options=GATED | T),
    "geglu": Case((20, 64), 48, (H(64, 32),), options={"activation": "geglu"}),
    "relu2": Case((20, 64), 24, dtype="float16", options={"activation": "relu2"}),
    "a function": Case((70, 64), 72, (H(128, 64),), options={"activation": oracle.quick_gelu}),
    "a table": Case((20, 136), 48, (H(64, 32), P(splits=2)), bias="float32", options={"activation": oracle.STEPPED}),
    "halves side by side": Case(
        (70, 72), 272, (H(64, 256), H(128, 128)), bias="float32", options=T | GATED, residual="bfloat16"
    ),
    "residual": Case((2, 70, 136), 200, (H(), H(128, 144), H(64, 64, splits=2), H(16, 32)), residual="bfloat16"),
    "fp32 residual": Case((70, 72), 144, (H(), H(128, 128)), options=GATED, residual="float32"),
    "blocks, residual": Case((70, 144), 392, (H(128, 192, 128),), options=T, residual="bfloat16", **DEEPSEEK),
    "blocks": Case((140, 400), 392, (H(128, 256, 128), H(128, 192, 128), H(64, 96, 256, 2, 2)), options=T, **DEEPSEEK),
    "blocks, few rows": Case((3, 656), 136, (H(16, 32, 512, 2), P(16, 64, 64, slices=4)), options=T, **DEEPSEEK),
    "blocks, swiglu": Case((20, 256), 512, (H(64, 256, 128), H(64, 192, 128)), options=T | GATED, **DEEPSEEK),
    "blocks, K first, e8m0": Case((20, 200), 130, scale_dtype="float8_e8m0fnu", **DEEPSEEK),
    "per tensor": Case((2, 9, 144), 24, (H(64, 32, 128),), "", (FN, (None,) * 3), (FN, (None, None)), options=T),
    "rows and columns": Case((20, 272), 72, (H(64, 64, 128, 2, 2),), "", (FN, (None,)), (FN, (None,)), "float32", T),
    "groups": Case((20, 272), 40, (), "", (FN, (128,)), (FN, (128,)), options=T),
    "blocks of rows in a batch": Case(
        (2, 130, 32), 24, (H(64, 32, 128),), "", (FN, (128, 128)), (FN, (None,)), None, T
    ),
    "fnuz": Case((20, 200), 40, (), "", (FNUZ, (128,)), (FNUZ, (None, 1))),
    "two flavours": Case((20, 40), 40, (), "", (FNUZ, (None,)), (FN, (None, None)), options={"out_dtype": "float16"}),
    "FP8 weights": Case((7, 300), 140, (P(splits=2),), "float16", b_format=(FN, (128, 128)), options=GATED),
    "int8": Case((7, 160), 48, (S(8, 128, 64, 2),), b_format=("int8", (None, 1)), bias="float32"),
    "int4, gated": Case(
        (3, 320), 192, (P(16, 32, 64, slices=4), S(8, 128, 128, 2, 2)), b_format=("int4", (64, 1)), options=GATED
    ),
    "uint4": Case(
        (20, 192), 24, (S(32, 64, 128, 2),), "float16", b_format=("uint4", (128,)), options=T, scale_dtype="float16"
    ),
    "uint4, many rows": Case((140, 136), 288, (S(128, 256, 64, 2, warps=8),), b_format=("uint4", (128, 1))),
    "uint8": Case((9, 80), 24, (S(16, 64, 64, 2),), b_format=("uint8", (64,)), options=T, scale_dtype="bfloat16"),
    "int4, to fp32": Case((70, 320), 160, (S(64, 128, 128, 2, 2),), b_format=("int4", (128, 1)), options=TO_FP32),
    "MXFP4": Case((5, 192), 40, (S(8, 64, 128, 2),), options=T, **MXFP4),
    "MXFP4, gated": Case((13, 320), 288, (S(16, 256, 128, 2, 2),), options=T | GATED, **MXFP4),
    "MXFP4, to fp32": Case((40, 192), 40, (S(64, 128, 128, 2),), options=T | TO_FP32, **MXFP4),
    "MXFP4, K first": Case(
        (5, 328), 96, (S(16, 64, 256, 2),), b_format=("float4_e2m1fn", (32, 1)), scale_dtype="float8_e8m0fnu"
    ),
    "groups longer than a step": Case(
        (3, 328), 192, (S(8, 128, 64, 2, 2),), b_format=("uint4", (128, 1)), options=GATED, scale_dtype="bfloat16"
    ),
    "norm": Case(
        (2, 3, 200), 160, (S(8, 128, 64, 2, 2), H(16, 32)), options=GATED, norm="float32", residual="bfloat16"
    ),
    "splits that are no power of two": Case(
        (5, 456), 160, (S(8, 128, 64, 2, 7), S(32, 256, 64, 2, 3)), options=GATED, norm="bfloat16", residual="bfloat16"
    ),
    "uint4, K last": Case(
        (11, 352), 72, (S(16, 64, 64, 2, 5), S(16, 256, 256, 2, warps=8)), "float16", None, ("uint4", (64,)), options=T
    ),
    "norm, FP8 weights": Case((3, 136), 144, (S(32, 128, 64, 2),), b_format=(FN, (128, 128)), norm="bfloat16"),
    "uint4, odd halves": Case((5, 70), 14, (), "float32", b_format=("uint4", (32, 1)), options=GATED),
    "FP8 inputs": Case((20, 140), 24, (), "float32", a_format=(FN, (128,))),
}


@contextlib.contextmanager
def able_to_run(config):
    gpu = target.local_gpu()
    sm90 = config and not config.portable
    if sm90 and gpu and gpu.name != "sm90":
        pytest.skip("needs an sm90 GPU")
    with simulator.hopper() if sm90 and not gpu else contextlib.nullcontext():
        yield


@functools.cache
def expected(name):
    a, b, bias, options = CASES[name].arguments()
    run = jax.jit(functools.partial(gemm, implementation="xla", **options))
    return run(a, b, bias=bias), oracle.gemm(a, b, bias=bias, **options)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.shares_references
def test_plain_jax(name):
    plain, exact = expected(name)
    # Its operands are rounded when they are dequantised, and on a GPU to the 11 bits of TF32.
    step = max(jnp.finfo(plain.dtype).eps, jnp.finfo(jnp.float16).eps if target.local_gpu() else 1e-6)
    assert np.abs(oracle.numbers(plain) - exact).max() <= 2 * step * np.abs(exact).max()


@pytest.mark.parametrize(
    ("name", "config"), [(name, config) for name, case in CASES.items() for config in (None, *case.configs)], ids=str
)
@pytest.mark.shares_references
def test_kernels(name, config):
    a, b, bias, options = CASES[name].arguments()
    with able_to_run(config):
        got = gemm(a, b, bias=bias, implementation="triton", config=config, **options)
    assert got.dtype == expected(name)[0].dtype
    assert_accurate(name, got, *expected(name))


def test_true_fp32_on_request():
    a, b = oracle.operand(0, (40, 96), "float32"), oracle.operand(1, (96, 40), "float32")
    with jax.default_matmul_precision("highest"):
        got, plain = (gemm(a, b, implementation=how) for how in ("triton", "xla"))
    assert_accurate("product", got, plain, oracle.gemm(a, b))
    assert np.abs(plain - oracle.gemm(a, b)).max() < 1e-4


@pytest.mark.parametrize("dtype", [FN, FNUZ])
def test_every_fp8_byte_is_decoded(dtype):
    values = np.arange(256, dtype=np.uint8).view(jnp.dtype(dtype)).reshape(1, 256)
    b = jaxattn.Quantized(values, np.ones((1, 1), np.float32), (None, None))
    got = gemm(jnp.ones((1, 1), jnp.bfloat16), b, implementation="triton")
    np.testing.assert_array_equal(oracle.numbers(got), oracle.numbers(values))


def test_relu_keeps_nan():
    a = np.array([[np.nan], [-1], [2]], np.float32)
    got = gemm(a, np.ones((1, 1), np.float32), activation="relu", implementation="triton")
    np.testing.assert_array_equal(got, [[np.nan], [0], [2]])


@pytest.mark.gpu
@pytest.mark.parametrize("config", [P(16, 16, 32), H(16, 16, 64)], ids=str)
def test_more_row_tiles_than_a_second_grid_axis_holds(config):
    a, b = oracle.operand(0, (16 * 70_000, 8)), oracle.operand(1, (8, 24))
    with able_to_run(config):
        for rows in (70_000, len(a)):
            assert_accurate("product", gemm(a[:rows], b, config=config), a[:rows] @ b, oracle.gemm(a[:rows], b))


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "config"), [(129280, None), (2**19 + 128, P()), (2**19 + 128, H())], ids=str)
@pytest.mark.parametrize("transpose_b", [False, True])
@pytest.mark.xdist_group("memory")
def test_large_weights(n, config, transpose_b):
    """The larger has over 2^31 elements."""
    a, tail = oracle.operand(0, (33, 4096)), oracle.operand(1, (4096, 128))
    b = jax.jit(lambda x: jnp.pad(x.T, [(n - 128, 0), (0, 0)]) if transpose_b else jnp.pad(x, [(0, 0), (n - 128, 0)]))
    with able_to_run(config):
        got = gemm(a, b(tail), transpose_b=transpose_b, implementation="triton", config=config)
    assert not got[:, :-128].any()
    assert_accurate("last columns", got[:, -128:], a @ tail, oracle.gemm(a, tail))


@pytest.mark.gpu
@pytest.mark.parametrize("config", [P(splits=8), H(128, 128, splits=8)], ids=str)
def test_splits_give_the_same_bits_every_time(config):
    a, b = oracle.operand(0, (256, 8192)), oracle.operand(1, (8192, 1024))
    with able_to_run(config):
        runs = {np.asarray(gemm(a, b, out_dtype="float32", config=config)).tobytes() for _ in range(20)}
    assert len(runs) == 1
