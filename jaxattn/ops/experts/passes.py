"""How `moe` is differentiated.

As in `mlp`, a smooth activation keeps its inputs, and any other its slopes and its value. One whose slopes no kernel
can give, or whose own arrays need gradients, is left to JAX, between two ragged products.
"""

import functools
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxattn.configs.selection import Config
from jaxattn.lowering.functions.records import continuous
from jaxattn.lowering.functions.tracing import Traced
from jaxattn.lowering.gemm import epilogues
from jaxattn.lowering.gemm.derivatives import kept_dtype
from jaxattn.lowering.moe import plain
from jaxattn.lowering.moe.operands import Forward, GradOperands, MoeOperands, MoeOptions, merged
from jaxattn.lowering.moe.primitive import moe_grad_op, moe_op
from jaxattn.lowering.primitive import Call, Op, own_rules, sum_to
from jaxattn.lowering.ragged import plain as ragged_plain
from jaxattn.lowering.ragged.operands import RaggedOperands, RaggedOptions
from jaxattn.lowering.ragged.primitive import ragged_op
from jaxattn.lowering.runtime import target
from jaxattn.ops.arguments import Implementation
from jaxattn.ops.gradients import wanted_of


@dataclass(frozen=True)
class How:
    options: MoeOptions
    implementation: Implementation
    config: Config | None

    def run(self, op: Op, operands: Any) -> Any:
        if self.implementation != "xla":
            return op(operands, self.options, batch_rank=0, implementation=self.implementation, config=self.config)
        call = Call(None, self.options, 0, None, None, target.current())
        return op.unbound(functools.partial(op.plain, call=call), operands, self.options, batch_rank=0)


@own_rules()
def unfused(operands: MoeOperands, how: How) -> jax.Array:
    """JAX differentiates this to any order. The user's jaxpr runs outside `unbound`, on the mesh it was traced for."""
    options, (tokens, top) = how.options, operands.experts.shape

    def product(a: jax.Array, b: Any, routing: plain.Routing, bias: Any) -> jax.Array:
        given = RaggedOperands(a, b, routing.sizes, bias)
        bare = RaggedOptions(jnp.dtype(jnp.float32), transpose_b=options.transposed, exact=options.exact)
        if how.implementation == "xla":
            return ragged_plain.product(given, bare)
        return ragged_op(given, bare, batch_rank=0, implementation=how.implementation, config=how.config)[0]

    def up(given: MoeOperands) -> Forward:
        routing, given = (
            plain.route(given.experts, given.weights, given.down.shape[0]),
            merged(given, options.transposed),
        )
        z = product(given.x[routing.tokens], given.up, routing, given.up_bias)
        return Forward(plain.by_slot(z, routing.rows))

    def down(given: MoeOperands) -> Forward:
        routing = plain.route(given.experts, given.weights, given.down.shape[0])
        rows = jnp.zeros_like(given.x, shape=(tokens * top, given.x.shape[2]))
        rows = rows.at[routing.rows].set(given.x, mode="drop", wrap_negative_indices=False)
        results = product(rows, given.down, routing, given.down_bias)
        return Forward(plain.combine(results, routing.rows, given.weights, given.x.dtype))

    bare = operands._replace(arrays=())
    inputs = jnp.split(moe_op.unbound(up, bare, options, batch_rank=0).y, options.halves, -1)
    hidden = options.activation.mapped(inputs, operands.arrays)[0].astype(operands.x.dtype)
    return moe_op.unbound(down, bare._replace(x=hidden), options, batch_rank=0).y


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def fused(operands: MoeOperands, how: How) -> jax.Array:
    return how.run(moe_op, operands).y


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Residuals:
    arrays: Any
    """The primals and what was kept, or else JAX's own pullback."""
    options: MoeOptions | None = field(metadata={"static": True})
    wanted: MoeOperands = field(metadata={"static": True})
    """The type of each gradient that is asked for, and None for the rest."""


def _forward(primals: MoeOperands, how: How) -> tuple[jax.Array, _Residuals]:
    operands, wanted = custom_vjp_primal_tree_values(primals), wanted_of(primals, "moe")
    dtype = operands.x.dtype
    sloped = None if any(wanted.arrays) else how.options.activation.with_slopes(jnp.float32, operands.arrays, 0)
    if sloped is None:
        if how.options.fp8 is not None:
            raise TypeError("with an FP8 compute_dtype, the activation may have no custom_vjp and no trained arrays")
        moving = {name: x for name, x in operands._asdict().items() if jax.tree.leaves(getattr(wanted, name))}
        y, pullback = jax.vjp(lambda some: unfused(operands._replace(**some), how), moving)
        return y, _Residuals(pullback, None, wanted)
    function, operands = sloped[0].function, operands._replace(arrays=sloped[1])
    smooth = continuous(function) is function
    keeping = Traced(epilogues.keeping(function, kept_dtype(dtype), inputs=smooth))
    options = replace(how.options, activation=keeping, keeps_value=not smooth)
    y, kept = replace(how, options=options).run(moe_op, operands)
    backward = epilogues.gradient_from_inputs(function, "float32") if smooth else epilogues.gradient_and_value(function)
    names = tuple(name for name, like in wanted._asdict().items() if jax.tree.leaves(like))
    return y, _Residuals((operands, kept), replace(options, backward=Traced(backward), wanted=names), wanted)


def _backward(how: How, residuals: _Residuals, cotangent: Any) -> tuple[MoeOperands]:
    gradients = dict.fromkeys(MoeOperands._fields)
    if isinstance(cotangent, SymbolicZero):
        return (MoeOperands(**gradients),)
    if residuals.options is None:
        return (MoeOperands(**gradients | residuals.arrays(cotangent)[0]),)
    got = replace(how, options=residuals.options).run(moe_grad_op, GradOperands._make([*residuals.arrays, cotangent]))
    for name in residuals.options.wanted:
        gradients[name] = sum_to(getattr(got, name), getattr(residuals.wanted, name))
    return (MoeOperands(**gradients),)


fused.defvjp(_forward, _backward, symbolic_zeros=True)
