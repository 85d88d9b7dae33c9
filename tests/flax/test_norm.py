import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxattn.flax import RMSNorm
from tests.accuracy import assert_same

X, RESIDUAL = np.random.default_rng(0).normal(size=(2, 3, 24)).astype(np.float32)


def test_it_loads_flax_s_layer_and_matches_its_result_and_gradient():
    theirs = nnx.RMSNorm(24, epsilon=0.1, scale_init=nnx.initializers.normal(1.0), rngs=nnx.Rngs(0))
    ours = RMSNorm(24, epsilon=0.1, implementation="triton", rngs=nnx.Rngs(1))
    nnx.update(ours, nnx.state(theirs))
    step = nnx.value_and_grad(lambda layer: jnp.sum(layer(X) * RESIDUAL))
    assert_same(step(ours), step(theirs))
    assert_same(ours(X, residual=RESIDUAL), (theirs(X + RESIDUAL), X + RESIDUAL))


def test_a_zero_centered_scale_starts_at_zero_and_gets_its_one_in_fp32():
    layer = RMSNorm(24, zero_centered=True, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    bare = RMSNorm(24, use_scale=False, rngs=nnx.Rngs(0))(X)
    assert_same(layer(X), bare)
    layer.scale[...] += 2**-12
    assert_same(layer(X), bare * (1 + 2**-12))


@pytest.mark.parametrize("options", [{}, {"dtype": jnp.bfloat16}, {"param_dtype": jnp.bfloat16}, {"use_scale": False}])
def test_its_dtype_is_flax_s(options):
    layers = (kind(24, rngs=nnx.Rngs(0), **options) for kind in (RMSNorm, nnx.RMSNorm))
    ours, theirs = (jax.eval_shape(lambda x, layer=layer: layer(x), X.astype(jnp.bfloat16)) for layer in layers)
    assert ours.dtype == theirs.dtype
