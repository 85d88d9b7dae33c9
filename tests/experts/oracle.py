"""`ragged_dot`, `moe` and their gradients in float64 NumPy."""

import jax
import numpy as np
import pytest

from jaxattn import Quantized
from tests.gemm.oracle import ACTIVATIONS, numbers


def every_config(cases):
    """Parametrises a test by each case's name and its configs. Its `gpu_configs` run only on a GPU."""
    listed = [
        pytest.param(name, config, marks=[pytest.mark.gpu] * (config not in case.configs))
        for name, case in cases.items()
        for config in (*case.configs, *case.gpu_configs)
    ]
    return pytest.mark.parametrize(("name", "config"), listed, ids=str)


def step(op, given, cotangent, **options):
    """The result as `"out"`, and the gradient of each float argument that is not `Quantized`."""
    moving = {name: x for name, x in given.items() if not isinstance(x, Quantized) and x.dtype.kind not in "iu"}
    out, pull = jax.vjp(lambda some: op(**given | some, **options), moving)
    return {"out": out, **pull(cotangent.astype(out.dtype))[0]}


def through(activation, inner, cotangent):
    """The activation's value, and the gradient of its input. An output depends on one column of each half."""
    function = ACTIVATIONS[activation]
    halves = np.repeat(np.eye(inner.shape[1] // cotangent.shape[1]), cotangent.shape[1], 1)
    slopes = [(function(inner + 1e-7 * half) - function(inner - 1e-7 * half)) / 2e-7 for half in halves]
    return function(inner), np.concatenate([cotangent * slope for slope in slopes], -1)


def ragged_dot(given, cotangent, activation=None, transpose_b=False):
    exact, dy = {name: numbers(x) for name, x in given.items()}, numbers(cotangent)
    results = {"out": np.zeros_like(dy)} | {name: np.zeros_like(x) for name, x in exact.items()}
    b, db = (x["b"].mT if transpose_b else x["b"] for x in (exact, results))
    start = 0
    for group, size in enumerate(given["group_sizes"].tolist()):
        rows = slice(start, start := start + max(size, 0))
        bias = exact["bias"][group] if "bias" in exact else 0
        results["out"][rows], d_inner = through(activation, exact["a"][rows] @ b[group] + bias, dy[rows])
        results["a"][rows], db[group] = d_inner @ b[group].T, exact["a"][rows].T @ d_inner
        if "bias" in exact:
            results["bias"][group] = d_inner.sum(0)
    return results


def moe(given, cotangent, activation="swiglu", transpose_weights=False):
    exact = {name: numbers(x) for name, x in given.items()}
    results = {"out": np.zeros(cotangent.shape)} | {name: np.zeros(x.shape) for name, x in exact.items()}
    count, d = len(exact["down"]), exact["x"].shape[-1]

    def views(arrays):
        up = arrays["up"].reshape(count, -1, d).mT if transpose_weights else arrays["up"].reshape(count, d, -1)
        down = arrays["down"].mT if transpose_weights else arrays["down"]
        biases = [arrays.get(name, np.zeros(x[:, 0].shape)) for name, x in (("up_bias", up), ("down_bias", down))]
        return by_token(arrays["x"]), by_token(arrays["weights"]), up, down, *(x.reshape(count, -1) for x in biases)

    def by_token(x):
        return x.reshape(-1, x.shape[-1])

    (x, w, up, down, up_bias, down_bias), (dx, dw, d_up, d_down, d_up_bias, d_down_bias) = views(exact), views(results)
    for e in range(count):
        tokens, choices = np.nonzero(by_token(given["experts"]) == e)
        dy, share = by_token(numbers(cotangent))[tokens], w[tokens, choices, None]
        hidden, d_inner = through(activation, x[tokens] @ up[e] + up_bias[e], share * dy @ down[e].T)
        y = hidden @ down[e] + down_bias[e]
        np.add.at(by_token(results["out"]), tokens, share * y)
        np.add.at(dx, tokens, d_inner @ up[e].T)
        dw[tokens, choices], d_up[e], d_down[e] = (y * dy).sum(1), x[tokens].T @ d_inner, hidden.T @ (share * dy)
        d_up_bias[e], d_down_bias[e] = d_inner.sum(0), (share * dy).sum(0)
    return results
