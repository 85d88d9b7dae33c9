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
from jaxattn.lowering.attention import fp8, plain, primitive
from jaxattn.lowering.attention.operands import Gradients, Operands, Options, Residuals
from jaxattn.lowering.primitive import Op, sum_to, vary_together
from jaxattn.lowering.sharding import partition
from jaxattn.ops.arguments import Implementation, check_config, check_implementation
from jaxattn.ops.derivatives import reverse_only

ATTENTION_CHECKPOINT_NAMES = ("jaxattn_attention_out", "jaxattn_attention_lse")
"""Give these to `jax.checkpoint_policies.save_only_these_names`, and the forward kernel is not run a second time."""

type ForwardConfig = PortableAttention | HopperAttention | DecodeAttention
type BackwardConfig = PortableAttentionGrad | HopperAttentionGrad
type AttentionConfig = ForwardConfig | BackwardConfig | tuple[ForwardConfig | None, BackwardConfig | None] | None
type Results = tuple[jax.Array, Any]
"""`out`, and `lse` or None."""

_FORWARD, _BACKWARD = (
    (PortableAttention, HopperAttention, DecodeAttention),
    (PortableAttentionGrad, HopperAttentionGrad),
)


@dataclass(frozen=True)
class Request:
    """What the caller asked of the two primitive."""

    options: Options
    implementation: Implementation
    forward_config: Any
    backward_config: Any

    @classmethod
    def checked(cls, options: Options, implementation: Implementation, config: AttentionConfig) -> "Request":
        check_implementation(implementation, config)
        if isinstance(config, tuple) and len(config) == 2:
            forward, backward = config
            check_config(forward, *_FORWARD)
            check_config(backward, *_BACKWARD)
        else:
            check_config(config, *_FORWARD, *_BACKWARD)
            forward, backward = (config, None) if isinstance(config, _FORWARD) else (None, config)
        return cls(options, implementation or (None if config is None else "triton"), forward, backward)

    def plain(self, operands: Operands) -> tuple[jax.Array, jax.Array]:
        q_heads, kv_heads = operands.q.shape[-2], operands.k.shape[-2]
        # XLA gathers if it must group sharded query heads under fewer KV heads than there are devices.
        repeat = partition.outnumbered(operands.k, operands.q, -2)

        def function(operands: Operands) -> tuple[jax.Array, jax.Array]:
            if repeat:
                operands = fp8.dequantized(operands, self.options)
                heads = jnp.arange(q_heads) // (q_heads // kv_heads)
                k, v = (x.astype(jnp.float32).take(heads, -2, mode="clip").astype(x.dtype) for x in operands[1:3])
                operands = operands._replace(k=k, v=v)
            return plain.attention(operands, self.options)

        return primitive.forward.unbound(function, operands, self.options, batch_rank=operands.q.ndim - 3)

    def forward(self, operands: Operands, lse: bool = True) -> Results:
        return self._bind(primitive.forward, operands, replace(self.options, lse=lse), operands.q, self.forward_config)

    def backward(self, residuals: Residuals, wanted: tuple[str, ...]) -> Gradients:
        options = replace(self.options, wanted=wanted)
        gradients = self._bind(primitive.backward, residuals, options, residuals.out, self.backward_config)
        return jax.tree.map(
            sum_to,
            gradients,
            Gradients(**{name: getattr(residuals.operands, name) for name in ("q", "k", "v", *wanted)}),
        )

    def check_backward(self, operands: Operands) -> None:
        """So that a bad config raises even if the call is never differentiated."""

        def both(operands: Operands) -> None:
            out, lse = self.forward(operands)
            self.backward(Residuals(operands, out, lse, out, None), ())

        if self.backward_config is not None:
            jax.eval_shape(both, operands)

    def _bind(self, op: Op, operands: Any, options: Options, like: jax.Array, config: Any) -> Any:
        return op(operands, options, batch_rank=like.ndim - 3, implementation=self.implementation, config=config)


@jax.tree_util.register_static
class _Wanted(tuple[str, ...]):
    """Carries names from the forward rule to the backward one."""


def attend(
    operands: Operands, options: Options, return_lse: bool, implementation: Implementation, config: AttentionConfig
) -> Any:
    request = Request.checked(options, implementation, config)
    if implementation == "xla":
        out, lse = named(*request.plain(operands))
    elif options.dtype:
        if request.backward_config is not None:
            raise ValueError("config: attention on Quantized operands has no backward pass to configure")
        out, lse = named(*request.forward(vary_together(operands), return_lse))
    else:
        operands = vary_together(operands)
        request.check_backward(operands)
        out, lse = _attend(request, return_lse, operands)
    return (out, lse.mT) if return_lse else out


def named(out: jax.Array, lse: Any) -> Results:
    return checkpoint_name(out, ATTENTION_CHECKPOINT_NAMES[0]), checkpoint_name(lse, ATTENTION_CHECKPOINT_NAMES[1])


def with_gradient(
    forward: Callable[[Any, Operands, bool], Results], backward: Callable[[Any, Residuals, tuple[str, ...]], Gradients]
) -> Callable[[Any, bool, Operands], Results]:
    """Joins two passes, whose first argument is static, into one function with a reverse-mode gradient.

    `forward` is told whether to give `lse`, which only the caller or the backward pass can need.
    """

    def primal(static: Any, return_lse: bool, operands: Operands) -> Results:
        return named(*forward(static, operands, return_lse))

    def forward_rule(static: Any, return_lse: bool, primals: Any) -> Any:
        perturbed = [name for name, x in primals._asdict().items() if x is not None and x.perturbed]
        if "slopes" in perturbed:
            raise TypeError('alibi_slopes has no gradient in the kernels; use stop_gradient, or implementation="xla"')
        operands = custom_vjp_primal_tree_values(primals)
        out, lse = primal(static, True, operands)
        wanted = _Wanted(name for name in ("bias", "sinks", "scale") if name in perturbed)
        return (out, lse if return_lse else None), (operands, out, lse, wanted)

    def backward_rule(static: Any, _: bool, saved: Any, cotangents: Any) -> tuple[Operands]:
        operands, out, lse, wanted = saved
        d_out, d_lse = (None if isinstance(x, SymbolicZero) else x for x in cotangents)
        residuals = Residuals(operands, out, lse, jnp.zeros_like(out) if d_out is None else d_out, d_lse)
        return (Operands(**backward(static, residuals, tuple(wanted))._asdict()),)

    function = jax.custom_vjp(primal, nondiff_argnums=(0, 1))
    function.defvjp(forward_rule, backward_rule, symbolic_zeros=True)
    return lambda static, return_lse, operands: function(static, return_lse, reverse_only(operands))


_attend = with_gradient(Request.forward, Request.backward)
