"""The primitives of a mixture of experts. Each is a whole pass, so that all its steps are divided alike on a mesh."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jax.interpreters import partial_eval

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.ragged import RaggedProblem
from jaxattn.lowering.functions.records import continuous
from jaxattn.lowering.functions.tracing import Traced
from jaxattn.lowering.moe import passes, shards
from jaxattn.lowering.moe.operands import Forward, GradOperands, Kept, MoeOperands, MoeOptions, down_sizes
from jaxattn.lowering.moe.steps import Steps
from jaxattn.lowering.primitive import Call, Op, Run, own_rules
from jaxattn.lowering.ragged.primitive import REGISTRY, ragged_op
from jaxattn.lowering.runtime.batch import each_example
from jaxattn.lowering.sharding.division import Division
from jaxattn.lowering.sharding.partition import NO_MESH


class _Pass(Op):
    """Its problem and config are those of the product that holds the activation. The others follow their own rules."""

    registry = REGISTRY

    @abstractmethod
    def steps(self, operands: Any, steps: Steps) -> Any:
        """The results of one example."""

    @abstractmethod
    def first_product(self, operands: Any, steps: Steps) -> passes.Product: ...

    @own_rules()
    def problem(self, operands: Any, call: Call) -> RaggedProblem:
        problems = []

        def trace(one: Any) -> None:
            product, options = self.first_product(one, Steps(call))
            problems.append(ragged_op.problem(product, replace(call, options=options, batch_rank=0)))

        with jax.sharding.use_abstract_mesh(NO_MESH):
            jax.eval_shape(
                trace, jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[call.batch_rank :], x.dtype), operands)
            )
        return problems[0]

    def comparable(self, call: Call) -> Call:
        """As in GEMM."""
        functions = {name: getattr(call.options, name) for name in ("activation", "backward")}
        smooth = {name: x and Traced(continuous(x.function)) for name, x in functions.items()}
        return replace(call, options=replace(call.options, **smooth))

    def plain(self, operands: Any, call: Call) -> Any:
        return each_example(lambda one: self.steps(one, Steps(call)), operands, call.batch(operands))

    def kernels(self, operands: Any, call: Call, config: Any, arch: Architecture) -> Any:
        return each_example(lambda one: self.steps(one, Steps(call, config, arch)), operands, call.batch(operands))


class Moe(_Pass):
    """Takes `MoeOperands` and `MoeOptions`, and gives a `Forward`."""

    name = "moe"

    def __init__(self) -> None:
        super().__init__()
        partial_eval.dce_rules[self.primitive] = _drop_unused

    def results(self, operands: MoeOperands, call: Call) -> Forward:
        options: MoeOptions = call.options
        batch, (tokens, top) = call.batch(operands), operands.experts.shape[-2:]
        (hidden, width), dtype = down_sizes(operands.down, options.transposed), operands.x.dtype
        kept = tuple(jax.ShapeDtypeStruct((*batch, tokens, top, hidden), each) for each in options.kept_dtypes(dtype))
        y = jax.ShapeDtypeStruct((*batch, tokens, width), dtype)
        return Forward(y, Kept(kept, jax.ShapeDtypeStruct(batch, jnp.int32)) if kept else None)

    def steps(self, operands: MoeOperands, steps: Steps) -> Forward:
        return passes.forward(operands, steps)

    def first_product(self, operands: MoeOperands, steps: Steps) -> passes.Product:
        if passes.has_few_tokens(operands, steps):
            return passes.few_up_product(operands, steps)
        return passes.up_product(operands, passes.routed(operands, steps), steps)

    def axes(self, operands: MoeOperands, call: Call) -> tuple[Any, Any]:
        kept = shards.KEPT if call.options.kept_dtypes(operands.x.dtype) else None
        return shards.operand_axes(operands, call.options), Forward(shards.SUMMED_TOKENS, kept)

    def on_shard(self, operands: MoeOperands, call: Call, division: Division, run: Run) -> Forward:
        return shards.forward(operands, call, division, run)


class MoeGrad(_Pass):
    """Takes `GradOperands` and `MoeOptions`, and gives `MoeOperands` that hold the wanted gradients."""

    name = "moe_grad"

    def results(self, operands: GradOperands, call: Call) -> MoeOperands:
        def like(x: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((*call.batch(operands), *x.shape[call.batch_rank :]), x.dtype)

        fields = operands.primals._asdict().items()
        return MoeOperands._make(like(x) if name in call.options.wanted else None for name, x in fields)

    def steps(self, operands: GradOperands, steps: Steps) -> MoeOperands:
        return passes.backward(operands, steps)

    def first_product(self, operands: GradOperands, steps: Steps) -> passes.Product:
        return passes.hidden_product(operands, passes.routed(operands.primals, steps), steps)

    def axes(self, operands: GradOperands, call: Call) -> tuple[Any, Any]:
        primals = shards.operand_axes(operands.primals, call.options)
        return GradOperands(primals, shards.KEPT, shards.TOKENS), shards.gradient_axes(operands.primals, call.options)

    def on_shard(self, operands: GradOperands, call: Call, division: Division, run: Run) -> MoeOperands:
        return shards.backward(operands, call, division, run)


def _drop_unused(used: list[bool], *arguments: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Under `jax.checkpoint` the first pass keeps nothing."""
    equation: JaxprEqn = arguments[-1]  # jax 0.12 passes more before it.
    call: Call = equation.params["call"]
    if not any(used):
        return [False] * len(equation.invars), None
    if not any(used[1:]):
        bare = replace(call, options=call.options.without_keeping)
        equation = equation.replace(outvars=equation.outvars[:1], params={"call": bare})
    return [True] * len(equation.invars), equation


moe_op = Moe()
moe_grad_op = MoeGrad()
