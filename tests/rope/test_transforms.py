"""The RoPE ops under JAX's transformations, and what they refuse."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn import QuantizeConfig, RopeConfig, explain, qk_norm_rope_quant, rope
from tests.accuracy import assert_same
from tests.rope.oracle import E4M3, E8M0
from tests.rope.test_cases import ROWS, normal, tables

Q, K = normal(0, (2, 3, 4, 16), np.float32), normal(1, (2, 3, 2, 16), np.float32)
WEIGHT = normal(2, (16,), np.float32)
COS, SIN = tables(8)
POSITIONS = np.array([[4, 0, 9], [ROWS - 1, -1, 2]], np.int32)


def loss(q, k, weight, cos, positions, implementation):
    options = {"positions": positions, "implementation": implementation}
    q, k = qk_norm_rope_quant(q, k, cos, SIN, q_weight=weight, **options)
    return jnp.sin(q).sum() + jnp.sin(rope(k, cos, SIN, **options)).sum()


def assert_agrees(function, *args):
    """The kernels and the primitive's plain lowering against JAX's own rules, to the error of short fp32 sums."""
    expected = jax.jit(functools.partial(function, "xla"))(*args)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(expected))
    for implementation in ("triton", None):
        assert_same(jax.jit(functools.partial(function, implementation))(*args), expected)


def stacked(x, axis=0):
    return np.stack([x, np.flip(x)], axis)


@pytest.mark.parametrize(
    ("inner", "outer"),
    [
        ((0, None, None, None, None), (None, 2, 0, None, None)),
        ((None, None, None, None, 1), (None, None, None, 0, None)),
    ],
)
def test_nested_vmap_of_grad(inner, outer):
    args = [Q, K, WEIGHT, COS, POSITIONS]
    for axes in (inner, outer):
        args = [x if axis is None else stacked(x, axis) for x, axis in zip(args, axes, strict=True)]

    def function(implementation, *args):
        gradient = jax.value_and_grad(functools.partial(loss, implementation=implementation), (0, 1, 2))
        return jax.vmap(jax.vmap(gradient, inner), outer)(*args)

    assert_agrees(function, *args)


def test_grad_of_vmap_sums_over_examples_that_share_an_input():
    def function(implementation, x):
        def total(x):
            turn = lambda positions: rope(x, COS, SIN, positions=positions, implementation=implementation)  # noqa: E731
            return jnp.sin(jax.vmap(turn)(stacked(POSITIONS))).sum()

        return jax.grad(total)(x)

    assert_agrees(function, Q)


def test_vmap_quantises_and_copies_no_shared_operand():
    def function(q, implementation=None):
        one = functools.partial(qk_norm_rope_quant, k_dtype=E4M3, scale_dtype=E8M0, implementation=implementation)
        return jax.vmap(one, (0, None, None, None))(q, K, COS, SIN)[1]

    got, expected = function(stacked(Q), "triton"), function(stacked(Q), "xla")
    np.testing.assert_array_equal(got.dequantize(), expected.dequantize())
    [record] = explain(function, stacked(Q), arch="sm90")
    _, k, angles, *_ = record.launch.arguments
    assert (k.x.data.nbytes, angles.cos.data.nbytes) == (K.nbytes, COS.nbytes)


def test_eval_shape():
    q, k = jax.eval_shape(functools.partial(qk_norm_rope_quant, k_dtype=E4M3, group_size=4), Q, K, COS, SIN)
    assert (q.shape, q.dtype, k.shape, k.dtype, k.scales.shape) == (Q.shape, Q.dtype, K.shape, E4M3, (2, 3, 2, 4))


def fused(q=Q, k=K, cos=COS, sin=SIN, **options):
    return qk_norm_rope_quant(q, k, cos, sin, **options)


@pytest.mark.parametrize(
    ("message", "function", "at"),
    [
        ("no derivative in cos", lambda cos: rope(Q, cos, SIN), COS),
        ("no derivative in sin", lambda sin: fused(sin=sin)[0], SIN),
        ("Quantized result has no derivative", lambda k: fused(k=k, k_dtype=E4M3)[1].dequantize(), K),
        ("Quantized result has no", lambda w: fused(q_weight=w, q_dtype=E4M3, implementation="xla")[0].scales, WEIGHT),
        ("no second-order", jax.grad(lambda q: jnp.sin(fused(q)[0]).sum()), Q),
    ],
)
def test_no_gradient_is_silently_zero(message, function, at):
    with pytest.raises(TypeError, match=message):
        jax.eval_shape(jax.grad(lambda x: function(x).sum()), at)


def test_forward_mode_needs_plain_jax():
    with pytest.raises(TypeError, match=r'no forward-mode derivative.*implementation="xla"'):
        jax.jvp(fused, (Q,), (Q,))
    _, (along_cos, _) = jax.jit(lambda c: jax.jvp(lambda c: fused(cos=c, implementation="xla"), (c,), (c,)))(COS)
    assert along_cos[..., :8].all() and not along_cos[..., 8:].any()


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (ValueError, "turns 18 channels, but a head has 16", dict(zip(("cos", "sin"), tables(18), strict=True))),
        (ValueError, r"cos must be a table .* got shape \(4,\)", {"cos": COS[0]}),
        (ValueError, "the tables cos and sin have 0 rows", {"cos": COS[:0], "sin": SIN[:0]}),
        (ValueError, "sin must have the shape of cos", {"sin": SIN[1:]}),
        (TypeError, "cos must be of floating type", {"cos": POSITIONS}),
        (ValueError, r"q must have shape \[..., S, H, D\]", {"q": Q[0, 0]}),
        (ValueError, "k must have the shape of q", {"k": K[:, :2]}),
        (TypeError, "k must have the dtype of q", {"k": K.astype(np.float16)}),
        (TypeError, "bare float8_e4m3fn array.*Quantized", {"q": Q.astype(E4M3)}),
        (ValueError, r"positions must have shape \(2, 3\)", {"positions": POSITIONS.T}),
        (ValueError, r"positions must have shape \(2, 3\)", {"positions": 3}),
        (TypeError, "positions must be of integer type", {"positions": POSITIONS * 1.0}),
        (ValueError, r"k_weight must have shape \(16,\)", {"k_weight": WEIGHT[:8]}),
        (ValueError, "rotate must be", {"rotate": "middle"}),
        (TypeError, "interleaved must be a static", {"interleaved": "yes"}),
        (ValueError, "eps must be 0 or more", {"eps": -1.0}),
        (ValueError, "needs norm=True", {"eps": 1e-5, "norm": False}),
        (TypeError, "q_dtype must be float8_e4m3fn or", {"q_dtype": jnp.float8_e5m2}),
        (TypeError, "k_dtype must be .* got float16", {"k_dtype": np.float16}),
        (ValueError, "group_size must divide the head dimension, 16, got 5", {"group_size": 5, "k_dtype": E4M3}),
        (ValueError, "group_size must divide", {"group_size": 0, "k_dtype": E4M3}),
        (TypeError, "group_size must be a static integer", {"group_size": 4.0, "k_dtype": E4M3}),
        (ValueError, "group_size=4 needs an FP8 type", {"group_size": 4}),
        (ValueError, "scale_dtype=float8_e8m0fnu needs an FP8 type", {"scale_dtype": E8M0}),
        (TypeError, "scale_dtype must be float32 or", {"scale_dtype": jnp.bfloat16, "k_dtype": E4M3}),
        (ValueError, "implementation must be", {"implementation": "cuda"}),
        (TypeError, "config must be one of RopeConfig", {"config": QuantizeConfig(1024, 4)}),
        (ValueError, "rows must be one of", {"config": RopeConfig(3, 1, 4)}),
        (ValueError, "each thread would hold", {"config": RopeConfig(128, 16, 2)}),
    ],
)
def test_bad_arguments(error, message, options):
    with pytest.raises(error, match=message):
        fused(**options)


def test_a_head_too_large_for_the_kernels_goes_to_plain_jax():
    x = jax.ShapeDtypeStruct((1, 1, 8192), jnp.bfloat16)
    [record] = explain(rope, x, COS, SIN, arch="sm90")
    assert record.kernel == "xla"
    with pytest.raises(ValueError, match="head dimension is 8192, and the kernels take up to 4096"):
        jax.eval_shape(functools.partial(rope, implementation="triton"), x, COS, SIN)
