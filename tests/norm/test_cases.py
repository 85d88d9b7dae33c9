"""`rms_norm` and its gradients against float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from jaxattn import NormConfig, rms_norm
from jaxattn.configs.architectures import ARCHITECTURES
from jaxattn.configs.norm import NormProblem, rule
from tests.accuracy import assert_accurate, assert_same

BF16, FP16, FP32 = jnp.bfloat16, jnp.float16, jnp.float32
NARROW = NormConfig(rows=2, columns=16, warps=2, blocks=3)
"""It holds 256 columns, so a wider row takes several tiles."""

CASES = {
    "one channel": {"shape": (5, 1), "eps": 0.5},
    "one row": {"shape": (77,), "weight": None},
    "576": {"shape": (2, 7, 576), "residual": BF16},
    "2880, fp16": {"shape": (3, 2880), "dtype": FP16, "weight": FP16},
    "7168, fp32": {"shape": (3, 7168), "dtype": FP32, "residual": FP32},
    "32768": {"shape": (2, 32768), "weight": BF16},
    "wider than registers": {"shape": (2, 40001), "residual": BF16},
    "fp32 residual stream": {"shape": (5, 200), "residual": FP32},
    "fp32 to bf16": {"shape": (5, 200), "dtype": FP32, "out_dtype": BF16},
    "no eps, ragged rows": {"shape": (11, 40), "eps": 0.0, "config": NARROW},
    "several tiles across": {"shape": (7, 300), "residual": BF16, "config": NARROW},
}


def normal(seed, shape, dtype=FP32):
    return None if dtype is None else np.random.default_rng(seed).normal(size=shape).astype(dtype)


def oracle(x, weight, residual, d_normed, d_total, eps):
    """The results and the gradients. The sum is normalised as it is returned: rounded."""
    total = x if residual is None else x.astype(FP32) + residual.astype(FP32)
    total = total.astype(x.dtype if residual is None or residual.dtype == x.dtype else FP32).astype(np.float64)
    factor, dy = 1.0 if weight is None else weight.astype(np.float64), d_normed.astype(np.float64)
    rms = np.sqrt(np.mean(total**2, -1, keepdims=True) + eps)
    dx = dy * factor / rms - total * np.mean(dy * factor * total, -1, keepdims=True) / rms**3
    dx = dx if residual is None else dx + d_total.astype(np.float64)
    d_weight = (dy * total / rms).reshape(-1, x.shape[-1]).sum(0)
    return {"normed": total / rms * factor, "total": total, "x": dx, "weight": d_weight, "residual": dx}


def step(arrays, d_normed, d_total, **options):
    out, pull = jax.vjp(lambda arrays: rms_norm(**arrays, **options), arrays)
    if "residual" in arrays:
        return {"normed": out[0], "total": out[1], **pull((d_normed, d_total))[0]}
    return {"normed": out, **pull(d_normed)[0]}


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(name):
    defaults = {"dtype": BF16, "weight": FP32, "residual": None, "eps": 1e-6, "out_dtype": None, "config": None}
    case = defaults | CASES[name]
    shape, options = case["shape"], {key: case[key] for key in ("eps", "out_dtype")}
    x, weight = normal(0, shape, case["dtype"]), normal(1, shape[-1], case["weight"])
    residual, d_total = normal(2, shape, case["residual"]), normal(3, shape, case["residual"])
    d_normed = normal(4, shape, case["out_dtype"] or case["dtype"])
    arrays = {
        key: value for key, value in {"x": x, "weight": weight, "residual": residual}.items() if value is not None
    }
    exact = oracle(x, weight, residual, d_normed, d_total, case["eps"])
    plain, default, kernels = (
        jax.jit(functools.partial(step, **options, **how))(arrays, d_normed, d_total)
        for how in ({"implementation": "xla"}, {}, {"implementation": "triton", "config": case["config"]})
    )
    for key, value in plain.items():
        assert default[key].dtype == kernels[key].dtype == value.dtype
        scale = np.abs(exact[key]).max()
        np.testing.assert_allclose(np.float64(value), exact[key], atol=2**-6 * scale, err_msg=key)
        for got in (default, kernels):
            assert_accurate(key, got[key], value, exact[key], cancelled=4 * scale)


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e4m3fnuz])
@pytest.mark.parametrize(
    ("group", "config"), [(None, None), (128, None), (24, None), (512, None), (8, NARROW), (None, NARROW)], ids=str
)
def test_fp8(group, config, dtype):
    x, weight, residual = normal(0, (5, 300), BF16), normal(1, 300), normal(2, (5, 300), BF16)
    exact = oracle(x, weight, residual, x, x, 1e-6)
    options = {"out_dtype": dtype, "group_size": group, "implementation": "triton", "config": config}
    got, total = jax.jit(functools.partial(rms_norm, **options))(x, weight, residual=residual)
    size = group or 300
    scales = np.maximum.reduceat(np.abs(exact["normed"]), range(0, 300, size), -1) / float(jnp.finfo(dtype).max)
    assert (got.block, got.dtype) == ((group,), dtype)
    np.testing.assert_array_equal(np.float64(total), exact["total"])
    np.testing.assert_allclose(got.scales, scales, rtol=1e-6)
    values = exact["normed"] / np.repeat(scales, size, -1)[:, :300]
    np.testing.assert_allclose(np.float64(got.values), values, rtol=2**-4, atol=2**-10)


@pytest.mark.parametrize("implementation", ["triton", "xla"])
def test_beside_an_fp8_result_only_the_sum_has_a_derivative(implementation):
    x = normal(0, (3, 16))
    norm = functools.partial(rms_norm, residual=x, out_dtype=jnp.float8_e4m3fn, implementation=implementation)
    np.testing.assert_array_equal(jax.grad(lambda x: 3 * norm(x)[1].sum())(x), np.full_like(x, 3))
    with pytest.raises(TypeError, match="a Quantized result has no derivative"):
        jax.grad(lambda x: norm(x)[0].dequantize().sum())(x)


@pytest.mark.parametrize("argument", range(3))
def test_one_gradient_alone(argument):
    arrays = normal(0, (3, 40)), normal(1, 40), normal(2, (3, 40))

    def loss(x, weight, residual, implementation):
        return jnp.sum(rms_norm(x, weight, residual=residual, implementation=implementation)[0] * arrays[0])

    assert_same(*(jax.jit(jax.grad(loss, argument), static_argnums=3)(*arrays, how) for how in ("triton", "xla")))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("spec", [jax.P("a", "b"), jax.P("a", None, "b")], ids=["rows", "channels"])
def test_a_mesh(kind, spec):
    if jax.device_count() < 4:
        pytest.skip("needs four devices")
    x, weight = normal(0, (2, 4, 32)), normal(1, 32)
    expected = step({"x": x, "weight": weight}, x, None, implementation="xla")
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (kind, kind))):

        def loss(x, weight):
            return jnp.sum(rms_norm(x, weight, implementation="triton") * jax.lax.stop_gradient(x))

        got = jax.jit(jax.grad(loss, (0, 1)))(jax.device_put(x, spec), weight)
    assert_same(got, (expected["x"], expected["weight"]))


@pytest.mark.parametrize("arch", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_the_rule_is_legal_and_reads_a_model_s_rows_once(arch):
    for width in (*range(1, 20000, 61), 576, 2880, 3072, 7168, 16384, 32768, 2**20):
        for height, loaded, group, backward in [(1, 2, 0, 0), (8192, 4, 128, 0), (3, 4, 0, 1), (8192, 12, 0, 1)]:
            problem = NormProblem(1, height, width, loaded, min(group, width), bool(backward))
            config = rule(problem, arch).config
            assert config.broken_limit(problem, arch) is None, problem
            assert config.tiling(problem, arch).across == 1 or width > (16384 if backward else 32768), problem


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": np.float32(1)}, ValueError, r"x must have shape \[..., D\]"),
        ({"x": np.ones(4, np.int32)}, TypeError, "x must be of floating type"),
        ({"weight": np.ones(3)}, ValueError, r"weight must have .* \(4,\), got \(3,\)"),
        ({"residual": np.ones(4)}, ValueError, r"residual must have the shape of x, \(2, 4\)"),
        ({"eps": -1.0}, ValueError, "eps must be 0 or more"),
        ({"out_dtype": jnp.int32}, TypeError, "out_dtype must be"),
        ({"group_size": 2}, ValueError, "needs an FP8 type in out_dtype"),
        ({"group_size": 0, "out_dtype": jnp.float8_e4m3fn}, ValueError, "group_size must be positive"),
        ({"config": NormConfig(3, 4, 2)}, ValueError, "rows must be one of"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        rms_norm(**{"x": np.ones((2, 4), np.float32)} | options)
