"""`dot_product_attention` and `merge_attention`."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from tests.accuracy import assert_same
from tests.attention.cases import RANDOM, ints, normal
from tests.attention.test_transforms import true_float32  # noqa: F401

Q, K, V = normal(2, 20, 4, 16), normal(2, 33, 2, 16), normal(2, 33, 2, 16)


def mask(*shape):
    return (RANDOM.random(shape) < 0.6) | (np.arange(shape[-1]) == 0)


ARGUMENTS = {
    "none": {},
    "scale": {"scale": 0.4},
    "causal": {"is_causal": True},
    "bias": {"bias": normal(2, 4, 20, 33)},
    "rank-3-bias": {"bias": normal(4, 20, 33)},
    "rank-1-bias": {"bias": normal(33)},
    "mask": {"mask": mask(2, 1, 20, 33)},
    "rank-3-mask": {"mask": mask(4, 20, 33)},
    "query-lengths": {"query_seq_lengths": ints(20, 7)},
    "key-lengths": {"key_value_seq_lengths": ints(5, 33), "is_causal": True},
    "window": {"local_window_size": (3, 5)},
    "symmetric-window": {"local_window_size": 4},
    "causal-window": {"local_window_size": (3, 5), "is_causal": True},
    "residual": {"return_residual": True},
    "unbatched": {"query": Q[0], "key": K[0], "value": V[0], "return_residual": True},
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_drop_in_agrees_with_jax_nn(name):
    options = {"query": Q, "key": K, "value": V, **ARGUMENTS[name]}
    floats = {key: options.pop(key) for key in ("query", "key", "value", "bias") if key in options}

    def run(attention, implementation):
        def total(floats):
            results = attention(**floats, **options, implementation=implementation)
            return sum(jnp.sin(x).sum() for x in jax.tree.leaves(results)), results

        return jax.jit(jax.grad(total, has_aux=True))(floats)

    expected = run(jax.nn.dot_product_attention, "xla")
    for implementation in ("cudnn", "triton"):
        assert_same(run(jaxattn.dot_product_attention, implementation), expected)


def test_drop_in_has_the_signature_of_jax_nn():
    def described(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    assert described(jaxattn.dot_product_attention)[:-2] == described(jax.nn.dot_product_attention)


@pytest.mark.parametrize("residual", [False, True])
def test_drop_in_writes_lse_only_for_a_residual(residual):
    x = jax.ShapeDtypeStruct((2, 1024, 32, 64), jnp.bfloat16)
    call = functools.partial(jaxattn.dot_product_attention, is_causal=True, return_residual=residual)
    [record] = jaxattn.explain(call, x, x, x, arch="sm90")
    assert sum(buffer.dtype == jnp.float32 for buffer in record.launch.results) == residual


def test_drop_in_gives_zeros_for_a_fully_masked_row():
    q = Q.astype(jnp.bfloat16)
    out, residual = jaxattn.dot_product_attention(q, q, q, mask=np.zeros((1, 1), bool), return_residual=True)
    assert not np.any(out) and residual.dtype == jnp.bfloat16


@pytest.mark.parametrize("implementation", ["xla", "triton"])
def test_merging_parts_gives_the_whole(implementation):
    attend = functools.partial(jaxattn.flash_attention, causal=True, return_lse=True, implementation=implementation)

    def whole(q, k, v, sinks):
        return attend(q, k, v, q_offset=0, sinks=sinks)

    def merged(q, k, v, sinks):  # The first ten queries see nothing of the second part.
        parts = attend(q, k[:, :10], v[:, :10], q_offset=0, sinks=sinks), attend(q, k[:, 10:], v[:, 10:], q_offset=-10)
        return jaxattn.merge_attention(*zip(*parts, strict=True))

    @functools.partial(jax.jit, static_argnums=0)
    def run(function, *arrays):
        results, pull = jax.vjp(function, *arrays)
        return results, pull(jax.tree.map(jnp.cos, results))

    arrays = Q, K, V, normal(4)
    assert_same(run(merged, *arrays), run(whole, *arrays))


def test_merging_empty_rows():
    out, lse = jaxattn.merge_attention([Q, Q], [np.full(Q.shape[:-1], -np.inf)] * 2)
    assert not np.any(out) and np.isneginf(lse).all()


@pytest.mark.parametrize(
    ("outs", "lses", "message"),
    [([], [], "one length of at least 1"), ([Q, K], [Q[..., 0]] * 2, r"outs\[1\]"), ([Q], [Q], r"lses\[0\]")],
)
def test_merge_refuses(outs, lses, message):
    with pytest.raises(ValueError, match=message):
        jaxattn.merge_attention(outs, lses)
