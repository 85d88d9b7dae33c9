"""`mlp` and its gradients in float64 NumPy, and operands to try it on."""

import jax
import numpy as np

from jaxattn import Quantized, mlp
from tests.gemm.oracle import ACTIVATIONS, numbers, operand


def arrays(tokens, d, f, *, halves=2, pair=False, dtype="bfloat16", extras=()):
    """`extras` names the optional arguments."""

    def up(seed, shape, *kind, **options):
        if pair:
            return tuple(operand(seed + 10 * i, (*shape, f), *kind, **options) for i in range(2))
        return operand(seed, (*shape, halves * f), *kind, **options)

    every = {
        "x": operand(0, (*tokens, d), dtype),
        "up": up(1, (d,), dtype, size=d**-0.5),
        "down": operand(2, (f, d), dtype, size=f**-0.5),
        "up_bias": up(3, (), "float32"),
        "down_bias": operand(4, (d,), dtype),
        "norm_weight": operand(5, (d,), "float32"),
        "residual": operand(6, (*tokens, d), dtype),
    }
    return {name: every[name] for name in ("x", "up", "down", *extras)}


def step(given, cotangent, **options):
    """The result as `"out"`, and the gradient of each argument that is not `Quantized`."""
    moving = {name: x for name, x in given.items() if not isinstance(x, Quantized)}
    out, pull = jax.vjp(lambda some: mlp(**given | some, **options), moving)
    return {"out": out, **pull(cotangent.astype(out.dtype))[0]}


def exact_step(given, cotangent, activation="swiglu", eps=1e-6):
    def whole(x):
        return np.concatenate([numbers(part) for part in x], -1) if isinstance(x, tuple) else numbers(x)

    exact = {name: whole(x) for name, x in given.items()}
    shape, up, down, function = exact["x"].shape, exact["up"], exact["down"], ACTIVATIONS[activation]
    x = rows = exact["x"].reshape(-1, shape[-1])
    dy = numbers(cotangent).reshape(len(x), -1)
    if "norm_weight" in exact:
        inverse = (np.mean(x**2, -1, keepdims=True) + eps) ** -0.5
        rows = x * inverse * exact["norm_weight"]
    inner = rows @ up + exact.get("up_bias", 0)
    hidden = function(inner)
    # An output depends on one column of each half, so a whole half can be nudged at once.
    halves = np.repeat(np.eye(up.shape[1] // len(down)), len(down), 1)
    slopes = [(function(inner + 1e-7 * half) - function(inner - 1e-7 * half)) / 2e-7 for half in halves]
    d_inner = np.concatenate([dy @ down.T * slope for slope in slopes], -1)
    results = {
        "out": (hidden @ down + exact.get("down_bias", 0)).reshape(cotangent.shape) + exact.get("residual", 0),
        "x": d_inner @ up.T,
        "up": rows.T @ d_inner,
        "down": hidden.T @ dy,
        "up_bias": d_inner.sum(0),
        "down_bias": dy.sum(0),
        "residual": numbers(cotangent),
    }
    if "norm_weight" in exact:
        unit, d_unit = x * inverse, results["x"] * exact["norm_weight"]
        results["norm_weight"] = (results["x"] * unit).sum(0)
        results["x"] = (d_unit - unit * np.mean(d_unit * unit, -1, keepdims=True)) * inverse
    return results | {"x": results["x"].reshape(shape)}


def joined(x):
    return np.concatenate(x, -1) if isinstance(x, tuple) else x
