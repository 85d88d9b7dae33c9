"""`gemm` in float64 NumPy, and operands to try it on."""

import math

import jax.numpy as jnp
import numpy as np

from jaxattn import Quantized


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x * _sigmoid(x),
    "swiglu": lambda x: (gate := np.split(x, 2, -1)[0]) * _sigmoid(gate) * np.split(x, 2, -1)[1],
}


def _block_numbers(shape, block):
    sizes = (1,) * (len(shape) - len(block)) + tuple(block)
    return [np.arange(n) // (size or n) for n, size in zip(shape, sizes, strict=True)]


def numbers(x):
    if not isinstance(x, Quantized):
        return np.asarray(x).astype(np.float64)
    return numbers(x.values) * numbers(x.scales)[np.ix_(*_block_numbers(x.shape, x.block))]


def gemm(a, b, *, transpose_b=False, bias=None, activation=None, out_dtype=None):
    product = numbers(a) @ (numbers(b).T if transpose_b else numbers(b))
    return ACTIVATIONS[activation](product if bias is None else product + numbers(bias))


def operand(seed, shape, dtype="bfloat16", block=None, size=1.0, scale_dtype="float32"):
    """With a `block`, `dtype` is FP8, and the scales differ enough for a wrong one to show."""
    random = np.random.default_rng(seed)
    values = random.normal(size=shape)
    if block is None:
        return jnp.asarray((values * size).astype(jnp.dtype(dtype)))
    scales = size * 2 ** random.uniform(-2, 1, [axis[-1] + 1 for axis in _block_numbers(shape, block)])
    return Quantized(values.astype(jnp.dtype(dtype)), scales.astype(jnp.dtype(scale_dtype)), block)
