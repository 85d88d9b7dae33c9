"""The launch of two-way quantisation."""

import math
from typing import Any

import jax

from jaxattn import formats
from jaxattn.configs.architectures import Architecture
from jaxattn.configs.tiles import cdiv
from jaxattn.configs.two_way import TwoWayConfig
from jaxattn.kernels.two_way import Copy, quantize_two_way
from jaxattn.lowering.quantize.operands import Quantized
from jaxattn.lowering.runtime.launch import launch
from jaxattn.lowering.runtime.records import Output, Stride
from jaxattn.lowering.two_way.operands import TwoWayOptions


def copies(x: Any, likes: Any, options: TwoWayOptions, config: TwoWayConfig, arch: Architecture) -> Any:
    """`likes` has the shapes of the two copies."""
    *batch, height, width = x.shape
    straight, transposed = (like and Copy(*(Output(y.shape, y.dtype) for y in jax.tree.leaves(like))) for like in likes)
    results = launch(
        quantize_two_way,
        math.prod(batch) * cdiv(height, formats.SCALE_BLOCK) * cdiv(width, formats.SCALE_BLOCK),
        arch,
        {"num_warps": config.warps},
        x=Copy(x.values, x.scales) if isinstance(x, Quantized) else Copy(x, None),
        height=Stride(height),
        width=Stride(width),
        straight=straight,
        transposed=transposed,
        STRAIGHT=options.straight,
        TRANSPOSED=options.transposed,
        FORMAT=formats.of(options.dtype),
    )
    return jax.tree.unflatten(jax.tree.structure(likes), results)
