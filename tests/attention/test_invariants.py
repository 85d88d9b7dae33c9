"""Properties that hold exactly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn import flash_attention, flash_attention_varlen
from jaxattn.kernels.attention.description import Visibility
from jaxattn.lowering.attention import visits
from jaxattn.lowering.attention.launches import portable
from jaxattn.lowering.attention.layout import Layout
from jaxattn.lowering.attention.operands import AttentionOperands, Cache, DenseKV
from tests.attention.cases import KEY, documents, ints, normal
from tests.attention.families import KERNELS

Q, K, V = (normal(1, 200, 2, 64, dtype=jnp.bfloat16) for _ in range(3))


@pytest.fixture(params=KERNELS)
def each_family(request):
    with KERNELS[request.param]():
        yield


def kernels(*arrays, **options):
    return np.asarray(jax.jit(lambda *x: flash_attention(*x, implementation="triton", **options))(*arrays), np.float32)


def check_constant_v():
    np.testing.assert_array_equal(kernels(Q, K, np.full_like(V, 1.5), causal=True), 1.5)


def check_zero_q():
    v = np.round(4 * V.astype(np.float32))
    mean = v.cumsum(1) / np.arange(1, 201)[:, None, None]
    np.testing.assert_allclose(kernels(0 * Q, K, v.astype(V.dtype), causal=True), mean, rtol=2**-8)


@pytest.mark.parametrize("invariant", [check_constant_v, check_zero_q])
def test_invariant_holds_and_fails_on_too_small_a_grid(invariant, monkeypatch):
    invariant()
    schedule = Layout.schedule

    def one_tile_short(*args):
        whole = schedule(*args)
        return whole._replace(total=whole.total - 1)

    # A GPU would hand the output the memory of the right result above.
    litter = [jnp.full(Q.shape, 7, Q.dtype).block_until_ready() for _ in range(64)]
    del litter
    monkeypatch.setattr(Layout, "schedule", one_tile_short)
    with pytest.raises(AssertionError):
        invariant()


def test_editing_one_segment_leaves_the_other_bit_identical():
    q, k, v = Q[:, :130], K[:, :130], V[:, :130]
    first = (np.arange(130) < 50)[:, None, None]
    edited = (np.where(first, 40 * x + 1, x).astype(x.dtype) for x in (q, k, v))
    ids = documents(50, 80)
    np.testing.assert_array_equal(kernels(q, k, v, segment_ids=ids)[:, 50:], kernels(*edited, segment_ids=ids)[:, 50:])


@pytest.mark.usefixtures("each_family")
def test_another_segment_cannot_change_the_rounding_of_a_long_one():
    """Rows that share a warp share the decision to rescale."""
    q, k, v = (normal(1, size, 1, 128, dtype=jnp.bfloat16) for size in (64, 1100, 1100))
    ids = (np.arange(64) % 2)[None], (np.arange(1100) % 2)[None]
    loud = np.where(ids[0][..., None, None] == 0, q * 30, q).astype(q.dtype)
    np.testing.assert_array_equal(
        kernels(q, k, v, segment_ids=ids)[:, 1::2], kernels(loud, k, v, segment_ids=ids)[:, 1::2]
    )


def test_a_bias_of_the_lowest_float_is_still_a_bias():
    bias = np.full((200, 200), np.finfo(np.float32).min, np.float32)
    np.testing.assert_array_equal(kernels(Q, K, np.full_like(V, 2), bias=bias), 2)


HIDING = {
    "window": lambda x: {"window": (x * 100, 0)},
    "offset": lambda x: {"window": (0, None), "q_offset": x * 128},
    "segments": lambda x: {"segment_ids": x * documents(128, 128, 128, ids=(9, -4, 5))},
    "mask": lambda x: {"mask": x * np.kron(np.eye(3), np.ones((128, 128))) > 0},
}


@pytest.mark.usefixtures("each_family")
@pytest.mark.parametrize("name", [*HIDING, "packed"])
def test_hidden_blocks_are_not_visited(name, monkeypatch):
    """Until it is repaired, NaN spreads through any block that is visited, masked or not."""
    monkeypatch.setattr(portable, "repair", lambda layout, out, whole_tiles: out)
    monkeypatch.setattr(portable, "repair_gradients", lambda layout, d_out, statistics, *gradients: gradients)
    q, k, v, d_out = (normal(1, 384, 1, 64, dtype=jnp.bfloat16) for _ in range(4))
    v[:, :128] = np.nan
    # With the offset, the last tile sees nothing at all. On sm90 such a tile still takes one, wholly masked, step.
    clean = slice(128, 256) if name == "offset" else slice(256, None)

    @jax.jit
    def run(traced_one, q, k, v):
        def attend(q, k, v):
            if name != "packed":
                return flash_attention(q, k, v, implementation="triton", **HIDING[name](traced_one))
            bounds = traced_one * ints(0, 128, 256, 384)
            return flash_attention_varlen(q[0], k[0], v[0], bounds, bounds, implementation="triton")[None]

        out, pull = jax.vjp(attend, q, k, v)
        return out, *pull(d_out)

    for x in run(1, q, k, v):
        assert np.isfinite(np.asarray(x[:, clean], np.float32)).all()


@pytest.mark.parametrize("ids", [range(40), np.random.default_rng(1).permutation(40), np.arange(40)[::-1] * 1000])
def test_block_lists_are_tight_for_ids_in_any_order(ids):
    segments = np.repeat(ints(*ids), 100)
    x = jnp.zeros((4000, 1, 8))
    operands = AttentionOperands(x, DenseKV(Cache(x), Cache(x)), Visibility(q_segments=segments, kv_segments=segments))
    some, every = visits.classify(operands, 80, 40)
    pairs = (segments[:, None] == segments).reshape(50, 80, 100, 40)
    np.testing.assert_array_equal(every[0], pairs.all((1, 3)))
    assert (some[0] >= pairs.any((1, 3))).all() and some.sum() <= 1.1 * pairs.any((1, 3)).sum()


def test_dropout_masks_are_independent_and_drop_the_right_share():
    q, v = jnp.zeros((2, 256, 2, 1)), jnp.broadcast_to(jnp.eye(256)[:, None], (2, 256, 2, 256))
    attend = jax.vmap(lambda key: flash_attention(q, q, v, dropout_rate=0.25, dropout_key=key, implementation="xla"))
    keep = np.asarray(attend(jax.random.split(KEY)) > 0).swapaxes(2, 3).reshape(8, 256, 256)
    noise = 5 / 256  # Five standard deviations of a correlation of 256² samples.
    assert np.abs(keep.mean((1, 2)) - 0.75).max() < noise * 0.44
    shifted = [np.roll(keep[0], 1, axis) for axis in (0, 1)]
    assert np.abs(np.corrcoef(np.reshape([*keep, *shifted], (10, -1))) - np.eye(10)).max() < noise
    for axis in (1, 2):  # Each row's and each column's share varies as a binomial's does.
        assert 0.9 < keep.mean(axis).std() / np.sqrt(0.75 * 0.25 / 256) < 1.1
