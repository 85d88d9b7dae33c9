"""The launches of `quantize`."""

import math

import jax
import jax.numpy as jnp

from jaxattn import formats
from jaxattn.configs.architectures import Architecture
from jaxattn.configs.quantize import QuantizeConfig
from jaxattn.configs.tiles import cdiv, power_of_two, snug
from jaxattn.kernels.quantize import Axis, Tile, quantize_blocks, quantize_scaled
from jaxattn.lowering.quantize.operands import Quantized, QuantizeOperands, Scheme, block_sizes, scales_shape
from jaxattn.lowering.runtime.launch import launch
from jaxattn.lowering.runtime.records import Output


def one_pass(
    x: jax.Array, block: tuple[int, int], scheme: Scheme, config: QuantizeConfig, arch: Architecture
) -> Quantized:
    """Finds the scales of blocks of `block` rows and columns, and writes them with the values."""
    (block_rows, columns), width = block, x.shape[-1]
    pitch, blocks = power_of_two(columns), cdiv(width, columns)
    room = config.elements // (power_of_two(block_rows) * pitch)
    if block_rows > 1:
        tile = Tile(power_of_two(block_rows), min(room, power_of_two(blocks)), columns, pitch)
        height = x.shape[-2]
        bands = x.size // (height * width) * cdiv(height, block_rows)
    else:
        across = snug(blocks, room)
        tile = Tile(room // across, across, columns, pitch)
        height = x.size // width
        bands = cdiv(height, tile.rows)
    values, scales = launch(
        quantize_blocks,
        bands * cdiv(blocks, tile.blocks),
        arch,
        {"num_warps": config.warps},
        x=x,
        height=height,
        values=Output(x.shape, scheme.dtype),
        scales=Output(scales_shape(x.shape, scheme.block), scheme.scale_dtype),
        WIDTH=width,
        BLOCK_ROWS=block_rows,
        TILE=tile,
        FORMAT=formats.of(scheme.dtype),
    )
    return Quantized(values, scales, scheme.block)


def scaled(
    operands: QuantizeOperands, shape: tuple[int, ...], scheme: Scheme, config: QuantizeConfig, arch: Architecture
) -> jax.Array:
    """The values, in `shape`, under known scales. On a batch axis `x` or `scales` may have size 1."""
    x, scales, record = operands.x, operands.scales, formats.of(scheme.dtype)
    assert scales is not None

    def step(array: jax.Array, axis: int) -> int:
        return 0 if array.shape[axis] == 1 else math.prod(array.shape[axis + 1 : -1])

    sizes, height, width = block_sizes(shape, scheme.block), math.prod(shape[:-1]), shape[-1]
    axes = [Axis(shape[i], sizes[i], step(x, i), step(scales, i)) for i in range(len(shape) - 1)]
    columns = snug(width, config.elements)
    rows = config.elements // columns
    [values] = launch(
        quantize_scaled,
        cdiv(height, rows) * cdiv(width, columns),
        arch,
        {"num_warps": config.warps},
        x=x,
        scales=scales.astype(jnp.float32),
        zero_points=operands.zero_points,
        axes=tuple(reversed(axes)),
        height=height,
        values=Output(shape, scheme.dtype if record.bits == 8 else jnp.uint8),
        WIDTH=width,
        BLOCK=sizes[-1],
        ROWS=rows,
        COLUMNS=columns,
        FORMAT=record,
    )
    return values if record.bits == 8 else jax.lax.bitcast_convert_type((values & 0xF).astype(jnp.uint4), scheme.dtype)
