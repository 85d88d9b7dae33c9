"""Runs attention on checked operands, and defines its gradient."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxattn.configs.attention.decode import DecodeAttention
from jaxattn.configs.attention.hopper import HopperAttention, HopperAttentionGrad
from jaxattn.configs.attention.portable import PortableAttention, PortableAttentionGrad
from jaxattn.lowering.attention import fp8, plain, primitive, user_functions
from jaxattn.lowering.attention.operands import AttentionOperands, AttentionOptions, Gradients, Residuals
from jaxattn.lowering.primitive import Op, own_rules, sum_to, vary_together
from jaxattn.lowering.sharding import partition
from jaxattn.ops.arguments import Implementation, check_config, check_implementation
from jaxattn.ops.derivatives import reverse_only

ATTENTION_CHECKPOINT_NAMES = ("jaxattn_attention_out", "jaxattn_attention_lse")
"""Give these to `jax.checkpoint_policies.save_only_these_names`, and the forward kernel is not run a second time."""

type ForwardConfig = PortableAttention | HopperAttention | DecodeAttention
type BackwardConfig = PortableAttentionGrad | HopperAttentionGrad
type AttentionConfig = ForwardConfig | BackwardConfig | tuple[ForwardConfig | None, BackwardConfig | None] | None
type Results = tuple[jax.Array, plain.Lse]
"""`out`, and the terms of `lse`, or none if it is not wanted."""

_FORWARD, _BACKWARD = primitive.forward.registry.configs, primitive.backward.registry.configs


@dataclass(frozen=True)
class Request:
    """What the caller asked of the two primitive."""

    options: AttentionOptions
    implementation: Implementation
    forward_config: Any
    backward_config: Any

    @classmethod
    def checked(cls, options: AttentionOptions, implementation: Implementation, config: AttentionConfig) -> "Request":
        check_implementation(implementation, config)
        forward: Any
        backward: Any
        if isinstance(config, tuple) and len(config) == 2:
            forward, backward = config
            check_config(forward, *_FORWARD)
            check_config(backward, *_BACKWARD)
        else:
            check_config(config, *_FORWARD, *_BACKWARD)
            forward, backward = (config, None) if isinstance(config, _FORWARD) else (None, config)
        return cls(options, implementation or (None if config is None else "triton"), forward, backward)

    def plain(self, operands: AttentionOperands) -> Results:
        q_heads, kv_heads, options = operands.q.shape[-2], operands.kv.k.rows.shape[-2], self.options
        # XLA gathers if it must group sharded query heads under fewer KV heads than there are devices.
        repeat = partition.outnumbered(operands.kv.k.rows, operands.q, -2)

        def function(operands: AttentionOperands) -> Results:
            if repeat:
                if any(options.groups):
                    operands = fp8.dequantized(operands, options, fp8.holding(options.dtype), "qkv")
                heads = jnp.arange(q_heads) // (q_heads // kv_heads)
                kv = jax.tree.map(
                    lambda x: x.astype(jnp.float32).take(heads, -2, mode="clip").astype(x.dtype), operands.kv
                )
                operands = operands._replace(kv=kv)
            return plain.attention(operands, options)

        return primitive.forward.unbound(function, operands, options, batch_rank=operands.q.ndim - 3)

    def forward(self, operands: AttentionOperands, lse: bool = True) -> Results:
        operands = without_derivatives(operands)
        return self._bind(primitive.forward, operands, replace(self.options, lse=lse), operands.q, self.forward_config)

    def backward(self, residuals: Residuals, wanted: tuple[str, ...]) -> Gradients:
        options = replace(self.options, wanted=wanted)
        gradients = self._bind(primitive.backward, residuals, options, residuals.out, self.backward_config)
        return jax.tree.map(sum_to, gradients, Gradients.primals(residuals.operands, wanted))

    def check_backward(self, operands: AttentionOperands) -> None:
        """So that a bad config raises even if the call is never differentiated."""

        def both(operands: AttentionOperands) -> None:
            out, lse = self.forward(operands)
            self.backward(Residuals(without_derivatives(operands), out, lse, out), ())

        if self.backward_config is not None:
            jax.eval_shape(both, operands)

    def _bind(self, op: Op, operands: Any, options: AttentionOptions, like: jax.Array, config: Any) -> Any:
        return op(operands, options, batch_rank=like.ndim - 3, implementation=self.implementation, config=config)


@jax.tree_util.register_static
class _Wanted(tuple[str, ...]):
    """Carries names from the forward rule to the backward one."""


def attend(
    operands: AttentionOperands,
    options: AttentionOptions,
    return_lse: bool,
    implementation: Implementation,
    config: AttentionConfig,
) -> Any:
    request = Request.checked(options, implementation, config)
    if implementation == "xla":
        out, lse = named(*request.plain(operands))
    elif any(options.groups):
        if request.backward_config is not None:
            raise ValueError("config: attention on Quantized operands has no backward pass to configure")
        out, lse = named(*request.forward(vary_together(operands), return_lse))
    else:
        operands = vary_together(operands)
        request.check_backward(operands)
        out, lse = _attend(request, return_lse, operands)
    return (out, plain.total(lse).mT) if return_lse else out


def without_derivatives(operands: AttentionOperands) -> AttentionOperands:
    return _with_score_fn(operands, slope=None, reads=None)


def _with_score_fn(operands: AttentionOperands, **changes: Any) -> AttentionOperands:
    user = operands.scores.score_fn
    return operands._replace(scores=operands.scores._replace(score_fn=user and user._replace(**changes)))


def named(out: jax.Array, lse: plain.Lse) -> Results:
    return checkpoint_name(out, ATTENTION_CHECKPOINT_NAMES[0]), checkpoint_name(lse, ATTENTION_CHECKPOINT_NAMES[1])


def with_gradient(
    forward: Callable[[Any, AttentionOperands, bool], Results],
    backward: Callable[[Any, Residuals, tuple[str, ...]], Gradients],
) -> Callable[[Any, bool, AttentionOperands], Results]:
    """Joins two passes, whose first argument is static, into one function with a reverse-mode gradient.

    `forward` is told whether to give `lse`, which only the caller or the backward pass can need.
    """

    def primal(static: Any, return_lse: bool, operands: AttentionOperands) -> Results:
        return named(*forward(static, operands, return_lse))

    def forward_rule(static: Any, return_lse: bool, primals: Any) -> Any:
        perturbed = [name for name, x in primals.scores._asdict().items() if getattr(x, "perturbed", False)]
        if "slopes" in perturbed:
            raise TypeError('alibi_slopes has no gradient in the kernels; use stop_gradient, or implementation="xla"')
        operands = custom_vjp_primal_tree_values(primals)
        out, lse = primal(static, True, operands)
        wanted = [name for name in perturbed if jnp.issubdtype(getattr(operands.scores, name).dtype, jnp.floating)]
        if user := primals.scores.score_fn:
            moving = [number for number, x in enumerate(user.arrays) if x.perturbed]
            user_functions.refuse_unknown_derivatives(user, moving)
            operands = _with_score_fn(operands, reads=user.reads.of(moving))
            wanted += ["score_fn"] * bool(operands.scores.score_fn.reads.arrays)
        return (out, lse if return_lse else ()), (operands, out, lse, _Wanted(wanted))

    @own_rules()
    def backward_rule(static: Any, _: bool, saved: Any, cotangents: Any) -> tuple[AttentionOperands]:
        operands, out, lse, wanted = saved
        # The terms of the lse are only ever added up, so each has the cotangent of their sum.
        d_out, d_lse = (None if isinstance(x, SymbolicZero) else x for x in (cotangents[0], [*cotangents[1], None][0]))
        residuals = Residuals(operands, out, lse, jnp.zeros_like(out) if d_out is None else d_out, d_lse)
        blank = without_derivatives(jax.tree.map(lambda _: None, operands))
        return (backward(static, residuals, tuple(wanted)).put_into(blank),)

    function = jax.custom_vjp(primal, nondiff_argnums=(0, 1))
    function.defvjp(forward_rule, backward_rule, symbolic_zeros=True)
    return lambda static, return_lse, operands: function(static, return_lse, reverse_only(operands))


_attend = with_gradient(Request.forward, Request.backward)
