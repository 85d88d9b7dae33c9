"""Prompts over pages, alone and beside single tokens; and results that do not depend on the batch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn import HopperPagedAttention
from tests.attention.families import KERNELS, sm90_kernels
from tests.serving.cases import E8M0, FNUZ, Batch, everything, per_head
from tests.serving.test_paged import check

TOKEN = ((None,),)
MIXED = {"kv_lengths": (300, 70, 9, 33, 150), "q_lengths": (140, 1, 0, 2, 20)}
gpu = functools.partial(pytest.param, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("batch", "config"),
    [
        ({**MIXED, "packed": True, "heads": (2, 1), "holes": ((0, 2),), "dims": (80, 24)}, HopperPagedAttention()),
        (
            {"kv_lengths": (190,), "q_size": 70, "heads": (1, 1), "page_size": 48, "options": everything(1)},
            HopperPagedAttention(),
        ),
        (
            {**MIXED, "page_size": 5, "heads": (2, 2), "fp8": ((), (*TOKEN, FNUZ, E8M0)), "options": everything(2)},
            HopperPagedAttention(64, 2, 3),
        ),
        (
            {**MIXED, "packed": True, "heads": (4, 2), "holes": ((0, 2),), "options": {"sinks": per_head(4, -1, 3)}},
            HopperPagedAttention(64, splits=3),
        ),
        (
            {"kv_lengths": (190, 40), "q_size": 19, "heads": (8, 1), "fp8": (TOKEN, ()), "options": everything(8)},
            HopperPagedAttention(64, splits=2),
        ),
        (
            {**MIXED, "heads": (2, 1), "holes": ((0, 2), (4, 1)), "fp8": (((16,),), ((None,) * 4, FNUZ))},
            HopperPagedAttention(widened=True),
        ),
        gpu({"kv_lengths": (3000, 40), "q_size": 33, "heads": (24, 2), "page_size": 7}, HopperPagedAttention(splits=5)),
        gpu({"kv_lengths": (700, 100), "q_size": 300, "dims": (128, 128), "page_size": 256}, HopperPagedAttention()),
        gpu({**MIXED, "dims": (256, 256), "page_size": 1, "dtype": jnp.float16}, HopperPagedAttention(64)),
        gpu({**MIXED, "dims": (192, 128), "options": everything(4), "holes": ((4, 7),)}, HopperPagedAttention()),
        gpu({**MIXED, "dims": (128, 128), "fp8": (((None,) * 4,), ()), "packed": True}, HopperPagedAttention(64, 2, 4)),
    ],
    ids=[
        "packed",
        "window",
        "padded-fp8",
        "split",
        "split-fp8",
        "widened",
        "split-gathered",
        "whole",
        "wide",
        "options",
        "fp8-keys",
    ],
)
def test_the_sm90_forward_kernel(batch, config):
    with sm90_kernels():
        check(Batch(**batch), config=config)


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [(), (TOKEN, TOKEN)], ids=["bf16", "fp8"])
@pytest.mark.parametrize("dim", [64, 128])
def test_default_dispatch(dim, fp8):
    lengths = {"kv_lengths": (900, 700, 0, 333, 640), "q_lengths": (1, 700, 0, 3, 200)}
    check(Batch(**lengths, packed=True, heads=(32, 8), dims=(dim, dim), fp8=fp8))


def test_a_prompt_on_no_page_gives_nan_there_alone():
    q, pages = np.ones((2, 1, 48, 1, 16), jnp.bfloat16), np.ones((2, 16, 1, 16), jnp.bfloat16)
    tables = np.array([[[0, -1]], [[1, 0]]], np.int32)
    attend = functools.partial(jaxattn.paged_attention, kv_lengths=jnp.array([48]), config=HopperPagedAttention())
    with sm90_kernels():
        out = jax.jit(jax.vmap(lambda q, table: attend(q, pages, pages, table)))(q, tables)
    expected = np.where(np.arange(48) < [[16], [32]], 1, np.nan)
    np.testing.assert_array_equal(np.float32(out[:, 0, :, 0, 0]), expected)


@pytest.mark.parametrize(
    ("kernels", "heads", "dim", "fp8"),
    [
        ("portable", (8, 1), 16, ()),
        gpu("portable", (32, 8), 128, ()),
        gpu("sm90", (32, 8), 128, ()),
        gpu("sm90", (9, 3), 64, (TOKEN, TOKEN)),
    ],
)
def test_a_batch_invariant_result_does_not_depend_on_the_batch(kernels, heads, dim, fp8):
    lengths, counts = (600, 60, 300, 33), (1, 20, 3, 1)
    batch = Batch(lengths, q_lengths=counts, packed=True, heads=heads, dims=(dim, dim), fp8=fp8)
    run, arguments = batch.call(batch_invariant=True)

    def alone(i):
        q, rows = batch.q[i : i + 1, : counts[i]], slice(i, i + 1)
        return jaxattn.paged_attention(q, *batch.pages, batch.table[rows], lengths[rows], batch_invariant=True)[0]

    with KERNELS[kernels]():
        together, apart = jax.jit(lambda *x: (run(*x), [alone(i) for i in range(3)]))(*arguments)
    batch.check(together)
    np.testing.assert_array_equal(np.float32(together[0][1:25]), np.float32(np.concatenate(apart)))


@pytest.mark.parametrize(
    ("kernels", "size", "dim"), [("portable", 300, 16), gpu("portable", 2500, 128), gpu("sm90", 2500, 128)]
)
def test_a_dense_result_does_not_depend_on_the_batch_or_its_padding(kernels, size, dim):
    """Left to itself, the first call would split its keys."""
    q, k, v = np.random.default_rng(0).normal(size=(3, 2, size + 99, 1, dim)).astype(jnp.bfloat16)
    attend = functools.partial(jaxattn.flash_attention, causal=True, batch_invariant=True)

    def both():
        together = attend(q[:, :20], k, v, q_lengths=np.array([20, 9]), kv_lengths=np.array([size + 99, size]))
        return attend(q[1:, :9], k[1:, :size], v[1:, :size]), together[1:, :9]

    with KERNELS[kernels]():
        np.testing.assert_array_equal(*map(np.float32, jax.jit(both)()))


def test_plain_jax_cannot_be_batch_invariant():
    run, arguments = Batch((5,)).call(batch_invariant=True, implementation="xla")
    with pytest.raises(ValueError, match="batch_invariant=True needs the kernels"):
        run(*arguments)
