import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxattn
from jaxattn.flax import Linear
from tests.accuracy import assert_accurate

RANDOM = np.random.default_rng(0)


def loaded(**options):
    """Flax's layer, and ours with its parameters."""
    theirs = nnx.Linear(24, 16, dtype=jnp.bfloat16, bias_init=nnx.initializers.normal(1), rngs=nnx.Rngs(0))
    ours = nnx.eval_shape(lambda: Linear(24, 16, dtype=jnp.bfloat16, rngs=nnx.Rngs(1), **options))
    nnx.update(ours, nnx.state(theirs))
    return ours, theirs


@pytest.mark.parametrize(("shape", "implementation"), [((24,), None), ((2, 5, 24), "triton")])
def test_it_loads_and_follows_flax(shape, implementation):
    ours, theirs = loaded(implementation=implementation)
    x, d_out = RANDOM.normal(size=shape), RANDOM.normal(size=(*shape[:-1], 16)).astype(jnp.bfloat16)

    @jax.jit
    def run(layer):
        out, pull = jax.vjp(lambda layer: layer(x), layer)
        return out, pull(d_out)[0].kernel[...], pull(d_out)[0].bias[...]

    rows = np.float64(d_out).reshape(-1, 16)
    exact = x @ np.float64(theirs.kernel[...]) + np.float64(theirs.bias[...]), x.reshape(-1, 24).T @ rows, rows.sum(0)
    for name, got, plain, truth in zip(("out", "kernel", "bias"), run(ours), run(theirs), exact, strict=True):
        assert got.dtype == plain.dtype
        assert_accurate(name, got, plain, truth, dtype=jnp.bfloat16)


def test_its_options_reach_gemm():
    config = jaxattn.PortableGemm(16, 32, 32, 4, 1)
    ours, _ = loaded(activation="swiglu", config=config, preferred_element_type=jnp.float32)
    x = jax.ShapeDtypeStruct((5, 24), jnp.float32)
    out = jax.eval_shape(lambda x: ours(x), x)
    assert (out.shape, out.dtype) == ((5, 8), jnp.float32)
    assert [record.config for record in jaxattn.explain(ours, x)] == [config]


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="dot_general"):
        Linear(2, 2, dot_general=jax.lax.dot_general, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"inputs must have shape \[..., 24\], got \(3, 23\)"):
        loaded()[0](np.ones((3, 23)))
