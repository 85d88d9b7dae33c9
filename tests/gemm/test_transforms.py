import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn import HopperGemm, PortableGemm, Quantized, explain, gated, gemm, quantize
from tests.accuracy import assert_accurate
from tests.gemm import oracle
from tests.gemm.oracle import numbers, operand
from tests.gemm.test_cases import FN, able_to_run

kernels = functools.partial(gemm, implementation="triton")
plain = functools.partial(gemm, implementation="xla")


def exact_gradients(a, b, bias, cotangent, transpose_b=False, activation=None, out_dtype=None):
    a, b = numbers(a), numbers(b).T if transpose_b else numbers(b)
    inside, function = a @ b + numbers(bias), oracle.ACTIVATIONS[activation]
    # An output depends on one column of each half, so a whole half can be nudged at once.
    halves = np.repeat(np.eye(2), b.shape[1] // 2, 1) if cotangent.shape[-1] < b.shape[1] else [1]
    slopes = [(function(inside + 1e-6 * half) - function(inside - 1e-6 * half)) / 2e-6 for half in halves]
    d_inside = np.concatenate([numbers(cotangent) * slope for slope in slopes], -1)
    rows = d_inside.reshape(-1, b.shape[1])
    d_b = a.reshape(-1, a.shape[-1]).T @ rows
    return d_inside @ b.T, d_b.T if transpose_b else d_b, rows.sum(0)


@pytest.mark.parametrize(
    ("options", "config"),
    [
        ({}, None),
        ({"transpose_b": True, "activation": "swiglu"}, PortableGemm(16, 32, 32)),
        ({"activation": "gelu"}, HopperGemm(64, 128)),
        ({"transpose_b": True}, HopperGemm(64, 64)),
        ({"activation": oracle.CLAMPED}, HopperGemm(128, 96)),
        ({"activation": oracle.STEPPED}, PortableGemm(splits=2)),
        ({"activation": "geglu", "out_dtype": "float16"}, HopperGemm(128, 64)),
    ],
)
def test_gradients(options, config):
    a, b = operand(0, (2, 20, 72)), operand(1, (48, 72) if options.get("transpose_b") else (72, 48), size=0.1)
    like = jax.eval_shape(functools.partial(plain, **options), a, b)
    bias, cotangent = operand(2, (48,), "float32"), operand(3, like.shape, like.dtype)

    def gradients(function, **how):
        pull = lambda *x: jax.vjp(lambda a, b, bias: function(a, b, bias=bias, **options, **how), *x)[1](cotangent)  # noqa: E731
        return jax.jit(pull)(a, b, bias)

    with able_to_run(config):
        got = gradients(kernels, config=config)
    exact = exact_gradients(a, b, bias, cotangent, **options)
    for name, *three in zip(("a", "b", "bias"), got, gradients(plain), exact, strict=True):
        assert_accurate(name, *three, dtype=jnp.bfloat16)


def test_forward_mode_and_second_order():
    primals = operand(0, (5, 8), "float32"), operand(1, (8, 6), "float32"), operand(2, (6,), "float32")

    def derivatives(function):
        def loss(a, b, bias):
            return jnp.square(function(a, b, bias=bias, activation="silu")).sum()

        with jax.default_matmul_precision("highest"):
            return jax.jit(lambda *x: jax.jvp(jax.value_and_grad(loss, (0, 1, 2)), x, x)[1])(*primals)

    for got, expected in zip(*map(jax.tree.leaves, (derivatives(kernels), derivatives(plain))), strict=True):
        assert_accurate("tangent", got, expected, numbers(expected), cancelled=16 * np.abs(expected).max())


@pytest.mark.parametrize("block", [(128, 128), (None, 1)])
def test_gradient_past_quantised_weights(block):
    a, b, cotangent = operand(0, (9, 136)), operand(1, (136, 140), FN, block), operand(2, (9, 140))
    got, reference = (jax.vjp(lambda a, f=f: f(a, b), a)[1](cotangent)[0] for f in (kernels, plain))
    assert_accurate("a", got, reference, numbers(cotangent) @ numbers(b).T)


def test_gradient_past_quantised_inputs():
    a, b, cotangent = operand(0, (130, 136), FN, (128, 128)), operand(1, (136, 8)), operand(2, (130, 8))
    got, reference = (jax.vjp(functools.partial(f, a), b)[1](cotangent)[0] for f in (kernels, plain))
    assert_accurate("b", got, reference, numbers(a).T @ numbers(cotangent))


def test_no_derivative_in_a_quantised_operand():
    a, b = operand(0, (4, 8)), operand(1, (8, 4), FN, (None, None))
    with pytest.raises(TypeError, match="no derivative in b, which is Quantized"):
        jax.grad(lambda scales: gemm(a, Quantized(b.values, scales, b.block)).sum().astype("f"))(b.scales)


@pytest.mark.parametrize("axes", [(None, 0, None), (None, None, 0), (1, 2, 0)], ids=str)
def test_vmap_equals_a_loop(axes):
    shapes = (2, 5, 24), (24, 8), (8,)
    stacks = [[operand(3 * i + j * (axis is not None), shapes[i]) for j in range(3)] for i, axis in enumerate(axes)]
    arrays = [stack[0] if axis is None else jnp.stack(stack, axis) for stack, axis in zip(stacks, axes, strict=True)]

    def both(function):
        def one(a, b, bias):
            out, pull = jax.vjp(lambda a, b: function(a, b, bias=bias), a, b)
            return out, *pull(jnp.ones_like(out))

        return jax.jit(jax.vmap(one, axes))(*arrays)

    exact = [
        (oracle.gemm(a, b, bias=bias), *exact_gradients(a, b, bias, np.ones((2, 5, 8)))[:2])
        for a, b, bias in zip(*stacks, strict=True)
    ]
    for got, reference, *each in zip(both(kernels), both(plain), *exact, strict=True):
        assert_accurate("result", got, reference, np.stack(each))


def test_gradient_of_vmap_sums_over_what_is_shared():
    a, b = operand(0, (5, 24)), operand(1, (3, 24, 8))
    got, reference = (
        jax.grad(lambda a, f=f: jax.vmap(f, (None, 0))(a, b).astype("f").sum())(a) for f in (kernels, plain)
    )
    assert_accurate("a", got, reference, np.broadcast_to(numbers(b).sum((0, 2)), a.shape))


def test_vmap_over_quantised_experts():
    a, b = operand(0, (2, 6, 136), FN, (128,)), operand(1, (2, 136, 8), FN, (128, 128))
    got, reference = (jax.vmap(f)(a, b) for f in (kernels, plain))
    assert_accurate("product", got, reference, numbers(a) @ numbers(b))


@pytest.mark.parametrize("transpose_b", [False, True])
def test_weights_are_not_copied(transpose_b):
    a, b = jax.ShapeDtypeStruct((3, 64, 128), jnp.bfloat16), jax.ShapeDtypeStruct((128, 128), jnp.bfloat16)
    mapped = jax.vmap(functools.partial(kernels, transpose_b=transpose_b), (0, None))
    [record] = explain(mapped, a, b, arch="gfx942")
    assert [buffer.nbytes for buffer in record.launch.buffers] == [2 * a.size, 2 * b.size, 2 * a.size]


@pytest.mark.parametrize("how", [None, "triton", "xla"])
@pytest.mark.parametrize(("a", "b"), [((0, 4), (4, 6)), ((0, 3, 4), (4, 6)), ((3, 0), (0, 6)), ((3, 4), (4, 0))])
def test_empty(a, b, how):
    bias = np.arange(b[1], dtype=np.float32)
    got = gemm(np.ones(a, np.float32), np.ones(b, np.float32), bias=bias, implementation=how)
    np.testing.assert_array_equal(got, np.broadcast_to(bias, (*a[:-1], b[1])))


@pytest.mark.parametrize("how", ["triton", "xla"])
@pytest.mark.parametrize("blocks", [((128,), (128, 128)), ((None,), (None, 1)), ((128, 128), None)])
@pytest.mark.parametrize(("a", "b"), [((0, 256), (256, 128)), ((0, 3, 4), (4, 6)), ((3, 0), (0, 6)), ((3, 4), (4, 0))])
def test_empty_and_quantised(a, b, blocks, how):
    def ones(shape, block):
        like = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
        like = jax.eval_shape(lambda x: quantize(x, block), like) if block else like
        return jax.tree.map(lambda x: np.ones(x.shape, x.dtype), like)

    bias = np.arange(b[1], dtype=np.float32)
    got = gemm(ones(a, blocks[0]), ones(b, blocks[1]), bias=bias, implementation=how)
    np.testing.assert_array_equal(got, np.broadcast_to(bias, (*a[:-1], b[1])))


@pytest.mark.parametrize("how", [None, "triton", "xla"])
@pytest.mark.parametrize(("activation", "block"), [("gelu", None), ("geglu", (128, 128)), (oracle.CLAMPED, (None, 1))])
def test_strict_promotion_and_debug_infs(activation, block, how):
    a, b = operand(0, (2, 5, 24)), operand(1, (24, 16), FN if block else "bfloat16", block, size=0.2)
    bias = operand(2, (16,), "float16")

    def results(how):
        out, pull = jax.vjp(lambda a, bias: gemm(a, b, bias=bias, activation=activation, implementation=how), a, bias)
        return out, *pull(jnp.ones_like(out))

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.debug_infs(True):
        got = results(how)
    d_a, _, d_bias = exact_gradients(a, b, bias, np.ones(got[0].shape), activation=activation)
    exact = oracle.gemm(a, b, bias=bias, activation=activation), d_a, d_bias
    for name, *three in zip(("out", "a", "bias"), got, jax.jit(lambda: results("xla"))(), exact, strict=True):
        assert_accurate(name, *three, dtype=jnp.bfloat16)


@pytest.mark.parametrize("how", [None, "triton", "xla"])
@pytest.mark.parametrize("block", [(128, 128), (None, 1)])
@pytest.mark.parametrize(("scale", "small"), [(2.0**20, 2.0**-12), (2.0**-30, 2.0**15)])
def test_scales_beyond_the_range_of_fp16(scale, small, block, how):
    """Every number here is a power of two, so the results are exact."""
    b = Quantized(np.ones((16, 16), FN), np.full((1, 16 if block[1] == 1 else 1), scale, np.float32), block)
    a = np.full((3, 16), small, np.float16)
    out, pull = jax.vjp(lambda a: gemm(a, b, implementation=how), a)
    for got in (out, *pull(a)):
        np.testing.assert_array_equal(got, np.full((3, 16), 16 * small * scale))


@pytest.mark.parametrize("shape", ["batch, 3, 136", "2, tokens, 136"])
@pytest.mark.parametrize("fp8", [False, True])
def test_export_with_a_symbolic_shape(shape, fp8):
    b, like = operand(1, (136, 16), size=0.1), jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), jnp.bfloat16)

    def layer(a, how="xla"):
        a = quantize(a, (128,), implementation="xla") if fp8 else a
        return gemm(a, b, activation=oracle.STEPPED, implementation=how)

    a = operand(0, (2, 3, 136))
    exact = oracle.gemm(quantize(a, (128,), implementation="xla") if fp8 else a, b, activation=oracle.STEPPED)
    assert_accurate("result", jax.export.export(jax.jit(layer))(like).call(a), jax.jit(layer)(a), exact)
    with pytest.raises(ValueError, match=r"gemm .* symbolic shape"):
        jax.export.export(jax.jit(functools.partial(layer, how=None)))(like)


A, B = np.ones((4, 256), np.float32), np.ones((256, 6), np.float32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": A[0]}, ValueError, r"a must be \[..., M, K\], got shape \(256,\)"),
        ({"b": B.T}, ValueError, r"b must be \[256, N\]"),
        ({"transpose_b": True}, ValueError, r"b must be \[N, 256\] with transpose_b=True"),
        ({"transpose_b": "yes"}, TypeError, "transpose_b must be a static True or False"),
        ({"b": B.astype(np.float16)}, TypeError, "b must have the dtype of a"),
        ({"b": B.astype(jnp.float8_e4m3fn)}, TypeError, "Quantized"),
        ({"a": A.astype(np.int32)}, TypeError, "a must be of floating type"),
        ({"bias": np.ones(4)}, ValueError, r"bias must be \[6\]"),
        ({"activation": "tanh"}, ValueError, "activation must be one of"),
        ({"activation": "swiglu", "b": B[:, :5]}, ValueError, "even N, got 5"),
        ({"activation": gated(jnp.multiply), "b": B[:, :5]}, ValueError, r"gated\(f\) needs b to have an even N"),
        ({"activation": ["relu"]}, ValueError, "activation must be one of"),
        ({"activation": jax.lax.lgamma}, TypeError, "activation uses lgamma, which no kernel has"),
        ({"activation": jax.lax.lgamma, "implementation": "xla"}, TypeError, "activation uses lgamma"),
        ({"out_dtype": jnp.int32}, TypeError, "out_dtype must be"),
        ({"a": operand(0, A.shape, FN, (64,))}, ValueError, "a must have a block that is whole or 128 along K"),
        ({"b": operand(0, B.shape, FN, (None,))}, ValueError, r"b must have a block .* along K \(axis 0\)"),
        ({"b": operand(0, B.shape, FN, (128, 2))}, ValueError, "1, 128 or whole along its other axis"),
        ({"config": PortableGemm(block_m=24)}, ValueError, "block_m must be one of"),
        ({"config": PortableGemm(splits=9)}, ValueError, "splits must be from 1 to 8 for K = 256"),
        ({"config": HopperGemm()}, ValueError, "sm90"),
        ({"config": PortableGemm(), "implementation": "xla"}, ValueError, "cannot go with"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        gemm(**{"a": A, "b": B, **changes})
