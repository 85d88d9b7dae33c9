"""`quantize`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.configs.quantize import QuantizeConfig
from jaxattn.formats import E8M0
from jaxattn.lowering.primitive import vary_together
from jaxattn.lowering.quantize import plain
from jaxattn.lowering.quantize.operands import (
    UNSIGNED_DTYPES,
    WEIGHT_DTYPES,
    WEIGHT_SCALE_DTYPES,
    Quantized,
    QuantizeOperands,
    Scheme,
    check_scales_shape,
    checked_block,
    fp8_dtype,
    scales_shape,
)
from jaxattn.lowering.quantize.primitive import quantize_op
from jaxattn.ops import arguments
from jaxattn.ops.derivatives import not_differentiable


def quantize(
    x: jax.typing.ArrayLike,
    block: Sequence[int | None],
    *,
    dtype: jax.typing.DTypeLike | None = None,
    scale_dtype: jax.typing.DTypeLike = jnp.float32,
    scales: jax.typing.ArrayLike | None = None,
    implementation: arguments.Implementation = None,
    config: QuantizeConfig | None = None,
) -> Quantized:
    """Quantises `x`, with one scale for each block. It has no derivative.

    Args:
        x: float16, bfloat16 or float32.
        block: A block's size on the trailing axes, `None` for a whole axis: `(None,)` is a row, `(128,)` a group and
            `(128, 128)` a weight block. The last block of an axis may be short.
        dtype: `float8_e4m3fn` or `float8_e4m3fnuz`; the default is `fp8_dtype()`. For weights also `int8`, `int4`,
            `float4_e2m1fn`, and `uint8` or `uint4`, whose zero points fit each block's range.
        scale_dtype: With float32 a scale is `max(amax, 1e-12)` over the largest value of `dtype`. With
            `float8_e8m0fnu` that is rounded up to a power of two. Weights may have `bfloat16` or `float16` scales.
        scales: Scales to use instead, in the shape of the result's. Finite values that they leave out of range
            saturate, and an infinity becomes NaN.
        implementation: `None`, `"triton"` for a kernel, or `"xla"` for plain JAX.
        config: Forces a tiling.
    """
    arguments.check_implementation(implementation, config)
    arguments.check_config(config, QuantizeConfig)
    [x] = arguments.float_operands(x=x)
    block = checked_block(block)
    scales_shape(x.shape, block)  # Checks the block's rank.
    dtype = fp8_dtype() if dtype is None else arguments.one_of("dtype", dtype, WEIGHT_DTYPES)
    scale_dtype = arguments.one_of("scale_dtype", scale_dtype, WEIGHT_SCALE_DTYPES)
    if scales is not None:
        if dtype in UNSIGNED_DTYPES:
            raise ValueError(f"scales cannot be given for {dtype}, whose zero points are found with them")
        scales = _given_scales(scales, scale_dtype)
        check_scales_shape(scales.shape, x.shape, block)
        scale_dtype = scales.dtype

    scheme, sources = Scheme(block, dtype, scale_dtype), vary_together(QuantizeOperands(x, scales))
    operands = jax.lax.stop_gradient(sources)
    batch_rank = x.ndim - len(block)
    if implementation == "xla":
        result = quantize_op.unbound(
            lambda given: plain.quantize(given.x, scheme, given.scales), operands, scheme, batch_rank=batch_rank
        )
    else:
        result = quantize_op(operands, scheme, batch_rank=batch_rank, implementation=implementation, config=config)
    return not_differentiable(result, sources)


def _given_scales(value: Any, scale_dtype: np.dtype) -> jax.Array:
    scales = arguments.array("scales", value, "floating")
    if scales.dtype == E8M0.dtype:
        return scales
    if scale_dtype == E8M0.dtype:
        raise TypeError(f"scales are used as given, so they must be of scale_dtype, {E8M0.name}, got {scales.dtype}")
    return scales.astype(scale_dtype)
