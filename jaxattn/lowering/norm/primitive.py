"""The primitives of `rms_norm` and of its gradient. Their only batch axes are those of `vmap`."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.norm import NormConfig, NormProblem, rule
from jaxattn.configs.selection import Family, Registry
from jaxattn.lowering.norm import plain
from jaxattn.lowering.norm.operands import NormGradOperands, NormOperands
from jaxattn.lowering.primitive import Call, Op
from jaxattn.lowering.quantize.operands import Scheme, block_sizes
from jaxattn.lowering.sharding.division import Axes


class _NormOp(Op):
    registry = Registry([Family(NormConfig, rule, "jaxattn.lowering.norm.launches")])
    any_values = True

    def problem(self, operands: Any, call: Call) -> NormProblem:
        *rows, width = operands.x.shape[call.batch_rank :]
        backward = isinstance(operands, NormGradOperands)
        output = None if backward else call.options.output
        return NormProblem(
            examples=math.prod(call.batch(operands)),
            height=math.prod(rows),
            width=width,
            loaded=sum(x.dtype.itemsize for x in jax.tree.leaves(operands._replace(weight=None))),
            group=block_sizes((width,), output.block)[0] if isinstance(output, Scheme) else 0,
            backward=backward,
            invariant=not backward and call.options.invariant,
        )

    def _launcher(self, operands: Any, call: Call, config: NormConfig, arch: Architecture) -> Any:
        problem, shape = self.problem(operands, call), _shape(operands, call)
        return self.launches(config).NormLauncher(call.batch(operands), shape, problem, config, arch)


class NormForward(_NormOp):
    """Takes `NormOperands` and `NormOptions`, and gives the normed array and the sum, if there is a residual."""

    name = "rms_norm"

    def results(self, operands: NormOperands, call: Call) -> tuple[Any, Any]:
        (x, _, residual), output, shape = operands, call.options.output, _shape(operands, call)
        normed = output.abstract(shape) if isinstance(output, Scheme) else jax.ShapeDtypeStruct(shape, output)
        if residual is None:
            return normed, None
        return normed, jax.ShapeDtypeStruct(shape, x.dtype if x.dtype == residual.dtype else jnp.float32)

    def axes(self, operands: NormOperands, call: Call) -> tuple[Any, Any]:
        rows = _rows(operands, call)
        return NormOperands._make([rows, Axes(), rows]), rows

    def plain(self, operands: NormOperands, call: Call) -> Any:
        return plain.forward(_with_whole_batch(operands, call), call.options)

    def kernels(self, operands: NormOperands, call: Call, config: NormConfig, arch: Architecture) -> Any:
        return self._launcher(operands, call, config, arch).forward(operands, call.options)


class NormBackward(_NormOp):
    """Takes `NormGradOperands` and `NormGradOptions`. The weight's gradient is in fp32."""

    name = "rms_norm_backward"

    def results(self, operands: NormGradOperands, call: Call) -> tuple[Any, Any]:
        shape = _shape(operands, call)
        dx = [jax.ShapeDtypeStruct(shape, dtype) for dtype in call.options.dtypes]
        d_weight = jax.ShapeDtypeStruct((*call.batch(operands), shape[-1]), jnp.float32)
        return dx, d_weight if call.options.weight_gradient else None

    def axes(self, operands: NormGradOperands, call: Call) -> tuple[Any, Any]:
        rows = _rows(operands, call)
        return NormGradOperands._make([rows, Axes(), rows, rows]), (rows, Axes(summed=tuple(map(str, rows.names))))

    def plain(self, operands: NormGradOperands, call: Call) -> Any:
        return plain.backward(_with_whole_batch(operands, call), call.options)

    def kernels(self, operands: NormGradOperands, call: Call, config: NormConfig, arch: Architecture) -> Any:
        return self._launcher(operands, call, config, arch).backward(operands, call.options)


def _shape(operands: Any, call: Call) -> tuple[int, ...]:
    return (*call.batch(operands), *operands.x.shape[call.batch_rank :])


def _rows(operands: Any, call: Call) -> Axes:
    return Axes(tuple(f"rows{axis}" for axis in range(operands.x.ndim - call.batch_rank - 1)))


def _with_whole_batch[T](operands: T, call: Call) -> T:
    batch = call.batch(operands)
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (*batch, *x.shape[len(batch) :])), operands)


forward_op, backward_op = NormForward(), NormBackward()
