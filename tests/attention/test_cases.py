"""Every implementation against the oracle."""

import contextlib
from dataclasses import dataclass

import hypothesis
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from jaxattn import HopperAttention, HopperAttentionGrad, PortableAttention, PortableAttentionGrad
from tests.attention.cases import CASES, KEY, Case, case, check, ints
from tests.attention.families import KERNELS, ON_SM90, sm90_kernels

# The simulator is slow. These reach every branch of the sm90 kernels.
SIMULATED = (
    *("full", "float16", "grouped", "more-queries", "split-keys", "split-queries", "dims-80-80", "dims-256-256"),
    *("window", "both-lengths", "empty-sequence", "segments", "bias", "softcap", "deterministic", "deterministic-64"),
    *("packed-unequal", "everything-64", "everything-192", "long", "packed-long", "prefix"),
)


@pytest.mark.parametrize(
    ("name", "family"),
    [
        (name, family)
        for name in CASES
        for family in ("xla", *KERNELS)
        if family != "sm90" or ON_SM90 or name in SIMULATED
    ],
)
@pytest.mark.shares_references
def test_case(name, family):
    with KERNELS.get(family, contextlib.nullcontext)():
        check(CASES[name], implementation="xla" if family == "xla" else "triton")


@pytest.mark.parametrize("name", ["split-keys", "split-queries", "length-129", "everything-64"])
@pytest.mark.shares_references
def test_default_dispatch(name):
    """On the CPU, the primitives lowered to plain JAX. On a GPU, the choice for its real number of units."""
    check(CASES[name])


@pytest.mark.gpu
def test_float32_follows_the_default_precision():
    check(CASES["float32"], precision="default")


@pytest.mark.parametrize(
    "config",
    [
        (PortableAttention(16, 64, splits=3), PortableAttentionGrad(32, 128, 4, 1, 128, 16, splits=2)),
        (PortableAttention(128, 32), PortableAttentionGrad(separate_dv=True)),
        (HopperAttention(block_k=64, kv_stages=3, dynamic=True, splits=2), HopperAttentionGrad(128, share_heads=False)),
        (HopperAttention(), HopperAttentionGrad(64, stages=3, kv_stages=2, fuse_dq=False, dynamic=True, splits=3)),
    ],
    ids=["portable-split", "portable-separate", "sm90-split", "sm90-unfused"],
)
def test_forced_configs_give_the_same_results_and_dropout_mask(config):
    forced = case(1, 200, heads=(2, 1), causal=True, sinks=np.float32([1, 0]), dropout_rate=0.3, dropout_key=KEY)
    with contextlib.nullcontext() if config[0].portable else sm90_kernels():
        check(forced, config=config)


@dataclass(eq=False)
class Leaping(Case):
    """From one block of keys to the next, some rows' scores leap by a little, by a lot, and past the range of fp32."""

    def arrays(self):
        inputs, *cotangents = super().arrays()
        inputs["q"][..., 0] = np.resize([0, 8, -8, 0.5], self.q_size)[:, None]
        inputs["k"][..., 0] = np.repeat([-4, 0, 12, 1, 120], 128)[:, None]
        return inputs, *cotangents


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_the_lazy_softmax_follows_scores_that_leap(dtype):
    with sm90_kernels():
        check(Leaping(1, 128, 640, heads=(1, 1), dtype=dtype), config=HopperAttention(lazy_softmax=True))


@st.composite
def random_cases(draw):
    batch, kv_heads, group = draw(st.integers(1, 2)), draw(st.integers(1, 2)), draw(st.integers(1, 3))
    q_size, kv_size, heads = draw(st.integers(16, 150)), draw(st.integers(16, 200)), kv_heads * group
    random = np.random.default_rng(draw(st.integers(0, 2**16)))
    dtype = draw(st.sampled_from([jnp.bfloat16, jnp.float16]))

    def broadcastable():
        return [size if draw(st.booleans()) else 1 for size in (batch, heads)] + [q_size, kv_size]

    def per_example(low, high):
        return ints(*random.integers(low, high + 1, batch))

    def segments(size):
        return np.sort(random.integers(0, 3, (batch, size), np.int32))

    choices = {
        "causal": lambda: {"causal": True},
        "window": lambda: {"window": (draw(st.integers(8, 90)), draw(st.none() | st.integers(0, 40)))},
        "offset": lambda: {"q_offset": per_example(-10, kv_size // 2)},
        "lengths": lambda: {"q_lengths": per_example(8, q_size), "kv_lengths": per_example(8, kv_size)},
        "segments": lambda: {"segment_ids": (segments(q_size), segments(kv_size))},
        "mask": lambda: {"mask": random.random(broadcastable()) < 0.7},
        "bias": lambda: {"bias": random.standard_normal(broadcastable()).astype(dtype)},
        "alibi": lambda: {"alibi_slopes": random.random(heads, np.float32) / 8},
        "softcap": lambda: {"softcap": 4.0},
        "sinks": lambda: {"sinks": random.standard_normal(heads, np.float32)},
        "dropout": lambda: {"dropout_rate": 0.2, "dropout_key": KEY},
        "scale": lambda: {"scale": np.array(0.1, np.float32)},
        "lse": lambda: {"lse_gradient": True},
        "deterministic": lambda: {"deterministic_grad": True},
    }
    options = {name: value for choice in choices.values() if draw(st.booleans()) for name, value in choice().items()}
    dims = draw(st.sampled_from([(64, 64), (128, 128), (40, 24), (96, 96), (192, 128)]))
    return case(batch, q_size, kv_size, heads=(heads, kv_heads), dims=dims, dtype=dtype, **options)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_random_mixes(seed):
    @hypothesis.seed(seed)
    @hypothesis.settings(max_examples=4, phases=[hypothesis.Phase.generate], derandomize=False)
    @hypothesis.given(random_cases())
    def run(drawn):
        check(drawn, implementation="triton")

    run()
