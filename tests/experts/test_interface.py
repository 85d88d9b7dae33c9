"""Quantised weights, FP8, derivatives of other kinds, errors, and what is launched."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from typer.testing import CliRunner

from jaxattn import HopperGemm, HopperServingGemm, PortableGemm, explain, fp8_dtype, gated, moe, ragged_dot
from jaxattn.tools.cli import app
from jaxattn.tools.workloads.moe import Moe
from tests.accuracy import assert_accurate, assert_same
from tests.experts import oracle
from tests.experts.test_moe import Case
from tests.gemm.oracle import numbers, operand
from tests.gemm.test_cases import able_to_run

GPU = pytest.mark.gpu
MXFP4 = {"dtype": "float4_e2m1fn", "scale_dtype": "float8_e8m0fnu"}
SERVING = HopperServingGemm(16, 128, 64, 2)


def like(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.mark.parametrize(
    ("tokens", "kind", "transposed", "config"),
    [
        (3, MXFP4 | {"block": (32,)}, True, PortableGemm(16, 64, 32)),
        pytest.param(3, {}, False, SERVING, marks=GPU),
        pytest.param(16, {}, True, PortableGemm(16, 64, 64), marks=GPU),
        pytest.param(2, MXFP4 | {"block": (32,)}, True, HopperServingGemm(8, 128, 64, 2, 2), marks=GPU),
        pytest.param(2, MXFP4 | {"block": (32, 1)}, False, HopperServingGemm(8, 128, 64, 2, 2), marks=GPU),
        pytest.param(70, MXFP4 | {"block": (32,)}, True, None, marks=GPU),
        pytest.param(70, {"dtype": "uint4", "block": (64, 1)}, False, SERVING, marks=GPU),
        pytest.param(2, MXFP4 | {"block": (32,)}, True, HopperServingGemm(8, 128, 64, 2, 3), marks=GPU),
        pytest.param(70, {"dtype": "int4", "block": (64,)}, True, HopperServingGemm(16, 128, 64, 2, 3), marks=GPU),
        pytest.param(900, {"dtype": "float8_e4m3fn", "block": (128, 128)}, False, None, marks=GPU),
        pytest.param(70, {"dtype": "int4", "block": (None,)}, True, PortableGemm(), marks=GPU),
    ],
    ids=str,
)
def test_few_tokens_and_quantised_weights(tokens, kind, transposed, config):
    inner = 192 if config and config.splits == 3 else 128
    case = Case(((tokens,), 192, inner, 7, 2), transpose_weights=transposed, bias=True)
    given, cotangent = case.arguments()
    if kind:
        given |= {name: operand(8, given[name].shape, **kind, size=0.07) for name in ("up", "down")}
    with able_to_run(config):
        got = jax.jit(functools.partial(moe, **case.options, implementation="triton", config=config))(**given)
    plain = jax.jit(functools.partial(moe, **case.options, implementation="xla"))(**given)
    assert_accurate("out", got, plain, oracle.moe(given, cotangent, **case.options)["out"])


@GPU
@pytest.mark.parametrize(
    "how", [{"config": HopperGemm(128, 128, 128)}, {"implementation": "portable"}, {"implementation": "xla"}], ids=str
)
def test_fp8_training(how):
    """A result has passed through up to three products, each of two operands that are off by 2.7%."""
    given, cotangent = Case(((90,), 144, 128, 3, 2)).arguments()
    with able_to_run(how.get("config")):
        got = jax.jit(functools.partial(oracle.step, moe, compute_dtype=fp8_dtype(), **how))(given, cotangent)
    exact, norm = oracle.moe(given, cotangent), np.linalg.vector_norm
    for name, x in got.items():
        assert 0.02 < norm(numbers(x) - exact[name]) / norm(exact[name]) < 0.027 * 8**0.5, name


@GPU
def test_gradients_beside_quantised_weights_whose_gate_has_an_axis():
    given, cotangent = Case(((40,), 64, 32, 3, 2), split=True).arguments(poisoned=False)
    given["up"] = operand(8, given["up"].shape, "int8", (32, 1, 1), size=0.1)
    got, plain = (
        jax.jit(functools.partial(oracle.step, moe, implementation=how))(given, cotangent) for how in ("triton", "xla")
    )
    exact = oracle.moe(given, cotangent)
    for name, x in got.items():
        assert_accurate(name, x, plain[name], exact[name], dtype="bfloat16")


@GPU
def test_an_activation_has_gradients_in_what_it_closes_over():
    given, _ = Case(((9,), 8, 8, 3, 2), dtype="float32").arguments(poisoned=False)
    sizes = np.int32([2, 0, 4])

    def total(slope, x, implementation):
        how = {"activation": gated(lambda gate, up: jnp.tanh(slope * gate) * up), "implementation": implementation}
        return moe(**given | {"x": x}, **how).sum() + ragged_dot(x, given["up"], sizes, **how).sum()

    with jax.default_matmul_precision("highest"):
        got, plain = (
            jax.jit(jax.grad(total, (0, 1)), static_argnums=2)(0.5, given["x"], how) for how in ("triton", "xla")
        )
        ends = [total(0.5 + step, given["x"], "xla") for step in (-0.01, 0.01)]
    assert_same(got, plain)
    np.testing.assert_allclose(got[0], (ends[1] - ends[0]) / 0.02, rtol=0.01)


def test_ragged_dot_is_jaxs_own_in_forward_mode_and_to_second_order():
    a, b, sizes = operand(0, (9, 4), "float32"), operand(1, (3, 4, 5), "float32"), np.int32([2, 0, 4])

    def curvature(product):
        gradient = jax.grad(lambda a, b: jnp.sin(product(a, b, sizes)).sum(), (0, 1))
        return jax.jvp(gradient, (a, b), (a, b))

    with jax.default_matmul_precision("highest"):
        assert_same(*jax.jit(lambda: (curvature(ragged_dot), curvature(jax.lax.ragged_dot)))())


def test_what_is_launched_and_kept():
    def kernels(function, call):
        return [record.kernel for record in explain(function, call.like(), arch="sm90")]

    few, many = Moe(4, 256, 128, 8, 2), Moe(4096, 256, 128, 8, 2, grad=True)
    assert len(kernels(few.run, few)) == 3
    assert kernels(many.run, many).count("ragged_sm90") == 6
    kept = jax.eval_shape(lambda x: jax.vjp(lambda y: many.forward(x | {"x": y}), x["x"])[1], many.like())
    assert max(x.size for x in jax.tree.leaves(kept)) < 4096 * 2 * 256


X, UP, DOWN, EXPERTS = like(5, 8), like(3, 8, 12), like(3, 6, 8), like(5, 2, dtype=jnp.int32)
SIZES = like(3, dtype=jnp.int32)


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        (ragged_dot, (X, DOWN, SIZES), r"b must be \[G, 8, N\] to go with a \(5, 8\)"),
        (ragged_dot, (X, UP, EXPERTS), r"group_sizes must be \[3\]"),
        (ragged_dot, (X, UP, like(3)), "group_sizes must be of integer type"),
        (functools.partial(ragged_dot, config=PortableGemm(splits=2)), (X, UP, SIZES), "splits must be 1"),
        (moe, (X, UP, like(3, 5, 8), EXPERTS, like(5, 2)), r"up must be \[3, 8, 10\] or \[3, 8, 2, 5\]"),
        (moe, (X, UP, DOWN, SIZES, like(3)), r"experts must be \[5, top\]"),
        (moe, (X, UP, DOWN, EXPERTS, like(5, 3)), "weights must have the shape of experts"),
        (functools.partial(moe, up_bias=np.ones(12)), (X, UP, DOWN, EXPERTS, like(5, 2)), r"up_bias must be \[3, 12\]"),
    ],
    ids=range(8),
)
def test_errors(op, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(op, *arguments)


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() == "gpu", reason="there it times the real sizes")
def test_bench():
    result = CliRunner().invoke(app, ["bench", "experts", "--table", "ragged"])
    assert result.exit_code == 0 and "geomean" in result.output, result.output
