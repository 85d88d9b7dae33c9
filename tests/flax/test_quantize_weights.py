import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxattn import Quantized
from jaxattn.flax import MLP, Attention, Linear, quantize_weights

X = np.random.default_rng(0).normal(size=(1, 3, 64)).astype(np.float32)


def model():
    rngs = nnx.Rngs(0)
    layers = Attention(2, 64, rngs=rngs), MLP(64, 32, use_norm=True, rngs=rngs), Linear(64, 8, rngs=rngs)
    return nnx.Sequential(*layers, nnx.Linear(8, 8, rngs=rngs))


def is_quantised(x):
    return isinstance(x, Quantized)


def test_layers_compute_with_their_quantised_weights():
    @jax.jit
    def run(x):
        served, plain = model(), model()
        quantize_weights(served, jnp.uint4, 32)
        pairs = jax.tree.leaves(nnx.state(served), is_leaf=is_quantised), jax.tree.leaves(nnx.state(plain))
        assert sum(map(is_quantised, pairs[0])) == 8
        same = [q.dequantize().reshape(w.shape) if is_quantised(q) else q for q, w in zip(*pairs, strict=True)]
        moved = jnp.stack([jnp.abs(q - w).max() for q, w in zip(same, pairs[1], strict=True)]).max()
        nnx.update(plain, jax.tree.unflatten(jax.tree.structure(nnx.state(plain)), same))
        return served(x), plain(x), moved

    with jax.default_matmul_precision("highest"):
        got, expected, moved = run(X)
    np.testing.assert_allclose(got, expected, atol=1e-5)
    assert 0 < moved < 0.05


def test_a_stack_of_layers_keeps_its_axis_and_the_inputs_dtype():
    def run():
        stack = nnx.vmap(lambda key: MLP(64, 32, rngs=nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 3))
        quantize_weights(stack, jnp.float4_e2m1fn, (32,))
        return stack.up.kernel.get_value(), nnx.vmap(lambda layer: layer(X.astype(jnp.bfloat16)))(stack)

    kernel, out = jax.eval_shape(run)
    assert (kernel.scales.shape, kernel.scales.dtype, out.dtype) == ((3, 2, 32), jnp.float8_e8m0fnu, jnp.bfloat16)


def test_an_error_leaves_the_model_as_it_was():
    layers = nnx.eval_shape(lambda: nnx.Sequential(*(Linear(k, 8, rngs=nnx.Rngs(0)) for k in (16, 64))))
    with pytest.raises(ValueError, match="a kernel must have a block that is whole or 32"):
        quantize_weights(layers, jnp.int8, 16)
    assert not any(map(is_quantised, jax.tree.leaves(nnx.state(layers), is_leaf=is_quantised)))
    with pytest.raises(ValueError, match="no layer of jaxattn"):
        quantize_weights(nnx.Sequential(), jnp.int8, None)
