import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

from jaxattn.flax import Attention, Linear, attention_fn
from tests.accuracy import assert_accurate
from tests.flax.layers import EVERYTHING, POSITIONS, SEGMENTS, X, assert_as_expected, make
from tests.sharding.meshes import collectives

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")

KERNELS = {
    "kernel_metadata": {"out_sharding": (None, "model", None)},
    "bias_metadata": {"out_sharding": ("model", None)},
    "out_kernel_metadata": {"out_sharding": ("model", None, None)},
    "out_bias_metadata": {"out_sharding": (None,)},
    "sinks_metadata": {"out_sharding": ("model",)},
    "cache_metadata": {"out_sharding": (None, None, "model", None)},
}


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def mesh(request):
    return jax.make_mesh((2, 2), ("data", "model"), (request.param,) * 2, devices=jax.devices()[:4])


def sharded_twin(layer, **options):
    """A layer that its annotations have placed, holding the parameters of `layer`."""
    options |= {"kernel_init": nnx.initializers.zeros}  # Random numbers are slow to compile.
    twin = jax.jit(lambda: Attention(4, 24, 64, 20, 2, rngs=nnx.Rngs(0), **KERNELS, **options))()
    for (_, ours), (_, theirs) in zip(
        *(nnx.to_flat_state(nnx.state(x, nnx.Param)) for x in (twin, layer)), strict=True
    ):
        ours.set_value(jax.device_put(np.asarray(theirs[...]), ours.sharding))
    assert twin.key.kernel[...].addressable_shards[0].data.shape == (24, 1, 16)
    return twin


def step(layer, x, ids):
    out, pull = jax.vjp(lambda layer: layer(x, segment_ids=ids, positions=POSITIONS), layer)
    return out, pull(out)[0]


@pytest.fixture(scope="module")
def unsharded_gradients():
    layers = make(dtype=jnp.float16, **EVERYTHING), make(precision="highest", **EVERYTHING)
    return [jax.jit(step)(layer, X, SEGMENTS)[1] for layer in layers]


def test_training_needs_only_sums(mesh, unsharded_gradients):
    layer = make(**EVERYTHING)
    with jax.set_mesh(mesh):
        arguments = sharded_twin(layer, dtype=jnp.float16, **EVERYTHING), *jax.device_put((X, SEGMENTS), jax.P("data"))
        program = jax.jit(step).lower(*arguments).compile()
        out, gradients = program(*arguments)
    assert set(collectives(program)) == {"all-reduce"}
    assert gradients.key.kernel[...].addressable_shards[0].data.shape == (24, 1, 16)
    assert_as_expected(np.asarray(out), layer, EVERYTHING, segment_ids=SEGMENTS, positions=POSITIONS)
    for leaves in zip(*map(jax.tree.leaves, (gradients, *unsharded_gradients)), strict=True):
        assert_accurate("gradient", *leaves, dtype=jnp.float16)


@pytest.mark.parametrize("ring", [False, True], ids=["whole", "merged, in a ring"])
def test_the_cache_is_split_by_heads(mesh, ring):
    options = {"dtype": jnp.float16, "page_size": 3 if ring else 4, **EVERYTHING}
    layer = make(**options)
    with jax.set_mesh(mesh):
        twin = sharded_twin(layer, cache_shape=(2, 24 if ring else 12), **options)
        if ring:
            twin.merge_qkv()
        program = jax.jit(lambda layer, x: (layer(x, decode=True), layer)).lower(twin, X[:, :6]).compile()
        first, twin = program(twin, X[:, :6])
        second, twin = program(twin, X[:, 6:])
    assert set(collectives(program)) == {"all-reduce"}
    assert twin.cache.keys.values[...].addressable_shards[0].data.shape == (6, options["page_size"], 1, 16)
    assert_as_expected(np.concatenate([first, second], 1), layer, EVERYTHING)


def test_linear_by_columns_and_then_by_rows(mesh):
    def mlp(x, first=None, second=None):
        up = Linear(24, 32, activation="relu", kernel_metadata={"out_sharding": first}, rngs=nnx.Rngs(0))
        return Linear(32, 8, kernel_metadata={"out_sharding": second}, rngs=nnx.Rngs(1))(up(x)), (up.kernel[...],)

    with jax.set_mesh(mesh):
        got, [kernel] = jax.jit(lambda x: mlp(x, (None, "model"), ("model", None)))(jax.device_put(X, jax.P("data")))
    assert kernel.addressable_shards[0].data.shape == (24, 16)
    np.testing.assert_allclose(got, jax.jit(mlp)(X)[0], atol=32 * np.finfo(np.float32).eps)


def test_attention_fn_stays_on_its_shard(mesh):
    q, mask = X.reshape(2, 12, 4, 6), np.arange(12) >= np.array([0, 3])[:, None, None, None]

    def attend(q, mask):
        options = {"dropout_rate": 0.3, "dropout_rng": jax.random.key(0), "is_causal": True}
        return attention_fn(q, q, q, mask=mask, precision="highest", **options)

    with jax.set_mesh(mesh):
        arguments = jax.device_put(q, jax.P("data", None, "model")), jax.device_put(mask, jax.P("data"))
        program = jax.jit(attend).lower(*arguments).compile()
        got = program(*arguments)
    assert not collectives(program)
    np.testing.assert_allclose(got, jax.jit(attend)(q, mask), atol=32 * np.finfo(np.float32).eps)
