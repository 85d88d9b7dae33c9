"""Weights of 8 and 4 bits: their formats, and how checkpoints pack them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn import Quantized, gemm, mlp, quantize
from tests.accuracy import assert_accurate
from tests.gemm import oracle

E2M1, E8M0 = "float4_e2m1fn", "float8_e8m0fnu"
E2M1_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def both(function, *arguments):
    return jax.jit(lambda *x: [function(*x, implementation=how) for how in ("triton", "xla")])(*arguments)


@pytest.mark.parametrize(
    ("dtype", "scale_dtype", "largest"),
    [("int8", "float32", 127), ("int4", "bfloat16", 7), ("uint4", "float16", 15), (E2M1, E8M0, 6)],
)
@np.errstate(invalid="ignore")
def test_quantize_takes_the_nearest_value(dtype, scale_dtype, largest):
    x = np.random.default_rng(0).normal(0.5, size=(6, 64)).astype(np.float32)
    x[1] *= 1e-6  # Under fp16's normal numbers
    x[2], x[3, 0], x[3, 32] = 0, np.nan, -np.inf
    blocks = np.delete(x, 3, 0).reshape(5, 2, 32)
    for got in both(lambda x, **how: quantize(x, (32,), dtype=dtype, scale_dtype=scale_dtype, **how), x):
        assert not np.isfinite(oracle.numbers(got)[3]).any()
        scales = np.delete(oracle.numbers(got.scales), 3, 0)
        span = np.ptp(np.pad(blocks, [(0, 0), (0, 0), (0, 1)]), -1) if dtype == "uint4" else np.abs(blocks).max(-1)
        wanted = np.maximum(span, 1e-12) / largest
        if scale_dtype == E8M0:
            np.testing.assert_array_equal(scales, 2 ** np.ceil(np.log2(wanted)))
        else:
            np.testing.assert_allclose(scales, wanted, jnp.finfo(scale_dtype).eps, 2**-24 * (scale_dtype == "float16"))
        zero = np.delete(oracle.numbers(got.zero_points), 3, 0)[..., None] if dtype == "uint4" else 0
        grid = E2M1_VALUES if dtype == E2M1 else np.arange(0 if dtype == "uint4" else -largest, largest + 1)
        nearest = np.abs(blocks[..., None] - ((grid - zero) * scales[..., None])[:, :, None]).min(-1)
        error = np.abs(np.delete(oracle.numbers(got), 3, 0).reshape(blocks.shape) - blocks)
        assert (error <= nearest + 1e-4 * scales[..., None]).all()


def test_given_scales_saturate_and_keep_nan():
    x = np.float32([[2.5, -300], [1, np.nan]])
    for got in both(lambda x, **how: quantize(x, (None,), dtype="int4", scales=np.ones((2, 1), "f"), **how), x):
        np.testing.assert_array_equal(oracle.numbers(got), [[2, -7], [np.nan, np.nan]])


def test_from_packed_takes_the_low_nibble_first():
    packed, ones = np.arange(256, dtype=np.uint8).reshape(8, 32), np.ones((8, 1), np.float32)
    codes = np.stack([packed & 15, packed >> 4], -1).reshape(8, 64).astype(int)
    for dtype, expected in {"uint4": codes, "int4": (codes ^ 8) - 8, E2M1: E2M1_VALUES[codes]}.items():
        weights = Quantized.from_packed(packed, ones, (None,), dtype=jnp.dtype(dtype))
        np.testing.assert_array_equal(oracle.numbers(weights), expected)
        got = gemm(jnp.eye(64, dtype=jnp.bfloat16), weights, transpose_b=True, implementation="triton")
        np.testing.assert_array_equal(oracle.numbers(got).T, expected)


def test_activations_have_gradients_beside_quantised_weights():
    x = oracle.operand(0, (5, 64), "float32")
    up, down = oracle.operand(1, (64, 64), "uint4", (32, 1), 0.1), oracle.operand(2, (32, 16), "int8", (None, 1))

    def gradients(up, down):
        return [jax.grad(f)(x) for f in (lambda x: mlp(x, up, down).sum(), lambda x: gemm(x, up).sum())]

    with jax.default_matmul_precision("highest"):
        got, plain = jax.jit(lambda *w: (gradients(*w), gradients(*(y.dequantize() for y in w))))(up, down)
    np.testing.assert_allclose(got[0], plain[0], atol=1e-4)
    assert_accurate("gradient", got[1], plain[1], np.tile(oracle.numbers(up).sum(1), (5, 1)))


INT4, BYTES, ONE = oracle.operand(0, (32, 8), "int4", (None, 1)), np.zeros((4, 4), np.uint8), np.ones((1, 1), "f")
WHOLE = (None, None)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (TypeError, "zero_points go with uint8 or uint4", lambda: Quantized(BYTES.view("i1"), ONE, WHOLE, ONE)),
        (ValueError, "zero_points must have the shape of scales", lambda: Quantized(BYTES, ONE, WHOLE, BYTES)),
        (TypeError, "bytes must be a uint8", lambda: Quantized.from_packed(ONE, ONE, WHOLE, dtype=jnp.int4)),
        (
            TypeError,
            "dtype must be int4 or .* got int8",
            lambda: Quantized.from_packed(BYTES, ONE, WHOLE, dtype="int8"),
        ),
        (ValueError, "scales cannot be given for uint4", lambda: quantize(ONE, WHOLE, dtype="uint4", scales=ONE)),
        (TypeError, "a must have FP8 values", lambda: gemm(INT4, np.ones((8, 8), "f"))),
        (TypeError, "k must have FP8 values", lambda: jaxattn.flash_attention(ONE[None], INT4, INT4)),
    ],
)
def test_bad_arguments(error, message, call):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.gpu
@pytest.mark.parametrize("inputs", ["bfloat16", "float16"])
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "int8", "uint8", "int4", "uint4", E2M1])
def test_every_code_is_widened_exactly(dtype, inputs):
    codes = (np.arange(256) % (1 << jax.dtypes.itemsize_bits(dtype))).astype(np.uint8)
    weights = Quantized(np.tile(codes, (8, 1)).view(jnp.dtype(dtype)), ONE, WHOLE)
    got = gemm(np.full((1, 8), 1 / 8, jnp.dtype(inputs)), weights, implementation="triton")
    np.testing.assert_array_equal(oracle.numbers(got)[0], oracle.numbers(weights)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [3, 200])
@pytest.mark.parametrize(
    ("scale_dtype", "zero_dtype"), [("float32", "int32"), ("float16", "uint4"), ("bfloat16", "int8"), (E8M0, "uint8")]
)
def test_scales_and_zero_points_of_each_dtype(rows, scale_dtype, zero_dtype):
    x = oracle.operand(0, (rows, 1056), "float16" if scale_dtype == "float16" else "bfloat16")
    w = oracle.operand(1, (1056, 352), "uint4", (64, 1), 0.03, scale_dtype=scale_dtype)
    w = Quantized(w.values, w.scales, w.block, w.zero_points.astype(zero_dtype))
    assert_accurate("product", *both(gemm, x, w), oracle.gemm(x, w))


def test_a_norm_and_its_product_on_a_mesh_that_divides_k():
    x, weight, w = (
        oracle.operand(0, (4, 128)),
        oracle.operand(1, (128,)),
        oracle.operand(2, (128, 16), "uint4", (32, 1)),
    )
    mesh = jax.make_mesh((min(jax.device_count(), 2),), ("k",))
    given = jax.device_put((x, w), (jax.NamedSharding(mesh, jax.P(None, "k")), jax.NamedSharding(mesh, jax.P("k"))))
    got, plain = (jax.jit(lambda x, w: gemm(x, w, norm_weight=weight, eps=0.1))(*each) for each in (given, (x, w)))
    assert_accurate("product", got, plain, oracle.gemm(x, w, norm_weight=weight, eps=0.1))
