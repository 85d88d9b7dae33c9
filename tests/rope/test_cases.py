"""`rope` and `qk_norm_rope_quant` against the oracle."""

import functools
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn import RopeConfig, explain, qk_norm_rope_quant, rope
from tests.accuracy import assert_accurate
from tests.rope import oracle
from tests.rope.oracle import E4M3, E8M0, FNUZ

ROWS = 40
DEEPSEEK = {"interleaved": True, "rotate": "last"}


def normal(seed, shape, dtype=jnp.bfloat16):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def tables(rotary, dtype=np.float32):
    angles = np.random.default_rng(9).uniform(0, 2 * np.pi, (ROWS, rotary // 2))
    return np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)


@dataclass
class Case:
    heads: tuple
    dim: int
    rotary: int
    weights: str = "qk"
    options: dict = field(default_factory=dict)
    tokens: tuple = (2, 3)
    dtype: type = jnp.bfloat16
    table_dtype: type = np.float32
    config: RopeConfig | None = None

    def __post_init__(self):
        self.inputs = [normal(i, (*self.tokens, heads, self.dim), self.dtype) for i, heads in enumerate(self.heads)]
        self.weight = [1 + normal(5, (2, self.dim))[i] / 4 if "qk"[i] in self.weights else None for i in range(2)]
        self.tables = tables(self.rotary, self.table_dtype)
        self.positions = np.random.default_rng(7).integers(0, ROWS, self.tokens)
        self.positions.flat[1] = -1

    def run(self, implementation, inputs=None, weight=None, **more):
        q_weight, k_weight = weight or self.weight
        how = {"implementation": implementation, "config": self.config if implementation == "triton" else None}
        options = {"positions": self.positions, "q_weight": q_weight, "k_weight": k_weight, **self.options}
        return qk_norm_rope_quant(*(inputs or self.inputs), *self.tables, **options, **how, **more)

    def exact(self, i, function=oracle.fused):
        return function(self.inputs[i], self.weight[i], *self.tables, positions=self.positions, **self.options)


CASES = {
    "deepseek": Case((16, 1), 512, 64, "k", DEEPSEEK, config=RopeConfig(4, 4, 4)),
    "qwen3": Case((32, 8), 128, 128, tokens=(5,), config=RopeConfig(16, 4, 4)),
    "llama": Case((8, 2), 64, 64, "", {"norm": False}, dtype=np.float16, table_dtype=jnp.bfloat16),
    "partial": Case((7, 2), 256, 64, tokens=(3, 1), config=RopeConfig(4, 2, 2)),
    "d80": Case((5, 3), 80, 80, dtype=np.float32, options={"eps": 0.0}),
    "d96": Case((4, 2), 96, 96, "q", {"eps": 0.5}, tokens=(2, 1, 9)),
    "weights-alone": Case((3, 1), 96, 24, options={"norm": False, "rotate": "last"}),
    "unaligned-halves": Case((3, 2), 80, 32, options={"rotate": "last"}),
    "unaligned-pairs": Case((2, 1), 15, 6, options=DEEPSEEK, table_dtype=np.float16),
}


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(name):
    case = CASES[name]
    cotangents = tuple(normal(3 + i, x.shape, x.dtype) for i, x in enumerate(case.inputs))

    @functools.partial(jax.jit, static_argnums=0)
    def both(implementation, inputs, weight):
        results, pull = jax.vjp(functools.partial(case.run, implementation), inputs, weight)
        return results, *pull(cotangents)

    primitives = ("triton", None) if name in ("llama", "d96", "weights-alone") else ("triton",)
    outputs = {how: both(how, case.inputs, case.weight) for how in ("xla", *primitives)}
    for i in range(2):
        exact = case.exact(i), *case.exact(i, functools.partial(oracle.fused_gradients, cotangents[i]))
        for j, (what, like) in enumerate([("y", case.inputs[i]), ("dx", case.inputs[i]), ("dw", case.weight[i])]):
            if like is not None:
                plain = outputs["xla"][j][i]
                assert plain.dtype == like.dtype
                # Plain JAX is the yardstick, so hold it to one rounding, or a few where the result is fp32 too.
                slack = 4 * np.abs(exact[j]).max() if like.dtype == np.float32 else 0.0
                assert_accurate(f"plain {what}", plain, exact[j], exact[j], cancelled=slack)
                for how in primitives:
                    assert_accurate(f"{how} {what}", outputs[how][j][i], plain, exact[j])


@pytest.mark.parametrize("implementation", ["xla", "triton"])
@pytest.mark.parametrize(
    ("name", "q_dtype", "k_dtype", "group_size", "scale_dtype"),
    [
        ("deepseek", E4M3, E4M3, 64, E8M0),
        ("deepseek", FNUZ, FNUZ, 32, E8M0),
        ("deepseek", E4M3, FNUZ, 128, np.float32),
        ("deepseek", FNUZ, E4M3, None, np.float32),
        ("qwen3", None, E4M3, None, np.float32),
        ("qwen3", FNUZ, None, 32, E8M0),
        ("partial", E4M3, E4M3, 128, np.float32),
        ("d80", E4M3, FNUZ, 40, E8M0),
        ("d96", E4M3, E4M3, 32, np.float32),
        ("weights-alone", E4M3, E4M3, 48, np.float32),
        ("unaligned-pairs", E4M3, E4M3, 5, E8M0),
    ],
)
def test_quantised_results(name, q_dtype, k_dtype, group_size, scale_dtype, implementation):
    case = CASES[name]
    options = {"q_dtype": q_dtype, "k_dtype": k_dtype, "group_size": group_size, "scale_dtype": scale_dtype}
    results = jax.jit(lambda inputs: case.run(implementation, inputs, **options))(case.inputs)
    for i, (result, dtype) in enumerate(zip(results, (q_dtype, k_dtype), strict=True)):
        if dtype:
            oracle.assert_quantised(result, case.exact(i), (group_size,), dtype, scale_dtype)
        else:
            assert result.dtype == case.dtype
            assert_accurate("unquantised", result, case.exact(i), case.exact(i))


@pytest.mark.parametrize("implementation", ["xla", "triton"])
@pytest.mark.parametrize("scale_dtype", [np.float32, E8M0])
def test_extreme_values_stay_finite_and_a_bad_position_does_not(scale_dtype, implementation):
    x = np.repeat(np.float32([-0.0, -1e-30, 0.0, 3e38, -3e38, 1.0])[:, None, None], 64, 2)
    x[3:5, :, 32:] = -1e-30
    positions = np.array([-1, 0, 1, -1, -1, ROWS])
    options = {"q_dtype": E4M3, "k_dtype": FNUZ, "group_size": 32, "scale_dtype": scale_dtype, "norm": False}
    fused = functools.partial(qk_norm_rope_quant, implementation=implementation, **options)
    results = jax.jit(fused)(x, x, *tables(32), positions=positions)
    for result, dtype in zip(results, (E4M3, FNUZ), strict=True):
        oracle.assert_quantised(result, oracle.rotate(x, *tables(32), positions), (32,), dtype, scale_dtype)
        numbers = np.asarray(result.dequantize())
        assert np.isfinite(numbers[:5]).all() and np.isnan(numbers[5, 0, :32]).all()


@pytest.mark.parametrize("implementation", ["xla", "triton"])
@pytest.mark.parametrize("options", [{}, {"interleaved": True}, {"rotate": "last"}, DEEPSEEK])
def test_rope_and_its_positions(options, implementation):
    x, angles = normal(0, (2, 4, 3, 48)), tables(16)
    x[..., 20], x[..., 21] = np.inf, -0.0  # These pass through, and must not leak.
    positions = np.array([[0, ROWS - 1, ROWS, 2**31 - 1], [-1, -(2**31), 5, 5]])
    turn = jax.jit(functools.partial(rope, implementation=implementation, **options))
    y = np.asarray(turn(x, *angles, positions=positions))
    exact = oracle.rotate(x, *angles, positions, **options)
    assert_accurate("y", y, exact, exact)
    assert np.isnan(y[0, 2:]).sum() == 2 * 3 * 16
    np.testing.assert_array_equal(y[1, :2].view(np.uint16), x[1, :2].view(np.uint16))
    np.testing.assert_array_equal(y[..., 16:32].view(np.uint16), x[..., 16:32].view(np.uint16))


@pytest.mark.parametrize("implementation", ["xla", "triton"])
@pytest.mark.parametrize("positions", [None, np.arange(ROWS, dtype=np.uint8)[::-1], np.full((2, 1, ROWS), 3 - 2**40)])
def test_default_shared_and_wide_positions(positions, implementation):
    x = normal(0, (2, 2, ROWS, 1, 16))
    exact = oracle.rotate(x, *tables(8), positions)
    assert_accurate("y", rope(x, *tables(8), positions=positions, implementation=implementation), exact, exact)


@pytest.mark.parametrize("implementation", ["xla", "triton"])
def test_a_traced_position_too_wide_for_int32_is_past_the_table(implementation):
    turn = jax.jit(functools.partial(rope, implementation=implementation))
    y = turn(normal(0, (1, 1, 8)), *tables(8), positions=np.uint32([2**31 + 3]))
    assert np.isnan(y).all()


@pytest.mark.parametrize("implementation", ["xla", "triton", None])
@pytest.mark.parametrize(
    ("positions", "message"),
    [
        (None, "a sequence of 40 tokens"),
        (list(range(40)), "positions go up to 39"),
        (np.full(40, 2**32 + 1), f"positions go up to {2**32 + 1}"),
        ("on the device", "positions go up to 16"),
    ],
)
def test_a_table_that_is_known_to_be_short_is_refused(positions, message, implementation):
    x, (cos, sin) = normal(0, (40, 1, 8)), (table[:16] for table in tables(8))
    options = {"positions": jnp.arange(40) % 17 if isinstance(positions, str) else positions}
    for op in (rope, functools.partial(qk_norm_rope_quant, x)):
        turn = functools.partial(op, cos=cos, sin=sin, implementation=implementation, **options)
        for call in (turn, jax.jit(turn)):
            with pytest.raises(ValueError, match=f"the tables cos and sin have 16 rows, but {message}"):
                call(x)


@pytest.mark.parametrize("implementation", ["xla", "triton", None])
def test_rope_has_every_derivative(implementation):
    (x, t), (cos, sin) = normal(0, (2, 3, 2, 16), np.float32), tables(16)
    turn = functools.partial(rope, cos=cos, sin=sin, implementation=implementation)

    @jax.jit
    def derivatives(x, t):
        gradient = jax.grad(lambda x: (turn(x) ** 3).sum() / 6)
        return jax.jvp(turn, (x,), (t,))[1], jax.vjp(turn, x)[1](t)[0], jax.jvp(gradient, (x,), (t,))[1]

    turned = oracle.rotate(t, cos, sin)
    expected = turned, oracle.rotate(t, cos, -sin), oracle.rotate(oracle.rotate(x, cos, sin) * turned, cos, -sin)
    for name, got, exact in zip(("jvp", "vjp", "hvp"), derivatives(x, t), expected, strict=True):
        assert_accurate(name, got, exact, exact, cancelled=4 * np.abs(exact).max())


@pytest.mark.parametrize("implementation", ["xla", "triton"])
def test_q_trains_next_to_a_quantised_k(implementation):
    case = CASES["d96"]

    def loss(inputs):
        q, k = case.run(implementation, inputs, k_dtype=E4M3)
        return q.astype(jnp.float32).sum(), k

    (dq, dk), k = jax.jit(jax.grad(loss, has_aux=True))(case.inputs)
    exact, _ = case.exact(0, functools.partial(oracle.fused_gradients, np.ones(dq.shape)))
    assert_accurate("dq", dq, exact, exact)
    assert not dk.any()
    oracle.assert_quantised(k, case.exact(1), (None,), E4M3)


def test_one_launch_each_way():
    case = CASES["qwen3"]

    def step(inputs, weight):
        results, pull = jax.vjp(functools.partial(case.run, None), inputs, weight)
        return pull(results)

    kernels = [record.kernel for record in explain(step, case.inputs, case.weight, arch="sm90")]
    assert kernels == ["rope_forward", "rope_backward"]


@pytest.mark.parametrize("implementation", ["xla", "triton"])
@pytest.mark.parametrize(
    ("shape", "table"),
    [((0, 3, 2, 16), (5, 4)), ((2, 0, 2, 16), (0, 4)), ((2, 3, 0, 16), (5, 4)), ((2, 3, 2, 0), (5, 0))],
)
def test_empty_arrays(shape, table, implementation):
    x, weight, table = np.zeros(shape, np.float32), np.ones(shape[-1], np.float32), np.ones(table, np.float32)
    fused = functools.partial(qk_norm_rope_quant, x, x, table, table, implementation=implementation)

    @jax.jit
    def results():
        gradient = jax.grad(lambda w: fused(q_weight=w)[0].sum())(weight)
        return rope(x, table, table, implementation=implementation), fused(k_dtype=E4M3, group_size=8)[1], gradient

    y, k, gradient = results()
    assert (y.shape, k.shape, k.scales.shape) == (shape, shape, (*shape[:-1], shape[-1] // 8))
    np.testing.assert_array_equal(gradient, 0 * weight, strict=True)


@pytest.mark.parametrize("implementation", ["xla", "triton"])
def test_a_table_of_no_columns_turns_nothing(implementation):
    x = normal(0, (3, 2, 8))
    np.testing.assert_array_equal(jax.jit(lambda x: rope(x, *tables(0), implementation=implementation))(x), x)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "heads", "dim"), [((131200,), 128, 128), ((65536, 2), 1, 16), ((2,), 65536, 16)])
@pytest.mark.xdist_group("memory")
def test_offsets_past_32_bits_and_large_grids(tokens, heads, dim):
    """Only the last two tokens hold data."""
    tail, angles = normal(0, (2, heads, dim)), tables(dim)

    @jax.jit
    def last(tail):
        x = jnp.zeros((*tokens, heads, dim), tail.dtype).at[..., -2:, :, :].set(tail)
        _, k = qk_norm_rope_quant(x[..., :1, :], x, *angles, positions=jnp.full(tokens, 7), k_dtype=E4M3)
        return jax.tree.map(lambda y: y.reshape(-1, *y.shape[-2:])[-2:], k)

    oracle.assert_quantised(last(tail), oracle.fused(tail, None, *angles, positions=7), (None,), E4M3)
