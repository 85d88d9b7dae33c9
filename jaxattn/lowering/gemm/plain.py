"""GEMM's operands, and its meaning in plain JAX."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.lowering.quantize.operands import Quantized


class Operands(NamedTuple):
    """`a` and `b` are matrices after the batch axes, plain or `Quantized` with a block of two sizes."""

    a: Any
    b: Any
    bias: Any = None


@dataclass(frozen=True)
class Options:
    out_dtype: np.dtype
    transpose_a: bool = False
    transpose_b: bool = False
    activation: str | None = None
    exact: bool = False
    """Whether fp32 products must be true fp32."""
    summed: tuple[int, ...] = ()
    """For the gradient of a shared operand: batch axes, counted from the end, over which the product sums too."""


def _swiglu(x: jax.Array) -> jax.Array:
    gate, up = jnp.split(x, 2, axis=-1)
    return jax.nn.silu(gate) * up


ACTIVATIONS: dict[str | None, Callable[[jax.Array], jax.Array]] = {
    None: lambda x: x,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
    "swiglu": _swiglu,
}


def sizes(operands: Operands, options: Options) -> tuple[int, int, int]:
    """M, N and K."""
    m, k = operands.a.shape[-2:][:: -1 if options.transpose_a else 1]
    return m, operands.b.shape[-2 if options.transpose_b else -1], k


def plain_dtype(a: Any, b: Any) -> np.dtype:
    """That of whichever is not `Quantized`, or bfloat16."""
    return next((x.dtype for x in (a, b) if not isinstance(x, Quantized)), np.dtype(jnp.bfloat16))


def dense(x: Any, dtype: Any) -> jax.Array:
    if not isinstance(x, Quantized):
        return x.astype(dtype)
    # Examples may share their values and not their scales, or the other way round.
    batch = np.broadcast_shapes(x.shape[:-2], x.scales.shape[:-2])
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (*batch, *leaf.shape[-2:])), x).dequantize(dtype)


def gemm(operands: Operands, options: Options) -> jax.Array:
    a, b, bias = operands
    if isinstance(a, Quantized) or isinstance(b, Quantized):
        # fp16 lacks the range of the scales.
        dtype = jnp.bfloat16 if plain_dtype(a, b) == options.out_dtype == jnp.bfloat16 else jnp.float32
        a, b = dense(a, dtype), dense(b, dtype)
    # XLA's dot adds in fp32 either way. Asked for the operands' dtype, it also rounds in the same kernel.
    rounded = bias is None and options.activation is None and options.out_dtype == a.dtype
    product = jnp.einsum(
        f"...{'km' if options.transpose_a else 'mk'},...{'nk' if options.transpose_b else 'kn'}->...mn",
        *(a, b),
        precision="highest" if options.exact else None,
        preferred_element_type=a.dtype if rounded else jnp.float32,
    )
    return epilogue(product, bias, options)


def epilogue(product: jax.Array, bias: jax.Array | None, options: Options) -> jax.Array:
    if bias is not None:
        product += bias[..., None, :].astype(jnp.float32)
    return ACTIVATIONS[options.activation](product).astype(options.out_dtype)
