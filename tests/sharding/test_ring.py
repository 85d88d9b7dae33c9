"""`ring_attention` equals attention over the whole sequence."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxattn
from jaxattn.ops.attention.route import Route
from tests.accuracy import assert_same
from tests.attention import cases
from tests.attention.cases import case, documents
from tests.sharding.meshes import collectives, mesh, normal, with_gradients

TOKENS = P(None, "y")


def on_a_ring(on, **manual):
    """Stands in for `flash_attention`."""

    def attend(q, k, v, **options):
        traced = {name: x for name, x in options.items() if isinstance(x, jax.Array)}
        specs = {name: TOKENS if name == "segment_ids" else P() for name in traced}
        return jax.shard_map(
            lambda qkv, traced: jaxattn.ring_attention(*qkv, axis_name="y", **options | traced),
            **{"mesh": on, "in_specs": (TOKENS, specs), "out_specs": TOKENS, **manual},
        )((q, k, v), traced)

    return attend


SMALL = {"heads": (2, 1), "dims": (16, 8)}
EVERYTHING = {
    **{"segment_ids": documents(9, 30, 13), "sinks": normal(2), "scale": np.array(0.3, np.float32)},
    **{"causal": True, "softcap": 5.0, "lse_gradient": True, **SMALL},
}
CASES = {
    "causal": case(1, 64, causal=True, **SMALL),
    "full": case(2, 32, **SMALL),
    "everything-odd-shards": case(1, 52, **EVERYTHING),
    "short-window": case(1, 64, window=(11, 3), dtype=jnp.float32, **SMALL),
    "long-window": case(1, 32, window=(19, 0), dtype=jnp.float32, **SMALL),
    "more-keys": case(1, 32, 48, causal=True, dtype=jnp.float32, **SMALL),
}


@pytest.mark.parametrize(
    ("name", "devices", "implementation"),
    [
        ("causal", 8, "xla"),
        ("causal", 2, "triton"),
        ("full", 8, "triton"),
        ("full", 4, "xla"),
        ("everything-odd-shards", 4, "triton"),
        ("everything-odd-shards", 4, "xla"),
        ("short-window", 8, None),
        ("long-window", 4, None),
        ("more-keys", 4, None),
    ],
)
@pytest.mark.slow
def test_against_the_oracle(name, devices, implementation):
    with mock.patch.object(jaxattn, "flash_attention", on_a_ring(mesh("auto", (1, devices)))):
        cases.check(CASES[name], implementation=implementation)


def test_forward_mode_in_plain_jax():
    arrays = tuple(normal(1, 16, 1, 8) for _ in "qkv")
    results = [
        jax.jit(functools.partial(jax.jvp, functools.partial(attend, causal=True, implementation="xla")))(
            arrays, arrays
        )
        for attend in (on_a_ring(mesh("auto", (1, 2))), jaxattn.flash_attention)
    ]
    assert_same(*results)


@pytest.mark.parametrize("implementation", ["xla", "triton"])
@pytest.mark.slow
def test_memory_follows_the_shard_and_only_permutes_travel(implementation):
    def temporary(devices):
        on = mesh("auto", (1, devices))
        x = jax.ShapeDtypeStruct((1, 8192, 2, 64), jnp.float32, sharding=jax.NamedSharding(on, TOKENS))
        attend = functools.partial(on_a_ring(on), causal=True, implementation=implementation)
        compiled = jax.jit(with_gradients(attend)).lower(x, x, x).compile()
        assert set(collectives(compiled)) == {"collective-permute"}
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary(8) <= 1.2 * temporary(4) / 2


@pytest.mark.parametrize("devices", [2, 3, 8])
def test_causal_work_is_balanced_and_no_hidden_block_is_visited(devices):
    route = Route.of("y", devices, 8, 8, None, 0)

    def leads(_):
        return [[lead for _, _, lead, _ in route.pairs(shift)] for shift in route.shifts]

    first, *rest = (np.array(step) for step in jax.vmap(leads, axis_name="y")(np.arange(devices)))
    # Every device has two diagonal blocks and a whole one, and from then on two whole ones.
    assert first.shape == (3, devices) and (first[:2] == 0).all() and (first[2] >= 4).all()
    assert len(rest) == devices - 1 and all(step.shape == (2, devices) and (step >= 4).all() for step in rest)


def test_a_short_window_reaches_only_the_neighbours():
    assert Route.of("y", 8, 1024, 1024, 1023, 0).shifts == range(2)


def test_bad_calls():
    x = normal(1, 8, 1, 8)
    with pytest.raises(ValueError, match=r"axis_name must name an axis of an enclosing jax\.shard_map, got 'y'"):
        jaxattn.ring_attention(x, x, x, axis_name="y")
    attend = on_a_ring(mesh("auto", (1, 2)))
    with pytest.raises(ValueError, match="dq_block_q must be one of"):
        attend(x, x, x, config=jaxattn.PortableAttentionGrad(dq_block_q=24))
    with pytest.raises(TypeError, match="window must be a pair"):
        attend(x, x, x, window=4)
