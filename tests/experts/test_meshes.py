"""Tokens, hidden columns and experts, divided among devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from jaxattn import moe, ragged_dot
from tests.accuracy import assert_same
from tests.sharding import meshes
from tests.sharding.meshes import Case

# Draws of its own, so that importing this file changes no other test's inputs.
normal = functools.partial(meshes.normal, random=np.random.default_rng(0))

EXPERTS = np.random.default_rng(0).integers(-1, 5, (2, 6, 2), np.int32)
SIZES = np.int32([5, 0, 2, 4])


def layer(x, up, down, weights, up_bias, down_bias, **how):
    return moe(x, up, down, EXPERTS, weights, up_bias=up_bias, down_bias=down_bias, **how)


def layer_case(tokens, experts, hidden, split=False):
    columns, over = ((2, 8), (None, hidden)) if split else ((16,), (hidden,))
    return Case(
        layer,
        (normal(2, 6, 8), P(tokens)),
        (normal(4, 8, *columns), P(experts, None, *over)),
        (normal(4, 8, 8), P(experts, hidden)),
        (normal(2, 6, 2), P(tokens)),
        (normal(4, *columns), P(experts, *over)),
        (normal(4, 8), P(experts)),
    )


def product_case(rows, groups, k, n):
    def product(a, b, bias, **how):
        return ragged_dot(a, b, SIZES, bias=bias, activation="swiglu", **how)

    return Case(product, (normal(12, 8), P(rows, k)), (normal(4, 8, 8), P(groups, k, n)), (normal(4, 8), P(groups, n)))


SLOW = pytest.mark.slow
MOVES = {"all-reduce", "reduce-scatter"}


@pytest.mark.parametrize(
    ("case", "kind", "implementation", "allowed"),
    [
        pytest.param(layer_case("x", "y", None), "auto", None, MOVES, id="tokens and experts"),
        pytest.param(layer_case("x", None, "y", True), "explicit", None, MOVES, id="tokens and columns"),
        pytest.param(
            layer_case(None, "x", "y"),
            "auto",
            "triton",
            {*MOVES, "collective-permute"},
            id="joined columns",
            marks=SLOW,
        ),
        pytest.param(product_case("x", "y", None, None), "auto", None, None, id="rows and groups", marks=SLOW),
        pytest.param(product_case(None, None, "x", "y"), "explicit", None, None, id="k and n", marks=SLOW),
    ],
)
def test_results_and_gradients(case, kind, implementation, allowed):
    collectives = case.check(meshes.mesh(kind, (2, 2)), implementation)[1]
    assert allowed is None or set(collectives) <= allowed


@SLOW
def test_tokens_go_to_experts_that_lie_over_the_same_devices():
    case, mesh = layer_case("x", "x", None), meshes.mesh("auto", (2, 1))
    with jax.set_mesh(mesh):
        arrays = meshes.put(case.arrays, case.specs, mesh)
        text = jax.jit(functools.partial(case.function, implementation=None)).lower(*arrays).compile().as_text()
    assert "f32[2,8,16]" in text and "f32[4,8,16]" not in text


@SLOW
def test_the_passes_may_be_divided_differently():
    """The forward pass runs on one device. What it kept is of no use to two, which sort their own tokens."""
    case, mesh = layer_case("x", None, None), meshes.mesh("auto", (2, 1))
    with jax.default_matmul_precision("highest"):
        y, pull = jax.jit(lambda *arrays: jax.vjp(functools.partial(layer, implementation="triton"), *arrays))(
            *case.arrays
        )
        run = jax.jit(lambda pull, cotangent: pull(cotangent))
        assert_same(run(pull, meshes.put(jnp.abs(y), P("x"), mesh)), run(pull, jnp.abs(y)))
