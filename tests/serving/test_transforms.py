"""The serving ops under JAX's transformations, at the edges of their sizes, and on bad arguments."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxattn
from jaxattn import DecodeAttention, Quantized
from jaxattn.configs.architectures import ARCHITECTURES
from jaxattn.configs.attention import decode
from jaxattn.configs.attention.decode_problem import DecodeProblem
from tests.serving.cases import E4M3, Batch, per_head


def zeros(*shape, dtype=jnp.bfloat16):
    return np.zeros(shape, dtype)


def fp8(*shape, block=(None,)):
    like = jax.eval_shape(lambda x: jaxattn.quantize(x, block, dtype=E4M3), zeros(*shape))
    return jax.tree.map(lambda x: np.ones(x.shape, x.dtype), like)


PAGED = {
    "q": zeros(2, 1, 4, 16),
    "k_pages": zeros(5, 8, 2, 16),
    "v_pages": zeros(5, 8, 2, 16),
    "block_table": zeros(2, 3, dtype=int),
    "kv_lengths": np.int32([3, 9]),
}
SPARSE = {"q": zeros(3, 4, 16), "kv": zeros(9, 16), "indices": zeros(3, 5, dtype=int)}
WRITE = {"pages": zeros(5, 8, 2, 16), "x": zeros(3, 2, 16), "slots": np.arange(3)}
DENSE = {"q": zeros(1, 4, 2, 16), "k": fp8(1, 8, 2, 16), "v": zeros(1, 8, 2, 16)}
CALLS = {"paged_attention": PAGED, "sparse_attention": SPARSE, "write_pages": WRITE, "flash_attention": DENSE}


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        ("paged_attention", {"k_pages": zeros(5, 8, 3, 16)}, r"divides 4.*\(2, 1, 4, 16\).*\(5, 8, 3, 16\)"),
        ("paged_attention", {"k_pages": zeros(5, 8, 2, 32)}, r"k_pages.*\(2, 1, 4, 16\).*\(5, 8, 2, 32\)"),
        ("paged_attention", {"v_pages": zeros(5, 4, 2, 16)}, r"v_pages.*\(5, 8, 2, 16\).*\(5, 4, 2, 16\)"),
        ("paged_attention", {"v_pages": zeros(5, 8, 1, 16)}, r"v_pages.*\(5, 8, 2, 16\).*\(5, 8, 1, 16\)"),
        ("paged_attention", {"k_pages": zeros(40, 2, 16)}, r"k_pages must have shape \[P, page_size"),
        ("paged_attention", {"k_pages": zeros(5, 8, 2, 16, dtype=E4M3)}, "k_pages is a bare.*Quantized"),
        ("paged_attention", {"v_pages": zeros(5, 8, 2, 16, dtype=jnp.float16)}, "v_pages must have the dtype of q"),
        ("paged_attention", {"k_pages": fp8(5, 8, 2, 16, block=(None, 1, None))}, "k_pages must have scales for each"),
        (
            "paged_attention",
            {"k_pages": Quantized.tree_unflatten((None,), (fp8(5, 8, 2, 16).values, fp8(4, 8, 2, 16).scales))},
            r"k_pages: scales.*\(5, 8, 2, 16\).*\(4, 8, 2, 1\)",
        ),
        ("paged_attention", {"block_table": zeros(3, 3, dtype=int)}, r"block_table must have shape \[2, max_pages\]"),
        ("paged_attention", {"block_table": zeros(2, 3)}, "block_table must be of integer type"),
        ("paged_attention", {"kv_lengths": 3}, r"kv_lengths must have shape \(2,\)"),
        ("paged_attention", {"q": zeros(2, 4, 16)}, r"or \[T, Hq, D\] with cu_seqlens_q"),
        ("paged_attention", {"q": zeros(2, 4, 16), "cu_seqlens_q": [0, 2]}, r"cu_seqlens_q must have shape \(3,\)"),
        ("paged_attention", {"q": zeros(2, 4, 16), "cu_seqlens_q": [0, 1, 2], "q_lengths": [1, 1]}, "cannot go with"),
        ("paged_attention", {"window": (4, 2)}, "paged attention is causal"),
        ("paged_attention", {"window": 4}, "window must be a pair"),
        ("paged_attention", {"value_dim": 8}, "value_dim is for v_pages=None"),
        ("paged_attention", {"v_pages": None, "value_dim": 8}, "scale must be given"),
        ("paged_attention", {"v_pages": None, "value_dim": 17}, "value_dim must be from 1 to the 16"),
        ("paged_attention", {"sinks": zeros(2)}, r"sinks must have shape \(4,\)"),
        ("paged_attention", {"config": DecodeAttention(block_k=48)}, "block_k must be one of"),
        (
            "paged_attention",
            {"config": jaxattn.PortableAttention()},
            "config must be one of HopperLatentAttention, HopperPaged",
        ),
        ("paged_attention", {"k_pages": fp8(5, 8, 2, 16, block=(4,)), "implementation": "triton"}, "at least 16"),
        ("sparse_attention", {"kv": zeros(9, 8)}, r"kv must have shape \[N, 16\].*\(3, 4, 16\).*\(9, 8\)"),
        ("sparse_attention", {"indices": zeros(2, 5, dtype=int)}, r"indices must have shape \[3, topk\]"),
        ("sparse_attention", {"kv": fp8(9, 16, block=(2, None))}, "kv must have scales for each token"),
        ("write_pages", {"x": zeros(3, 1, 16)}, r"x must have shape.*\(5, 8, 2, 16\).*\(3, 1, 16\)"),
        ("write_pages", {"x": zeros(3, 2, 16, dtype=np.float32)}, "x must have the dtype of pages"),
        ("write_pages", {"slots": np.arange(4)}, r"slots must have shape \(3,\)"),
        ("write_pages", {"x": fp8(3, 2, 16)}, "only if the pages have scales for each token"),
        ("write_pages", {"pages": fp8(5, 8, 2, 16), "x": fp8(3, 2, 16, block=(8,))}, "x must have the block of the"),
        ("write_pages", {"pages": fp8(5, 8, 2, 16, block=(None, None))}, "pages must have scales for each token"),
        ("flash_attention", {"k": fp8(1, 8, 2, 32)}, r"k must have shape.*\(1, 8, 2, 32\)"),
        ("flash_attention", {"config": jaxattn.PortableAttentionGrad()}, "no backward pass"),
    ],
)
def test_bad_arguments_are_named(op, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: getattr(jaxattn, op)(**CALLS[op] | changes))


@pytest.mark.parametrize("op", CALLS)
def test_there_is_no_gradient_but_in_plain_jax(op):
    name = "x" if op == "write_pages" else "q"

    def gradient(**how):
        return jax.eval_shape(
            jax.grad(lambda x: getattr(jaxattn, op)(**CALLS[op] | {name: x}, **how).sum()), CALLS[op][name]
        )

    with pytest.raises(TypeError, match="has no gradient"):
        gradient()
    assert gradient(implementation="xla").shape == CALLS[op][name].shape


@pytest.mark.parametrize(
    ("op", "changes", "shape"),
    [
        (
            "paged_attention",
            {"q": zeros(0, 1, 4, 16), "block_table": zeros(0, 3, dtype=int), "kv_lengths": np.arange(0)},
            (0, 1, 4, 16),
        ),
        ("paged_attention", {"block_table": zeros(2, 0, dtype=int), "kv_lengths": zeros(2, dtype=int)}, (2, 1, 4, 16)),
        (
            "paged_attention",
            {"k_pages": zeros(0, 8, 2, 16), "v_pages": None, "kv_lengths": zeros(2, dtype=int)},
            (2, 1, 4, 16),
        ),
        ("sparse_attention", {"indices": zeros(3, 0, dtype=int)}, (3, 4, 16)),
        ("write_pages", {"x": zeros(0, 2, 16), "slots": np.arange(0)}, (5, 8, 2, 16)),
    ],
)
def test_empty_operands_give_zeros(op, changes, shape):
    got = jax.jit(functools.partial(getattr(jaxattn, op), implementation="triton"))(**CALLS[op] | changes)
    np.testing.assert_array_equal(got, zeros(*shape), strict=True)


@pytest.mark.parametrize("implementation", [None, "triton"])
def test_nested_vmap_with_shared_and_mapped_operands_equals_a_loop(implementation):
    batch = Batch((20, 9), q_lengths=(3, 1), packed=True, dtype=jnp.float32, dims=(16, 16), fp8=(((None,),), ()))
    _, (q, k, v, table, lengths, traced) = batch.call()

    def attend(scales, v, lengths, left, sinks):
        keys = Quantized(k.values, scales, k.block)
        options = {"window": (left, 0), "sinks": sinks, "implementation": implementation}
        return jaxattn.paged_attention(q, keys, v, table, lengths, **traced, **options)

    inner = np.stack([k.scales, 2 * k.scales]), np.stack([lengths, lengths - 2])
    outer = np.stack([v, -v]), np.int32([[5, 99], [0, 3]]), np.stack([per_head(4, 0, 1), per_head(4, 2, 3)])
    mapped = jax.vmap(jax.vmap(attend, (0, None, 0, None, None)), (None, 0, None, 0, 0))
    with jax.default_matmul_precision("highest"):
        got, one = jax.jit(mapped)(inner[0], outer[0], inner[1], *outer[1:]), jax.jit(attend)
        for i, j in ((0, 1), (1, 0)):
            expected = one(inner[0][j], outer[0][i], inner[1][j], outer[1][i], outer[2][i])
            np.testing.assert_allclose(got[i, j], expected, rtol=1e-5, atol=1e-6)


def test_bad_lengths_and_bounds_stay_inside_the_arrays():
    """The interpreter checks every access."""
    ones = np.ones((5, 8, 2, 16), jnp.bfloat16)
    attend = functools.partial(jaxattn.paged_attention, config=DecodeAttention(shares=3))
    bounds, lengths = np.int32([-4, 3, 1, 2**31 - 1]), np.int32([2**31 - 1, 5, -(2**31)])
    got = jax.jit(attend)(
        np.ones((6, 2, 16), ones.dtype), ones, ones, zeros(3, 2, dtype=int), lengths, cu_seqlens_q=bounds
    )
    np.testing.assert_array_equal(np.float32(got[:, 0, 0]), [np.nan, np.nan, np.nan, 0, 0, 0])


@settings(max_examples=300)
@given(st.data(), st.sampled_from(list(ARCHITECTURES.values())), st.booleans(), st.booleans())
def test_the_rule_always_finds_a_tiling_and_the_pieces_cover_each_channel_once(data, arch, latent, packed):
    sequences, q_size, kv_heads, group = (data.draw(st.integers(1, most)) for most in (999, 300, 8, 130))
    head_dim, itemsize = data.draw(st.integers(1, 576 if latent else 256)), data.draw(st.sampled_from([2, 4]))
    value_dim = data.draw(st.integers(1, min(head_dim, 512) if latent else 256))
    scales = data.draw(st.sampled_from([0, 32, 100, 576]))
    sizes = sequences, sequences * q_size, 4096, kv_heads * group, kv_heads, head_dim, value_dim, itemsize
    problem = DecodeProblem(*sizes, 16, latent, scales, scales, packed)
    choice = decode.rule(problem, arch)
    assert choice.config or (itemsize == 4 and "shared memory" in choice.reason), choice.reason
    for pieces, width in ((problem.key_pieces, head_dim), (problem.value_pieces, value_dim)):
        channels = [(x.start + i * x.stride, x.group) for x in pieces for i in range(x.size)]
        assert sorted(channels) == [(i, i // scales if scales else 0) for i in range(width)]
