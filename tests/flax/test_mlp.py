"""`MLP`, fused and with its projections called in turn."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxattn
from jaxattn.flax import MLP
from tests.flax.layers import X, parameters
from tests.flax.test_adapters import NORMAL, Doubled, lora, quantized, qwix  # noqa: F401
from tests.mlp import oracle
from tests.sharding import meshes

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:qwix")

run = jax.jit(lambda layer: layer(X, residual=X))


@pytest.fixture(autouse=True)
def true_fp32():
    with jax.default_matmul_precision("highest"):
        yield


def make(**options):
    return MLP(24, 40, bias_init=NORMAL, rngs=nnx.Rngs(0), **options)


def exact(p, activation="swiglu"):
    inner = [p[name] for name in ("gate", "up") if name in p]
    given = {"x": X, "residual": X, "up": tuple(each["kernel"] for each in inner), "down": p["down"]["kernel"]}
    if "bias" in p["up"]:
        given |= {"up_bias": tuple(each["bias"] for each in inner), "down_bias": p["down"]["bias"]}
    return oracle.exact_step(given | ({"norm_weight": p["norm"]["scale"]} if "norm" in p else {}), X, activation)


def products(layer):
    return [record.op for record in jaxattn.explain(run, layer, arch="sm90")].count("gemm")


@pytest.mark.parametrize(
    "options", [{"use_bias": True, "use_norm": True}, {"activation": "gelu", "use_bias": True}, {}]
)
def test_result_and_gradients(options):
    layer = make(**options)
    expected = exact(parameters(layer), layer.activation)
    np.testing.assert_allclose(run(layer), expected["out"], atol=1e-5)
    gradients = jax.grad(lambda layer: (run(layer) * X).sum())(layer)
    inner = [each.kernel[...] for each in (gradients.gate, gradients.up) if each is not None]
    np.testing.assert_allclose(np.concatenate(inner, -1), expected["up"], atol=1e-4)
    np.testing.assert_allclose(gradients.down.kernel[...], expected["down"], atol=1e-4)
    assert products(layer) == 2


def test_fp8_keeps_the_parameters_dtype():
    layer = make(dtype=jnp.bfloat16, compute_dtype=jaxattn.fp8_dtype())
    assert layer(X).dtype == jnp.bfloat16
    got, expected = (
        jax.grad(lambda layer: (run(layer) * X).sum())(layer).down.kernel[...],
        exact(parameters(layer))["down"],
    )
    assert got.dtype == jnp.float32
    assert 0.02 < np.linalg.norm(got - expected) / np.linalg.norm(expected) < 0.08
    layer.up = Doubled(layer.up)
    with pytest.raises(ValueError, match="compute_dtype needs the layer's own projections"):
        layer(X)


def test_wrapped_projections_are_called():
    layer = make()
    p = parameters(layer)
    layer.gate = nnx.LoRA(24, 2, 40, base_module=layer.gate, b_initializer=NORMAL, rngs=nnx.Rngs(1))
    layer.down = Doubled(layer.down)
    p["gate"]["kernel"] += np.float64(layer.gate.lora_a[...]) @ np.float64(layer.gate.lora_b[...])
    p["down"]["kernel"] *= 2
    np.testing.assert_allclose(run(layer), exact(p)["out"], atol=1e-5)


def test_a_setting_on_one_projection_holds():
    layer = make()
    layer.down.dtype = jnp.bfloat16
    assert layer(X).dtype == jnp.bfloat16


def test_qwix_reaches_the_projections_that_its_rule_names(qwix):  # noqa: F811
    layer = make()
    p, adapted = parameters(layer), lora(qwix, layer, "up")
    a, b = (parameters(adapted)["up"][f"kernel_lora_{side}"] for side in "ab")
    p["up"]["kernel"] += 2 * a @ b
    np.testing.assert_allclose(run(adapted), exact(p)["out"], atol=1e-5)
    assert quantized(qwix, layer).down.kernel.array.qvalue.dtype == jnp.int8
    np.testing.assert_array_equal(run(quantized(qwix, layer, module_path="other")), run(layer))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_tensor_parallelism_needs_one_sum(kind):
    expected = exact(parameters(make()))["out"]
    with jax.set_mesh(meshes.mesh(kind, (1, 2))):
        layer = make(kernel_metadata={"out_sharding": (None, "y")}, out_kernel_metadata={"out_sharding": ("y", None)})
        assert meshes.collectives(run.lower(layer).compile()) == {"all-reduce": 1}
        np.testing.assert_allclose(run(layer), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"norm_eps": 0.1}, "no effect"),
        ({"activation": "tanh"}, "activation must be"),
        ({"compute_dtype": "int8"}, "compute_dtype must be"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(**options)
