"""The shards' programs on GPUs."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxattn
from jaxattn.lowering import target
from jaxattn.tools.bench.timing import measure
from tests.attention.test_lowering import on
from tests.sharding.meshes import TYPES, mesh, put, with_gradients

HEADS, TOKENS = P("x", None, "y"), P("x", "y")
causal = functools.partial(jaxattn.flash_attention, causal=True)
ring = functools.partial(jaxattn.ring_attention, axis_name="y", causal=True)


@pytest.mark.parametrize("arch", on("sm90", "gfx942"))
@pytest.mark.parametrize("how", ["explicit", "shard_map", "ring"])
def test_shards_lower_to_triton_calls(how, arch, monkeypatch):
    """Under Auto axes the same program is lowered inside the GPU's compiler, which is not here."""
    monkeypatch.setenv("JAXATTN_ARCH", arch)
    monkeypatch.setattr(target, "local_gpu", lambda: None)
    abstract = jax.sharding.AbstractMesh((2, 4), ("x", "y"), TYPES["explicit"])
    spec, length, heads = (TOKENS, 32768, 1) if how == "ring" else (HEADS, 4096, 4)
    q, k = (
        jax.ShapeDtypeStruct((4, length, n * heads, 128), jnp.bfloat16, sharding=jax.NamedSharding(abstract, spec))
        for n in (8, 2)
    )
    mapped = jax.shard_map(ring if how == "ring" else causal, mesh=abstract, in_specs=spec, out_specs=spec)
    traced = jax.jit(with_gradients(causal if how == "explicit" else mapped)).trace(q, k, k)
    text = traced.lower(lowering_platforms=("cuda" if arch == "sm90" else "rocm",)).as_text()
    calls = re.findall(r"custom_call @triton_kernel_call.*: \((.*)", text)
    assert len(calls) >= 3 and all("tensor<2x4096x8x128xbf16>" in call for call in calls)
    assert "all_gather" not in text


@pytest.mark.gpu
@pytest.mark.xdist_group("timing")
@pytest.mark.parametrize("kind", [*TYPES, "shard_map"])
def test_a_one_device_mesh_runs_at_full_speed(kind):
    arrays = tuple(jax.random.normal(jax.random.key(n), (2, 4096, 16, 128), jnp.bfloat16) for n in range(3))
    alone = jax.jit(with_gradients(causal))
    one = mesh("auto" if kind == "shard_map" else kind, (1, 1))
    function = jax.shard_map(causal, mesh=one, in_specs=HEADS, out_specs=HEADS) if kind == "shard_map" else causal
    meshed, placed = jax.jit(with_gradients(function)), put(arrays, (HEADS,) * 3, one)
    np.testing.assert_array_equal(meshed(*placed)[0], alone(*arrays)[0])
    assert measure(meshed, placed).time <= 1.05 * measure(alone, arrays).time
