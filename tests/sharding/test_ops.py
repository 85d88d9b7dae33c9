"""Each op runs on its own shard, with no collective beyond the sums that the mathematics needs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxattn
from jaxattn.lowering.runtime import interpreter
from tests.sharding.meshes import RANDOM, Case, mesh, normal, put

HEADS, ALL_HEADS = P("x", None, "y"), P(None, None, "y")
COS, SIN = normal(24, 4), normal(24, 4)
KEY = np.array([0, 7], np.uint32)
SEGMENTS, MASK = np.sort(RANDOM.integers(0, 2, (2, 24))), RANDOM.random((2, 1, 24, 24)) < 0.8

causal = functools.partial(jaxattn.flash_attention, causal=True)


def turned_attention(q, k, v, **how):
    q, k = jaxattn.qk_norm_rope_quant(q, k, COS, SIN, **how)
    return jaxattn.rope(causal(q, k, v, **how), COS, SIN, **how)


def every_option(q, k, v, bias, sinks, scale, **how):
    lengths = np.int32([24, 17])
    return causal(
        q,
        k,
        v,
        **{"bias": bias, "sinks": sinks, "scale": scale, "mask": MASK, "segment_ids": SEGMENTS},
        **{"q_lengths": lengths, "kv_lengths": lengths, "alibi_slopes": np.float32([0.1, 0.2, 0.3, 0.4])},
        **{"dropout_rate": 0.2, "dropout_key": KEY, **how},
    )


def qkv(q_heads, kv_heads, q_spec=HEADS, kv_spec=HEADS):
    return [(normal(2, 24, q_heads, 16), q_spec), *[(normal(2, 24, kv_heads, 16), kv_spec) for _ in "kv"]]


def linear(activation, a_spec, b_spec, **how):
    def function(a, b, bias, **how):
        return jaxattn.gemm(a, b, bias=bias, activation=activation, **how)

    return Case(function, (normal(2, 8, 16), a_spec), (normal(16, 32), b_spec), (normal(32), P(b_spec[1])), **how)


def fp8_product(a, b, **how):
    a, b = jaxattn.quantize(a, (None,), **how), jaxattn.quantize(b, (128, 128), **how)
    return jaxattn.gemm(a, b, out_dtype=jnp.float32, **how)


def mapped_queries(q, k, v, **how):
    return jax.vmap(functools.partial(causal, **how), (0, None, None))(q, k[0], v[0])


def weighted_norm(q, k, q_weight, k_weight, **how):
    return jaxattn.qk_norm_rope_quant(q, k, COS, SIN, q_weight=q_weight, k_weight=k_weight, **how)


def decode_step(q, x, pages, **how):
    pages = jaxattn.write_pages(jaxattn.quantize(pages, (None,), **how), x, np.int32([[6], [13]]), **how)
    table, lengths = np.int32([[2, 1], [0, 3]]), np.int32([7, 6])
    return jaxattn.paged_attention(q, pages, pages, table, lengths, sinks=np.float32([0, 1, 2, 3]), **how)


def sparse(q, kv, **how):
    return jaxattn.sparse_attention(q, kv, np.int32([[0, 5, -1], [7, 2, 3]]), **how)


LAYER = Case(turned_attention, *qkv(8, 4))
FEW_KV_HEADS = Case(causal, *qkv(8, 2, ALL_HEADS, P()))
SUMS, NONE = {"all-reduce"}, set()

# A case, its mesh, and the collectives that it needs.
CASES = {
    "options": (
        Case(
            every_option, *qkv(4, 2), (normal(1, 4, 24, 24), P(None, "y")), (normal(4), P("y")), (np.float32(0.3), P())
        ),
        (2, 2),
        SUMS,
    ),
    "few-kv-heads": (FEW_KV_HEADS, (1, 4), SUMS),
    "kv-heads-astride-devices": (Case(causal, *qkv(12, 3, ALL_HEADS, P())), (1, 4), SUMS),
    "kv-heads-on-one-of-two-axes": (
        Case(causal, *qkv(8, 2, P(None, None, ("x", "y")), P(None, None, "x"))),
        (2, 4),
        SUMS,
    ),
    "vmap": (Case(mapped_queries, *qkv(4, 2, HEADS, ALL_HEADS)), (2, 2), SUMS),
    "rope-over-tokens": (
        Case(weighted_norm, *qkv(4, 1, P(None, "x", "y"), P(None, "x"))[:2], (normal(16), P()), (normal(16), P())),
        (2, 4),
        SUMS,
    ),
    "gemm-m-n": (linear("gelu", P(None, "x"), P(None, "y"), gradients=False), (2, 4), NONE),
    "gemm-m-n-gradients": (linear("gelu", P(None, "x"), P(None, "y")), (2, 2), SUMS),
    "gemm-k-gradients": (linear("silu", HEADS, P("y", None)), (2, 4), SUMS),
    "swiglu-n": (linear("swiglu", P(), P(None, ("y", "x")), gradients=False), (2, 4), {"collective-permute"}),
    "swiglu-n-gradients": (
        linear("swiglu", P("x"), P(None, "y")),
        (2, 2),
        {"all-reduce", "collective-permute", "all-to-all"},
    ),
    "paged": (
        Case(
            decode_step,
            (normal(2, 1, 4, 16), HEADS),
            (normal(2, 1, 2, 16), ALL_HEADS),
            (normal(4, 4, 2, 16), ALL_HEADS),
            gradients=False,
        ),
        (2, 2),
        NONE,
    ),
    "sparse": (Case(sparse, (normal(2, 4, 16), P("x", "y")), (normal(8, 16), P()), gradients=False), (2, 4), NONE),
    "fp8": (
        Case(fp8_product, (normal(8, 256), P(None, "x")), (normal(256, 256), P("x", "y")), gradients=False),
        (2, 2),
        SUMS,
    ),
}
both = pytest.mark.parametrize("implementation", ["xla", "triton"])


@both
@pytest.mark.parametrize(("kind", "shape"), [("auto", (2, 2)), ("explicit", (2, 4)), ("mixed", (2, 2))])
@pytest.mark.slow
def test_batch_and_heads_need_no_collective(kind, shape, implementation):
    on = mesh(kind, shape)
    got, collectives = LAYER.check(on, implementation, ambient=kind == "mixed")
    assert not collectives
    assert all(x.sharding.is_equivalent_to(jax.NamedSharding(on, HEADS), 4) for x in jax.tree.leaves(got))


@pytest.mark.parametrize(
    ("kind", "manual", "implementation"),
    [("explicit", "xy", "xla"), ("explicit", "x", "xla"), ("auto", "xy", "triton"), ("explicit", "x", None)],
)
def test_inside_shard_map(kind, manual, implementation):
    spec = HEADS if manual == "xy" else P("x")
    wrap = jax.shard_map(in_specs=spec, out_specs=spec, axis_names=set(manual))
    assert not LAYER.check(mesh(kind, (2, 2)), implementation, wrap=wrap)[1]


def test_sums_over_an_auto_axis_inside_shard_map():
    wrap = jax.shard_map(in_specs=P("x"), out_specs=P("x"), axis_names={"x"})
    assert set(FEW_KV_HEADS.check(mesh("auto", (2, 4)), "triton", wrap=wrap)[1]) == SUMS


@pytest.mark.parametrize(
    ("name", "kind", "implementation"),
    [
        (name, kind, implementation)
        for number, name in enumerate(CASES)
        # Under Explicit axes, "xla" is partitioned as under Auto ones.
        for kind, implementation in [("auto", "triton"), ("explicit", None), (("auto", "explicit")[number % 2], "xla")]
    ],
)
@pytest.mark.shares_references
def test_case(name, kind, implementation):
    case, shape, needed = CASES[name]
    if implementation == "xla" and name in ("paged", "sparse"):  # It loops over the sequences, so only heads divide.
        shape = (1, shape[1])
    assert set(case.check(mesh(kind, shape), implementation)[1]) <= needed


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_gemm_over_k_reduces_once_before_its_epilogue(kind):
    case = linear("relu", ALL_HEADS, P("y", None), gradients=False)
    assert case.check(mesh(kind, (1, 4)), "triton")[1] == {"all-reduce": 1}


def test_a_weight_on_the_batch_axis_is_gathered_and_the_activations_stay():
    got, collectives = linear(None, P("x"), P("x", "y"), gradients=False).check(mesh("explicit", (2, 2)), None)
    assert collectives == {"all-gather": 1} and got.sharding.spec == HEADS


def test_a_bias_that_is_sharded_like_the_rows_has_its_gradient():
    linear("relu", P(None, "x"), P(None, "x")).check(mesh("explicit", (2, 2)), None)


def test_shards_that_would_cut_a_block_of_scales_are_gathered():
    case = Case(functools.partial(jaxattn.quantize, block=(48,)), (normal(4, 128), P("x", "y")), gradients=False)
    assert case.check(mesh("explicit", (2, 2)), None)[0].values.sharding.spec == P("x", None)


def test_an_axis_that_no_kernel_can_divide_is_gathered():
    case = Case(turned_attention, *qkv(2, 2, P("x", None, None, "y"), P()))
    assert "all-gather" in case.check(mesh("explicit", (2, 2)), None)[1]


def test_a_sharded_sequence_is_right_or_points_to_the_ring():
    case = Case(causal, *qkv(2, 2, P("x", "y"), P("x", "y")))
    case.check(mesh("auto", (2, 2)), None)
    with pytest.raises(ValueError, match=r"q is sharded along its sequence.*ring_attention"):
        case.check(mesh("explicit", (2, 2)), None)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_dispatch_sees_the_local_shape(kind, monkeypatch):
    on, seen, run = mesh(kind, (2, 4)), set(), interpreter.run
    monkeypatch.setattr(interpreter, "run", lambda launch, q, *rest: seen.add(q.shape) or run(launch, q, *rest))
    arrays = put(LAYER.arrays, LAYER.specs, on)
    jax.block_until_ready(causal(*arrays, implementation="triton"))  # Eagerly, and with no ambient mesh.
    assert seen == {(1, 24, 2, 16)}
    explanation = jaxattn.explain(causal, *arrays, arch="gfx942")
    assert explanation[0].shape == ((2, 24, 8, 16) if kind == "auto" else (1, 24, 2, 16))
    assert ("global" in repr(explanation)) == (kind == "auto")


@pytest.mark.parametrize("check_vma", [True, False])
def test_dropout_does_not_repeat_across_shards(check_vma):
    def masks(q, v):
        return jaxattn.flash_attention(q, q, v, dropout_rate=0.5, dropout_key=KEY)

    q, v = np.zeros((2, 16, 2, 16), np.float32), np.tile(np.eye(16, dtype=np.float32)[:, None], (2, 1, 2, 1))
    sharded = jax.shard_map(masks, mesh=mesh("auto", (2, 2)), in_specs=HEADS, out_specs=HEADS, check_vma=check_vma)
    kept = np.asarray(jax.jit(sharded)(q, v)).swapaxes(1, 2).reshape(4, -1) > 0
    assert np.abs(np.corrcoef(kept) - np.eye(4)).max() < 0.25


def test_replicas_share_their_dropout_mask():
    def masks(q):
        return jaxattn.flash_attention(q, q, q, dropout_rate=0.5, dropout_key=KEY)

    sharded = jax.shard_map(masks, mesh=mesh("auto", (2, 2)), in_specs=P("x"), out_specs=P("x"))
    shards = jax.jit(sharded)(normal(2, 16, 1, 16)).addressable_shards
    np.testing.assert_array_equal(shards[0].data, shards[1].data)


def test_partitioned_calls_that_differ_in_meaning_differ_in_their_text():
    """JAX's persistent cache sees only the text, in which the partitioner's call is otherwise a reusable address."""
    arrays = put(LAYER.arrays, LAYER.specs, mesh("auto", (2, 2)))
    texts = [jax.jit(function).lower(*arrays).as_text() for function in (causal, jaxattn.flash_attention)]
    marks = [text.partition("jaxattn = ")[2][:66] for text in texts]
    assert all(marks) and marks[0] != marks[1]


def test_an_interpreted_partitioned_program_never_comes_from_a_cache():
    arrays = put(LAYER.arrays, LAYER.specs, mesh("auto", (2, 2)))
    texts = [jax.jit(functools.partial(causal, implementation="triton")).lower(*arrays).as_text() for _ in range(2)]
    marks = [text.partition("jaxattn_host = ")[2][:38] for text in texts]
    assert all(marks) and marks[0] != marks[1]
