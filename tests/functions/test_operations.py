"""Every operation, on ordinary and on extreme values, against JAX. A family of operations shares one kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxattn.lowering.functions import plain
from jaxattn.lowering.functions.elementwise import BASIC
from jaxattn.lowering.runtime import compiler, target
from jaxattn.lowering.runtime.launch import launches_in
from tests.functions import kernels
from tests.targets import on

FLOATS = [0.0, -0.0, np.nan, np.inf, -np.inf, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 3, -3, 6, 1e-20, 200, -200, 3e9, -3e9]
INTEGERS = [0, 1, -1, 2, 3, -3, 7, -7, 31, 32, 33, 2**31 - 1, -(2**31), 300, -300]
X = np.concatenate([np.repeat(FLOATS, 8), np.random.default_rng(0).normal(0, 3, 352)]).astype("f").reshape(64, 8)
I = np.resize(np.int32(INTEGERS), (64, 1))  # noqa: E741
J = np.int32([[0, 1, -1, 2, -3, 5, 32, -(2**31)]])

TABLE = np.random.default_rng(1).normal(size=(5, 7)).astype("f")
ACTIVATIONS = """
    relu relu6 sigmoid softplus sparse_plus sparse_sigmoid soft_sign silu log_sigmoid leaky_relu hard_sigmoid hard_silu
    hard_tanh elu celu selu gelu squareplus mish identity tanh log1mexp
"""
UNARY = """
    negative abs sign floor ceil trunc round sqrt cbrt square reciprocal exp exp2 expm1 log log2 log10 log1p sin cos tan
    arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh isnan isinf isfinite signbit nan_to_num
"""
BINARY = "add subtract multiply floor_divide remainder fmod maximum minimum equal not_equal less less_equal greater"


def activations(x, i, j):
    functions = {name: getattr(jax.nn, name) for name in ACTIVATIONS.split()}
    return {name: f(x) for name, f in functions.items()} | {"exact gelu": jax.nn.gelu(x, approximate=False)}


def slopes(x, i, j):
    return jax.jvp(lambda x: activations(x, i, j), (x,), (1.0,))[1]


def floats(x, i, j):
    y = jnp.where(j == 5, jnp.nan, jnp.where(j == 32, jnp.inf, jnp.clip(j, -7, 7) / 2))
    return {
        **{name: getattr(jnp, name)(x) for name in UNARY.split()},
        **{name: getattr(jnp, name)(x, y) for name in f"{BINARY} divide power arctan2 logaddexp copysign".split()},
        "others": [lax.rsqrt(x), lax.erf(x), lax.erfc(x), lax.round(x), lax.clamp(-1.0, x, y), x >= y],
        "powers": [x**3, x**-2, x**0, x ** jnp.clip(j, -3, 3)],
    }


def integers(x, i, j):
    def both(i, j):
        return {
            **{name: getattr(jnp, name)(i, j) for name in BINARY.split()},
            "division": [lax.div(i, j), lax.rem(i, j), i // 3, i % 4],
            "bits": [i & j, i | j, i ^ j, ~i, -i, abs(i), jnp.sign(i), i**2],
            "shifts": [lax.shift_left(i, j), lax.shift_right_logical(i, j), lax.shift_right_arithmetic(i, j)],
        }

    p, q = i > 0, j > 0
    logic = [p & q, p | q, p ^ q, ~p, p == q, p < q, jnp.maximum(p, q), jnp.where(x > 0, p, True)]
    return {"logic": logic} | {dtype: both(i.astype(dtype), j.astype(dtype)) for dtype in ("int32", "uint32", "int8")}


def casts(x, i, j):
    """A NaN's bits are left out, since each backend rounds to a NaN of its own."""
    dtypes = ("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "float16", "bfloat16", "float32")
    half = x.astype("bfloat16")
    return {
        **{dtype: [value.astype(dtype) for value in (x, i, i > 0, i.astype("uint32"), half)] for dtype in dtypes},
        "narrow arithmetic": [half * half, half + 3, -half, jnp.maximum(half, 1), x.astype("float16") * 2],
        "bits": [jnp.where(half == half, half.view("int16"), 0), jnp.clip(i, 2**29, 2**30).view("float32")],
        "constants": [1.5, -0.0, jnp.nan, -jnp.inf, 7, True, jnp.uint32(2**32 - 1), jnp.bfloat16(0.1)],
    }


def indexing(x, i, j):
    table, row = jnp.asarray(TABLE), jnp.asarray(TABLE[0])
    return {
        "clamped": [table[i, j], table[i][j], table[:, j][i], table[2, j], table[-1, 3], row[x.astype(int)]],
        "narrow indices": [row[i.astype("uint8")], row[i.astype("uint32")], row[i.astype("int8")]],
        "modes": [jnp.take(row, i), table.at[i, j].get(mode="fill", fill_value=9), table.at[i, j].get(mode="clip")],
        "views": [table.T[i, j], table.ravel()[i], table[1::2, ::-1][i, j], jnp.exp(table)[i, j], jnp.arange(6.0)[j]],
        "built": [jnp.array([x, 2 * x, 1.0])[j], jnp.concatenate([row, row[:2] * x])[i], (table * row[None])[i, j]],
        "along an axis": jnp.take_along_axis(table, jnp.full((5, 1), j), 1)[i, 0],
        "dtypes": [jnp.asarray((TABLE * 9).astype(dtype))[i, j] for dtype in ("int16", "bool", "float16", "bfloat16")],
    }


def calls(x, i, j):
    row = jnp.asarray(TABLE[1])
    return [
        jax.jit(lambda x: jax.jit(lambda j: row[j])(j) * x)(x),
        jax.checkpoint(jnp.abs)(lax.stop_gradient(x)),
        lax.cond(i > j, jnp.negative, lambda x: x + 1, x),
        lax.switch(j, [jnp.negative, jnp.abs, jnp.square], x),
    ]


FAMILIES = [activations, slopes, floats, integers, casts, indexing, calls]


def assert_agree(got, expected, name, roundings):
    assert got.dtype == expected.dtype, name
    if not jnp.issubdtype(got.dtype, jnp.floating):
        return np.testing.assert_array_equal(got, expected, name)
    step = roundings * np.finfo("f").eps
    return np.testing.assert_allclose(np.float64(got), np.float64(expected), step, step, err_msg=name)


@pytest.mark.parametrize("family", FAMILIES)
def test_operations_agree_with_jax(family):
    # Those that differ are of terms near 1, or near the result. GELU's slope multiplies that of its tanh by up to 30.
    roundings = 128 if family is slopes else 16
    function = kernels.translated_from(family)
    with jax.default_device(jax.devices("cpu")[0]):  # XLA for a GPU drops some roundings to 16 bits.
        expected = jax.jit(jax.vmap(jax.vmap(family)))(*np.broadcast_arrays(X, I, J))
        in_jax = jax.jit(lambda *inputs: plain.evaluate(function[0], inputs, function[1]))(X, I, J)
    for backend, results in (kernels.run(function, X, I, J) | {"plain": in_jax}).items():
        for got, (path, value) in zip(results, jax.tree.leaves_with_path(expected), strict=True):
            assert_agree(np.asarray(got), np.asarray(value), f"{backend} {jax.tree_util.keystr(path)}", roundings)


def test_the_families_have_every_operation():
    assert {step.op for family in FAMILIES for step in kernels.translated_from(family)[0].steps} >= set(BASIC)


@pytest.mark.parametrize("arch", on("sm90", "gfx942"))
def test_every_operation_compiles(arch):
    function = kernels.translated_from(
        lambda *inputs: [family(*inputs) for family in (floats, integers, casts, indexing)]
    )
    kernel = kernels.hopper if arch == "sm90" else kernels.portable
    with target.assume(arch):
        [launch] = launches_in(jax.make_jaxpr(lambda: kernels.launched(kernel, function, X, I, J))().jaxpr)
    assert compiler.compile_launch(launch).kernel
