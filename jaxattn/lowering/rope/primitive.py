"""The primitives of `rope`, of `qk_norm_rope_quant` and of its gradient."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.rope import RopeConfig, RopeProblem, head_layout, rule
from jaxattn.configs.selection import Family, Registry
from jaxattn.lowering.primitive import Call, Op, Run, sum_to
from jaxattn.lowering.rope import plain
from jaxattn.lowering.rope.operands import Angles, RopeOperands, RopeOptions, Stream
from jaxattn.lowering.sharding.division import Axes, Division


class _RopeOp(Op):
    """Takes `RopeOperands` and `RopeOptions`, and gives one result for each stream."""

    registry = Registry([Family(RopeConfig, rule, "jaxattn.lowering.rope.launches")])

    def problem(self, operands: RopeOperands, call: Call) -> RopeProblem:
        options: RopeOptions = call.options
        arrays = _arrays(operands, call)
        length, _, dim = arrays[0].shape[-3:]
        rotary = 2 * operands.angles.cos.shape[-1]
        groups = [scheme.block[0] or dim for scheme in options.schemes if scheme]
        return RopeProblem(
            examples=math.prod(call.batch(operands)),
            length=length,
            heads=tuple(x.shape[-2] for x in arrays),
            layout=head_layout(
                dim, dim - rotary if options.last else 0, rotary, options.interleaved, min([dim, *groups])
            ),
            itemsize=arrays[0].dtype.itemsize,
            quantised=options.schemes[0] is not None,
        )

    def axes(self, operands: RopeOperands, call: Call) -> tuple[Any, Any]:
        each = [Axes(("tokens", f"heads{number}")) for number in range(len(operands.streams))]
        streams = tuple(Stream._make([axes, Axes(), axes]) for axes in each)
        return RopeOperands(streams, Angles._make([Axes(), Axes(), Axes(("tokens",))])), each

    def on_shard(self, operands: RopeOperands, call: Call, division: Division, run: Run) -> Any:
        if operands.angles.positions is None and division.parts("tokens") > 1:
            length = _arrays(operands, call)[0].shape[-3]
            positions = jax.lax.axis_index(division.over("tokens")) * length + jnp.arange(length, dtype=jnp.int32)
            positions = jnp.expand_dims(positions, range(call.batch_rank))
            operands = operands._replace(angles=operands.angles._replace(positions=positions))
        return run(operands, call)

    def _launcher(self, operands: RopeOperands, call: Call, config: RopeConfig, arch: Architecture) -> Any:
        problem = self.problem(operands, call)
        return self.launches(config).RopeLauncher(operands, call.options, call.batch(operands), problem, config, arch)


def _arrays(operands: RopeOperands, call: Call) -> list[jax.ShapeDtypeStruct]:
    """The shape and dtype of each stream, with the whole batch."""
    batch = call.batch(operands)
    arrays: list[Any] = [stream.cotangent if stream.x is None else stream.x for stream in operands.streams]
    return [jax.ShapeDtypeStruct((*batch, *x.shape[-3:]), x.dtype) for x in arrays]


class RopeForward(_RopeOp):
    name = "qk_norm_rope_quant"

    def results(self, operands: RopeOperands, call: Call) -> list[Any]:
        pairs = zip(_arrays(operands, call), call.options.schemes, strict=True)
        return [scheme.abstract(x.shape) if scheme else x for x, scheme in pairs]

    def plain(self, operands: RopeOperands, call: Call) -> list[Any]:
        results = plain.forward(operands, call.options)
        return jax.tree.map(lambda y, full: jnp.broadcast_to(y, full.shape), results, self.results(operands, call))

    def kernels(self, operands: RopeOperands, call: Call, config: RopeConfig, arch: Architecture) -> list[Any]:
        return self._launcher(operands, call, config, arch).forward(self.results(operands, call))


class Rotation(RopeForward):
    """One stream that is only turned. That is linear, and its transpose turns back, so it has every derivative."""

    name = "rope"

    def __init__(self) -> None:
        super().__init__()
        ad.primitive_jvps[self.primitive] = self._jvp
        ad.primitive_transposes[self.primitive] = self._transpose

    def _jvp(self, primals: Any, tangents: Any, *, call: Call) -> Any:
        refuse_table_derivatives(not isinstance(tangent, ad.Zero) for tangent in tangents[1:3])
        return self.primitive.bind(*primals, call=call), self.primitive.bind(tangents[0], *primals[1:], call=call)

    def _transpose(self, cotangents: Any, x: Any, *angles: jax.Array, call: Call) -> list[Any]:
        grad = None
        if not isinstance(cotangents[0], ad.Zero):
            back = replace(call, options=replace(call.options, inverse=not call.options.inverse))
            grad = sum_to(self.primitive.bind(cotangents[0], *angles, call=back)[0], x.aval)
        return [grad, *[None] * len(angles)]


class RopeBackward(_RopeOp):
    """A result is the gradient of x, and that of the weight if wanted: in fp32, with one row for each example."""

    name = "qk_norm_rope_backward"

    def results(self, operands: RopeOperands, call: Call) -> list[Any]:
        return [
            (x, jax.ShapeDtypeStruct((*x.shape[:-3], x.shape[-1]), jnp.float32) if wanted else None)
            for x, wanted in zip(_arrays(operands, call), call.options.weight_gradients, strict=True)
        ]

    def axes(self, operands: RopeOperands, call: Call) -> tuple[Any, Any]:
        given, each = super().axes(operands, call)
        return given, [(axes, Axes(summed=axes.names)) for axes in each]

    def plain(self, operands: RopeOperands, call: Call) -> list[Any]:
        def gradients(stream: Any, full: jax.ShapeDtypeStruct, wanted: bool) -> Any:
            x = jnp.broadcast_to(stream.cotangent if stream.x is None else stream.x, full.shape)
            weight = stream.weight
            if weight is not None:
                weight = jnp.broadcast_to(weight.astype(jnp.float32), (*full.shape[:-3], full.shape[-1]))
            _, pull = jax.vjp(lambda x, w: plain.transform(x, w, operands.angles, call.options), x, weight)
            dx, dweight = pull(jnp.broadcast_to(stream.cotangent.astype(jnp.float32), full.shape))
            return dx, dweight if wanted else None

        return list(map(gradients, operands.streams, _arrays(operands, call), call.options.weight_gradients))

    def kernels(self, operands: RopeOperands, call: Call, config: RopeConfig, arch: Architecture) -> list[Any]:
        return self._launcher(operands, call, config, arch).backward(self.results(operands, call))


def refuse_table_derivatives(perturbed: Any) -> None:
    for name, is_perturbed in zip(("cos", "sin"), perturbed, strict=True):
        if is_perturbed:
            raise TypeError(
                f'the kernels have no derivative in {name}; use jax.lax.stop_gradient on it, or implementation="xla"'
            )


forward_op, rotation_op, backward_op = RopeForward(), Rotation(), RopeBackward()
