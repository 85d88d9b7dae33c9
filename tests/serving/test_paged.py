"""`paged_attention` and `sparse_attention` against the oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn import DecodeAttention, HopperLatentAttention
from tests.attention.families import sm90_kernels
from tests.serving.cases import CASES, Batch, check_dense, chip, everything, per_head, quantised


def check(batch, **how):
    run, arguments = batch.call(**how)
    with jax.default_matmul_precision("highest"):
        batch.check(jax.jit(run)(*arguments))


@pytest.mark.parametrize("name", CASES)
def test_plain_jax(name):
    check(CASES[name](), implementation="xla")


@pytest.mark.parametrize(
    ("name", "arch", "config"),
    [
        ("decode", "sm90", None),
        ("speculative", "gfx942", DecodeAttention(16, 16, 4, 1, shares=3, chiplets=2)),
        ("mixed", "sm90", DecodeAttention(32, 32, 4, 1, shares=7, fused_merge=True)),
        ("fp8", "sm90", DecodeAttention(16, 32, 4, 2, splits=2)),
        ("fp8-whole-cache", "gfx942", None),
        ("latent", "gfx942", DecodeAttention(16, 16, 4, 1, shares=2)),
        ("latent-fp8", "gfx1100", DecodeAttention(16, 32, 4, 1)),
        ("latent-fp8", "sm80", None),
    ],
)
def test_kernel(name, arch, config):
    with chip(arch):
        check(CASES[name](), implementation="triton", config=config)


@pytest.mark.parametrize(
    ("batch", "config"),
    [
        ({"heads": (80, 1), "dims": (576, 512), "holes": ((0, 2),)}, HopperLatentAttention(shares=3)),
        (
            {"heads": (24, 2), "dims": (256, 256), "page_size": 64, "q_lengths": (7, 0, 1), "packed": True},
            HopperLatentAttention(32, 3, shares=2),
        ),
    ],
    ids=["decode", "mixed"],
)
def test_the_sm90_latent_kernel(batch, config):
    options = {"scale": 0.05, **(everything(24) if "packed" in batch else {})}
    with sm90_kernels():
        check(Batch((200, 0, 70), latent=True, options=options, **batch), config=config)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_default_dispatch(name):
    check(CASES[name]())


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [(), (((None,),),) * 2, (((32,),),) * 2], ids=["bf16", "fp8", "fp8-groups"])
@pytest.mark.parametrize("page_size", [1, 16, 48, 64])
@pytest.mark.parametrize(
    "shape",
    [
        {"heads": (32, 8), "dims": (128, 128)},
        {"heads": (16, 2), "dims": (64, 64), "q_size": 4},
        {"heads": (8, 2), "dims": (128, 128), "q_lengths": (1, 0, 300, 2), "packed": True},
        {"heads": (16, 1), "dims": (576, 512), "latent": True, "options": {"scale": 0.07}},
        {"heads": (128, 1), "dims": (576, 512), "latent": True, "options": {"scale": 0.07}},
    ],
    ids=["gqa", "speculative", "mixed", "mla-16", "mla-128"],
)
def test_the_tilings_that_serve_real_models(shape, page_size, fp8):
    check(Batch((700, 0, 333, 64), page_size, fp8=fp8, **shape))


@pytest.mark.gpu
@pytest.mark.xdist_group("memory")
def test_offsets_pass_32_bits():
    count = 2**31 // (16 * 8 * 128) + 2
    row = jnp.arange(128, dtype=jnp.bfloat16)
    write = jax.jit(jaxattn.write_pages, donate_argnums=0)
    pages = write(jnp.zeros((count, 16, 8, 128), jnp.bfloat16), jnp.tile(row, (8, 1)), (count - 1) * 16)
    out = jaxattn.paged_attention(jnp.ones((1, 1, 8, 128), jnp.bfloat16), pages, pages, [[count - 1]], [1])
    np.testing.assert_array_equal(out[0, 0], jnp.tile(row, (8, 1)))


@pytest.mark.parametrize(
    ("implementation", "fp8", "config"),
    [(None, False, None), ("triton", False, None), ("triton", True, None), (None, False, HopperLatentAttention())],
)
def test_sparse_attention(implementation, fp8, config):
    rng = np.random.default_rng(0)
    q, rows = (rng.normal(size=shape).astype(jnp.bfloat16) for shape in ((3, 4, 512), (200, 512)))
    indices = np.stack([rng.permutation(150)[:70] + 1 for _ in q]).astype(np.int32)
    indices[0, ::3], indices[1, 5:9], indices[2] = -1, (200, 2**31 - 1, -(2**31), indices[1, 0]), -1
    rows[0] = rows[151:] = np.nan
    kv, numbers = quantised(rows, (128,)) if fp8 else (rows, rows.astype(np.float64))
    sinks, chosen = per_head(4, -1, 3), (indices >= 0) & (indices < 200)
    attend = functools.partial(jaxattn.sparse_attention, sinks=sinks, return_lse=True, implementation=implementation)
    with sm90_kernels() if config else chip("sm90"):
        got = [x[:, None] for x in jax.jit(functools.partial(attend, config=config))(q, kv, indices)]
    keys = numbers[np.where(chosen, indices, 1)][:, :, None]
    options = {"sinks": sinks, "mask": chosen[:, None, None]}
    check_dense(got, q[:, None].astype(np.float64), keys, keys, options, jnp.bfloat16)


def test_fp8_keeps_its_accuracy_at_any_magnitude():
    """The kernel multiplies FP8 in fp16, whose range is far narrower than that of bf16 queries and fp32 scales."""
    batch = Batch((40, 70), fp8=(((None,),), ((None,),)))
    run, (q, k, v, *rest) = batch.call(implementation="triton")

    def times(x, factor):
        return jaxattn.Quantized(x.values, x.scales * factor, x.block)

    attend = jax.jit(run)
    expected = attend(q, k, v, *rest)[0]
    for factor in (2.0**40, 2.0**-40):
        got = attend((q * factor).astype(q.dtype), times(k, 1 / factor), times(v, factor), *rest)[0]
        np.testing.assert_allclose(np.float32(got) / factor, np.float32(expected), rtol=2**-7, atol=2**-12)


@pytest.mark.parametrize("implementation", [None, "triton"])
def test_prefill_in_chunks_and_then_decoding_equal_one_causal_pass(implementation):
    rng, size, chunk, prompt = np.random.default_rng(0), 19, 8, 16
    q, k, v = (rng.normal(size=(2, size, heads, 16)).astype(jnp.bfloat16) for heads in (4, 2, 2))
    table = rng.permutation(10).reshape(2, 5).astype(np.int32)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(cache, q, k, v, positions):
        slots = jnp.asarray(table)[:, positions // 4] * 4 + positions % 4
        cache = [
            jaxattn.write_pages(*pair, slots, implementation=implementation) for pair in zip(cache, (k, v), strict=True)
        ]
        lengths = jnp.full(2, positions[-1] + 1)
        return cache, jaxattn.paged_attention(q, *cache, table, lengths, return_lse=True, implementation=implementation)

    cache, results = [jnp.full((10, 4, 2, 16), np.nan, jnp.bfloat16) for _ in "kv"], []
    for positions in (*np.arange(prompt).reshape(-1, chunk), *np.arange(prompt, size)[:, None]):
        cache, result = step(cache, q[:, positions], k[:, positions], v[:, positions], positions)
        results.append(result)
    got = [np.concatenate(x, 1) for x in zip(*results, strict=True)]
    check_dense(got, *(x.astype(np.float64) for x in (q, k, v)), {"causal": True}, jnp.bfloat16)
