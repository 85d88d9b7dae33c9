"""Runs attention on checked operands, and defines its gradient."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxattn.configs.attention.hopper import HopperAttention, HopperAttentionGrad
from jaxattn.configs.attention.portable import PortableAttention, PortableAttentionGrad
from jaxattn.lowering.attention import plain, primitives
from jaxattn.lowering.attention.operands import Operands, Options, Residuals
from jaxattn.lowering.primitive import Op, vary_together
from jaxattn.ops.arguments import Implementation, check_config, check_implementation
from jaxattn.ops.derivatives import reverse_only

ATTENTION_CHECKPOINT_NAMES = ("jaxattn_attention_out", "jaxattn_attention_lse")
"""Give these to `jax.checkpoint_policies.save_only_these_names`, and the forward kernel is not run a second time."""

type ForwardConfig = PortableAttention | HopperAttention
type BackwardConfig = PortableAttentionGrad | HopperAttentionGrad
type AttentionConfig = ForwardConfig | BackwardConfig | tuple[ForwardConfig | None, BackwardConfig | None] | None

_FORWARD, _BACKWARD = (PortableAttention, HopperAttention), (PortableAttentionGrad, HopperAttentionGrad)


@dataclass(frozen=True)
class _Request:
    options: Options
    kernels_only: bool
    forward: Any
    backward: Any

    def bind(self, op: Op, operands: Any, batch_rank: int, config: Any) -> Any:
        return op(operands, self.options, batch_rank=batch_rank, kernels_only=self.kernels_only, config=config)


@jax.tree_util.register_static
class _Wanted(tuple[str, ...]):
    """Carries names from the forward rule to the backward one."""


def attend(
    operands: Operands, options: Options, return_lse: bool, implementation: Implementation, config: AttentionConfig
) -> Any:
    check_implementation(implementation, config)
    if isinstance(config, tuple) and len(config) == 2:
        forward, backward = config
        check_config(forward, *_FORWARD)
        check_config(backward, *_BACKWARD)
    else:
        check_config(config, *_FORWARD, *_BACKWARD)
        forward, backward = (config, None) if isinstance(config, _FORWARD) else (None, config)
    if implementation == "xla":
        out, lse = _named(*plain.attention(operands, options))
    else:
        operands = vary_together(operands)
        request = _Request(options, implementation == "triton" or config is not None, forward, backward)
        if backward is not None:  # Checked now, although the call may never be differentiated.
            jax.eval_shape(functools.partial(_check_backward, request), operands)
        out, lse = _attend(request, reverse_only(operands))
    return (out, lse.mT) if return_lse else out


def _named(out: jax.Array, lse: jax.Array) -> tuple[jax.Array, jax.Array]:
    return checkpoint_name(out, ATTENTION_CHECKPOINT_NAMES[0]), checkpoint_name(lse, ATTENTION_CHECKPOINT_NAMES[1])


def _forward(request: _Request, operands: Operands) -> tuple[jax.Array, jax.Array]:
    return _named(*request.bind(primitives.forward, operands, operands.q.ndim - 3, request.forward))


def _check_backward(request: _Request, operands: Operands) -> None:
    out, lse = _forward(request, operands)
    request.bind(primitives.backward, Residuals(operands, out, lse, out, None), out.ndim - 3, request.backward)


def _forward_rule(request: _Request, primals: Any) -> Any:
    perturbed = [name for name, x in primals._asdict().items() if x is not None and x.perturbed]
    if "slopes" in perturbed:
        raise TypeError('alibi_slopes has no gradient in the kernels; use stop_gradient, or implementation="xla"')
    operands = custom_vjp_primal_tree_values(primals)
    out, lse = _forward(request, operands)
    return (out, lse), (operands, out, lse, _Wanted(name for name in ("bias", "sinks", "scale") if name in perturbed))


def _backward_rule(request: _Request, saved: Any, cotangents: Any) -> tuple[Operands]:
    operands, out, lse, wanted = saved
    d_out, d_lse = (None if isinstance(x, SymbolicZero) else x for x in cotangents)
    residuals = Residuals(operands, out, lse, jnp.zeros_like(out) if d_out is None else d_out, d_lse)
    request = replace(request, options=replace(request.options, wanted=tuple(wanted)))
    gradients = request.bind(primitives.backward, residuals, out.ndim - 3, request.backward)
    return (Operands(**gradients._asdict()),)


_attend = jax.custom_vjp(_forward, nondiff_argnums=(0,))
_attend.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)
