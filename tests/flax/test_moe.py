"""`MoE`, against the blocks of transformers."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxattn
from jaxattn.flax import MoE, quantize_weights

GPT_OSS = jaxattn.gated(
    lambda gate, up: (low := jnp.minimum(gate, 7)) * jax.nn.sigmoid(1.702 * low) * (jnp.clip(up, -7, 7) + 1)
)
OPTIONS = {
    "mixtral": {"num_experts": 4, "top_k": 2},
    "qwen3": {"num_experts": 6, "top_k": 3, "normalize": False},
    "gpt_oss": {"num_experts": 5, "top_k": 2, "activation": GPT_OSS, "use_bias": True},
}


def loaded(name, saved):
    up, down = saved["experts.gate_up_proj"], saved["experts.down_proj"]
    values = {"router": {"kernel": saved["router.weight"].T}}
    if name == "gpt_oss":  # Its gate and up take turns.
        values["router"]["bias"], bias = saved["router.bias"], saved["experts.gate_up_proj_bias"]
        values |= {"up": up.reshape(-1, 16, 8, 2).mT, "up_bias": bias.reshape(-1, 8, 2).mT}
        values |= {"down": down, "down_bias": saved["experts.down_proj_bias"]}
    else:
        values |= {"up": up.mT.reshape(-1, 16, 2, 8), "down": down.mT}
    graph, state = nnx.split(nnx.eval_shape(lambda: MoE(16, 8, **OPTIONS[name], precision="highest", rngs=nnx.Rngs(0))))
    assert jax.tree.map(np.shape, nnx.to_pure_dict(state)) == jax.tree.map(np.shape, values)
    nnx.replace_by_pure_dict(state, values)
    return nnx.merge(graph, state)


@pytest.mark.parametrize("name", OPTIONS)
def test_results_loss_and_gradients_are_those_of_transformers(name):
    saved = dict(np.load(Path(__file__).with_name("moe_fixtures") / f"{name}.npz"))
    mask = saved["mask"][..., None]

    def objective(layer, x):
        y, loss = layer(x, mask=saved["mask"], return_loss=True)
        return (y * saved["x"]).sum() + loss, {"y": y, "loss": loss}

    run = jax.jit(jax.grad(objective, (0, 1), has_aux=True))
    (d_layer, dx), got = run(loaded(name, saved), np.where(mask, saved["x"], np.nan))
    saved["y"] *= mask
    for key, x in (got | {"dx": dx, "d_router": d_layer.router.kernel[...].T}).items():
        np.testing.assert_allclose(x, saved[key], rtol=0, atol=1e-5 * np.abs(saved[key]).max(), err_msg=key)


def test_quantised_weights_keep_their_axes():
    saved = dict(np.load(Path(__file__).with_name("moe_fixtures") / "mixtral.npz"))
    layer = loaded("mixtral", saved)
    quantize_weights(layer, jnp.int8, None)
    assert layer.up.get_value().shape == (4, 16, 2, 8)
    error = np.linalg.vector_norm(jax.jit(MoE.__call__)(layer, saved["x"]) - saved["y"])
    assert 0 < error < 0.02 * np.linalg.vector_norm(saved["y"])


def test_bad_arguments():
    with pytest.raises(ValueError, match="top_k must be at most num_experts, 2, got 3"):
        MoE(16, 8, 2, 3, rngs=nnx.Rngs(0))
    layer = nnx.eval_shape(lambda: MoE(16, 8, 2, 1, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match=r"mask must have shape \(3,\)"):
        layer(np.ones((3, 16), np.float32), mask=np.ones(4, bool))
