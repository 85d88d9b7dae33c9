import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxattn
from jaxattn.flax import attention_fn
from tests.accuracy import assert_accurate, assert_same

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(2, 8, 16)).astype(np.float32)
VALID = np.arange(8) >= np.array([[0], [3]])


def as_flax(run, ours=attention_fn, theirs=nnx.dot_product_attention):
    """Holds `run(function, dtype)` to the error rule, with Flax's own function in float32 standing for the truth."""
    with jax.default_matmul_precision("highest"):
        calls = [(ours, jnp.float16), (theirs, jnp.float16), (theirs, jnp.float32)]
        results = jax.jit(lambda: [jax.tree.leaves(run(*call)) for call in calls])()
    for i, (got, plain, exact) in enumerate(zip(*results, strict=True)):
        assert got.dtype == plain.dtype
        assert_accurate(f"result {i}", got, plain, exact, dtype=jnp.float16)


def init(key, shape, dtype):
    return jnp.asarray(np.random.default_rng(shape).normal(0, 0.3, shape), dtype)


def nnx_layer(function, dtype=None, **options):
    options = {"num_kv_heads": 2, "decode": False, "kernel_init": init, "rngs": nnx.Rngs(0), **options}
    # With a rate, Flax uses its own einsums and not jax.nn, which on jax 0.11 has no float16 on a CPU.
    options |= {"dropout_rate": 0.5, "deterministic": True}
    return nnx.MultiHeadAttention(4, 16, attention_fn=function, dtype=dtype, **options)


def test_nnx_with_gqa_padding_and_a_top_left_diagonal():
    def run(function, dtype):
        layer = nnx_layer(function, dtype)
        mask = nnx.make_attention_mask(np.ones((2, 6)), VALID)  # Three rows see nothing below the diagonal.
        out, pull = jax.vjp(lambda x: layer(x[:, :6], x, mask=mask, is_causal=True), X)
        return out, pull(X[:, 2:].astype(dtype))

    as_flax(run, functools.partial(attention_fn, implementation="triton"))


def test_linen_passes_its_mask():
    def run(function, dtype):
        layer = linen.MultiHeadDotProductAttention(4, attention_fn=function, dtype=dtype, kernel_init=init)
        return layer.init_with_output(jax.random.key(0), X, mask=linen.make_attention_mask(VALID, VALID))[0]

    as_flax(run, theirs=linen.dot_product_attention)


def test_masks_and_biases_of_lower_rank_broadcast():
    q, bias, mask = X.reshape(2, 1, 8, 2, 8), RANDOM.integers(0, 3, (2, 8, 8)), VALID[1].astype(np.int8)
    as_flax(lambda function, dtype: function(q, q, q, bias, mask, dtype=dtype), theirs=linen.dot_product_attention)


@pytest.mark.parametrize("api", ["nnx", "linen", "linen, causal"])
def test_eight_decode_steps_equal_one_causal_pass(api):
    def run(function, dtype):
        if api == "nnx":
            layer = nnx_layer(function, dtype)
            if function is not attention_fn:
                return layer(X, is_causal=True)
            layer.init_cache(X.shape, dtype)
            step = nnx.scan(lambda layer, x: (layer, layer(x, decode=True, is_causal=True)))
            return step(layer, X.swapaxes(0, 1)[:, :, None])[1][:, :, 0].swapaxes(0, 1)
        make = functools.partial(linen.MultiHeadDotProductAttention, 4, dtype=dtype, kernel_init=init)
        if function is not attention_fn:
            return make().init_with_output(jax.random.key(0), X, mask=linen.make_causal_mask(X[..., 0]))[0]
        layer = make(attention_fn=functools.partial(function, is_causal="causal" in api), decode=True)
        variables = layer.init(jax.random.key(0), X)
        step = lambda cache, x: layer.apply(variables | cache, x, mutable="cache")[::-1]  # noqa: E731
        return jax.lax.scan(step, {"cache": variables["cache"]}, X.swapaxes(0, 1)[:, :, None])[1][:, :, 0].swapaxes(
            0, 1
        )

    as_flax(run)


@pytest.mark.parametrize("broadcast", [True, False])
def test_dropout_keeps_its_share_and_is_broadcast_on_request(broadcast):
    q, v = np.zeros((2, 64, 2, 64), np.float32), np.tile(np.eye(64, dtype=np.float32)[:, None], (2, 1, 1, 1))
    options = {"broadcast_dropout": broadcast, "dropout_rate": 0.25}
    run = jax.jit(lambda key: 48 * attention_fn(q, v, v, dropout_rng=key, precision="highest", **options))
    kept = np.asarray(run(jax.random.key(0)))
    assert set(np.unique(kept.round(4))) == {0, 1} and abs(kept.mean() - 0.75) < 0.03
    assert np.array_equal(kept[0], kept[1]) == np.array_equal(kept[:, :, 0], kept[:, :, 1]) == broadcast
    assert not np.array_equal(kept, run(jax.random.key(1)))


def test_strict_promotion_changes_nothing():
    q = X.reshape(2, 8, 2, 8).astype(jnp.float16)
    options = {"mask": VALID[:, None, None], "bias": X[0, :, :8], "is_causal": True}

    def run():
        return jax.jit(jax.value_and_grad(lambda q: attention_fn(q, q, q, **options).sum(dtype=jnp.float32)))(q)

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        got = run()
    assert_same(got, run())


def test_precision_reaches_the_op():
    def program(precision):
        return str(jax.make_jaxpr(functools.partial(attention_fn, precision=precision))(X, X, X))

    assert "exact=True" in program(jax.lax.Precision.HIGHEST) and "exact=False" in program("default")


def test_a_layer_reaches_the_kernels():
    records = jaxattn.explain(lambda x: nnx_layer(attention_fn, jnp.bfloat16, qkv_features=256)(x), X, arch="sm90")
    assert {type(record.config) for record in records} == {jaxattn.HopperAttention}


def test_what_it_cannot_do_raises():
    def linen_layer(sow_weights=False, **options):
        layer = linen.MultiHeadDotProductAttention(4, attention_fn=attention_fn, **options)
        return layer.init(jax.random.key(0), X, sow_weights=sow_weights)

    for call, message in [
        (lambda: nnx_layer(attention_fn)(X, sow_weights=True), "sow_weights"),
        (lambda: linen_layer(sow_weights=True), "sow_weights"),
        (lambda: linen_layer(qk_attn_weights_einsum_cls=lambda: jnp.einsum), "qk_attn_weights_einsum"),
        (lambda: attention_fn(X, X, X, dropout_rate=0.1), "dropout_rng"),
        (lambda: attention_fn(X, X, X, precision=jax.lax.DotAlgorithmPreset.F32_F32_F32), "precision must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            jax.eval_shape(call)
