"""Inputs on which a plausible wrong number is the easy mistake: huge biases, NaN next door, and lengths too long."""

import contextlib
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn import DecodeAttention, HopperAttention, PortableAttention, flash_attention, flash_attention_varlen
from jaxattn.lowering import primitive
from jaxattn.lowering.runtime import target
from tests.accuracy import assert_accurate
from tests.attention import oracle
from tests.attention.cases import documents, ints, normal
from tests.attention.families import KERNELS, sm90_kernels


@pytest.fixture(params=["xla", *KERNELS])
def how(request):
    with KERNELS.get(request.param, contextlib.nullcontext)():
        yield {"implementation": "xla" if request.param == "xla" else "triton"}


def with_gradients(function, *arrays):
    """The result is its own cotangent."""

    def run(*arrays):
        out, pull = jax.vjp(function, *arrays)
        return out, *pull(out)

    return [np.asarray(x, np.float32) for x in jax.jit(run)(*arrays)]


@pytest.mark.parametrize(("dtype", "hidden"), [(jnp.float32, -1e9), (jnp.bfloat16, np.finfo(np.float32).min)])
def test_a_row_that_a_huge_bias_hides_wholly(dtype, hidden, how):
    """Its scores round to the bias, so the oracle gets a row of zero queries and a bias of 0."""
    inputs = {name: normal(1, 64, 2, 32, dtype=dtype) for name in "qkv"} | {"bias": normal(64, 64)}
    inputs["q"][:, 5], inputs["bias"][5] = 0, 0
    d_out = normal(1, 64, 2, 32, dtype=dtype)
    exact, sizes = oracle.exact(inputs, {}, d_out, np.zeros((1, 64, 2)))
    inputs["bias"][5] = hidden

    def results(attention):
        out, pull = jax.vjp(attention, inputs)
        return {"out": out, **pull(d_out)[0]}

    with jax.default_matmul_precision("highest"):
        got = jax.jit(lambda: results(lambda x: flash_attention(**x, **how)))()
        plain = jax.jit(lambda: results(lambda x: oracle.plain(x, {})[0]))()
    for name, x in got.items():
        assert_accurate(name, x, plain[name], exact[name], dtype=dtype, **sizes.get(name, {}))


@pytest.mark.parametrize(
    "config",
    [
        DecodeAttention(shares=2),
        DecodeAttention(block_k=16, shares=5),
        PortableAttention(splits=2),
        HopperAttention(splits=2),
    ],
    ids=str,
)
def test_split_keys_under_a_huge_bias_give_the_mean(config):
    q, k = jnp.zeros((1, 1, 1, 16), jnp.bfloat16), jnp.zeros((1, 257, 1, 16), jnp.bfloat16)
    with contextlib.nullcontext() if config.portable else sm90_kernels():
        out = flash_attention(q, k, k.at[:, -1].set(256), bias=np.full((1, 257), -1e9, np.float32), config=config)
    np.testing.assert_array_equal(out, jnp.full_like(out, 256 / 257))


@pytest.mark.parametrize(("name", "value"), [("q", np.nan), ("k", -np.inf), ("v", np.inf)])
@pytest.mark.parametrize("packing", ["packed", "segments"])
def test_an_inf_or_a_nan_stays_in_its_own_sequence(packing, name, value, how):
    inputs = {"q": normal(40, 2, 16, dtype=jnp.bfloat16)} | {x: normal(40, 1, 16, dtype=jnp.bfloat16) for x in "kv"}
    bounds, others = ints(0, 14, 20, 40), np.r_[:14, 20:40]
    attention = functools.partial(flash_attention_varlen, cu_seqlens_q=bounds, cu_seqlens_k=bounds, **how)
    if packing == "segments":
        attention = functools.partial(flash_attention, segment_ids=documents(14, 6, 20)[0], causal=True, **how)
    clean = with_gradients(attention, *inputs.values())
    inputs[name][15, 0] = value
    spoilt = with_gradients(attention, *inputs.values())
    for got, expected in zip(spoilt, clean, strict=True):  # Worked out again, so rounded anew.
        np.testing.assert_allclose(got[others], expected[others], atol=2**-7 * np.abs(expected).max(), equal_nan=False)
    assert not np.isfinite(spoilt[0][15, 0]).any() and not np.isfinite(spoilt[1][15, 0]).any()


@pytest.mark.parametrize("config", [DecodeAttention(shares=2), PortableAttention(16, 16, splits=2), None], ids=str)
def test_an_inf_stays_in_its_segment_in_every_forward_kernel(config):
    size = 12 if config else 1100  # More than one program's share of the rows.
    v = np.ones((size, 1, 16), jnp.bfloat16)
    v[-7] = np.inf
    ids = np.arange(size) // 4
    out = np.float32(
        flash_attention(np.zeros_like(v), np.zeros_like(v), v, segment_ids=ids, config=config, implementation="triton")
    )
    own = ids == ids[-7]
    assert (out[~own] == 1).all() and not np.isfinite(out[own]).any()


def test_plain_jax_keeps_every_derivative_of_packed_sequences():
    q, ids = normal(6, 1, 4), ints(0, 0, 1, 1, 1, 2)

    def loss(q, **option):
        return (flash_attention(q, q, q, implementation="xla", **option) ** 2).sum()

    for derivative in (jax.jacfwd, jax.hessian, lambda f: jax.jacrev(jax.grad(f))):
        with jax.default_matmul_precision("highest"):
            got = jax.jit(derivative(functools.partial(loss, segment_ids=ids)))(q)
            expected = jax.jit(derivative(functools.partial(loss, mask=ids[:, None] == ids)))(q)
        np.testing.assert_allclose(got, expected, atol=1e-5 * np.abs(expected).max())


def counting(size):
    """With zero q and k, a causal query at position p gives p / 2."""
    return np.broadcast_to(np.arange(size)[:, None, None], (size, 1, 16)).astype(jnp.bfloat16)


def test_a_length_past_the_keys_leaves_the_diagonal_and_gives_nan_beyond(how):
    q, v = jnp.zeros((4, 1, 16), jnp.bfloat16), counting(8)
    calls = [
        lambda n: flash_attention(q, 0 * v, v, causal=True, kv_lengths=n, **how),
        lambda n: flash_attention(q, 0 * v, v, causal=True, kv_lengths=n, q_offset=6, **how),
        lambda n: flash_attention_varlen(q, 0 * v, v, ints(0, 4), n * ints(0, 1), causal=True, **how),
        lambda n: flash_attention(q, 0 * v, v, causal=True, kv_lengths=n + 2, q_lengths=6, **how),
    ]
    for call in calls:
        np.testing.assert_array_equal(np.float32(jax.jit(call)(10))[:, 0, 0], [3, 3.5, np.nan, np.nan])


def test_decoding_past_the_end_of_a_contiguous_cache_gives_nan():
    q, v = jnp.zeros((2, 1, 16), jnp.bfloat16), counting(256)
    attend = jax.jit(
        lambda n: flash_attention(q, 0 * v, v, causal=True, kv_lengths=n, config=DecodeAttention(shares=2))
    )
    np.testing.assert_array_equal(np.float32(attend(257))[:, 0, 0], [127.5, np.nan])


def test_cu_seqlens_padded_with_zeros(how):
    q = normal(24, 1, 16, dtype=jnp.bfloat16)
    attend = jax.jit(lambda bounds: flash_attention_varlen(q, q, q, bounds, bounds, causal=True, **how))
    np.testing.assert_array_equal(attend(ints(0, 8, 20, 0, 0)), attend(ints(0, 8, 20, 20, 20)))


def test_known_cu_seqlens_may_be_padded_but_not_out_of_order():
    q = normal(24, 1, 16)
    assert (flash_attention_varlen(q, q, q, [0, 8, 20, 0], [0, 8, 20, -1])[20:] == 0).all()
    with pytest.raises(ValueError, match="cu_seqlens_k must not decrease"):
        flash_attention_varlen(q, q, q, [0, 8, 20], [0, 20, 8])


@pytest.mark.parametrize("flags", ["--xla_gpu_deterministic_ops=true", "--xla_gpu_exclude_nondeterministic_ops"])
def test_xlas_deterministic_flags_choose_the_deterministic_kernels(flags, monkeypatch):
    x = jax.ShapeDtypeStruct((1, 4096, 8, 64), jnp.bfloat16)
    ring = jax.shard_map(
        lambda x: jaxattn.ring_attention(x, x, x, axis_name="ring"),
        mesh=jax.sharding.AbstractMesh((1,), ("ring",), (jax.sharding.AxisType.Auto,)),
        in_specs=jax.P(None, "ring"),
        out_specs=jax.P(None, "ring"),
    )

    def fused(attention):
        records = jaxattn.explain(jax.grad(lambda x: attention(x).sum().astype("float32")), x, arch="sm90")
        return records[-1].config.fuse_dq

    calls = lambda x: flash_attention(x, x, x), lambda x: jaxattn.dot_product_attention(x, x, x), ring
    monkeypatch.setenv("XLA_FLAGS", f"{flags} {flags.split('=')[0]}=false")
    assert all(map(fused, calls))
    monkeypatch.setenv("XLA_FLAGS", flags)

    assert not any(map(fused, calls))


def test_plain_jax_in_jaxs_strict_and_debugging_modes():
    q, sinks = jnp.asarray(normal(2, 20, 2, 16, dtype=jnp.bfloat16)), normal(2)

    def run():
        lengths = {"q_lengths": ints(20, 9), "kv_lengths": ints(20, 9)}
        attention = functools.partial(flash_attention, window=(5, 0), **lengths, implementation="xla")
        out, pull = jax.vjp(lambda q, sinks: attention(q, q, q, sinks=sinks), q, sinks)
        return out, *pull(out)

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.debug_infs(), jax.debug_nans():
        got = run()
    jax.tree.map(np.testing.assert_array_equal, got, run())


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": 1},
        {"scale": 1},
        {"scale": np.array(1)},
        *({"local_window_size": size} for size in [(3, -1), (-2, 4), (-3, 1), 2]),
        {"local_window_size": (3, -1), "is_causal": True},
        {"local_window_size": (-1, 3), "is_causal": True},
        {"key_value_seq_lengths": ints(99), "is_causal": True},
    ],
    ids=str,
)
def test_the_habits_of_jax_nn(options):
    q, k, v = normal(1, 12, 1, 8), normal(1, 9, 1, 8), normal(1, 9, 1, 8)
    with jax.default_matmul_precision("highest"):
        got, lse = jaxattn.dot_product_attention(q, k, v, **options, return_residual=True)
        expected, their_lse = jax.nn.dot_product_attention(q, k, v, **options, return_residual=True)
    np.testing.assert_array_equal(np.isneginf(lse), their_lse < -1e30)
    np.testing.assert_allclose(got, np.where(np.isneginf(lse)[..., None], 0, expected), atol=1e-5)


def test_segment_ids_broadcast_over_the_batch(how):
    q, ids = normal(2, 20, 1, 16, dtype=jnp.bfloat16), documents(7, 13)
    shared, own = (flash_attention(q, q, q, segment_ids=x, **how) for x in (ids, ids.repeat(2, 0)))
    np.testing.assert_array_equal(shared, own)


@pytest.mark.parametrize(("named", "prefer"), [("xla", False), ("xla", True), ("cudnn", False)])
def test_callers_that_name_an_implementation_of_jax_nn(named, prefer):
    x = jax.ShapeDtypeStruct((1, 512, 2, 64), jnp.bfloat16)
    attention = functools.partial(jaxattn.dot_product_attention, implementation=named, prefer_kernels=prefer)
    [record] = jaxattn.explain(jax.jit(attention), x, x, x, arch="sm90")
    if named == "xla" and not prefer:
        assert (record.kernel, record.shape) == ("xla", x.shape) and "prefer_kernels=True" in record.reason
    else:
        assert record.kernel == "attention_forward_sm90"


def test_a_call_that_no_kernel_takes_warns_once():
    primitive._warn_of_no_kernel.cache_clear()
    with warnings.catch_warnings(record=True) as caught, target.assume("sm90"):
        warnings.simplefilter("always")
        for size in (300, 400):
            x = jax.ShapeDtypeStruct((1, size, 1, 512), jnp.bfloat16)
            jax.jit(flash_attention).trace(x, x, x).lower(lowering_platforms=("cuda",))
        [record] = jaxattn.explain(flash_attention, x, x, x)
    [warning] = (str(each.message) for each in caught if "plain JAX" in str(each.message))
    assert record.reason in warning and "512" in warning


def test_portable_means_the_plain_triton_kernels_with_this_chips_tilings():
    x = jax.ShapeDtypeStruct((1, 4096, 8, 128), jnp.bfloat16)

    def step(x, **how):
        return jax.vjp(lambda x: flash_attention(x, x, x, implementation="portable", **how), x)[1](x)

    records = jaxattn.explain(step, x, arch="sm90")
    assert len(records) == 4 and all(r.config.portable and "sm90 tiling" in r.reason for r in records)
    with pytest.raises(ValueError, match="only the portable kernels"):
        jaxattn.explain(functools.partial(step, config=HopperAttention()), x, arch="sm90")
