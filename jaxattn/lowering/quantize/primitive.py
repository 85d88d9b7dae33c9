"""The `quantize` primitive. Its batch axes are those that come before the block's."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.quantize import MAX_BLOCK, QuantizeConfig, QuantizeProblem, rule
from jaxattn.configs.selection import Family, Registry
from jaxattn.lowering.primitive import Call, Op, Run
from jaxattn.lowering.quantize import plain
from jaxattn.lowering.quantize.operands import Quantized, QuantizeOperands, block_sizes, scales_shape
from jaxattn.lowering.sharding.division import Axes, Division


class Quantize(Op):
    """Its options are a `Scheme`."""

    name = "quantize"
    registry = Registry([Family(QuantizeConfig, rule, "jaxattn.lowering.quantize.launches")])

    def results(self, operands: QuantizeOperands, call: Call) -> Quantized:
        return call.options.abstract(_shape(operands, call))

    def problem(self, operands: QuantizeOperands, call: Call) -> QuantizeProblem:
        shape = _shape(operands, call)
        *outer, rows, columns = block_sizes((1, *shape), call.options.block)
        one_pass = QuantizeProblem(math.prod(shape), shape[-1], (rows, columns))
        fits = math.prod(outer) == 1 and one_pass.block_elements <= MAX_BLOCK
        if operands.scales is None and fits and not call.options.for_weights:
            return one_pass
        return QuantizeProblem(math.prod(shape), shape[-1], None)

    def axes(self, operands: QuantizeOperands, call: Call) -> tuple[Any, Any]:
        blocks, extents = _blocks(call), operands.x.shape[call.batch_rank :]
        # A shard holds whole blocks, unless one block spans the axis.
        grains = {name: size for (name, size), n in zip(blocks.items(), extents, strict=True) if size and size < n}
        axes = Axes(tuple(blocks), grains=grains)
        return axes, axes

    def on_shard(self, operands: QuantizeOperands, call: Call, division: Division, run: Run) -> Quantized:
        spanned = [name for name, size in _blocks(call).items() if not size or size >= division.signature.size(name)]
        if math.prod(map(division.parts, spanned)) > 1:
            mesh_axes = tuple(axis for name in spanned for axis in division.over(name))
            operands = plain.with_scales(operands, call.options, mesh_axes)
        return run(operands, call)

    def plain(self, operands: QuantizeOperands, call: Call) -> Quantized:
        x = jnp.broadcast_to(operands.x, _shape(operands, call))
        return plain.quantize(x, call.options, *_own_scales(operands, call))

    def kernels(self, operands: QuantizeOperands, call: Call, config: QuantizeConfig, arch: Architecture) -> Quantized:
        scheme, launches = call.options, self.launches(config)
        if block := self.problem(operands, call).block:
            return launches.one_pass(operands.x, block, scheme, config, arch)
        operands = plain.with_scales(operands, scheme)
        values = launches.scaled(operands, _shape(operands, call), scheme, config, arch)
        scales, zero_points = _own_scales(operands, call)
        return Quantized(values, scales, scheme.block, zero_points)


def _blocks(call: Call) -> dict[str, int | None]:
    """A name for each of the block's axes, with the block's size there."""
    return {f"axis{number}": size for number, size in enumerate(call.options.block)}


def _shape(operands: QuantizeOperands, call: Call) -> tuple[int, ...]:
    return (*call.batch(operands), *operands.x.shape[call.batch_rank :])


def _own_scales(operands: QuantizeOperands, call: Call) -> Any:
    """And zero points."""
    shape = scales_shape(_shape(operands, call), call.options.block)
    return jax.tree.map(lambda x: jnp.broadcast_to(x, shape), operands[1:])


quantize_op = Quantize()
