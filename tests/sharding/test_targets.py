"""The shards' programs on GPUs."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax._src import custom_partitioning
from jax._src.lib import xla_client
from jax.extend.mlir import ir
from jax.interpreters import mlir

import jaxattn
from jaxattn.tools.bench.timing import measure
from tests.sharding.meshes import TYPES, mesh, put, with_gradients
from tests.targets import lowered_for, on

HEADS, TOKENS = P("x", None, "y"), P("x", "y")
causal = functools.partial(jaxattn.flash_attention, causal=True)
ring = functools.partial(jaxattn.ring_attention, axis_name="y", causal=True)


@pytest.mark.parametrize("arch", on("sm90", "gfx942"))
@pytest.mark.parametrize("how", ["explicit", "shard_map", "ring"])
def test_shards_lower_to_triton_calls(how, arch, monkeypatch):
    abstract = jax.sharding.AbstractMesh((2, 4), ("x", "y"), TYPES["explicit"])
    spec, length, heads = (TOKENS, 32768, 1) if how == "ring" else (HEADS, 4096, 4)
    q, k = (
        jax.ShapeDtypeStruct((4, length, n * heads, 128), jnp.bfloat16, sharding=jax.NamedSharding(abstract, spec))
        for n in (8, 2)
    )
    mapped = jax.shard_map(ring if how == "ring" else causal, mesh=abstract, in_specs=spec, out_specs=spec)
    step = jax.jit(with_gradients(causal if how == "explicit" else mapped))
    text = lowered_for(arch, step, (q, k, k), monkeypatch).as_text()
    calls = re.findall(r"custom_call @triton_kernel_call.*: \((.*)", text)
    assert len(calls) >= 3 and all("tensor<2x4096x8x128xbf16>" in call for call in calls)
    assert "all_gather" not in text


@pytest.mark.parametrize("arch", on("sm90", "gfx942"))
def test_the_partitioner_is_given_triton_calls(arch, monkeypatch):
    """Under Auto axes a shard is lowered when the GPU's compiler calls back. That is not here, so this test does."""
    sharding = jax.NamedSharding(jax.sharding.AbstractMesh((2, 4), ("x", "y"), TYPES["auto"]), HEADS)
    q, k = (jax.ShapeDtypeStruct((4, 4096, heads, 128), jnp.bfloat16, sharding=sharding) for heads in (32, 8))
    lowered = lowered_for(arch, jax.jit(functools.partial(causal, return_lse=True)), (q, k, k), monkeypatch)
    [key] = re.findall(r'@CustomSPMDPartitioning.*backend_config = "(\d+)"', lowered.as_text())
    shapes = [xla_client.Shape.array_shape(x.dtype, x.shape) for x in (q, k, k)]
    results = xla_client.Shape.tuple_shape([shapes[0], xla_client.Shape.array_shape(np.dtype("f4"), (4, 32, 4096))])
    by_head, lse = sharding._to_xla_hlo_sharding(4), sharding.update(spec=P("x", "y"))._to_xla_hlo_sharding(3)
    module, *_ = custom_partitioning._custom_partitioning_partition(
        shapes, [by_head] * 3, results, xla_client.HloSharding.tuple_sharding(results, [by_head, lse]), key.encode()
    )
    with mlir.make_ir_context():
        text = str(ir.Module.parse(module))
    assert re.search(r"custom_call @triton_kernel_call.*: \(tensor<2x4096x8x128xbf16>", text)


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
