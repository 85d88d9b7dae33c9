import functools

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jaxattn
from jaxattn.flax import Attention, Linear, attention_fn
from tests.flax.layers import EVERYTHING, POSITIONS, SEGMENTS, X, assert_as_expected, expected, make, parameters

LENGTHS = np.array([12, 7])


@pytest.mark.parametrize(
    ("options", "call"),
    [
        ({**EVERYTHING, "implementation": "triton"}, {"segment_ids": SEGMENTS, "positions": POSITIONS}),
        ({"rope": 50.0, "rope_dim": 8, "rope_interleaved": True}, {"positions": POSITIONS[0]}),
        ({"rope": [1.0, 0.3, 0.2], "causal": False}, {"lengths": LENGTHS}),
        ({"rope": None, "qk_norm": True}, {}),
    ],
)
def test_options(options, call):
    layer = make(dtype=jnp.float16, **options)
    got = jax.jit(lambda layer: layer(X, **call))(layer)
    lengths = {"q_lengths": LENGTHS, "kv_lengths": LENGTHS} if "lengths" in call else None
    assert_as_expected(got, layer, options, **(lengths or call))


def test_every_parameter_has_its_gradient():
    layer, weights = make(precision="highest", **EVERYTHING), X[..., :20]
    gradients = parameters(jax.jit(jax.grad(lambda layer: (layer(X, positions=POSITIONS) * weights).sum()))(layer))
    p, structure = jax.tree.flatten(parameters(layer))
    for i, (path, gradient) in enumerate(jax.tree.leaves_with_path(gradients)):
        step = 1e-6 * np.sign(gradient + 1e-30)
        moved = (structure.unflatten([*p[:i], p[i] + sign * step, *p[i + 1 :]]) for sign in (1, -1))
        above, below = ((expected(each, X, EVERYTHING, positions=POSITIONS) * weights).sum() for each in moved)
        assert (gradient * step).sum() == pytest.approx((above - below) / 2, rel=1e-5), path


def test_it_loads_flax_attention():
    theirs = nnx.MultiHeadAttention(4, 24, 64, 20, 2, decode=False, precision="highest", rngs=nnx.Rngs(0))
    ours = make(rope=None)
    nnx.update(ours, nnx.state(theirs))
    with jax.default_matmul_precision("highest"):
        results = jax.jit(lambda: (ours(X), theirs(X, is_causal=True)))()
    for got in results:
        assert_as_expected(got, theirs, {"rope": None})


@nnx.jit
def extend(layer, x, lengths=None):
    return layer(x, lengths=lengths, decode=True)


def in_fp8(x):
    scale = np.abs(x).max(-1, keepdims=True) / float(jnp.finfo(jaxattn.fp8_dtype()).max)
    return (x / scale).astype(jaxattn.fp8_dtype()).astype(np.float64) * scale


@pytest.mark.parametrize(("cache", "implementation"), [("bfloat16", None), ("fp8", "triton")])
def test_a_ragged_prefill_and_eight_steps_equal_one_causal_pass(cache, implementation):
    layer = make(dtype=jnp.bfloat16, page_size=5, implementation=implementation, **EVERYTHING)
    layer.init_cache(X.shape, jaxattn.fp8_dtype() if cache == "fp8" else None)
    layer.cache.block_table[...] = np.array([[4, 0, 2], [1, 5, 3]])
    starts = np.array([4, 2])
    padded = np.where((np.arange(4) < starts[:, None])[..., None], X[:, :4], np.nan)
    got = np.zeros((2, 12, 20), jnp.bfloat16)
    got[:, :4] = extend(layer, padded, starts)
    for step in range(8):
        got[[0, 1], starts + step] = extend(layer, X[[0, 1], starts + step, None])[:, 0]
    np.testing.assert_array_equal(layer.cache.lengths[...], [12, 10])
    assert layer.cache.keys.values.dtype.itemsize == (1 if cache == "fp8" else 2)
    lengths = {"q_lengths": starts + 8, "kv_lengths": starts + 8}
    got[1, 10:] = layer.out.bias[...]  # What a token past its length gives
    assert_as_expected(got, layer, EVERYTHING, stored=in_fp8 if cache == "fp8" else lambda x: x, **lengths)


def test_outgrowing_the_cache_gives_nan_and_spares_the_others():
    layer = make(page_size=4, cache_dtype=jnp.bfloat16)
    layer.init_cache((2, 6, 24))
    first = extend(layer, X[:, :4], np.array([4, 0]))
    second = extend(layer, X[[1, 0], :4], np.array([4, 4]))
    assert np.isnan(second[0]).all() and np.isfinite(first).all() and second.dtype == jnp.float32
    np.testing.assert_array_equal(second[1], first[0])
    layer.cache.lengths[...] = np.array([0, 4])  # The first row starts a new sequence.
    np.testing.assert_array_equal(extend(layer, X[:, :4], np.array([4, 0]))[0], first[0])


@pytest.mark.parametrize("entry", [2**30, -1, 4])
def test_a_page_outside_the_cache_gives_nan_while_it_is_in_sight_and_spares_the_others(entry):
    options = {"window": (3, 0), "precision": "highest"}
    layer = make(page_size=4, **options)
    layer.init_cache((2, 8, 24))
    layer.cache.block_table[1, 0] = entry
    got = np.concatenate([extend(layer, X[:, i, None]) for i in range(8)], 1)
    want = expected(parameters(layer), X[:, :8], options)
    want[1, :7] = np.nan
    np.testing.assert_allclose(got, want, atol=1e-5)
    assert not layer.cache.values.values[2].any()  # The page that the entry replaced


SHARING = {
    "variable": lambda a, b: setattr(b, "lengths", a.lengths),
    "new variable": lambda a, b: setattr(b, "lengths", nnx.Cache(a.lengths[...])),
    "item": lambda a, b: b.lengths.__setitem__(..., a.lengths[...]),
    "state": lambda a, b: nnx.update(b, nnx.state(a, nnx.PathContains("lengths"))),
    "dict": lambda a, b: nnx.update(b, {"lengths": a.lengths[...], "block_table": a.block_table[...]}),
}


@functools.partial(nnx.jit, donate_argnums=0)
def extend_all(layers, x):
    return [layer(x, decode=True) for layer in layers]


@pytest.mark.parametrize("share", SHARING.values(), ids=SHARING)
def test_layers_that_are_given_the_same_lengths_keep_their_own(share):
    layers = nnx.List([make(precision="highest"), make(precision="highest")])
    for layer in layers:
        layer.init_cache(X.shape)
    steps = []
    for x in np.split(X, 2, 1):
        share(layers[0].cache, layers[1].cache)
        steps.append(extend_all(layers, x))
    for layer, got in zip(layers, np.concatenate(steps, 2), strict=True):
        assert layer.cache.lengths[...].tolist() == [12, 12]
        assert_as_expected(got, layer, {})


def test_strict_promotion_changes_nothing():
    layer = make(dtype=jnp.float16, **EVERYTHING)
    layer.init_cache(X.shape)

    def run(layer):
        out, pull = jax.vjp(lambda x: layer(x, positions=POSITIONS, lengths=np.array([12, 12])), X)
        return out, layer(X, lengths=np.array([12, 12]), decode=True), pull(out)

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        out, cached, _ = jax.jit(run)(layer)
    assert_as_expected(out, layer, EVERYTHING, positions=POSITIONS)
    assert_as_expected(cached, layer, EVERYTHING)


def test_portable_reaches_every_op():
    def run(x):
        options = {"dtype": jnp.bfloat16, "implementation": "portable", "rngs": nnx.Rngs(0)}
        layer = Attention(2, 256, cache_shape=(2, 256), **options)
        layer.query = nnx.LoRA(256, 2, 256, base_module=layer.query, rngs=nnx.Rngs(0))
        q = Linear(256, 256, **options)(layer(x) + layer(x[:, :1], decode=True)).reshape(2, 256, 2, 128)
        return attention_fn(q, q, q, implementation="portable")

    records = jaxattn.explain(run, jnp.ones((2, 256, 256)), arch="sm90")
    assert sum(record.op == "gemm" for record in records) == 9
    assert not [each for each in records if each.kernel == "xla" or "Hopper" in type(each.config).__name__]


def test_dropout_follows_train_and_eval():
    layer, run = Attention(2, 24, dropout_rate=0.5, rngs=nnx.Rngs(0)), nnx.jit(lambda layer: layer(X))
    assert not np.array_equal(run(layer), run(layer))
    np.testing.assert_array_equal(run(nnx.view(layer, deterministic=True)), run(nnx.view(layer, deterministic=True)))
    layer.eval()
    np.testing.assert_array_equal(run(layer), run(layer))


def test_orbax_restores_parameters_and_an_fp8_cache(tmp_path):
    def build(seed):
        options = {"cache_shape": (2, 12), "cache_dtype": jaxattn.fp8_dtype(), "qk_norm": True, "use_sinks": True}
        return nnx.Sequential(
            Linear(24, 24, rngs=nnx.Rngs(seed)), Attention(2, 24, decode=True, rngs=nnx.Rngs(seed), **options)
        )

    model, run = build(0), nnx.jit(lambda model, x: model(x))
    run(model, X[:, :6])
    graph, abstract = nnx.split(nnx.eval_shape(lambda: build(1)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(model))
        checkpointer.wait_until_finished()
        restored = nnx.merge(graph, checkpointer.restore(tmp_path / "state", abstract))
    np.testing.assert_array_equal(run(restored, X[:, 6:]), run(model, X[:, 6:]))


@pytest.mark.filterwarnings("error")
def test_linen_decodes_through_the_bridge():
    layer = nnx.bridge.to_linen(Attention, 4, 24, dtype=jnp.float16, cache_shape=(2, 12), page_size=4)

    @jax.jit
    def run():
        variables = layer.init(jax.random.key(0), X)
        first, cache = layer.apply(variables, X[:, :9], decode=True, mutable="cache")
        second, _ = layer.apply(variables | cache, X[:, 9:], decode=True, mutable="cache")
        return jnp.concatenate([first, second], 1), variables["params"]

    got, params = run()
    twin = nnx.eval_shape(lambda: Attention(4, 24, rngs=nnx.Rngs(0)))
    nnx.update(twin, params)
    assert_as_expected(got, twin, {"rope_dim": 6})


@pytest.mark.parametrize("tokens", [1, 40])
def test_one_launch_normalises_turns_and_writes(tokens):
    def step(x):
        layer = Attention(2, 64, qk_norm=True, cache_shape=(2, 64), rngs=nnx.Rngs(0))
        layer.merge_qkv()
        return layer(x, decode=True)

    ops = [record.op for record in jaxattn.explain(step, jnp.ones((2, tokens, 64)), arch="sm90")]
    assert [op for op in ops if op != "paged_attention"] == ["gemm", "rope_append", "gemm"]


def test_every_op_reaches_a_kernel():
    layer = make(dtype=jnp.bfloat16, implementation="triton", **EVERYTHING)
    records = jaxattn.explain(jax.grad(lambda layer: layer(X).sum().astype(float)), layer, arch="sm90")
    assert {"gemm", "attention", "attention_grad"} < {record.op for record in records}
    assert all(record.kernel != "xla" for record in records)


@pytest.mark.parametrize(
    ("options", "call", "message"),
    [
        ({"num_kv_heads": 3}, {}, "multiple of num_kv_heads"),
        ({"qkv_features": 30}, {}, "multiple of num_heads"),
        ({"window": 8}, {}, "window must be a pair"),
        ({"rope": True}, {}, "positive base"),
        ({"rope": [1.0] * 4}, {}, "1 to 3 finite frequencies"),
        ({"rope_dim": 8}, {}, "at most the head dim, 6"),
        ({"rope": None, "rope_dim": 2}, {}, "no effect"),
        ({"norm_eps": 1e-5}, {}, "qk_norm=True"),
        ({"sinks_metadata": {"out_sharding": ("model",)}}, {}, "use_sinks=True"),
        ({"cache_shape": (2, 12, 24)}, {}, r"cache_shape must be \(batch, max_length\)"),
        ({"cache_shape": (2, 12), "cache_dtype": jnp.int8}, {}, "cache's dtype"),
        ({"rope": None}, {"positions": POSITIONS}, "no effect"),
        ({}, {"positions": POSITIONS[:, :3]}, "positions must have shape"),
        ({}, {"decode": True}, "init_cache"),
        ({"cache_shape": (2, 11)}, {"decode": True}, "up to 11"),
        ({"cache_shape": (3, 12)}, {"decode": True}, r"inputs \[3,"),
        ({"cache_shape": (2, 12), "causal": False}, {"decode": True}, "causal=True"),
        ({"cache_shape": (2, 12), "dropout_rate": 0.1}, {"decode": True}, "no dropout"),
        ({"cache_shape": (2, 12)}, {"decode": True, "segment_ids": SEGMENTS}, "no segment_ids"),
        ({"dropout_rate": 0.1, "keep_rngs": False}, {}, "needs rngs"),
    ],
)
def test_bad_arguments_are_named(options, call, message):
    build = functools.partial(Attention, 4, 24, **options)
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: build(rngs=nnx.Rngs(0))(X, **call))


def test_a_cache_for_other_features_is_refused():
    with pytest.raises(ValueError, match=r"\[batch, max_length, 24\], got \(2, 12, 20\)"):
        make().init_cache((2, 12, 20))
