"""`Attention` with random parameters, and what it should compute, in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxattn.flax import Attention
from tests.accuracy import assert_accurate
from tests.attention import oracle
from tests.rope import oracle as rope_oracle

X = np.random.default_rng(0).normal(size=(2, 12, 24)).astype(np.float32)
SEGMENTS = np.array([[0] * 5 + [1] * 7, [2] * 9 + [1] * 3])
POSITIONS = np.random.default_rng(0).integers(0, 100, (2, 12))
EVERYTHING = {"qk_norm": True, "norm_eps": 0.5, "use_sinks": True, "softcap": 3.0, "window": (6, 0), "scale": 0.6}


def make(**options):
    """Four query heads and two KV heads of 16 channels. Parameters depend only on their shapes and order."""
    layer = nnx.eval_shape(lambda: Attention(4, 24, 64, 20, 2, rngs=nnx.Rngs(0), **options))
    random = np.random.default_rng(1)
    for path, parameter in nnx.to_flat_state(nnx.state(layer, nnx.Param)):
        value = random.normal(0, 0.2 if path[-1] == "kernel" else 1, parameter.shape).astype(np.float32)
        nnx.update(layer, nnx.from_flat_state([(path, jnp.asarray(value))]))
    return layer


def parameters(layer):
    return jax.tree.map(np.float64, nnx.to_pure_dict(nnx.state(layer, nnx.Param)))


def expected(p, x, options, dtype=np.float64, stored=lambda x: x, positions=None, **visibility):
    """Exact in float64. In another dtype every step is rounded to it. `stored` is what the cache does to k and v."""

    def rounded(value):
        return np.asarray(value).astype(dtype).astype(np.float64)

    def project(name, spec, value):
        return rounded(rounded(np.einsum(spec, rounded(value), rounded(p[name]["kernel"]))) + rounded(p[name]["bias"]))

    q, k, v = (project(name, "bsi,ihd->bshd", x) for name in ("query", "key", "value"))
    rope, turned = options.get("rope", 10_000), options.get("rope_dim", 16)
    frequencies = [0] if rope is None else rope if np.ndim(rope) else rope ** (-np.arange(turned // 2) * 2 / turned)
    angles = np.outer(np.arange(100), frequencies)
    turning = {"positions": positions, "interleaved": options.get("rope_interleaved", False)}
    norm = {"norm": options.get("qk_norm", False), "eps": options.get("norm_eps", 1e-6)}
    q, k = (
        rounded(rope_oracle.fused(y, p.get(name), np.cos(angles), np.sin(angles), **norm, **turning))
        for y, name in ((q, "query_scale"), (k, "key_scale"))
    )
    inputs = {"q": q, "k": stored(k), "v": stored(v)}
    how = {name: options[name] for name in ("softcap", "window", "scale") if name in options} | visibility
    how |= {"causal": options.get("causal", True)} | ({"sinks": p["sinks"]} if "sinks" in p else {})
    if dtype == np.float64:
        out = oracle.exact(inputs, how, q, q[..., 0])[0]["out"]
    else:
        out = jax.jit(lambda x: oracle.plain(x, how)[0])({name: y.astype(dtype) for name, y in inputs.items()})
    return project("out", "bshd,hdo->bso", out)


def assert_as_expected(got, layer, options, stored=lambda x: x, **call):
    p = parameters(layer)
    plain = expected(p, X, options, got.dtype, stored, **call)
    assert_accurate("out", got, plain, expected(p, X, options, **call))
