"""The `quantize` primitive. Its batch axes are those that come before the block's."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.quantize import MAX_BLOCK, QuantizeConfig, QuantizeProblem, rule
from jaxattn.configs.selection import Family, Registry
from jaxattn.configs.tiles import cdiv, power_of_two, snug
from jaxattn.lowering.primitive import Call, Op, Run
from jaxattn.lowering.quantize.operands import E4M3_FNUZ, Quantized, Scheme, block_sizes, scales_shape
from jaxattn.lowering.runtime.launch import launch
from jaxattn.lowering.sharding.division import Axes, Division


class Operands(NamedTuple):
    x: jax.Array
    scales: jax.Array | None


class Quantize(Op):
    """Its options are a `Scheme`."""

    name = "quantize"
    registry = Registry([Family(QuantizeConfig, rule, "jaxattn.lowering.quantize.launches")])

    def results(self, operands: Operands, call: Call) -> Quantized:
        return call.options.abstract(_shape(operands, call))

    def problem(self, operands: Operands, call: Call) -> QuantizeProblem:
        shape = _shape(operands, call)
        *outer, rows, columns = block_sizes((1, *shape), call.options.block)
        one_pass = QuantizeProblem(math.prod(shape), shape[-1], (rows, columns))
        if operands.scales is None and math.prod(outer) == 1 and one_pass.block_elements <= MAX_BLOCK:
            return one_pass
        return QuantizeProblem(math.prod(shape), shape[-1], None)

    def axes(self, operands: Operands, call: Call) -> tuple[Any, Any]:
        blocks, extents = _blocks(call), operands.x.shape[call.batch_rank :]
        # A shard holds whole blocks, unless one block spans the axis.
        grains = {name: size for (name, size), n in zip(blocks.items(), extents, strict=True) if size and size < n}
        axes = Axes(tuple(blocks), grains=grains)
        return axes, axes

    def on_shard(self, operands: Operands, call: Call, division: Division, run: Run) -> Quantized:
        spanned = [name for name, size in _blocks(call).items() if not size or size >= division.signature.size(name)]
        if operands.scales is None and math.prod(map(division.parts, spanned)) > 1:
            mesh_axes = tuple(axis for name in spanned for axis in division.over(name))
            operands = operands._replace(scales=call.options.find_scales(operands.x, mesh_axes))
        return run(operands, call)

    def plain(self, operands: Operands, call: Call) -> Quantized:
        x = jnp.broadcast_to(operands.x, _shape(operands, call))
        return call.options.apply(x, None if operands.scales is None else _own_scales(operands, call))

    def kernels(self, operands: Operands, call: Call, config: QuantizeConfig, arch: Architecture) -> Quantized:
        scheme, shape = call.options, _shape(operands, call)
        if block := self.problem(operands, call).block:
            return scheme.wrap(*_one_pass(operands.x, block, scheme, config, arch))
        if operands.scales is None:
            operands = operands._replace(scales=scheme.find_scales(operands.x))
        return scheme.wrap(_scaled(operands, shape, scheme, config, arch), _own_scales(operands, call))


def _blocks(call: Call) -> dict[str, int | None]:
    """A name for each of the block's axes, with the block's size there."""
    return {f"axis{number}": size for number, size in enumerate(call.options.block)}


def _shape(operands: Operands, call: Call) -> tuple[int, ...]:
    return (*call.batch(operands), *operands.x.shape[call.batch_rank :])


def _own_scales(operands: Any, call: Call) -> jax.Array:
    return jnp.broadcast_to(operands.scales, scales_shape(_shape(operands, call), call.options.block))


def _one_pass(
    x: jax.Array, block: tuple[int, int], scheme: Scheme, config: QuantizeConfig, arch: Architecture
) -> list[jax.Array]:
    from jaxattn.kernels.quantize import Tile, quantize_blocks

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
    values, scales = scheme.outputs(x.shape, arch)
    return launch(
        *(quantize_blocks, bands * cdiv(blocks, tile.blocks), arch, {"num_warps": config.warps}),
        x=x,
        height=height,
        values=values,
        scales=scales,
        WIDTH=width,
        BLOCK_ROWS=block_rows,
        TILE=tile,
        FNUZ=scheme.dtype == E4M3_FNUZ,
    )


def _scaled(
    operands: Any, shape: tuple[int, ...], scheme: Scheme, config: QuantizeConfig, arch: Architecture
) -> jax.Array:
    from jaxattn.kernels.quantize import Axis, quantize_scaled

    def step(x: jax.Array, axis: int) -> int:
        return 0 if x.shape[axis] == 1 else math.prod(x.shape[axis + 1 : -1])

    sizes, height, width = block_sizes(shape, scheme.block), math.prod(shape[:-1]), shape[-1]
    axes = [Axis(shape[i], sizes[i], step(operands.x, i), step(operands.scales, i)) for i in range(len(shape) - 1)]
    columns = snug(width, config.elements)
    rows = config.elements // columns
    [values] = launch(
        *(quantize_scaled, cdiv(height, rows) * cdiv(width, columns), arch, {"num_warps": config.warps}),
        x=operands.x,
        scales=operands.scales.astype(jnp.float32),
        axes=tuple(reversed(axes)),
        height=height,
        values=scheme.outputs(shape, arch)[0],
        WIDTH=width,
        BLOCK=sizes[-1],
        ROWS=rows,
        COLUMNS=columns,
        FNUZ=scheme.dtype == E4M3_FNUZ,
    )
    return values


quantize_op = Quantize()
