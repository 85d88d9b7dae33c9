"""Users' functions as activations: which kernels they make, and their derivatives."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn import PortableGemm, explain, gated, gemm
from jaxattn.lowering.runtime import compiler
from jaxattn.tools.tuning.jobs import jobs_of
from jaxattn.tools.tuning.worker import Bench
from tests.accuracy import assert_accurate, assert_same
from tests.gemm import oracle
from tests.gemm.oracle import numbers, operand
from tests.sharding.meshes import Case, mesh

A, B = operand(0, (5, 8), "float32"), operand(1, (8, 6), "float32", size=0.4)
LARGE = jax.ShapeDtypeStruct((1024, 2048), jnp.bfloat16), jax.ShapeDtypeStruct((2048, 2048), jnp.bfloat16)
every_way = pytest.mark.parametrize("how", [None, "triton", "xla"])


@pytest.fixture(autouse=True)
def true_fp32():
    with jax.default_matmul_precision("highest"):
        yield


def launches(function):
    return [record.launch for record in explain(function, *LARGE, arch="sm90")]


def test_a_kernel_depends_on_the_jaxpr_and_not_on_the_arrays():
    def key(factor, table):
        [launch] = launches(lambda a, b: gemm(a, b, activation=lambda x: factor * table[x.astype(int)]))
        return compiler.key(launch)

    assert key(2.0, jnp.ones(4)) == key(2.0, jnp.zeros(4)) != key(3.0, jnp.ones(4))


def test_a_fresh_lambda_compiles_once(caplog):
    def run(factor):
        return gemm(A, B, activation=lambda x: x * factor, implementation="triton")

    first, two, three = run(jnp.float32(1)), jnp.float32(2), jnp.float32(3)
    with jax.log_compiles():
        results = run(two), run(three)
    assert "Compiling" not in caplog.text
    assert_same(results, (2 * first, 3 * first))


def test_every_gated_function_takes_the_tuned_tilings_of_swiglu():
    def choice(activation):
        [record] = explain(functools.partial(gemm, activation=activation), *LARGE, arch="sm90")
        return record.config, record.reason

    assert choice("swiglu") == choice("geglu") == choice(oracle.CLAMPED) != choice("silu")
    assert "shipped table" in choice(oracle.CLAMPED)[1]


def test_the_forward_pass_of_a_gradient_is_one_launch_with_no_fp32_result():
    layer = functools.partial(gemm, activation="swiglu", implementation="triton")
    [launch] = launches(lambda a, b: jax.vjp(layer, a, b))
    assert [(x.shape, x.dtype) for x in launch.results] == [((1, 1024, 1024), jnp.bfloat16)] * 3
    [launch] = launches(lambda a, b: jax.vjp(jax.checkpoint(layer), a, b))
    assert len(launch.results) == 1


def test_a_worker_can_tune_a_function_that_jumps_and_reads_integers():
    table = jnp.arange(2)
    a, b = jax.ShapeDtypeStruct((16, 64), jnp.bfloat16), jax.ShapeDtypeStruct((64, 32), jnp.bfloat16)
    layer = functools.partial(gemm, activation=lambda x: x * table[(x > 0).astype(int)])
    [job] = pickle.loads(pickle.dumps(jobs_of(lambda a, b: jax.vjp(layer, a, b), (a, b))))
    timed = job.op.comparable(job.call)
    assert job.op.problem(timed.structure.unflatten(job.like), timed) == job.problem
    assert "gt" not in {step.op for step in timed.options.activation.function.steps}

    worker = Bench()
    worker.open(job, job.call.target.likeliest)
    for config in (None, PortableGemm()):
        worker.compile(config)
    worker.load()
    assert worker.check(PortableGemm()) is None


@jax.custom_jvp
def rounded(x):
    return jnp.round(x)


rounded.defjvps(lambda tangent, *_: tangent)


@jax.custom_vjp
def clipping(x):
    return x


clipping.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.clip(cotangent, -0.5, 0.5),))


@every_way
def test_custom_derivatives_hold_to_second_order_and_in_a_loop(how):
    def derivatives(layer):
        def loss(b):
            return jax.lax.scan(lambda total, a: (total + jnp.square(layer(a, b)).sum(), None), 0.0, A[None])[0]

        return jax.jit(jax.value_and_grad(lambda b: jnp.square(jax.grad(loss)(b)).sum()))(B)

    def function(x):
        return x * (x + jax.lax.stop_gradient(jnp.round(x) - x))

    assert_same(
        derivatives(functools.partial(gemm, activation=function, implementation=how)),
        derivatives(lambda a, b: function(a @ b)),
    )


@every_way
def test_equal_values_with_different_custom_derivatives(how):
    def gradient(function):
        return jax.grad(lambda a: 3 * gemm(a, B, activation=function, implementation=how).sum())(A)

    for function, slope in [(jnp.round, 0), (rounded, 3), (lambda x: x, 3), (clipping, 0.5)]:
        assert_same(gradient(function), np.broadcast_to(slope * numbers(B).sum(1), A.shape))


@every_way
def test_a_flat_part_stops_an_infinite_cotangent(how):
    got = jax.grad(lambda a: jnp.sqrt(gemm(a, B, activation="relu", implementation=how)).sum())(A)
    product = numbers(A) @ numbers(B)
    assert_same(got, np.where(product > 0, 0.5 / np.sqrt(np.abs(product)), 0) @ numbers(B).T)


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_second_derivative_where_the_slope_is_zero(outer):
    hessian = outer(jax.grad(lambda a: gemm(a[None], B, activation=jnp.square).sum()))(jnp.zeros(8))
    assert_same(hessian, 2 * numbers(B) @ numbers(B).T)


def test_forward_mode_in_bfloat16():
    a, b, da, db = (operand(seed, shape, size=0.4) for seed, shape in enumerate([(20, 24), (24, 48)] * 2))
    got, plain = (
        jax.jit(
            lambda h=how: jax.jvp(functools.partial(gemm, activation="swiglu", implementation=h), (a, b), (da, db))
        )()
        for how in ("triton", "xla")
    )
    ahead, behind = (
        oracle.gemm(numbers(a) + step * numbers(da), numbers(b) + step * numbers(db), activation="swiglu")
        for step in (1e-6, -1e-6)
    )
    assert_accurate("tangent", got[1], plain[1], (ahead - behind) / 2e-6)


def learned(beta, table, gate, up):
    return gate * jax.nn.sigmoid(beta * gate) * table[(up > 0).astype(int)] * up


def learning(a, b, beta, table, **how):
    return gemm(a, b, activation=gated(functools.partial(learned, beta, table)), **how)


PARAMETERS = np.float32(1.5), np.float32([0.5, 2.0])


@every_way
@pytest.mark.parametrize("varied", [(0, 1), (2,), (0, 2, 3)], ids=str)
def test_derivatives_in_the_arrays_that_it_closes_over(varied, how):
    def gradients(layer):
        return jax.jit(jax.value_and_grad(lambda *x: jnp.square(layer(*x)).sum(), varied))(A, B, *PARAMETERS)

    expected = gradients(lambda a, b, beta, table: learned(beta, table, *jnp.split(a @ b, 2, -1)))
    assert_same(gradients(functools.partial(learning, implementation=how)), expected)


@every_way
@pytest.mark.parametrize("varied", [0, 1])
def test_vmap_over_the_arrays_that_it_closes_over(varied, how):
    def results(layer):
        mapped = jax.vmap(lambda a, table: layer(jnp.stack([a, -a]), B, PARAMETERS[0], table), (None, 0))
        tables = np.float32([[0.5, 2], [1, -1], [3, 0]])
        return jax.jit(jax.value_and_grad(lambda *x: jnp.square(mapped(*x)).sum(), varied))(A, tables)

    expected = results(lambda a, b, beta, table: learned(beta, table, *jnp.split(a @ b, 2, -1)))
    assert_same(results(functools.partial(learning, implementation=how)), expected)


P = jax.P
WIDE = operand(0, (8, 16), "float32"), operand(1, (16, 32), "float32", size=0.25)
SHARDED = Case(learning, (WIDE[0], P("x")), (WIDE[1], P(None, "y")), *((x, P()) for x in PARAMETERS))


@pytest.mark.parametrize(("kind", "how"), [("auto", "triton"), ("explicit", None), ("explicit", "xla")])
def test_arrays_on_a_mesh(kind, how):
    SHARDED.check(mesh(kind, (2, 2)), how)


@pytest.mark.parametrize("how", [None, "xla"])
def test_arrays_that_vary_over_other_axes_of_a_shard_map(how):
    tables = np.float32([[0.5, 2], [1, -1]])

    def layer(a, table):
        return learning(a, B, 1.5, table[0], implementation=how)

    def gradients(layer):
        return jax.jit(jax.value_and_grad(lambda *x: jnp.square(layer(*x)).sum(), (0, 1)))(A[:4], tables)

    mapped = jax.shard_map(layer, mesh=mesh("auto", (2, 2)), in_specs=(P("x"), P("y")), out_specs=P("x", "y"))
    assert_same(gradients(mapped), gradients(lambda a, t: jnp.hstack([layer(a, t[:1]), layer(a, t[1:])])))
