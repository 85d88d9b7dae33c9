"""The ragged product's primitive."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, partial_eval

from jaxattn.configs import ragged as rules
from jaxattn.configs.architectures import Architecture
from jaxattn.configs.gemm import portable_rule
from jaxattn.configs.gemm.hopper import HopperGemm
from jaxattn.configs.gemm.portable import PortableGemm
from jaxattn.configs.gemm.serving import HopperServingGemm
from jaxattn.configs.ragged import RaggedProblem
from jaxattn.configs.selection import Family, Registry
from jaxattn.lowering.functions.records import Function
from jaxattn.lowering.functions.tracing import Traced
from jaxattn.lowering.gemm import plain as dense
from jaxattn.lowering.gemm.derivatives import drop_unused
from jaxattn.lowering.gemm.primitive import gemm_op
from jaxattn.lowering.primitive import Call, Op, Run
from jaxattn.lowering.ragged import derivatives, plain, shards
from jaxattn.lowering.ragged.operands import RaggedOperands, RaggedOptions, sizes
from jaxattn.lowering.runtime.batch import each_example
from jaxattn.lowering.sharding.division import Axes, Division

REGISTRY = Registry(
    [
        Family(HopperServingGemm, rules.serving_rule, "jaxattn.lowering.ragged.launches.serving", rules.suits_serving),
        Family(HopperGemm, rules.hopper_rule, "jaxattn.lowering.ragged.launches.hopper", rules.suits_hopper),
        Family(PortableGemm, portable_rule, "jaxattn.lowering.ragged.launches.portable"),
    ],
    candidates=rules.candidates,
    bucketed="m",
)


class Ragged(Op):
    """Takes `RaggedOperands` and `RaggedOptions`, and gives a list, as GEMM does."""

    name = "ragged_dot"
    registry = REGISTRY

    def __init__(self) -> None:
        super().__init__()
        ad.primitive_jvps[self.primitive] = functools.partial(derivatives.jvp, self)
        ad.primitive_transposes[self.primitive] = functools.partial(derivatives.transpose, self)
        partial_eval.dce_rules[self.primitive] = drop_unused

    def results(self, operands: RaggedOperands, call: Call) -> list[jax.ShapeDtypeStruct]:
        options: RaggedOptions = call.options
        m, n, _ = sizes(operands, options)
        slabs = (*call.batch(operands), *operands.sizes.shape[-1:] * options.transpose_a)
        kinds = zip(options.widths(n), options.dtypes, strict=True)
        return [jax.ShapeDtypeStruct((*slabs, m, width), dtype) for width, dtype in kinds]

    def problem(self, operands: RaggedOperands, call: Call) -> RaggedProblem:
        matrices = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[-2:], x.dtype), (operands.a, operands.b))
        one = jax.eval_shape(_alike, operands._replace(a=matrices[0], b=matrices[1])).dense
        fields = vars(gemm_op.problem(one, replace(call, batch_rank=0)))
        gathered = "a" if operands.a_rows is not None else "b" if operands.b_rows is not None else None
        fields |= dict(zip("mnk", sizes(operands, call.options), strict=True))
        if operands.chosen is not None:
            fields["slots"] = operands.chosen.size
        return RaggedProblem(**fields, groups=operands.groups, gathered=gathered)

    def comparable(self, call: Call) -> Call:
        return gemm_op.comparable(call)

    def axes(self, operands: RaggedOperands, call: Call) -> tuple[Any, Axes]:
        return shards.axes(operands, call.options)

    def on_shard(self, operands: RaggedOperands, call: Call, division: Division, run: Run) -> list[jax.Array]:
        return shards.product(operands, call, division, run)

    def plain(self, operands: RaggedOperands, call: Call) -> list[jax.Array]:
        return _each(functools.partial(plain.results, options=call.options), operands, call)

    def differentiable_plain(self, operands: RaggedOperands, options: RaggedOptions) -> jax.Array:
        """For `implementation="xla"`. The user's jaxpr runs outside `unbound`, on the mesh that it was traced for."""

        def inputs(given: RaggedOperands) -> list[jax.Array]:
            return dense.halves([plain.product(given, options)], options)

        bare = replace(options.bare(jnp.float32), activation=Traced(Function.identity(options.halves)))
        halves = self.unbound(inputs, operands._replace(arrays=()), bare, batch_rank=0)
        if options.activation is None:
            return halves[0].astype(options.out_dtype)
        return derivatives.activated(halves, operands.sizes, operands.arrays, options)[0]

    def kernels(self, operands: RaggedOperands, call: Call, config: Any, arch: Architecture) -> list[jax.Array]:
        kind, problem = self.launches(config).Product, self.problem(operands, call)
        return _each(lambda one: kind.of(one, call.options, problem, arch).run(config), operands, call)


def _alike(operands: RaggedOperands) -> RaggedOperands:
    """A bias's tangent comes as weights of another dtype."""
    plain = all(isinstance(x, jax.Array) for x in operands[:2])
    return operands._replace(b=operands.b.astype(operands.a.dtype)) if plain else operands


def _each(
    function: Callable[[RaggedOperands], list[jax.Array]], operands: RaggedOperands, call: Call
) -> list[jax.Array]:
    def from_first(one: RaggedOperands) -> list[jax.Array]:
        if one.first is None:
            return function(one)
        one = one._replace(a=jnp.roll(one.a, -one.first, 0))
        if call.options.transpose_a:
            return function(one._replace(b=jnp.roll(one.b, -one.first, 0)))
        return [jnp.roll(x, one.first, 0) for x in function(one)]

    return each_example(from_first, _alike(operands), call.batch(operands))


ragged_op = Ragged()
