"""The forward and backward primitives."""

import math
from dataclasses import replace
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.attention.decode import DecodeAttention
from jaxattn.configs.attention.problem import AttentionProblem
from jaxattn.lowering.attention import families, fp8, plain, visits
from jaxattn.lowering.attention.layout import Layout
from jaxattn.lowering.attention.operands import Gradients, Operands, Residuals
from jaxattn.lowering.primitive import Call, Op
from jaxattn.lowering.runtime.records import Output
from jaxattn.lowering.sharding.division import Axes

_TOKENS, _HEADS = Axes((None, "heads")), Axes(("heads",))
_NAMED = dict.fromkeys(("q", "k", "v", "q_scales", "k_scales", "v_scales"), _TOKENS) | dict.fromkeys(
    ("slopes", "sinks", "mask", "bias", "dropout_rows"), _HEADS
)
_OPERANDS = Operands._make(_NAMED.get(name, Axes()) for name in Operands._fields)


def _problem(operands: Operands, batch: tuple[int, ...], call: Call) -> AttentionProblem:
    options, bias = call.options, operands.bias
    (q_size, q_heads, head_dim), (kv_size, kv_heads, value_dim) = operands.q.shape[-3:], operands.v.shape[-3:]
    traced = (operands.q_length, operands.kv_length, operands.lower, operands.upper)
    return AttentionProblem(
        *(math.prod(batch), q_size, kv_size, q_heads, kv_heads, head_dim, value_dim),
        itemsize=fp8.result_dtype(operands, options).itemsize,
        exact=options.exact,
        lower=options.lower,
        upper=options.upper,
        irregular=visits.needs_list(operands) or any(x is not None for x in traced),
        bias_itemsize=bias.dtype.itemsize if bias is not None and min(bias.shape[-2:]) > 1 else 0,
        mask=operands.mask is not None,
        dropout=options.dropout_rate > 0,
        deterministic=options.deterministic,
        key_group=options.groups[1],
        value_group=options.groups[2],
        fp8=fp8.shared_flavour(operands),
    )


def _shaped(arrays: Any, like: Any) -> Any:
    return jax.tree.map(lambda x, wanted: x.astype(wanted.dtype).reshape(wanted.shape), arrays, like)


class _Forward(Op):
    """Gives `out [..., Sq, Hq, Dv]` and `lse [..., Hq, Sq]` if the options ask for it."""

    name = "attention"
    registry = families.FORWARD

    def results(self, operands: Operands, call: Call) -> Any:
        batch, (size, heads) = call.batch(operands), operands.q.shape[-3:-1]
        out = jax.ShapeDtypeStruct(
            (*batch, size, heads, operands.v.shape[-1]), fp8.result_dtype(operands, call.options)
        )
        return out, jax.ShapeDtypeStruct((*batch, heads, size), jnp.float32) if call.options.lse else None

    def problem(self, operands: Operands, call: Call) -> AttentionProblem:
        return _problem(operands, call.batch(operands), call)

    def axes(self, operands: Operands, call: Call) -> tuple[Any, Any]:
        return _OPERANDS, (_TOKENS, _HEADS)

    def plain(self, operands: Operands, call: Call) -> Any:
        results = zip(plain.attention(operands, call.options), self.results(operands, call), strict=True)
        return tuple(None if like is None else jnp.broadcast_to(x, like.shape) for x, like in results)

    def kernels(self, operands: Operands, call: Call, config: Any, arch: Architecture) -> Any:
        problem, results = self.problem(operands, call), self.results(operands, call)

        def layout_with(dequantized: str) -> Layout:
            return Layout(
                fp8.dequantized(operands, call.options, dequantized), call.options, call.batch(operands), problem, arch
            )

        if isinstance(config, DecodeAttention):
            out, lse = self.launches(config).forward(layout_with("q"), config)
        else:
            # With many queries, widening an operand once costs less than widening each block for every tile.
            layout, splits = layout_with("v" if config.fp8_products(problem, arch) else "qkv"), config.splits
            rows = Output((splits * problem.examples, problem.q_heads, problem.q_size), jnp.float32)
            out, lse = self.launches(config).forward(
                layout, config, layout.output(results[0], splits), rows if call.options.lse or splits > 1 else None
            )
            if splits > 1:
                out, lse = plain.merge(*(x.reshape(splits, -1, *x.shape[1:]) for x in (out, lse.mT)))
                lse = lse.mT
        return _shaped((out, lse if call.options.lse else None), results)

    def _refuse_derivative(self, *arguments: Any, call: Call) -> NoReturn:
        if call.options.dtype:
            raise TypeError("attention on Quantized operands has no gradient; pass x.dequantize(dtype) in their place")
        super()._refuse_derivative(*arguments, call=call)


class _Backward(Op):
    """Each gradient has the whole batch, except that a shared bias's is summed over all but `vmap`'s axes."""

    name = "attention_grad"
    registry = families.BACKWARD

    def results(self, residuals: Residuals, call: Call) -> Gradients:
        batch = call.batch(residuals)

        def gradient(name: str) -> jax.ShapeDtypeStruct:
            x, kept = getattr(residuals.operands, name), call.mapped_rank if name == "bias" else call.batch_rank
            return jax.ShapeDtypeStruct((*batch[:kept], *x.shape[kept:]), x.dtype)

        return Gradients(**{name: gradient(name) for name in ("q", "k", "v", *call.options.wanted)})

    def problem(self, residuals: Residuals, call: Call) -> AttentionProblem:
        return _problem(residuals.operands, call.batch(residuals), call)

    def axes(self, residuals: Residuals, call: Call) -> tuple[Any, Any]:
        shared = (_TOKENS, _TOKENS, _TOKENS, _HEADS, _HEADS, Axes())
        gradients = Gradients(*(replace(axes, summed=("heads",)) for axes in shared))
        return Residuals._make([_OPERANDS, _TOKENS, _HEADS, _TOKENS, _HEADS]), gradients

    def plain(self, residuals: Residuals, call: Call) -> Gradients:
        wanted = {name: x for name, x in self.results(residuals, call)._asdict().items() if x is not None}
        primals = {name: jnp.broadcast_to(getattr(residuals.operands, name), x.shape) for name, x in wanted.items()}
        (out, lse), pull = jax.vjp(lambda x: plain.attention(residuals.operands._replace(**x), call.options), primals)
        d_lse = jnp.zeros_like(lse) if residuals.d_lse is None else jnp.broadcast_to(residuals.d_lse, lse.shape)
        d_out = jnp.broadcast_to(residuals.d_out, out.shape)
        if call.options.partial:  # Back through the merge with the other keys' results.
            share = jnp.where(lse == -jnp.inf, 0, jnp.exp(lse - residuals.lse))
            d_lse = share * (d_lse + (d_out * (out.astype(jnp.float32) - residuals.out)).sum(-1).mT)
            d_out = (d_out * share.mT[..., None]).astype(d_out.dtype)
        return Gradients(**pull((d_out, d_lse))[0])

    def kernels(self, residuals: Residuals, call: Call, config: Any, arch: Architecture) -> Gradients:
        from jaxattn.lowering.attention.portable import bias_gradient

        operands, wanted, batch = residuals.operands, call.options.wanted, call.batch(residuals)
        problem, results = self.problem(residuals, call), self.results(residuals, call)
        layout = Layout(operands, call.options, batch, problem, arch)
        dq, dk, dv, statistics = self.launches(config).backward(
            *(layout, config, residuals),
            layout.output(operands.q, dtype=jnp.float32 if "scale" in wanted else None),
            layout.output(operands.k, config.splits),
            layout.output(operands.v, config.splits),
        )
        # Sums over the parts of a split, and over query heads that had programs of their own.
        parts = (config.splits, problem.examples, problem.kv_size, problem.kv_heads, -1)
        dk, dv = (x.reshape(*parts, x.shape[-1]).sum((0, 4), dtype=jnp.float32) for x in (dk, dv))
        gradients = Gradients(dq, dk, dv)
        if "scale" in wanted:  # The kernels have left the scale out of dQ.
            dq = dq.reshape(results.q.shape)
            d_scale = jnp.where(dq == 0, 0, dq * operands.q).sum((-3, -2, -1))  # q may be NaN past its length.
            gradients = gradients._replace(q=dq * operands.scale[..., None, None, None], scale=d_scale)
        if "sinks" in wanted:
            delta = statistics.data.reshape(*batch, problem.q_heads, 2, -1)[..., 1, : problem.q_size]
            gradients = gradients._replace(sinks=plain.sinks_gradient(operands.sinks, residuals.lse, delta))
        if "bias" in wanted:
            gradients = gradients._replace(bias=bias_gradient(layout, residuals.d_out, statistics, results.bias.shape))
        return _shaped(gradients, results)


forward = _Forward()
backward = _Backward()
