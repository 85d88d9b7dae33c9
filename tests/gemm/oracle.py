"""`gemm` in float64 NumPy, and operands to try it on."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn import Quantized, gated


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _gelu_tanh(x):
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def _gated(function):
    return lambda x: function(*np.split(x, 2, -1))


def quick_gelu(x):
    return x * jax.nn.sigmoid(1.702 * x)


STEPS = np.float32([0.5, -2, 3, 1.25])
CLAMPED = gated(lambda gate, up: jax.nn.silu(jnp.minimum(gate, 0.5)) * (jnp.clip(up, -1, 1) + 1))
STEPPED = gated(lambda gate, up: jnp.asarray(STEPS)[(gate > 0) + 2 * (up > 0)] * gate * up)

ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf, [float])(x / math.sqrt(2))) / 2,
    "gelu_tanh": _gelu_tanh,
    "silu": lambda x: x * _sigmoid(x),
    "swiglu": _gated(lambda gate, up: gate * _sigmoid(gate) * up),
    "geglu": _gated(lambda gate, up: _gelu_tanh(gate) * up),
    quick_gelu: lambda x: x * _sigmoid(1.702 * x),
    CLAMPED: _gated(lambda gate, up: (low := np.minimum(gate, 0.5)) * _sigmoid(low) * (np.clip(up, -1, 1) + 1)),
    STEPPED: _gated(lambda gate, up: STEPS[(gate > 0) + 2 * (up > 0)] * gate * up),
}


def _block_numbers(shape, block):
    sizes = (1,) * (len(shape) - len(block)) + tuple(block)
    return [np.arange(n) // (size or n) for n, size in zip(shape, sizes, strict=True)]


def numbers(x):
    if not isinstance(x, Quantized):
        return np.asarray(x).astype(np.float64)
    blocks = np.ix_(*_block_numbers(x.shape, x.block))
    return (numbers(x.values) - (0 if x.zero_points is None else numbers(x.zero_points)[blocks])) * numbers(x.scales)[
        blocks
    ]


def gemm(
    a, b, *, transpose_b=False, bias=None, activation=None, out_dtype=None, residual=None, norm_weight=None, eps=0
):
    a = numbers(a)
    if norm_weight is not None:
        a = a / np.sqrt((a * a).mean(-1, keepdims=True) + eps) * numbers(norm_weight)
    product = a @ (numbers(b).T if transpose_b else numbers(b))
    result = ACTIVATIONS[activation](product if bias is None else product + numbers(bias))
    return result if residual is None else result + numbers(residual)


def operand(seed, shape, dtype="bfloat16", block=None, size=1.0, scale_dtype="float32"):
    """With a `block`, it is `Quantized`, and the scales differ enough for a wrong one to show."""
    random = np.random.default_rng(seed)
    values = random.normal(size=shape)
    if block is None:
        return jnp.asarray((values * size).astype(jnp.dtype(dtype)))
    scales = size * 2 ** random.uniform(-2, 1, [axis[-1] + 1 for axis in _block_numbers(shape, block)])
    zero_points = None
    if "int" in dtype:
        limits = jnp.iinfo(dtype)
        values, scales = random.integers(limits.min, limits.max + 1, shape), 3 * scales / limits.max
        if limits.min == 0:
            zero_points = random.integers(0, limits.max + 1, scales.shape, np.uint8)
    return Quantized(values.astype(jnp.dtype(dtype)), scales.astype(jnp.dtype(scale_dtype)), block, zero_points)
