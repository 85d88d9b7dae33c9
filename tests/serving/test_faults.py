"""Lengths and table entries past the cache, and FP8 scales that fp16 cannot hold."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn import DecodeAttention, HopperLatentAttention
from tests.attention.cases import ints
from tests.attention.families import sm90_kernels
from tests.serving.cases import E8M0, chip, quantised

HOW = pytest.mark.parametrize("implementation", ["xla", "triton"])


def counting(width=16):
    """Two pages of four. With zero keys, the query at position p gives p / 2."""
    return np.broadcast_to(np.arange(8).reshape(2, 4, 1, 1), (2, 4, 1, width)).astype(jnp.bfloat16)


@HOW
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("table", [[0, 1], [0, 1, -1], [0, 1, 2**30]], ids=str)
def test_a_query_that_lies_on_no_page_gives_nan_and_the_others_stay_in_place(table, packed, implementation):
    q, v = jnp.zeros((4, 1, 16), jnp.bfloat16), counting()
    options = {"cu_seqlens_q": ints(0, 4)} if packed else {}

    @jax.jit
    def attend(table, lengths):
        queries = q if packed else q[None]
        return jaxattn.paged_attention(
            queries, 0 * v, v, table, lengths, **options, return_lse=True, implementation=implementation
        )

    out, lse = attend(ints(table), ints(10))
    np.testing.assert_array_equal(np.float32(out).reshape(4, 16)[:, 0], [3, 3.5, np.nan, np.nan])
    np.testing.assert_allclose(lse.ravel(), np.log([7, 8, np.nan, np.nan]), rtol=1e-6)


def test_the_latent_kernel_gives_nan_past_the_table():
    q, config = jnp.zeros((1, 4, 1, 256), jnp.bfloat16), HopperLatentAttention()
    with sm90_kernels():
        out = jax.jit(lambda n: jaxattn.paged_attention(q, counting(256), None, [[0, 1]], n, config=config))(ints(10))
    np.testing.assert_array_equal(np.float32(out)[0, :, 0, 0], [3, 3.5, np.nan, np.nan])


def test_a_known_length_past_the_table_is_refused():
    with pytest.raises(ValueError, match="kv_lengths must be at most the 8 tokens that block_table lists, got 10"):
        jaxattn.paged_attention(jnp.zeros((1, 1, 1, 16), jnp.bfloat16), counting(), counting(), [[0, 1]], [10])


@pytest.mark.parametrize(
    "how", [{"implementation": "xla"}, {"implementation": "triton"}, {"config": DecodeAttention()}], ids=str
)
def test_a_value_that_fp16_cannot_hold(how):
    q, v = np.zeros((1, 16, 1, 32), np.float16), np.ones((1, 16, 1, 32), np.float16)
    v[:, 5] = 64000  # It rounds to 65,536.
    with chip("sm90"):
        out = jaxattn.flash_attention(q, q, quantised(v, (None,), scale_dtype=E8M0)[0], causal=True, **how)
    assert out.dtype == jnp.float16 and (out[0, 0] == 1).all() and (out[0, 15] == 4096).all()


@HOW
@pytest.mark.parametrize(("arch", "block"), [("sm90", (None,)), ("sm80", (None,)), ("sm90", (16,))])
@pytest.mark.parametrize("call", ["dense", "decode", "paged"])
def test_queries_and_keys_that_fp16_cannot_hold(call, arch, block, implementation):
    rng, size = np.random.default_rng(0), 20 if call == "dense" else 256
    q, q_numbers = quantised(rng.normal(size=(1, 20 if call == "dense" else 1, 1, 32)) * 2.0**30, block)
    k, k_numbers = quantised(rng.normal(size=(1, size, 1, 32)) * 2.0**-30, block)
    v = rng.normal(size=(1, size, 1, 32)).astype(np.float16)
    with chip(arch):
        if call == "paged":
            out = jaxattn.paged_attention(q, k, v, [[0]], [size], implementation=implementation)
        else:
            out = jaxattn.flash_attention(q, k, v, implementation=implementation)
    weights = np.exp(q_numbers[0, :, 0] @ k_numbers[0, :, 0].T / 32**0.5)
    assert out.dtype == jnp.float16
    np.testing.assert_allclose(out[0, :, 0], weights @ v[0, :, 0] / weights.sum(-1, keepdims=True), atol=2**-9)


@HOW
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_groups_of_values_whose_scales_lie_far_apart(dtype, implementation):
    v = np.broadcast_to(np.repeat([1e4, 1e-4], 32), (2, 16, 1, 64))
    q, k = np.zeros((1, 1, 1, 64), dtype), np.zeros(v.shape, dtype)
    with chip("sm90"):
        out = jaxattn.paged_attention(q, k, quantised(v, (32,))[0], [[1, 0]], [20], implementation=implementation)
    np.testing.assert_allclose(np.float64(out[0, 0, 0]), v[0, 0, 0], rtol=float(jnp.finfo(dtype).eps))


def test_fp8_values_beside_a_huge_bias():
    q, k = np.zeros((1, 1, 1, 32), jnp.bfloat16), np.zeros((1, 256, 1, 32), jnp.bfloat16)
    v = quantised(np.full(k.shape, 2.0**-40), (None,), scale_dtype=E8M0)[0]
    out = jaxattn.flash_attention(q, k, v, bias=np.full((1, 256), -1e9, np.float32), implementation="triton")
    assert (out == 2.0**-40).all()
