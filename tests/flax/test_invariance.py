"""With `batch_invariant`, what shares a sequence's batch changes none of its bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxattn
from jaxattn.flax import Attention

BF16 = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16, "batch_invariant": True}


def test_every_op_is_a_kernel_whose_tiles_ignore_the_batch():
    def run(x):
        layer = Attention(4, 256, qk_norm=True, cache_shape=(len(x), 512), rngs=nnx.Rngs(0), **BF16)
        return layer(x), layer(x, decode=True)

    few, many = (jaxattn.explain(run, jnp.ones(shape), arch="sm90") for shape in ((1, 2, 256), (9, 400, 256)))
    assert all(record.kernel != "xla" for record in few + many)
    assert len({record.config for record in few + many if "rope" in record.op}) == 2
    with pytest.raises(ValueError, match="batch_invariant=True needs the kernels"):
        Attention(4, 256, implementation="xla", rngs=nnx.Rngs(0), **BF16)


@pytest.mark.gpu
@pytest.mark.parametrize("decode", [False, True])
def test_a_layer_with_qk_norm(decode):
    x = np.random.default_rng(0).normal(size=(7, 300, 512)).astype(jnp.bfloat16)

    @jax.jit
    def run(x, lengths):
        layer = Attention(4, 512, num_kv_heads=2, qk_norm=True, cache_shape=x.shape[:2], rngs=nnx.Rngs(0), **BF16)
        return layer(x, lengths=lengths, decode=decode)[-1, :2]

    np.testing.assert_array_equal(run(x[-1:, :2], np.array([2])), run(x, np.array([300, 1, 0, 77, 9, 256, 2])))


@pytest.mark.gpu
@pytest.mark.parametrize("weights", ["bf16", "int4"])
def test_the_example_models_logits(weights):
    import serving
    from llama import JAXATTN, Config

    model = serving.random_model(Config(4096, 1024, 2048, 2, 8, 2), JAXATTN, serving.Variant(weights, True))
    tokens = np.random.default_rng(0).integers(4096, size=(70, 1200), dtype=np.int32)

    @jax.jit
    def logits(model, prompts, lengths, following):
        model.init_cache(len(prompts), prompts.shape[1] + 1)
        return model.extend(prompts, lengths)[-1], model.extend(following)[-1]

    lengths = np.random.default_rng(1).integers(1, 1200, 70, np.int32)
    lengths[-1] = 700
    alone = logits(model, tokens[-1:, :700], lengths[-1:], tokens[-1:, :1])
    assert np.isfinite(alone).all()
    np.testing.assert_array_equal(alone, logits(model, tokens, lengths, tokens[:, :1]))
