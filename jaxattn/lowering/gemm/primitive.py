"""The GEMM primitive."""

import functools
import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, partial_eval

from jaxattn.configs import gemm as rules
from jaxattn.configs.architectures import Architecture
from jaxattn.configs.gemm.hopper import HopperGemm
from jaxattn.configs.gemm.portable import PortableGemm
from jaxattn.configs.gemm.problem import GATED, GemmProblem
from jaxattn.configs.gemm.serving import HopperServingGemm
from jaxattn.configs.selection import Family, Registry, on_sm90
from jaxattn.lowering.functions.records import Function, continuous
from jaxattn.lowering.functions.tracing import Traced
from jaxattn.lowering.gemm import derivatives, plain, shards
from jaxattn.lowering.gemm.operands import NARROWED, GemmOperands, GemmOptions, plain_dtype, scale_fields, sizes
from jaxattn.lowering.norm.operands import NormOperands, NormOptions
from jaxattn.lowering.norm.primitive import forward_op
from jaxattn.lowering.primitive import Call, Op, Run
from jaxattn.lowering.sharding.division import Axes, Division

REGISTRY = Registry(
    [
        Family(HopperServingGemm, rules.serving_rule, "jaxattn.lowering.gemm.launches.serving", rules.suits_serving),
        Family(HopperGemm, rules.hopper_rule, "jaxattn.lowering.gemm.launches.hopper", on_sm90),
        Family(PortableGemm, rules.portable_rule, "jaxattn.lowering.gemm.launches.portable"),
    ],
    prefer_plain=rules.prefer_plain,
    candidates=rules.candidates_with_serving,
    bucketed="m",
    retiled=rules.retiled,
)


class Gemm(Op):
    """Takes `GemmOperands` and `GemmOptions`, and gives a list: the result, and any more that the activation has."""

    name = "gemm"
    registry = REGISTRY
    any_values = True

    def __init__(self) -> None:
        super().__init__()
        ad.primitive_jvps[self.primitive] = functools.partial(derivatives.jvp, self)
        ad.primitive_transposes[self.primitive] = functools.partial(derivatives.transpose, self)
        partial_eval.dce_rules[self.primitive] = derivatives.drop_unused

    def results(self, operands: GemmOperands, call: Call) -> list[Any]:
        m, n, _ = sizes(operands, call.options)
        batch = list(call.batch(operands))
        for axis in call.options.summed:
            batch[axis] = 1
        kinds = zip(call.options.widths(n), call.options.dtypes, strict=True)
        results = [jax.ShapeDtypeStruct((*batch, m, width), dtype) for width, dtype in kinds]
        return [NARROWED.abstract(x.shape) if i < call.options.narrowed else x for i, x in enumerate(results)]

    def problem(self, operands: GemmOperands, call: Call) -> GemmProblem:
        options: GemmOptions = call.options
        if options.summed:
            operands = jax.eval_shape(lambda given: _deepened(given, call), operands)
        a, b, bias, (m, n, k) = operands.a, operands.weights[0], operands.bias, sizes(operands, options)
        batch = call.batch(operands)
        examples = math.prod(batch)
        shared_weights = math.prod(call.batch((operands.b, bias, operands.arrays, operands.norm_weight))) == 1
        if shared_weights and a.shape[:-2] == batch and not options.transpose_a:
            m, examples = examples * m, 1
        epilogue = None if bias is None else "bias"
        if options.activation:
            epilogue = GATED if options.halves == 2 else "activation"
        return GemmProblem(
            m,
            n,
            k,
            a.dtype.name,
            b_dtype=b.dtype.name if b.dtype != a.dtype else None,
            out_dtype=options.out_dtype.name if options.out_dtype != plain_dtype(a, b) else None,
            examples=examples,
            transpose_a=options.transpose_a,
            transpose_b=options.transpose_b,
            epilogue=epilogue,
            exact=options.exact,
            reads=options.sources,
            extra_writes=len(options.dtypes) - 1 + options.joined,
            normed=operands.norm_weight is not None,
            invariant=options.invariant,
            **scale_fields(b, options.transpose_b),
        )

    def comparable(self, call: Call) -> Call:
        """Where an activation or its slope jumps, as ReLU's does, the order of a sum decides the result."""
        activation = call.options.activation and Traced(continuous(call.options.activation.function))
        return replace(call, options=replace(call.options, activation=activation, narrowed=0))

    def axes(self, operands: GemmOperands, call: Call) -> tuple[Any, Axes]:
        return shards.axes(operands, call.options)

    def on_shard(self, operands: GemmOperands, call: Call, division: Division, run: Run) -> list[jax.Array]:
        return shards.product(operands, call, division, run)

    def plain(self, operands: GemmOperands, call: Call) -> list[jax.Array]:
        results = plain.gemm(_deepened(operands, call), call.options)
        return jax.tree.map(lambda x, like: jnp.broadcast_to(x, like.shape), results, self.results(operands, call))

    def differentiable_plain(self, operands: GemmOperands, options: GemmOptions, batch_rank: int) -> jax.Array:
        """For `implementation="xla"`. The user's jaxpr runs outside `unbound`, on the mesh that it was traced for."""

        def run(options: GemmOptions, **without: Any) -> list[jax.Array]:
            def product(given: GemmOperands) -> list[jax.Array]:
                return plain.gemm(given._replace(**without), options)

            return self.unbound(product, operands._replace(arrays=()), options, batch_rank=batch_rank)

        if options.activation is None:
            return run(options)[0]
        identity = Traced(Function.identity(options.halves))
        inputs = run(replace(options.bare(jnp.float32), activation=identity), residual=None)
        if operands.residual is not None:
            operands = operands._replace(residual=derivatives.spread(operands.residual, inputs[0]))
        return plain.activated_as_traced(inputs, operands, options)[0]

    def kernels(self, operands: GemmOperands, call: Call, config: Any, arch: Architecture) -> list[jax.Array]:
        if operands.norm_weight is not None and not (
            isinstance(config, HopperServingGemm) and config.fuses_norm(self.problem(operands, call))
        ):
            operands = _normed(operands, call, arch)
        if call.options.narrowed and not rules.narrows(config, self.problem(operands, call)):
            whole = replace(call, options=replace(call.options, narrowed=0))
            return plain.narrowed(self.kernels(operands, whole, config, arch), call.options)
        deep = _deepened(operands, call)
        product = self.launches(config).Product(
            deep, call.options, call.batch(deep), self.problem(operands, call), arch
        )
        return jax.tree.map(lambda x, like: x.reshape(like.shape), product.run(config), self.results(operands, call))

    def can_narrow(self, operands: GemmOperands, call: Call) -> bool:
        """Whether this call's kernel would quantise its results by itself, on one device."""
        return rules.narrows(self.choose(operands, call, call.target.likeliest).config, self.problem(operands, call))


def _normed(operands: GemmOperands, call: Call, arch: Architecture) -> GemmOperands:
    """By a launch of its own."""
    given = NormOperands(operands.a, operands.norm_weight, None)
    own = replace(call, options=NormOptions(call.options.eps, operands.a.dtype), implementation="triton", config=None)
    [a] = forward_op.run(given, own, forward_op.choose(given, own, arch), arch)
    return operands._replace(a=a, norm_weight=None)


def _deepened(operands: GemmOperands, call: Call) -> GemmOperands:
    """Merges the batch axes that are summed into K, so that the product itself sums over them."""
    batch, axes = call.batch(operands), [call.batch_rank + axis for axis in call.options.summed]

    def merged(x: jax.Array, k_first: bool) -> jax.Array:
        x = jnp.broadcast_to(x, [batch[axis] if axis in axes else size for axis, size in enumerate(x.shape)])
        depth = x.ndim - (2 if k_first else 1)
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        shape[depth] *= math.prod(x.shape[axis] for axis in axes)
        return jnp.moveaxis(x, axes, range(depth - len(axes), depth)).reshape(shape)

    if not axes:
        return operands
    return GemmOperands(merged(operands.a, call.options.transpose_a), merged(operands.b, not call.options.transpose_b))


gemm_op = Gemm()
