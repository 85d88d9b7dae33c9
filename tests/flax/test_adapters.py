"""Modules in the projections' places, `nnx.LoRA` and qwix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxattn
from jaxattn.flax import Linear
from tests.accuracy import assert_accurate
from tests.flax.layers import X, expected, make, parameters

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:qwix")

PROJECTIONS = "query", "key", "value", "out"
NORMAL = nnx.initializers.normal(0.2)
run = jax.jit(lambda layer, x=X: layer(x))


def assert_has_parameters(got, p, dtype=np.float32):
    assert_accurate("out", got, expected(p, X, {}, dtype), expected(p, X, {}), dtype=dtype)


class Doubled(nnx.Module):
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, x):
        return 2 * self.inner(x)


def test_any_module_may_wrap_or_replace_a_projection():
    layer = make(dtype=jnp.float16)
    p = parameters(layer)
    for name in ("query", "value", "out"):
        setattr(layer, name, Doubled(getattr(layer, name)))
        p[name] = jax.tree.map(lambda x: 2 * x, p[name])
    layer.key = nnx.Linear(24, 32, dtype=jnp.float16, bias_init=NORMAL, rngs=nnx.Rngs(0))
    p["key"] = jax.tree.map(lambda x: x.reshape(*x.shape[:-1], 2, 16), parameters(layer.key))
    assert_has_parameters(run(layer), p, jnp.float16)
    layer.key = nnx.Linear(24, 16, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"key must give shape \(2, 12, 2, 16\)"):
        run(layer)


def test_lora_round_each_projection_equals_merged_weights():
    layer, rngs = make(dtype=jnp.float16), nnx.Rngs(0)
    p = parameters(layer)
    for name, (inputs, outputs) in zip(PROJECTIONS, [(24, 64), (24, 32), (24, 32), (64, 20)], strict=True):
        lora = nnx.LoRA(inputs, 2, outputs, base_module=getattr(layer, name), b_initializer=NORMAL, rngs=rngs)
        setattr(layer, name, lora)
        p[name]["kernel"] += (np.float64(lora.lora_a[...]) @ np.float64(lora.lora_b[...])).reshape(
            p[name]["kernel"].shape
        )
    assert_has_parameters(run(layer), p, jnp.float16)


def test_lora_round_a_linear_is_refused_only_with_an_activation():
    def adapted(base):
        return nnx.LoRA(24, 2, 16, base_module=base, b_initializer=NORMAL, rngs=nnx.Rngs(0))

    def linear(kind=Linear, **options):
        return kind(24, 16, rngs=nnx.Rngs(1), **options)

    with pytest.raises(ValueError, match=r"nnx\.LoRA would add its term after this Linear's activation"):
        run(adapted(linear(activation="gelu")))
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(run(adapted(linear())), run(adapted(linear(nnx.Linear))), atol=1e-5)
        beside = adapted(nnx.Sequential(linear(activation="relu")))  # An adapter beside a whole block
        np.testing.assert_allclose(run(beside), run(adapted(nnx.Sequential(linear(nnx.Linear), nnx.relu))), atol=1e-5)


@pytest.fixture
def qwix():
    with jax.default_matmul_precision("highest"):
        yield pytest.importorskip("qwix")


def lora(qwix, model, module_path=".*", **rule):
    provider = qwix.LoraProvider(module_path=module_path, rank=2, alpha=4.0, lora_b_initializer=NORMAL, **rule)
    return nnx.jit(lambda model: qwix.apply_lora_to_model(model, provider, X, rngs=nnx.Rngs(0)))(model)


def quantized(qwix, model, **rule):
    provider = qwix.PtqProvider([qwix.QuantizationRule(weight_qtype="int8", **rule)])
    return nnx.jit(lambda model: qwix.quantize_model(model, provider, X))(model)


@pytest.mark.parametrize("change", [lora, quantized])
def test_qwix_changes_linear_as_it_does_flaxs_and_before_the_activation(qwix, change):
    options = {"in_features": 24, "out_features": 16, "bias_init": NORMAL}
    ours = change(qwix, Linear(activation="swiglu", rngs=nnx.Rngs(0), **options))
    theirs = change(qwix, nnx.Linear(rngs=nnx.Rngs(0), **options))
    states = [nnx.to_pure_dict(nnx.state(layer)) for layer in (ours, theirs)]
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y, strict=True), *states)
    assert "kernel_lora_a" in states[0] if change is lora else ours.kernel.array.qvalue.dtype == jnp.int8
    gate, up = np.split(np.float64(run(theirs)), 2, -1)
    np.testing.assert_allclose(run(ours), gate / (1 + np.exp(-gate)) * up, atol=1e-5)


def test_qwix_adapts_the_projections_that_its_rule_names_and_leaves_the_kernels_to_the_rest(qwix):
    layer = make(dtype=jnp.float16, implementation="triton")
    p, adapted = parameters(layer), lora(qwix, layer, "query|out")
    assert len(nnx.to_flat_state(nnx.state(adapted, nnx.LoRAParam))) == 4
    for name in ("query", "out"):
        a, b = (parameters(adapted)[name][f"kernel_lora_{side}"] for side in "ab")
        p[name]["kernel"] += 2 * (a @ b).reshape(p[name]["kernel"].shape)
    assert [record.op for record in jaxattn.explain(run, adapted, arch="sm90")].count("gemm") == 2
    adapted.set_attributes(implementation=None)
    assert_has_parameters(run(adapted), p, jnp.float16)


def test_qwix_quantises_the_projections_and_not_attention_itself(qwix):
    layer = make(dtype=jnp.float16)
    p, small = parameters(layer), quantized(qwix, layer)
    for name in PROJECTIONS:
        weights = getattr(small, name).kernel.array
        assert weights.qvalue.dtype == jnp.int8
        p[name]["kernel"] = np.float64(weights.qvalue[...]) * np.float64(weights.scale[...])
    small.init_cache(X.shape)
    assert_has_parameters(nnx.jit(lambda layer: layer(X, decode=True))(small), p, jnp.float16)
    einsums = quantized(qwix, layer, act_qtype="int4", op_names=["einsum"])
    np.testing.assert_array_equal(run(einsums), run(layer))
