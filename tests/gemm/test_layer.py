"""The norm, the residual, and weights that come as a pair."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn import HopperGemm, PortableGemm, gated, gemm
from tests.accuracy import assert_accurate, assert_same
from tests.gemm import oracle
from tests.gemm.oracle import numbers, operand
from tests.gemm.test_cases import FN, able_to_run
from tests.gemm.test_transforms import exact_gradients


def scaled_by(beta):
    return gated(lambda gate, up: jax.nn.silu(beta * gate) * up)


@pytest.mark.parametrize("activation", [None, "swiglu", scaled_by])
@pytest.mark.parametrize("moved", [(0, 1, 2, 3, 4), (1,), (3,)], ids=str)
def test_derivatives_in_both_modes(activation, moved):
    primals = [operand(i, shape, "float32") for i, shape in enumerate([(2, 5, 8), (8, 6), (8, 6), (2, 5, 6), ()])]

    def ours(a, gate, up, residual, beta):
        function = activation(beta) if callable(activation) else activation
        return gemm(
            a, (gate, up) if activation else gate, activation=function, residual=residual, implementation="triton"
        )

    def by_hand(a, gate, up, residual, beta):
        return (
            jax.nn.silu((beta if callable(activation) else 1) * a @ gate) * (a @ up) if activation else a @ gate
        ) + residual

    def derivatives(function):
        def partly(*some):
            return function(*(dict(enumerate(primals)) | dict(zip(moved, some, strict=True))).values())

        some = [primals[i] for i in moved]
        return jax.jit(lambda: (jax.jvp(partly, some, some), jax.vjp(partly, *some)[1](primals[3])))()

    with jax.default_matmul_precision("highest"):
        assert_same(derivatives(ours), derivatives(by_hand))


@pytest.mark.parametrize("config", [PortableGemm(), HopperGemm(64, 128, 128)], ids=str)
def test_a_quantised_pair_keeps_its_own_scales(config):
    a, pair = (
        operand(0, (20, 144), FN, (128,)),
        tuple(operand(i, (128, 144), FN, (None, None), 0.1 * i) for i in (1, 2)),
    )
    run = functools.partial(gemm, a, pair, transpose_b=True, activation="swiglu")
    with able_to_run(config):
        got = run(config=config)
    exact = oracle.gemm(a, np.concatenate([numbers(x) for x in pair]), transpose_b=True, activation="swiglu")
    assert_accurate("product", got, run(implementation="xla"), exact)


def test_the_norm_and_its_gradient():
    a, b, weight, cotangent = operand(0, (5, 24)), operand(1, (24, 8)), operand(2, (24,), "float32"), operand(3, (5, 8))

    def step(implementation):
        out, pull = jax.vjp(lambda w: gemm(a, b, norm_weight=w, eps=0.5, implementation=implementation), weight)
        return out, *pull(cotangent)

    unit = numbers(a) / np.sqrt(np.mean(numbers(a) ** 2, -1, keepdims=True) + 0.5)
    d_normed = exact_gradients(unit, b, np.zeros(8), cotangent)[0]
    exact = oracle.gemm(unit * numbers(weight), b), (d_normed * unit).sum(0)
    for name, *three in zip(("out", "weight"), step("triton"), step("xla"), exact, strict=True):
        assert_accurate(name, *three, dtype=jnp.bfloat16)


@pytest.mark.parametrize("axes", [(0, None), (None, 0)], ids=str)
def test_vmap_with_a_residual(axes):
    (a, residual), b = (operand(i, (3, 5, 8)[axis is None :]) for i, axis in enumerate(axes)), operand(2, (8, 8))
    got, plain = (
        jax.vmap(lambda a, r, how=how: gemm(a, b, residual=r, implementation=how), axes)(a, residual)
        for how in ("triton", "xla")
    )
    assert_accurate("result", got, plain, oracle.gemm(a, b, residual=residual))


@pytest.mark.parametrize("config", [PortableGemm(splits=2), HopperGemm(64, 64)], ids=str)
def test_the_manuals_epilogue(config, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text(encoding="utf-8")
    [(source, call)] = re.findall(r"(?s)### An epilogue.*?```text\n(.*?)```.*?`(Epilogue\(.*?\))`", page)
    header = "from jaxattn.kernels.gemm.epilogue import example_start, tl, triton\n"
    (tmp_path / "manual_epilogue.py").write_text(header + source)
    monkeypatch.syspath_prepend(tmp_path)
    from jaxattn.lowering.gemm.launches import product

    a, b, weights = operand(0, (11, 104)), operand(1, (104, 56)), operand(2, (11,), "float32")
    names = vars(__import__("manual_epilogue")) | {"Epilogue": product.Epilogue, "row_weights": np.asarray(weights)}
    monkeypatch.setattr(product.BaseProduct, "epilogue", lambda self: eval(call, names, {"self": self}))
    with able_to_run(config):
        got = gemm(a, b, config=config)
    exact = oracle.gemm(a, b) * numbers(weights)[:, None]
    assert_accurate("product", got, exact, exact)
