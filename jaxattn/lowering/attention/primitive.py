"""The forward and backward primitives of dense attention."""

import math
from dataclasses import replace
from typing import Any, NoReturn, cast

import jax
import jax.numpy as jnp

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.attention.decode import DecodeAttention
from jaxattn.configs.attention.decode_problem import DecodeProblem
from jaxattn.configs.attention.portable import PortableAttention
from jaxattn.configs.attention.problem import AttentionProblem
from jaxattn.configs.selection import Choice
from jaxattn.kernels.attention.description import ScoreChanges, UserFunction, Visibility
from jaxattn.lowering.attention import families, fp8, plain
from jaxattn.lowering.attention.layout import Layout
from jaxattn.lowering.attention.operands import AttentionOperands, Gradients, Residuals, Static, map_arrays
from jaxattn.lowering.primitive import Call, Op
from jaxattn.lowering.sharding.division import Axes

_TOKENS, _HEADS = Axes((None, "heads")), Axes(("heads",))


def described_axes[Part: (Visibility, ScoreChanges)](
    part: Part, summed: tuple[str, ...] = (), divided: tuple[str | None, ...] = ("heads",)
) -> Part:
    return map_arrays(lambda _, names: Axes(tuple(n if n in divided else None for n in names), summed), part)


def _axes(operands: AttentionOperands) -> AttentionOperands:
    return AttentionOperands(
        _TOKENS, _TOKENS, described_axes(operands.visibility), described_axes(operands.scores), _TOKENS
    )


def _problem(operands: AttentionOperands, batch: tuple[int, ...], call: Call) -> AttentionProblem:
    options, visibility, bias = call.options, operands.visibility, operands.scores.bias
    (q_size, q_heads, head_dim), (kv_size, kv_heads, value_dim) = operands.q.shape[-3:], operands.kv.v.rows.shape[-3:]
    lower, upper = (int(x.value) if isinstance(x, Static) else None for x in (visibility.lower, visibility.upper))
    itemsize, q_itemsize = fp8.itemsizes(operands, options)
    return AttentionProblem(
        examples=math.prod(batch),
        q_size=q_size,
        kv_size=kv_size,
        q_heads=q_heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        value_dim=value_dim,
        itemsize=itemsize,
        exact=options.exact,
        lower=lower,
        upper=upper,
        irregular=bool(jax.tree.leaves(visibility)) or visibility.mask_fn is not None,
        bias_itemsize=bias.dtype.itemsize if bias is not None and min(bias.shape[-2:]) > 1 else 0,
        mask=visibility.mask is not None,
        dropout=operands.scores.dropout_rows is not None,
        deterministic=options.deterministic,
        key_group=options.groups[1],
        value_group=options.groups[2],
        fp8=fp8.shared_flavour(operands),
        fp8_values=fp8.narrow_values(operands),
        score_fn=operands.scores.score_fn is not None,
        offsets=bias is not None or operands.scores.slopes is not None,
        decode_itemsize=0 if q_itemsize == itemsize else q_itemsize,
    )


def _shaped(arrays: Any, like: Any) -> Any:
    return jax.tree.map(lambda x, wanted: x.astype(wanted.dtype).reshape(wanted.shape), arrays, like)


class _Forward(Op):
    """Gives `out [..., Sq, Hq, Dv]`, and the terms of `lse [..., Hq, Sq]` if the options ask for it."""

    name = "attention"
    registry = families.FORWARD

    def results(self, operands: AttentionOperands, call: Call) -> Any:
        batch, (size, heads), options = call.batch(operands), operands.q.shape[-3:-1], call.options
        term = jax.ShapeDtypeStruct((*batch, heads, size), jnp.float32)
        out = jax.ShapeDtypeStruct((*batch, size, heads, options.value_dim), options.dtype)
        return out, (term,) * operands.lse_terms * options.lse

    def problem(self, operands: AttentionOperands, call: Call) -> AttentionProblem:
        return _problem(operands, call.batch(operands), call)

    def choose(self, operands: Any, call: Call, arch: Architecture, *, interpreted: bool = False) -> Choice:
        choice = super().choose(operands, call, arch, interpreted=interpreted)
        if not call.options.invariant or choice.config is None:
            return choice
        if call.config is not None:
            if isinstance(call.config, DecodeAttention) or cast(Any, call.config).splits > 1:
                raise ValueError(f"config: batch_invariant=True needs a kernel that splits no keys, got {call.config}")
            return choice
        portable_only = interpreted or call.implementation == "portable"
        return self.registry.select(self.problem(operands, call).of_any_batch(), arch, portable_only=portable_only)

    def axes(self, operands: AttentionOperands, call: Call) -> tuple[Any, Any]:
        return _axes(operands), (_TOKENS, _HEADS)

    def plain(self, operands: AttentionOperands, call: Call) -> Any:
        out, lse = plain.attention(operands, call.options)
        results = out, tuple(lse) * call.options.lse
        return jax.tree.map(lambda x, like: jnp.broadcast_to(x, like.shape), results, self.results(operands, call))

    def kernels(self, operands: AttentionOperands, call: Call, config: Any, arch: Architecture) -> Any:
        options, batch = call.options, call.batch(operands)
        problem, results = self.problem(operands, call), self.results(operands, call)
        if isinstance(config, DecodeAttention):
            dtype = fp8.holding(options.dtype) if options.groups[0] else options.dtype
            layout = Layout(
                fp8.dequantized(operands, options, dtype, "q"), options, batch, DecodeProblem.of(problem), arch
            )
            out, *lse = self.launches(config).forward(layout, config)
            return _shaped((out, tuple(term.mT for term in lse) * options.lse), results)

        operands, splits = fp8.for_tiles(operands, options, config.fp8_operands(problem, arch)), config.splits
        layout = Layout(operands, options, batch, problem, arch)
        out, *lse = self.launches(config).forward(layout, config, layout.output(results[0], splits))
        if splits > 1:
            outs, *lses = (x.reshape(splits, -1, *x.shape[1:]) for x in (out, *(term.mT for term in lse)))
            out, merged = plain.merge(outs, lses)
            out, lse = out.astype(options.dtype), [term.mT for term in merged]
        if operands.isolated:
            out = _portable().repair(layout, out, whole_tiles=splits == 1)
        return _shaped((out, tuple(lse) * options.lse), results)

    def _refuse_derivative(self, *arguments: Any, call: Call) -> NoReturn:
        if any(call.options.groups):
            raise TypeError("attention on Quantized operands has no gradient; pass x.dequantize(dtype) in their place")
        super()._refuse_derivative(*arguments, call=call)


class _Backward(Op):
    """Each gradient has the whole batch, but those of shared biases and closures keep only `vmap`'s axes."""

    name = "attention_grad"
    registry = families.BACKWARD

    def results(self, residuals: Residuals, call: Call) -> Gradients:
        batch, primals = call.batch(residuals), Gradients.primals(residuals.operands, call.options.wanted)

        def gradient(x: Any, axes: tuple[str, ...] = ()) -> jax.ShapeDtypeStruct:
            kept = call.mapped_rank if "keys" in axes or "whole" in axes else call.batch_rank
            return jax.ShapeDtypeStruct((*batch[:kept], *x.shape[kept:]), x.dtype)

        return Gradients._make([*map(gradient, primals[:3]), map_arrays(gradient, primals.scores)])

    def problem(self, residuals: Residuals, call: Call) -> AttentionProblem:
        return _problem(residuals.operands, call.batch(residuals), call)

    def axes(self, residuals: Residuals, call: Call) -> tuple[Any, Any]:
        tokens, scores = replace(_TOKENS, summed=("heads",)), self.results(residuals, call).scores
        gradients = Gradients(tokens, tokens, tokens, described_axes(scores, summed=("heads",)))
        return Residuals(_axes(residuals.operands), _TOKENS, _HEADS, _TOKENS, _HEADS), gradients

    def plain(self, residuals: Residuals, call: Call) -> Gradients:
        def attend(primals: Gradients) -> tuple[jax.Array, jax.Array]:
            out, terms = plain.attention(primals.put_into(residuals.operands), call.options)
            return out, plain.total(terms)

        primals, results = Gradients.primals(residuals.operands, call.options.wanted), self.results(residuals, call)
        (out, lse), pull = jax.vjp(attend, jax.tree.map(lambda x, y: jnp.broadcast_to(x, y.shape), primals, results))
        d_lse = jnp.zeros_like(lse) if residuals.d_lse is None else jnp.broadcast_to(residuals.d_lse, lse.shape)
        d_out = jnp.broadcast_to(residuals.d_out, out.shape)
        if call.options.partial:  # Back through the merge with the other keys' results.
            share = jnp.where(lse == -jnp.inf, 0, jnp.exp(lse - plain.total(residuals.lse)))
            d_lse = share * (d_lse + (d_out * (out.astype(jnp.float32) - residuals.out)).sum(-1).mT)
            d_out = (d_out * share.mT[..., None]).astype(d_out.dtype)
        return pull((d_out, d_lse))[0]

    def kernels(self, residuals: Residuals, call: Call, config: Any, arch: Architecture) -> Gradients:
        operands, wanted, batch = residuals.operands, call.options.wanted, call.batch(residuals)
        problem, results = self.problem(residuals, call), self.results(residuals, call)
        layout, scores = Layout(operands, call.options, batch, problem, arch), ScoreChanges()
        dq = layout.output(operands.q, dtype=jnp.float32 if "scale" in wanted else None)
        dk, dv = (layout.output(cache.rows, config.splits) for cache in operands.kv)
        dq, dk, dv, statistics = self.launches(config).backward(layout, config, residuals, dq, dk, dv)
        # Sums over the parts of a split, and over query heads that had programs of their own.
        parts = (config.splits, problem.examples, problem.kv_size, problem.kv_heads, -1)
        dk, dv = (x.reshape(*parts, x.shape[-1]).sum((0, 4), jnp.float32).astype(results.k.dtype) for x in (dk, dv))
        if operands.isolated:
            dq, dk, dv = _portable().repair_gradients(layout, residuals.d_out, statistics, dq, dk, dv)
        if "scale" in wanted:  # The kernels have left the scale out of dQ.
            dq = dq.reshape(results.q.shape)
            d_scale = jnp.where(dq == 0, 0, dq * operands.q).sum((-3, -2, -1))  # q may be NaN past its length.
            dq, scores = dq * operands.scores.scale[..., None, None, None], scores._replace(scale=d_scale)
        if "sinks" in wanted:
            delta = statistics.data.reshape(*batch, problem.q_heads, 1 + operands.lse_terms, -1)[
                ..., 0, : problem.q_size
            ]
            scores = scores._replace(sinks=plain.sinks_gradient(operands.scores.sinks, residuals.lse, delta))
        if "bias" in wanted:
            d_bias = _portable().bias_gradient(layout, residuals.d_out, statistics, results.scores.bias.shape)
            scores = scores._replace(bias=d_bias)
        if "score_fn" in wanted:
            arrays = _portable().closure_gradients(layout, residuals.d_out, statistics, results.scores.score_fn.arrays)
            scores = scores._replace(score_fn=UserFunction(arrays=arrays))
        return _shaped(Gradients(dq, dk, dv, scores), results)


def _portable() -> Any:
    """Its kernels for the rare work serve every family."""
    return forward.launches(PortableAttention())


forward = _Forward()
backward = _Backward()
