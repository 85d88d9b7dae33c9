"""What `mlp` launches and keeps, its other ways to a gradient, meshes, and bad arguments."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from jaxattn import HopperGemm, Quantized, explain, gated, mlp
from jaxattn.lowering.runtime import compiler, target
from jaxattn.tools.chips.resources import resources
from tests.accuracy import assert_same
from tests.gemm.oracle import CLAMPED, operand
from tests.gemm.test_cases import FN
from tests.mlp import oracle
from tests.sharding import meshes
from tests.targets import lowered_for, on

TOKENS, D, F = 8192, 2048, 6144
LARGE = {
    name: jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    for name, shape in [("x", (TOKENS, D)), ("up", (D, 2 * F)), ("down", (F, D))]
}


def step(**options):
    return lambda given: oracle.step(given, given["x"], **options)


@pytest.mark.parametrize(
    ("options", "size"),
    [({}, 4), ({"activation": CLAMPED}, 6), ({"compute_dtype": FN}, 5)],
    ids=["smooth", "clamped", "fp8"],
)
def test_bytes_kept_for_each_hidden_number(options, size):
    kept = jax.tree.leaves(jax.eval_shape(lambda given: jax.vjp(lambda x: mlp(**x, **options), given)[1], LARGE))
    assert (
        sum(x.size * x.dtype.itemsize for x in kept if TOKENS in x.shape and x.size >= TOKENS * F) == size * TOKENS * F
    )


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu"])
def test_a_smooth_activation_keeps_only_its_input(activation):
    def pullback(x, down):
        return jax.vjp(lambda x, down: mlp(x, down.T, down, activation=activation), x, down)[1]

    kept = jax.tree.leaves(jax.eval_shape(pullback, LARGE["x"], LARGE["down"]))
    assert [x.shape for x in kept].count((TOKENS, F)) == 1


@pytest.mark.parametrize("compute_dtype", [None, FN])
def test_nothing_but_kernels_touches_a_hidden_array(compute_dtype):
    with target.assume("sm90"):
        program = jax.make_jaxpr(step(compute_dtype=compute_dtype))(LARGE)
    large = [each.primitive.name for each in program.eqns if any(x.aval.size >= TOKENS * F for x in each.outvars)]
    assert set(large) <= {"jaxattn_gemm", "jaxattn_quantize_two_way"}
    records = [
        record for record in explain(step(compute_dtype=compute_dtype), LARGE, arch="sm90") if record.op == "gemm"
    ]
    assert len(records) == 6
    assert sum(isinstance(record.config, HopperGemm) for record in records) >= (6 if compute_dtype else 2)


@pytest.mark.parametrize("arch", on("sm90"))
@pytest.mark.parametrize("options", [{}, {"compute_dtype": FN}], ids=str)
def test_the_fused_kernels_do_not_spill(arch, options):
    launches = [record.launch for record in explain(step(**options), LARGE, arch=arch) if record.launch]
    fused = [launch for launch in launches if launch.name.startswith("gemm") and launch.arguments[-2]]
    assert [resources(compiler.compile_launch(launch), launch.arch).spilled for launch in fused] == [0, 0]


@jax.custom_vjp
def _straight_through(x):
    return jnp.round(4 * x) / 4


_straight_through.defvjp(lambda x: (_straight_through(x), None), lambda _, cotangent: (cotangent,))


@pytest.mark.parametrize("pair", [False, True])
@pytest.mark.parametrize("function", [lambda beta, x: x * jax.nn.sigmoid(beta * x), lambda _, x: _straight_through(x)])
def test_an_activation_that_only_jax_can_differentiate(function, pair):
    given = oracle.arrays((2, 5), 8, 12, pair=pair, dtype="float32", extras=("up_bias",))

    def loss(given, beta, implementation):
        activation = gated(lambda gate, up: function(beta, gate) * up)
        return jnp.square(mlp(**given, activation=activation, implementation=implementation)).sum()

    with jax.default_matmul_precision("highest"):
        assert_same(*(jax.jit(jax.grad(loss, (0, 1)), static_argnums=2)(given, 1.5, how) for how in ("triton", "xla")))


@pytest.mark.parametrize("name", ["x", "up", "down", "down_bias"])
@pytest.mark.parametrize("compute_dtype", [None, FN])
def test_one_gradient_alone(name, compute_dtype):
    given = oracle.arrays((5,), 8, 12, extras=("down_bias",))

    @jax.jit
    def both(given):
        alone = jax.vjp(lambda x: mlp(**given | {name: x}, compute_dtype=compute_dtype), given[name])[1](given["x"])
        return alone[0], step(compute_dtype=compute_dtype)(given)[name]

    np.testing.assert_array_equal(*both(given))


def test_fp8_under_vmap():
    given, one = oracle.arrays((2, 5), 8, 12), step(compute_dtype=FN, implementation="triton")
    mapped = jax.jit(jax.vmap(lambda x: one(given | {"x": x})))(given["x"])
    assert_same(jax.tree.map(lambda x: x[1], mapped), jax.jit(one)(given | {"x": given["x"][1]}))


def test_only_plain_jax_has_other_derivatives():
    given = oracle.arrays((3,), 4, 4, dtype="float32")

    def loss(x, implementation=None):
        return jnp.square(mlp(**given | {"x": x}, implementation=implementation)).sum()

    assert jax.hessian(loss)(given["x"], "xla").any()
    with pytest.raises(TypeError, match="no forward-mode derivative"):
        jax.jvp(loss, (given["x"],), (given["x"],))
    with pytest.raises(TypeError, match="no second-order derivative"):
        jax.grad(lambda x: jax.grad(loss)(x).sum())(given["x"])


def sharded(x, up, down, *, f=16, pair=False, tokens=(4, 6), **options):
    given = oracle.arrays(tokens, 8, f, pair=pair, dtype="float32", extras=("up_bias", "residual"))
    specs = {"x": x, "up": up, "down": down, "up_bias": P(up[1]), "residual": x}
    specs = {name: jax.tree.map(lambda _, spec=spec: spec, given[name]) for name, spec in specs.items()}
    return meshes.Case(
        lambda given, implementation: mlp(**given, **options, implementation=implementation), (given, specs)
    )


MESH_CASES = {
    "tokens": sharded(P("x", "y"), P(None, None), P()),
    "hidden": sharded(P(), P(None, ("x", "y")), P(("x", "y"))),
    "both, a pair": sharded(P("x"), P(None, "y"), P("y"), pair=True),
    "fully sharded": sharded(P("x"), P("x", "y"), P("y", "x")),
    "features": sharded(P("x", None, "y"), P("y", None), P(None, "y"), pair=True, activation=CLAMPED),
}


@pytest.mark.parametrize("name", MESH_CASES)
@pytest.mark.parametrize(("kind", "implementation"), [("auto", None), ("explicit", None), ("explicit", "xla")])
def test_meshes(name, kind, implementation):
    _, collectives = MESH_CASES[name].check(meshes.mesh(kind, (2, 2)), implementation)
    if name in ("tokens", "both, a pair"):
        assert set(collectives) == {"all-reduce"}


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize(
    ("x", "f", "pair"), [(P("x"), 256, True), (P("x", "y"), 256, False), (P("x"), 24, False)], ids=str
)
def test_fp8_on_a_mesh_has_the_same_blocks(kind, x, f, pair):
    """The order of a sum changes how a few numbers are rounded. Other blocks would change them all."""
    case = sharded(x, P(None, "y"), P("y"), f=f, pair=pair, tokens=(2, 128), compute_dtype=FN)
    expected = jax.jit(functools.partial(case.function, implementation="xla"))(*case.arrays)
    with jax.set_mesh(mesh := meshes.mesh(kind, (2, 2))):
        got = jax.jit(functools.partial(case.function, implementation=None))(*meshes.put(case.arrays, case.specs, mesh))
    for ours, theirs in zip(*map(jax.tree.leaves, jax.device_get((got, expected))), strict=True):
        assert np.linalg.norm(ours - theirs) < 0.005 * np.linalg.norm(theirs)


X, UP, DOWN = (np.ones(shape, np.float32) for shape in [(3, 4), (4, 12), (6, 4)])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": X[0, 0]}, ValueError, "x must be .* got a scalar"),
        ({"x": operand(0, X.shape, FN, (None,))}, TypeError, "x must be a plain array"),
        ({"up": UP.T}, ValueError, r"up must be \[4, F\]"),
        ({"up": UP[:, :11]}, ValueError, "needs up to have an even N, got 11"),
        ({"up": (UP[:, :6], UP[:, :5])}, ValueError, "the two matrices of up must be alike"),
        ({"up": (UP, UP), "activation": "gelu"}, ValueError, "a pair only with a gated activation"),
        ({"up": (DOWN.T, DOWN.T), "up_bias": UP[0]}, TypeError, r"up_bias must be a pair of \[6\]"),
        ({"activation": "gelu"}, ValueError, r"down must be \[12, N\]"),
        ({"down": DOWN.astype(np.float16)}, TypeError, "down must have the dtype of x"),
        ({"down_bias": UP[0]}, ValueError, r"down_bias must be \[4\]"),
        ({"norm_weight": UP[0]}, ValueError, r"norm_weight must be \[4\]"),
        ({"eps": 1e-5}, ValueError, "eps has no effect without norm_weight"),
        ({"residual": X[0]}, ValueError, r"residual must have the shape of the result, \(3, 4\)"),
        ({"compute_dtype": jnp.int8}, TypeError, "compute_dtype must be"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        mlp(**{"x": X, "up": UP, "down": DOWN, **changes})


def test_no_derivative_in_quantised_weights():
    down = operand(0, DOWN.shape, FN, (None, None))
    with pytest.raises(TypeError, match="no derivative in Quantized weights"):
        jax.grad(lambda scales: mlp(X, UP, Quantized(down.values, scales, down.block)).sum())(down.scales)


@pytest.mark.parametrize("implementation", [None, "triton", "xla"])
@pytest.mark.parametrize("sizes", [((0,), 4, 4), ((2, 0), 4, 4), ((3,), 0, 4), ((3,), 4, 0)], ids=str)
def test_fp8_with_an_empty_axis(sizes, implementation):
    tokens, d, f = sizes
    given = {"x": np.ones((*tokens, d), "f"), "up": np.ones((d, 2 * f), "f"), "down": np.ones((f, d), "f")}
    got = jax.jit(step(compute_dtype=FN, implementation=implementation))(given)
    for name, like in (given | {"out": given["x"]}).items():
        np.testing.assert_array_equal(got[name], np.zeros_like(like), strict=True)


def test_fp8_under_checkpoint_inside_shard_map():
    given, mesh = oracle.arrays((2, 128), 8, 12, dtype="float32"), meshes.mesh("auto", (2, 1))
    layer = functools.partial(mlp, compute_dtype=FN)
    mapped = jax.shard_map(jax.checkpoint(layer), mesh=mesh, in_specs=(P("x"), P(), P()), out_specs=P("x"))
    assert_same(*(jax.jit(meshes.with_gradients(function))(*given.values()) for function in (mapped, layer)))


@pytest.mark.parametrize("arch", on("sm90", "gfx942"))
def test_fp8_lowers_with_its_gradient(arch, monkeypatch):
    given = jax.eval_shape(lambda: oracle.arrays((256,), 128, 128, extras=("residual",)))
    text = lowered_for(arch, jax.jit(step(compute_dtype=FN)), (given,), monkeypatch).as_text()
    assert "dot_general" not in text and "stablehlo.transpose" not in text
