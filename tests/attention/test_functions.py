"""`mask_fn` and `score_fn`: the manual's recipes, the blocks that are visited, derivatives, transforms and errors."""

import contextlib
import functools
import re
from pathlib import Path

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import jaxattn
from jaxattn import HopperPagedAttention, flash_attention
from jaxattn.lowering.attention import user_functions, visits
from jaxattn.ops.attention.functions import Functions
from tests.accuracy import assert_same
from tests.attention.cases import BENT, bent, case, check, decay, ints, scattered
from tests.attention.families import KERNELS, sm90_kernels
from tests.serving.cases import Batch, check_dense, chip
from tests.sharding import meshes

RANDOM = np.random.default_rng(0)
Q, K, V = RANDOM.standard_normal((3, 2, 36, 2, 16)).astype(np.float32)
P, J = np.ogrid[:36, :36]

pytestmark = pytest.mark.usefixtures("true_float32")


@pytest.fixture
def true_float32():
    with jax.default_matmul_precision("highest"):
        yield


@functools.cache
def recipes():
    page = (Path(__file__).parents[2] / "docs/programmable.md").read_text(encoding="utf-8")
    namespace = {}
    exec(re.search(r"(?s)```python\n(.*?)\nx = ", page)[1], namespace)
    return namespace


def ancestors(*parents):
    rows = np.eye(len(parents), dtype=bool)
    for node, parent in enumerate(parents[1:], 1):
        rows[node] |= rows[parent]
    return rows


def t5_buckets():
    """Of 8 buckets and a greatest distance of 20: distances 0, 1, 2 to 6, and 7 on."""
    return 4 * (J > P) + np.digitize(abs(J - P), [1, 2, 7])


TREE, TABLE = ancestors(0, 0, 0, 1, 2, 2), RANDOM.standard_normal((8, 2)).astype(np.float32)
NEAR = abs(np.arange(6)[:, None] - np.arange(6)) <= 1


@pytest.mark.parametrize(
    ("name", "arguments", "equivalent"),
    [
        ("prefix_lm", [ints(5, 20)], {"mask": (J <= P) | (ints(5, 20)[:, None, None, None] > J)}),
        ("block_causal", [9], {"mask": np.kron(np.tri(4), np.ones((9, 9))) > 0}),
        ("neighbourhood", [6, 1], {"mask": np.kron(NEAR, NEAR)}),
        ("tree", [TREE, ints(30, 30)], {"mask": np.hstack([np.ones((6, 30), bool), TREE])}),
        ("t5_bias", [TABLE, 20], {"bias": TABLE[t5_buckets()].transpose(2, 0, 1)[None]}),
        ("decay", [np.float32([0.3, 0.05])], {"bias": np.float32([0.3, 0.05])[None, :, None, None] * (J - P)}),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_recipe(name, arguments, equivalent):
    q = Q[:, 30:] if name == "tree" else Q

    def run():
        function = recipes()[name](*(jnp.asarray(x) if np.ndim(x) else x for x in arguments))
        option = {"mask_fn" if "mask" in equivalent else "score_fn": function}
        return flash_attention(q, K, V, **option, return_lse=True, implementation="triton")

    check_dense(jax.jit(run)(), *map(np.float64, (q, K, V)), equivalent, jnp.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("family", KERNELS)
@pytest.mark.parametrize(
    "problem",
    [
        case(1, 140, dims=(192, 128), mask_fn=scattered, score_fn=bent, tables=BENT),
        case(1, 300, 1300, dims=(128, 128), mask_fn=scattered, score_fn=bent, tables=BENT, dtype=jnp.float16),
        case(1, 20, 2100, mask_fn=scattered, score_fn=decay, q_lengths=ints(17), kv_lengths=ints(2000)),
    ],
    ids=["wide", "fused-dq", "split-keys"],
)
def test_the_other_kernels(problem, family):
    with KERNELS[family]():
        check(problem, implementation="triton")


def chunked(xp, t, b, h, p, j):
    return ((j // 128 == p // 128) | (j // 8 == 17 * (b % 2))) & (p % 9 != h)


@pytest.mark.parametrize(
    ("batch", "where", "how"),
    [
        ({"q_size": 2}, None, {"implementation": "xla"}),
        ({"q_size": 2, "holes": ((0, 8),)}, "sm90", {"implementation": "triton"}),
        ({"q_lengths": (140, 1, 30), "packed": True, "holes": ((0, 1),)}, None, {"config": HopperPagedAttention()}),
        pytest.param({"q_lengths": (140, 1, 30), "q_size": 140, "dims": (128, 128)}, None, {}, marks=pytest.mark.gpu),
        pytest.param({"heads": (64, 1), "dims": (576, 512), "latent": True}, None, {}, marks=pytest.mark.gpu),
    ],
    ids=["plain", "decode", "sm90-prompts", "padded", "latent"],
)
def test_over_pages(batch, where, how):
    tables = BENT | {"buckets": np.tile(BENT["buckets"], 32)}
    options = {"mask_fn": chunked, "score_fn": bent, "tables": tables, "scale": 0.1}
    batch = Batch((400, 300, 30), **{"heads": (2, 1), **batch}, options=options)
    run, arguments = batch.call(**how)
    with chip(where) if where else sm90_kernels() if "config" in how else contextlib.nullcontext():
        batch.check(jax.jit(run)(*arguments))


OPERATIONS = {
    "add": lambda x, y: x + y,
    "subtract": lambda x, y: x - y,
    "multiply": lambda x, y: x * y,
    "overflow": lambda x, y: x * y * 2**27,
    "divide": lambda x, y: x // y,
    "remainder": lambda x, y: x % y,
    "distance": lambda x, y: abs(x - y),
    "least": jnp.minimum,
    "xor": lambda x, y: x ^ y,
    "choose": lambda x, y: jnp.where((x > 9) & ~(y == 4), -x, y),
    "look up": lambda x, y: jnp.asarray(ints(5, -3, 40, 0, 7))[x // 8] + y,
    "narrow": lambda x, y: (x * y).astype(jnp.int8).astype(jnp.int32),
}
EXPRESSIONS = st.recursive(
    st.sampled_from(["p", "j", "p", "j", -7, 3, 16]),
    lambda x: st.tuples(st.sampled_from(list(OPERATIONS)), x, x),
    max_leaves=5,
)


@pytest.mark.slow
@hypothesis.seed(0)
@hypothesis.settings(max_examples=3, phases=[hypothesis.Phase.generate], derandomize=False)
@hypothesis.given(st.lists(st.tuples(EXPRESSIONS, EXPRESSIONS), min_size=10, max_size=10))
def test_bounds_hold_for_random_masks(pairs):
    def value(x, **places):
        if isinstance(x, tuple):
            return OPERATIONS[x[0]](*(value(y, **places) for y in x[1:]))
        return jnp.int32(places.get(x, x))

    def both(left, right):
        user = Functions.traced(lambda b, h, p, j: value(left, p=p, j=j) <= value(right, p=p, j=j), None, 0).mask
        grid = jnp.arange(48, dtype=jnp.int32).reshape(12, 4)
        shown = value(left, p=grid[..., None, None] - 8, j=grid) <= value(right, p=grid[..., None, None] - 8, j=grid)
        shown = jnp.broadcast_to(shown, (12, 4, 12, 4))
        return (
            user_functions.block_bounds(user._replace(offset=-8), grid, grid, 0),
            shown.all((1, 3)),
            shown.any((1, 3)),
        )

    for (whole, maybe), every, some in jax.jit(lambda: [both(*pair) for pair in pairs])():
        assert np.all(whole <= every) and np.all(some <= maybe)


def test_exactly_the_visible_blocks_are_visited_and_only_the_edges_masked(monkeypatch):
    found, listed = [], visits.visit_list

    def spy(some, every, tiling):
        jax.debug.callback(lambda *x: found.append(x), some, every)
        return listed(some, every, tiling)

    monkeypatch.setattr(visits, "visit_list", spy)
    x, places = np.ones((2, 192, 2, 16), np.float32), np.ogrid[:1, :2, :192, :192]
    mask_fn, config = functools.partial(scattered, jnp, {}), jaxattn.PortableAttention(32, 64)
    jax.block_until_ready(jax.jit(functools.partial(flash_attention, mask_fn=mask_fn, config=config))(x, x, x))
    jax.effects_barrier()
    blocks = scattered(np, {}, *places).reshape(1, 2, 6, 32, 3, 64)  # The examples share them.
    np.testing.assert_array_equal(found, [(blocks.any((3, 5)), blocks.all((3, 5)))])


def test_intervals_settle_all_but_the_edges_of_documents_and_bands():
    grid, documents = np.arange(256, dtype=np.int32).reshape(16, 16), np.repeat(np.arange(4), [64, 32, 96, 64])

    def mask(b, h, p, j):
        return (jnp.asarray(documents)[p] == jnp.asarray(documents)[j]) & (abs(p - j) % 200 < 48)

    whole, maybe = jax.jit(lambda: user_functions.block_bounds(Functions.traced(mask, None, 0).mask, grid, grid, 0))()
    distance = grid[..., None, None] - grid
    shown = (documents[grid][..., None, None] == documents[grid]) & (abs(distance) < 48)
    np.testing.assert_array_equal([whole[0], maybe[0]], [shown.all((1, 3)), shown.any((1, 3))])


def test_layers_and_new_lambdas_share_the_work():
    def layers(x):
        for _ in range(2):
            x = flash_attention(x, x, x, mask_fn=lambda b, h, p, j: j // 32 <= p // 32)
        return x

    records = jaxattn.explain(layers, jax.ShapeDtypeStruct((4, 1024, 8, 64), jnp.bfloat16), arch="sm90")
    assert [record.kernel for record in records] == ["attention_blocks", "attention_forward_sm90"] * 2
    assert records[0].launch == records[2].launch and records[1].launch == records[3].launch
    assert records[0].launch.results[0].shape == (1, 1, 8, 8)


@jax.custom_jvp
def rounded(x):
    return jnp.round(x)


rounded.defjvp(lambda x, moved: (rounded(*x), moved[0]))


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (-cotangent,))


@pytest.mark.parametrize("implementation", ["triton", "xla"])
def test_derivatives_follow_custom_rules_and_ignore_hidden_keys(implementation):
    def score(table, s, b, h, p, j):  # NaN for the keys that `causal` hides
        return s * jnp.log(p - j + 2.0) * jax.lax.stop_gradient(table[h]) + rounded(3 * table[j % 3])

    def ours(q, table):
        options = {"causal": True, "implementation": implementation}
        changed = flash_attention(q, K, V, score_fn=functools.partial(score, table), **options)
        return changed + flash_attention(q, K, V, score_fn=lambda s, *_: reversed_gradient(s), **options)

    def unfused(q, table):
        s = jnp.einsum("bqhd,bkhd->bhqk", q, K) / 4
        both = jnp.stack([score(table, s, 0, np.arange(2)[:, None, None], np.maximum(P, J), J), reversed_gradient(s)])
        return jnp.einsum("nbhqk,bkhd->bqhd", jax.nn.softmax(both, where=J <= P), V)

    assert_same(*(jax.jit(meshes.with_gradients(f))(Q, np.float32([0.4, -0.3, 0.9])) for f in (ours, unfused)))


def learned(q, k, v, table, lengths, implementation):
    def score_fn(s, b, h, p, j):
        return s * table[b, h] + table[0, abs(p - j) % 2]

    def mask_fn(b, h, p, j):
        return j <= p + lengths[b] * h

    return flash_attention(q, k, v, mask_fn=mask_fn, score_fn=score_fn, implementation=implementation)


SMALL, GAINS = (Q[:, :20], K[:, :20], V[:, :20]), np.float32([[1, 0.5], [-1, 2]])


def test_vmap_maps_closures_and_their_gradients_under_strict_promotion():
    def gradient(implementation, table):
        return jax.grad(lambda x: jnp.abs(learned(*SMALL, x, jnp.array([1, 9]), implementation)).sum())(table)

    tables = np.stack([GAINS, GAINS.T])
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        got = jax.jit(jax.vmap(functools.partial(gradient, "triton")))(tables)
        assert_same(got, jax.jit(lambda x: jax.lax.map(functools.partial(gradient, "xla"), x))(tables))


SPLIT = jax.P("x", None, "y")
SHARDED = meshes.Case(
    lambda *x, implementation: learned(*x, jnp.array([1, 9]), implementation),
    *((x, SPLIT) for x in SMALL),
    (GAINS, jax.P()),
)
PAGED = meshes.Case(
    lambda q, k, v, table, implementation: jaxattn.paged_attention(
        q,
        k,
        v,
        ints([1], [0]),
        ints(20, 9),
        mask_fn=lambda b, h, p, j: j % 3 != b + h,
        score_fn=lambda s, b, h, p, j: s * table[b, h],
        implementation=implementation,
    ),
    (Q[:, :2], SPLIT),
    *((x, jax.P(None, None, "y")) for x in SMALL[1:]),
    (GAINS, jax.P()),
    gradients=False,
)


@pytest.mark.parametrize(
    ("call", "kind", "implementation"),
    [
        (SHARDED, "auto", None),
        (SHARDED, "explicit", "triton"),
        (SHARDED, "explicit", "xla"),
        (PAGED, "explicit", "triton"),
    ],
    ids=["auto", "explicit", "explicit-xla", "paged"],
)
def test_examples_and_heads_count_across_a_mesh(call, kind, implementation):
    _, collectives = call.check(meshes.mesh(kind, (2, 2)), implementation)
    assert set(collectives) <= {"all-reduce"}


def test_an_index_past_the_end_is_clamped():
    def run(table):
        return flash_attention(
            Q, K, V, mask_fn=lambda b, h, p, j: table[j * 1000], return_lse=True, implementation="triton"
        )

    check_dense(jax.jit(run)(np.array([False, True])), *map(np.float64, (Q, K, V)), {"mask": J > 0}, jnp.float32)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"mask_fn": lambda b, h, p, j: p - j}, "mask_fn must return a bool, got int32"),
        ({"score_fn": lambda s, b, h, p, j: s > 0}, "score_fn must return a float, got bool"),
        ({"score_fn": lambda s, b, h, p, j: None}, "score_fn must return a float, got NoneType"),
        ({"mask_fn": lambda b, h, p, j: jnp.arange(3) < j}, r"mask_fn .* one scalar, got bool\[3\]"),
        ({"mask_fn": lambda b, h, p, j: (jnp.arange(3) == j).any()}, "mask_fn uses reduce_or"),
        ({"mask_fn": lambda p, j: j <= p}, r"mask_fn must take \(b, h, p, j\)"),
        ({"mask_fn": np.ones((36, 36), bool)}, "mask_fn must be a function or None, got ndarray"),
    ],
)
def test_a_bad_function_is_named(option, message):
    with pytest.raises(TypeError, match=message):
        flash_attention(Q, K, V, **option)


def test_a_gradient_that_no_kernel_can_take_raises():
    def loss(table):
        return flash_attention(Q, K, V, score_fn=lambda s, b, h, p, j: s * reversed_gradient(table[h])).sum()

    with pytest.raises(TypeError, match="custom_vjp"):
        jax.eval_shape(jax.grad(loss), GAINS[0])
    stepped = functools.partial(flash_attention, score_fn=lambda s, *_: s * rounded(s), implementation="xla")
    with pytest.raises(TypeError, match="no second-order derivative"):
        jax.eval_shape(jax.hessian(lambda x: stepped(x * Q, K, V).sum()), 1.0)
