"""`linear_cross_entropy` and its gradients against float64 NumPy."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from jaxattn import LossConfig, linear_cross_entropy
from tests.accuracy import assert_accurate, assert_same

BF16, FP16, FP32 = jnp.bfloat16, jnp.float16, jnp.float32
EVERY_OPTION = {"softcap": 3.0, "label_smoothing": 0.1, "z_loss": 0.01}
IMPLEMENTATIONS = pytest.mark.parametrize("implementation", [None, "triton", "xla"])


def chunks_of(tokens, **fields):
    return LossConfig(tokens, warps=2, loads=2, **fields)


CASES = {
    "defaults": {},
    "one token": {"tokens": ()},
    "one entry": {"vocabulary": 1, "z_loss": 0.1},
    "every option, fp32": {"dtype": FP32, "transpose_w": True, "reduction": "sum", **EVERY_OPTION},
    "odd vocabulary, several steps": {"vocabulary": 2501, "config": chunks_of(4), **EVERY_OPTION},
    "each token's loss": {"reduction": "none", "config": chunks_of(6), "label_smoothing": 0.2},
    "a loop of chunks": {"tokens": (23,), "config": chunks_of(2), "transpose_w": True},
    "rounded sums": {"tokens": (16,), "config": chunks_of(4, round_sums=True)},
    "fp16": {"dtype": FP16, "z_loss": 0.01, "config": chunks_of(8)},
    "logits of 1e4": {"scale": 5e3, "dtype": FP32, "reduction": "none"},
    "logits of 1e4, fp16": {"scale": 5e3, "dtype": FP16, "z_loss": 1e-4},
}


def inputs(tokens=(2, 7), vocabulary=200, dtype=BF16, scale=2.0, transpose_w=False):
    random = np.random.default_rng(0)
    x, w = random.normal(size=(*tokens, 16)) * scale / 4, random.normal(size=(16, vocabulary))
    labels, weights = random.integers(0, vocabulary, tokens), random.uniform(0.5, 2, tokens)
    labels = np.where(np.arange(labels.size).reshape(tokens) % 5 == 3, -100, labels).astype(np.int32)
    return x.astype(dtype), (w.T if transpose_w else w).astype(dtype), labels, np.asarray(weights, FP32)


def oracle(x, w, labels, weights, cotangent, *, transpose_w=False, reduction="mean", **options):
    """The loss, and its gradients in x, w and the weights."""
    cap, smoothing, z = options.get("softcap"), options.get("label_smoothing", 0), options.get("z_loss", 0)
    x, w, weights = np.float64(x), np.float64(w.T if transpose_w else w), np.float64(weights) * (labels >= 0)
    logits = cap * np.tanh(x @ w / cap) if cap else x @ w
    lse = np.logaddexp.reduce(logits, -1, keepdims=True)
    target = (1 - smoothing) * (np.arange(w.shape[1]) == labels[..., None]) + smoothing / w.shape[1]
    losses = (lse - (target * logits).sum(-1, keepdims=True) + z * lse**2)[..., 0]
    divisor = weights.sum() if reduction == "mean" else 1
    loss = losses * weights if reduction == "none" else (losses * weights).sum() / divisor
    d_logits = (np.exp(logits - lse) * (1 + 2 * z * lse) - target) * (1 - (logits / cap) ** 2 if cap else 1)
    d_logits *= np.asarray(cotangent * weights / divisor)[..., None]
    dw = x.reshape(-1, 16).T @ d_logits.reshape(-1, w.shape[1])
    d_weights = cotangent * (losses - (loss if reduction == "mean" else 0)) / divisor * (labels >= 0)
    return loss, d_logits @ w.T, dw.T if transpose_w else dw, d_weights


def by_hand(x, w, labels, weights, *, transpose_w=False, reduction="mean", softcap=None, label_smoothing=0, z_loss=0):
    """Plain JAX in the same dtype, which sets the limit on errors."""
    # Left to choose, XLA rounds a product with one column in another way on a GPU.
    logits = jnp.matmul(x, w.T if transpose_w else w, preferred_element_type=FP32).astype(x.dtype)
    logits = jax.lax.optimization_barrier(logits).astype(FP32)
    logits = softcap * jnp.tanh(logits / softcap) if softcap else logits
    target = (1 - label_smoothing) * jax.nn.one_hot(labels, logits.shape[-1]) + label_smoothing / logits.shape[-1]
    losses = z_loss * jax.nn.logsumexp(logits, -1) ** 2 - (target * jax.nn.log_softmax(logits)).sum(-1)
    weights = weights * (labels >= 0)
    if reduction == "none":
        return losses * weights
    return (losses * weights).sum() / (weights.sum() if reduction == "mean" else 1)


def step(x, w, labels, weights, cotangent=1.0, *, function=linear_cross_entropy, **options):
    loss, pull = jax.vjp(lambda x, w, weights: function(x, w, labels, weights=weights, **options), x, w, weights)
    return loss, *pull(jnp.ones_like(loss) * cotangent)


def run(*arrays, **options):
    with jax.default_matmul_precision("highest"):
        return jax.jit(functools.partial(step, **options))(*arrays)


@pytest.mark.parametrize("name", CASES)
def test_loss_and_gradients(name):
    options = dict(CASES[name])
    config = options.pop("config", None)
    sizes = {key: options.pop(key) for key in ("tokens", "vocabulary", "dtype", "scale") if key in options}
    arrays = inputs(**sizes, transpose_w=options.get("transpose_w", False))
    arrays += (0.3 * arrays[3] if options.get("reduction") == "none" else 0.7,)
    exact, plain = oracle(*arrays, **options), run(*arrays, function=by_hand, **options)
    largest = np.abs(np.float64(arrays[0])).max() * 4
    for how in ({}, {"implementation": "xla"}, {"implementation": "triton", "config": config}):
        got = run(*arrays, **options, **how)
        for key, ours, theirs, true in zip(("loss", "x", "w", "weights"), got, plain, exact, strict=True):
            assert ours.dtype == theirs.dtype
            assert_accurate(f"{key}, {how}", ours, theirs, true, cancelled=largest if key in ("loss", "weights") else 0)
    alone = functools.partial(linear_cross_entropy, **options, implementation="triton", config=config)
    with jax.default_matmul_precision("highest"):
        assert_same(jax.jit(alone)(*arrays[:3], weights=arrays[3]), got[0])


@IMPLEMENTATIONS
def test_a_small_fp16_gradient_survives_until_the_loss_is_scaled(implementation):
    """Before the cotangent, nearly all of the logits' gradient is below fp16's least number."""
    x, w, labels, weights = inputs(dtype=FP16)
    arrays = x, w, labels, weights * 1e-7, 1e7
    got, exact = run(*arrays, reduction="sum", implementation=implementation), oracle(*arrays, reduction="sum")
    plain = run(x, w, labels, weights, function=by_hand, reduction="sum")
    for i in (1, 2):
        assert_accurate("xw"[i - 1], got[i], plain[i], exact[i])


@IMPLEMENTATIONS
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_left_out_tokens_may_hold_anything(implementation, reduction):
    x, w, labels, weights = inputs()
    spoiled_x, spoiled_weights = x.copy(), weights.copy()
    spoiled_x[labels < 0], spoiled_weights[labels < 0] = np.nan, np.inf
    function = jax.jit(functools.partial(step, reduction=reduction, implementation=implementation, **EVERY_OPTION))
    assert_same(function(spoiled_x, w, labels, spoiled_weights), function(x, w, labels, weights))
    for nothing in (function(spoiled_x, w, labels * 0 - 1, weights), function(x, w, labels, weights * 0)[:3]):
        assert not any(np.any(result) for result in nothing)


@IMPLEMENTATIONS
def test_a_label_past_the_vocabulary_gives_nan(implementation):
    x, w, _, weights = inputs(tokens=(4,), vocabulary=13)
    loss, dx, dw, _ = run(
        x, w, np.array([12, 13, 0, 2**31 - 1]), weights, reduction="none", implementation=implementation
    )
    np.testing.assert_array_equal(np.isnan(loss), [False, True, False, True])
    np.testing.assert_array_equal(np.isnan(dx).any(1), [False, True, False, True])
    assert np.isnan(dw).any()
    assert np.isnan(linear_cross_entropy(x, w, np.array([0, 1, 2, 2**32]), implementation=implementation))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("argument", [0, 1, 2])
def test_one_gradient_alone(argument, reduction):
    x, w, labels, weights = inputs(dtype=FP32)

    def loss(x, w, weights):
        return linear_cross_entropy(x, w, labels, weights=weights, reduction=reduction, implementation="triton").sum()

    with jax.default_matmul_precision("highest"):
        got = jax.jit(jax.grad(loss, argument))(x, w, weights)
    assert_same(got, oracle(x, w, labels, weights, 1.0, reduction=reduction)[1 + argument])


def test_weights_may_be_a_mask():
    x, w, labels, weights = inputs()
    masked = linear_cross_entropy(x, w, np.where(weights > 1, labels, -1))
    assert linear_cross_entropy(x, w, labels, weights=weights > 1) == masked


def test_temporaries_do_not_grow_with_the_logits():
    def temporaries(tokens):
        like = [jax.ShapeDtypeStruct(*x) for x in (((tokens, 8), FP32), ((8, 4096), FP32), ((tokens,), jnp.int32))]
        program = jax.jit(jax.value_and_grad(linear_cross_entropy, (0, 1))).lower(*like).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert max(temporaries(2**15), temporaries(2**17)) < 1.5 * temporaries(2**13)


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize(
    ("tokens", "vocabulary", "options"),
    [
        ("a", "b", {"config": chunks_of(4)}),
        (None, ("b", "a"), {"transpose_w": True, "reduction": "none"}),
        ("a", "a", {}),
        ("a", "b", {"implementation": "xla"}),
    ],
    ids=["both", "vocabulary", "one axis for both", "xla"],
)
def test_a_mesh_divides_tokens_and_vocabulary(kind, tokens, vocabulary, options):
    transposed, options = options.get("transpose_w", False), options | EVERY_OPTION
    arrays = inputs((4, 3), 44, FP32, transpose_w=transposed)
    specs = jax.P(tokens), jax.P(vocabulary) if transposed else jax.P(None, vocabulary), jax.P(tokens), jax.P(tokens)
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (kind, kind))), jax.default_matmul_precision("highest"):
        placed = jax.device_put(arrays, specs)
        program = jax.jit(functools.partial(step, **options)).lower(*placed).compile()
        assert_same(program(*placed), oracle(*arrays, 1.0, **options))
    if tokens != vocabulary or kind == AxisType.Explicit:
        assert not re.search(r"f32\[(16,44|44,16)\]", program.as_text().partition("\n")[2]), "w is gathered"


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"w": np.ones((5, 4), FP32)}, ValueError, r"w must have shape \[4, V\] .* got \(5, 4\)"),
        ({"w": np.ones((4, 5), BF16)}, TypeError, "w must have the dtype of x"),
        ({"labels": np.zeros(2)}, TypeError, "labels must be of integer type"),
        ({"labels": np.zeros(3, int)}, ValueError, r"labels must have shape \(2,\)"),
        ({"weights": np.ones(1)}, ValueError, "weights must have the shape of labels"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing must be from 0 to 1"),
        ({"z_loss": -1}, ValueError, "z_loss must be 0 or more"),
        ({"reduction": "max"}, ValueError, "reduction must be"),
        ({"config": chunks_of(0)}, ValueError, "chunk must be from 1"),
    ],
)
def test_bad_arguments(options, error, message):
    good = {"x": np.ones((2, 4), FP32), "w": np.ones((4, 5), FP32), "labels": np.zeros(2, int)}
    with pytest.raises(error, match=message):
        linear_cross_entropy(**good | options)
