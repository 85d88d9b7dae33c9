"""One table of cases, with every gradient. Without a GPU, the sm90 kernels run in the simulator."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn import HopperGemm, PortableGemm, fp8_dtype, mlp
from tests.accuracy import assert_accurate
from tests.gemm.oracle import CLAMPED, STEPPED, numbers, operand
from tests.gemm.test_cases import FN, able_to_run
from tests.mlp import oracle

P, H = PortableGemm, HopperGemm
SQUARE, WIDE = H(128, 128), H(64, 256, stages=3)
BIASES = ("up_bias", "down_bias")


class Case(NamedTuple):
    sizes: tuple[Any, int, int]
    configs: tuple[Any, ...] = (None,)
    activation: Any = "swiglu"
    options: Any = None

    def arguments(self):
        given = oracle.arrays(*self.sizes, **self.options or {})
        return given, operand(7, given["x"].shape, given["x"].dtype)


CASES = {
    # In the simulator a program takes several of these tiles, so every ring wraps round.
    "many tiles": Case(((300,), 136, 392), (H(), H(64, 128, stages=2), SQUARE, WIDE)),
    "one step": Case(((70,), 24, 72), (None, H(128, 96), H(16, 32))),
    "every option": Case(
        ((2, 3, 9), 72, 40), (None, H(64, 128)), options={"extras": (*BIASES, "norm_weight", "residual")}
    ),
    "split": Case(((20,), 136, 40), (P(splits=2), H(64, 128, splits=2))),
    "a pair": Case(
        ((70,), 136, 72),
        (None, P(splits=2), H(), H(64, 128, splits=2), SQUARE),
        "geglu",
        {"pair": True, "extras": BIASES},
    ),
    "not gated": Case(((70,), 24, 200), (None, H(128, 192), SQUARE), "gelu", {"halves": 1}),
    "relu2": Case(((20,), 24, 40), activation="relu2", options={"halves": 1}),
    "no activation": Case(((), 24, 40), activation=None, options={"halves": 1}),
    "clamped": Case(((70,), 24, 72), (None, H()), CLAMPED),
    "a table": Case(((20,), 24, 40), activation=STEPPED, options={"pair": True}),
    "fp16": Case(((70,), 24, 72), (None, H(), SQUARE), options={"dtype": "float16", "extras": ("residual",)}),
    "fp32": Case(((20,), 17, 33), options={"dtype": "float32"}),
}


def check(got, plain, exact, dtype):
    assert jax.tree.map(lambda x: x.dtype, got) == jax.tree.map(lambda x: x.dtype, plain)
    for name in got:
        assert_accurate(name, oracle.joined(got[name]), oracle.joined(plain[name]), exact[name], dtype=dtype)


@functools.cache
def expected(name):
    arguments, activation = CASES[name].arguments(), CASES[name].activation
    plain = jax.jit(functools.partial(oracle.step, activation=activation, implementation="xla"))
    return plain(*arguments), oracle.exact_step(*arguments, activation)


@pytest.mark.parametrize(
    ("name", "config"), [(name, config) for name, case in CASES.items() for config in case.configs], ids=str
)
@pytest.mark.shares_references
def test_kernels(name, config):
    (given, cotangent), how = CASES[name].arguments(), {"implementation": "triton", "config": config}
    with able_to_run(config), jax.default_matmul_precision("highest"):
        got = jax.jit(functools.partial(oracle.step, activation=CASES[name].activation, **how))(given, cotangent)
        check(got, *expected(name), given["x"].dtype)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.shares_references
def test_dispatch_and_plain_jax(name):
    (given, cotangent), activation = CASES[name].arguments(), CASES[name].activation
    with jax.default_matmul_precision("highest"):
        got, (plain, exact) = (
            jax.jit(functools.partial(oracle.step, activation=activation))(given, cotangent),
            expected(name),
        )
    check(got, plain, exact, given["x"].dtype)
    assert max(errors(plain, exact).values()) < max(2 * jnp.finfo(given["x"].dtype).eps, 1e-6)


def errors(got, exact):
    """Relative, in the 2-norm."""
    norm = np.linalg.vector_norm
    return {name: norm(numbers(oracle.joined(x)) - exact[name]) / norm(exact[name]) for name, x in got.items()}


def test_quantised_weights():
    given = oracle.arrays((9,), 136, 72)
    given |= {"up": operand(1, (136, 144), FN, (128, 128), 0.1), "down": operand(2, (72, 136), FN, (None, 1), 0.1)}
    cotangent = operand(7, (9, 136))
    got, plain = (oracle.step(given, cotangent, implementation=how) for how in ("triton", "xla"))
    check(got, plain, oracle.exact_step(given, cotangent), jnp.bfloat16)


FP8_ERROR = 3 * 2**-3 / 12**0.5 * 0.75
"""Nine roundings lead to a gradient, and add as squares. Each is within a step of 1/8, at 3/4 of its binade."""


@pytest.mark.parametrize(
    ("sizes", "options", "config"),
    [
        (((2, 75), 136, 72), {"extras": (*BIASES, "norm_weight", "residual")}, None),
        (((144,), 144, 128), {"extras": ("residual",)}, H(128, 256, 128)),
        (((144,), 144, 256), {"pair": True}, H(128, 128, 128, 3)),
        (((2, 40), 48, 256), {"pair": True}, H(64, 256, 128, 3)),
        (((20,), 40, 136), {"pair": True, "dtype": "float32"}, None),
    ],
    ids=str,
)
def test_fp8(sizes, options, config):
    given = oracle.arrays(*sizes, **options)
    cotangent = operand(7, given["x"].shape, given["x"].dtype)
    exact, step = oracle.exact_step(given, cotangent), functools.partial(oracle.step, compute_dtype=fp8_dtype())
    with able_to_run(config):
        got = jax.jit(functools.partial(step, implementation="triton", config=config))(given, cotangent)
    plain = jax.jit(functools.partial(step, implementation="xla"))(given, cotangent)
    assert all(
        x.dtype == y.dtype
        for name in given
        for x, y in zip(*map(jax.tree.leaves, (got[name], given[name])), strict=True)
    )
    check(got, plain, exact, given["x"].dtype)
    for results in (got, plain):
        assert max(errors(results, exact).values()) < FP8_ERROR
        assert min(errors(results, exact)[name] for name in ("out", "x", "up", "down")) > FP8_ERROR / 8


@pytest.mark.parametrize("implementation", ["triton", "xla"])
def test_in_fp8_no_token_changes_another(implementation):
    given, cotangent = oracle.arrays((20,), 40, 24), operand(7, (20, 40), size=1e-7)
    step = jax.jit(functools.partial(oracle.step, compute_dtype=fp8_dtype(), implementation=implementation))
    calm = step(given, cotangent)
    wild = step(given | {"x": given["x"].at[3].mul(1e6).at[4, 0].set(np.nan)}, cotangent.at[3].mul(1e6))
    for name in ("out", "x"):
        np.testing.assert_array_equal(numbers(wild[name][5:]), numbers(calm[name][5:]))
        assert np.isnan(numbers(wild[name][4])).all()
    assert errors({"x": calm["x"]}, oracle.exact_step(given, cotangent))["x"] < FP8_ERROR


def test_a_narrower_compute_dtype():
    given, cotangent = oracle.arrays((20,), 24, 40, dtype="float32"), operand(7, (20, 24), "float32")
    got = oracle.step(given, cotangent, compute_dtype=jnp.bfloat16)
    assert {x.dtype for x in got.values()} == {np.dtype("float32")}
    assert all(2**-12 < error < 2**-6 for error in errors(got, oracle.exact_step(given, cotangent)).values())


@pytest.mark.parametrize("compute_dtype", [None, FN])
def test_inference_agrees_with_training(compute_dtype):
    given = oracle.arrays((20,), 24, 40, pair=True, extras=(*BIASES, "residual"))
    how = {"compute_dtype": compute_dtype, "implementation": "triton"}
    np.testing.assert_array_equal(mlp(**given, **how), oracle.step(given, given["x"], **how)["out"])
