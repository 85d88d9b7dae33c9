"""The formats in which the examples can hold a model's weights."""

from enum import StrEnum
from typing import Any

import jax.numpy as jnp
from flax import nnx

import jaxattn
from jaxattn.flax import quantize_weights
from llama import Llama


class Weights(StrEnum):
    bf16 = "bf16"
    fp8 = "fp8"
    int8 = "int8"
    int4 = "int4"
    uint4 = "uint4"
    mxfp4 = "mxfp4"


def convert(model: Llama, weights: Weights) -> None:
    """Quantises the blocks' matrices in place. The embeddings, which also make the logits, stay as they are."""
    # The values' type, the input features that share a scale, and the scales' type.
    formats: dict[Weights, tuple[Any, int | None, Any]] = {
        Weights.fp8: (jaxattn.fp8_dtype(), None, jnp.float32),
        Weights.int8: (jnp.int8, None, jnp.float32),
        Weights.int4: (jnp.int4, 128, jnp.bfloat16),
        Weights.uint4: (jnp.uint4, 128, jnp.bfloat16),
        Weights.mxfp4: (jnp.float4_e2m1fn, 32, jnp.float8_e8m0fnu),
    }
    if weights in formats:
        dtype, block, scale_dtype = formats[weights]
        quantize_weights(model, dtype, block, scale_dtype=scale_dtype)


def copy_dequantised(source: Llama, target: Llama) -> None:
    """Gives `target` the numbers that the parameters of `source` stand for. Neither may have merged projections."""
    ours, theirs = (dict(nnx.to_flat_state(nnx.state(model, nnx.Param))) for model in (source, target))
    for path, parameter in theirs.items():
        value = ours[path].get_value()
        value = value.dequantize(parameter.dtype) if isinstance(value, jaxattn.Quantized) else value
        parameter.set_value(value.astype(parameter.dtype).reshape(parameter.shape))
