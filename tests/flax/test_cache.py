"""The cache as a pool and as a ring, and a layer whose projections are merged."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxattn
from jaxattn.flax import MLP, Attention, RMSNorm
from tests.accuracy import assert_accurate
from tests.flax.layers import EVERYTHING, POSITIONS, X, assert_as_expected, expected, make, parameters

LONG = np.random.default_rng(2).normal(size=(2, 40, 24)).astype(np.float32)

extend = nnx.jit(lambda layer, x, lengths=None: layer(x, lengths=lengths, decode=True))
reserve = nnx.jit(lambda cache, counts: cache.reserve(counts))
room = nnx.jit(lambda cache: (cache.room(), cache.free_pages()))


def test_a_finished_sequences_pages_go_to_another():
    layer = make(page_size=4, precision="highest")
    layer.init_cache((2, 16, 24), pages=3)
    cache, want = layer.cache, expected(parameters(layer), X, {})

    assert reserve(cache, np.array([13, 6])).tolist() == [False, True]  # One that is refused holds up no other.
    assert reserve(cache, np.array([3, 8])).tolist() == [True, True]
    first = extend(layer, X[:, :6], np.array([3, 6]))
    assert jax.tree.map(np.ndarray.tolist, jax.device_get(room(cache))) == ([1, 2], 0)
    assert reserve(cache, np.array([6, 0])).tolist() == [False, True]

    cache.release(np.array([False, True]))
    assert reserve(cache, np.array([6, 0])).tolist() == [True, True]
    second = extend(layer, X[:, 3:9], np.array([6, 0]))
    np.testing.assert_allclose(first[1], want[1, :6], atol=1e-5)
    np.testing.assert_allclose(np.concatenate([first[0, :3], second[0]]), want[0, :9], atol=1e-5)

    # The second row runs without a page. One that comes too late must not pass for the tokens that were dropped.
    assert np.isnan(extend(layer, X[:, :6], np.array([0, 2]))[1, :2]).all()
    cache.release(np.array([True, False]))
    assert reserve(cache, np.array([0, 6])).tolist() == [True, False]
    assert np.isnan(extend(layer, X[:, 2:8], np.array([0, 6]))[1]).all()


@pytest.mark.gpu
def test_a_pool_takes_back_the_pages_behind_a_window():
    options = {"window": (4, 0), "precision": "highest"}
    layer = make(page_size=2, cache_pages=8, **options)
    layer.init_cache(LONG.shape)
    steps = []
    for x in np.split(LONG, 10, 1):
        assert reserve(layer.cache, 4).all()
        steps.append(extend(layer, x))
    np.testing.assert_allclose(np.concatenate(steps, 1), expected(parameters(layer), LONG, options), atol=1e-5)


def test_a_window_keeps_a_ring_through_long_calls_steps_and_rewinding():
    options = {"window": (5, 0), "precision": "highest"}
    layer = make(page_size=4, implementation="triton", **options)
    layer.init_cache((2, 131_072, 24))
    assert layer.cache.keys.values.shape[:2] == (2 * 3, 4)
    want, rows = expected(parameters(layer), LONG, options), np.arange(2)[:, None]

    def check(length, counts, lost=()):
        places = np.asarray(layer.cache.lengths[...])[:, None] + np.arange(length)
        got, real = extend(layer, LONG[rows, places], np.array(counts)), np.arange(length) < np.array(counts)[:, None]
        wanted = np.where(np.isin(rows, lost)[..., None], np.nan, want[rows, places])
        np.testing.assert_allclose(np.asarray(got)[real], wanted[real], atol=1e-5)

    check(15, [15, 2])
    check(3, [3, 3])
    check(15, [9, 14])
    check(3, [1, 3])
    layer.cache.lengths[...] -= np.array([7, 8])  # The ring has 12 places, and the window needs 5.
    assert (room(layer.cache)[0] > 0).tolist() == [True, False]
    check(3, [3, 3], lost=[1])
    layer.cache.lengths[1] = 0
    check(3, [3, 3])


@pytest.mark.gpu
@pytest.mark.parametrize("cache_dtype", [jnp.bfloat16, "fp8"])
def test_a_ring_gives_what_a_whole_cache_does(cache_dtype):
    x, results = np.random.default_rng(0).normal(size=(2, 1100, 512)).astype(jnp.bfloat16), []
    for pages in (None, 64):
        layer = Attention(4, 512, num_kv_heads=2, window=(127, 0), dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        layer.init_cache((2, 2048, 512), jaxattn.fp8_dtype() if cache_dtype == "fp8" else cache_dtype, pages=pages)
        assert layer.cache.reserve(1100).all() and len(layer.cache.keys.values) == (pages or 6)
        results.append(np.concatenate([extend(layer, y) for y in np.split(x, [500, *range(1000, 1100)], 1)], 1))
    assert_accurate("out", results[0], results[1], results[1])


def test_merged_projections_with_a_norm_and_a_residual():
    layer, norm = make(dtype=jnp.float16, **EVERYTHING), RMSNorm(24, dtype=jnp.float16, rngs=nnx.Rngs(0))
    p, x, residual = parameters(layer), X.astype(np.float16), X[..., :20].astype(np.float16)
    norm.scale[...] = np.linspace(0.5, 2, 24, dtype=np.float32)
    layer.init_cache(X.shape)

    @jax.jit
    def run(layer):
        call = {"norm": norm, "residual": residual, "positions": POSITIONS}
        apart = layer(x, **call)
        layer.merge_qkv()
        assert set(nnx.state(layer, nnx.Param)) == {"qkv", "out", "query_scale", "key_scale", "sinks"}
        return apart, layer(x, **call), layer(x, decode=True, **call)

    normed = x / np.sqrt(np.mean(np.float64(x) ** 2, -1, keepdims=True) + 1e-6) * np.float64(norm.scale[...])
    plain, exact = (expected(p, normed, EVERYTHING, each, positions=POSITIONS) for each in (np.float16, np.float64))
    for got in run(layer):
        assert_accurate("out", got, (plain + residual).astype(np.float16), exact + residual)


def test_merging_refuses_an_adapter_and_keeps_the_layer():
    layer = make(precision="highest")
    layer.key = nnx.LoRA(24, 2, 32, base_module=layer.key, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="the layer's own key, with no adapter"):
        layer.merge_qkv()
    layer.key = layer.key.base_module
    assert_as_expected(jax.jit(lambda layer: layer(X))(layer), layer, {})


def test_bad_arguments_are_named():
    layer = make()
    with pytest.raises(ValueError, match="pages must be a positive integer"):
        layer.init_cache(X.shape, pages=0)
    layer.init_cache(X.shape, pages=2)
    with pytest.raises(ValueError, match="counts must"):
        layer.cache.reserve(np.ones(3, int))
    with pytest.raises(TypeError, match="finished must be of boolean type"):
        layer.cache.release(np.array([0, 1]))
    with pytest.raises(ValueError, match="has its own"):
        jax.eval_shape(lambda: MLP(24, 8, use_norm=True, rngs=nnx.Rngs(0))(X, norm=jnp.tanh))
