"""Attention under JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxattn
from jaxattn import flash_attention
from tests.accuracy import assert_same
from tests.attention.cases import KEY, ints, normal

both = pytest.mark.parametrize("implementation", [None, "triton"])
Q, K, V = normal(2, 24, 4, 16), normal(2, 24, 2, 16), normal(2, 24, 2, 16)


@pytest.fixture(autouse=True)
def true_float32():
    with jax.default_matmul_precision("highest"):
        yield


def loss(q, k, v, bias=None, *, implementation):
    return jnp.sin(flash_attention(q, k, v, causal=True, bias=bias, implementation=implementation)).sum()


@both
def test_vmap_of_grad_with_shared_queries_equals_a_loop(implementation):
    axes, shapes = (None, 1, 1, 0), [Q.shape, K.shape, V.shape, (1, 4, 24, 24)]
    arrays = [normal(*(s if axis is None else np.insert(s, axis, 3))) for s, axis in zip(shapes, axes, strict=True)]

    def gradient(implementation):
        return jax.jit(jax.value_and_grad(functools.partial(loss, implementation=implementation), (0, 1, 2, 3)))

    one = gradient("xla")
    loop = [one(*(x if a is None else x.take(i, a) for x, a in zip(arrays, axes, strict=True))) for i in range(3)]
    assert_same(jax.vmap(gradient(implementation), axes)(*arrays), jax.tree.map(lambda *x: np.stack(x), *loop))


@both
def test_grad_of_nested_vmap(implementation):
    def total(q, k, v, implementation):
        def attend(q, k, v, length, key):
            options = {"kv_lengths": length, "dropout_rate": 0.2, "dropout_key": key}
            return flash_attention(q, k, v, **options, implementation=implementation)

        inner = jax.vmap(attend, (None, 0, None, 0, None))
        return jnp.sin(jax.vmap(inner, (0, None, 0, None, 0))(q, k, v, ints(5, 20), jax.random.split(KEY))).sum()

    gradient = jax.jit(jax.grad(total, (0, 1, 2)), static_argnums=3)
    assert_same(gradient(Q, K, V, implementation), gradient(Q, K, V, "xla"))


@pytest.mark.parametrize("arch", ["sm90", "gfx942"])
def test_shared_operands_reach_the_kernels_uncopied(arch):
    def shape(*sizes, dtype=jnp.bfloat16):
        return jax.ShapeDtypeStruct(sizes, dtype)

    def total(q, k, v, bias, mask):
        return flash_attention(q, k, v, bias=bias, mask=mask).sum()

    k = shape(3, 4096, 1, 64)
    arrays = shape(5, 3, 1024, 8, 64), k, k, shape(1024, 4096), shape(3, 1, 1, 4096, dtype=bool)
    mapped = jax.vmap(total, (0, None, None, None, None))
    for record in jaxattn.explain(jax.grad(lambda *x: mapped(*x).sum(), (0, 1, 2, 3)), *arrays, arch=arch):
        inputs = [b.shape for b in record.launch.buffers if b.operand is not None and 4096 in b.shape]
        assert set(inputs) <= {k.shape, (1, 1, 1024, 4096), (3, 1, 1, 4096)}
        assert max(np.prod(b.shape) for b in record.launch.buffers) <= 5 * 3 * 8 * 4096 * 64


@both
def test_saving_the_named_results_spares_the_second_forward_pass(implementation):
    def model(policy, x, implementation=implementation):
        @functools.partial(jax.checkpoint, policy=policy)
        def layer(x, gain):
            return x + jnp.tanh(flash_attention(x * gain, x, x, causal=True, implementation=implementation)), None

        return jax.lax.scan(layer, x, jnp.array([1.0, 0.5]))[0].sum()

    def forward_passes(policy):
        records = jaxattn.explain(jax.grad(functools.partial(model, policy)), Q)
        return sum(record.op == "attention" for record in records)

    named = jax.checkpoint_policies.save_only_these_names(*jaxattn.ATTENTION_CHECKPOINT_NAMES)
    assert (forward_passes(None), forward_passes(named)) == (2, 1)
    assert_same(jax.grad(model, 1)(named, Q), jax.grad(model, 1)(None, Q, "xla"))


def test_plain_jax_in_shard_map_sums_the_gradient_of_a_replicated_operand():
    devices = jax.devices()[:2]
    mesh = jax.make_mesh((len(devices),), ("batch",), (jax.sharding.AxisType.Auto,), devices=devices)
    attend = functools.partial(loss, implementation="xla")
    sharded = jax.shard_map(
        lambda *x: jax.lax.psum(attend(*x), "batch"),
        mesh=mesh,
        in_specs=(*[jax.P("batch")] * 3, jax.P()),
        out_specs=jax.P(),
    )
    arrays = Q, K, V, normal(24, 24)
    expected = jax.jit(jax.grad(attend, (0, 1, 2, 3)))(*arrays)
    assert_same(jax.jit(jax.grad(sharded, (0, 1, 2, 3)))(*arrays), expected)


@both
def test_any_number_of_batch_axes_eagerly(implementation):
    expected = flash_attention(Q, K, V, implementation="xla")
    assert_same(flash_attention(Q[0], K[0], V[0], implementation=implementation), expected[0])
    with jax.disable_jit():
        assert_same(
            flash_attention(Q[:, None], K[:, None], V[:, None], implementation=implementation), expected[:, None]
        )


@both
def test_64_bit_mode_changes_nothing(implementation):
    options = {"q_lengths": np.array([3, 2**40]), "kv_lengths": np.array([24, 9]), "sinks": np.zeros(4), "scale": 0.3}
    options["segment_ids"] = np.tile(np.arange(24) // 12 << 32, (2, 1))
    expected = flash_attention(Q, K, V, **options, implementation="xla")
    with jax.enable_x64():
        run = jax.jit(lambda options: flash_attention(Q, K, V, **options, implementation=implementation))
        assert_same(run(options), expected)


@pytest.mark.parametrize(
    ("batch", "q_size", "kv_size", "heads"), [(0, 4, 4, 2), (2, 0, 4, 2), (2, 4, 0, 2), (2, 4, 4, 0)]
)
def test_empty_inputs(batch, q_size, kv_size, heads):
    q, k = normal(batch, q_size, heads, 8), normal(batch, kv_size, 1, 8)
    attend = functools.partial(flash_attention, causal=True, return_lse=True, implementation="triton")
    out, pull, lse = jax.vjp(attend, q, k, k, has_aux=True)
    assert out.shape == q.shape and lse.shape == q.shape[:-1] and np.isneginf(lse).all()
    assert not any(np.any(x) for x in (out, *pull(q)))


def test_xla_has_every_derivative():
    attend = functools.partial(flash_attention, causal=True, softcap=3.0, sinks=np.ones(4), implementation="xla")
    check_grads(jax.jit(attend), (jnp.asarray(Q[0]), jnp.asarray(K[0]), jnp.asarray(V[0])), order=2, eps=1e-2)


def test_xla_takes_linear_memory():
    def temporary(size):
        q = jax.ShapeDtypeStruct((1, size, 1, 16), jnp.float32)
        gradient = jax.jit(jax.grad(functools.partial(loss, implementation="xla"), (0, 1, 2)))
        return gradient.lower(q, q, q).compile().memory_analysis().temp_size_in_bytes

    assert temporary(16384) < 4.5 * temporary(4096)


@both
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_the_kernels_refuse_other_derivatives(implementation, wrap):
    f = functools.partial(loss, k=K, v=V, implementation=implementation)
    with pytest.raises(TypeError, match=r'forward-mode.*implementation="xla"'):
        wrap(lambda q: jax.jvp(f, (q,), (q,)))(Q)
    with pytest.raises(TypeError, match=r'second-order.*implementation="xla"'):
        wrap(jax.grad(lambda q: jax.grad(f)(q).sum()))(Q)
    with pytest.raises(TypeError, match="alibi_slopes has no gradient"):
        wrap(jax.grad(lambda x: flash_attention(Q, K, V, alibi_slopes=x, implementation=implementation).sum()))(
            Q[0, 0, :, 0]
        )


def test_no_bias_gradient_unless_asked_for():
    def kernels(argnums):
        gradient = jax.grad(functools.partial(loss, implementation=None), argnums)
        return {record.kernel for record in jaxattn.explain(gradient, Q, K, V, normal(24, 24), arch="sm80")}

    assert kernels((0, 3)) - kernels(0) == {"attention_dbias"}
