"""`rms_norm`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.typing import ArrayLike, DTypeLike

from jaxattn.configs.norm import NormConfig
from jaxattn.lowering.norm import plain
from jaxattn.lowering.norm.operands import NormGradOperands, NormGradOptions, NormOperands, NormOptions
from jaxattn.lowering.norm.primitive import backward_op, forward_op
from jaxattn.lowering.primitive import vary_together
from jaxattn.lowering.quantize.operands import FP8_DTYPES, Quantized, Scheme
from jaxattn.ops import arguments
from jaxattn.ops.derivatives import not_differentiable, reverse_only
from jaxattn.ops.gradients import as_wanted, wanted_types

_FLOAT_DTYPES = tuple(map(jnp.dtype, arguments.KERNEL_DTYPES))


def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
    residual: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    group_size: int | None = None,
    batch_invariant: bool = False,
    implementation: arguments.Implementation = None,
    config: NormConfig | None = None,
) -> Any:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, over the last axis.

    It works in fp32 and rounds once. It has a gradient in `x`, `weight` and `residual`.

    Args:
        x: `[..., D]`, in float16, bfloat16 or float32.
        weight: `[D]`, of any floating type.
        eps: Static.
        residual: Of x's shape. `x + residual` is then normalised, and is float32 if their dtypes differ.
        out_dtype: Of the normed array; by default x's. An FP8 type makes it a `Quantized` with block `(group_size,)`,
            which has no derivative.
        group_size: Channels that share an FP8 scale. The default is the whole row, and the last group may be short.
        batch_invariant: Gives each row the same bits, however many rows there are.
        implementation: `None`, `"triton"` for a kernel, or `"xla"` for plain JAX.
        config: Forces a tiling.

    Returns:
        The normed array, or with a `residual`, `(normed, x + residual)`.
    """
    arguments.check_implementation(implementation, config)
    arguments.check_config(config, NormConfig)
    batch_invariant = arguments.flag("batch_invariant", batch_invariant)
    implementation = arguments.invariant_implementation(batch_invariant, implementation)
    [x] = arguments.float_operands(x=x)
    if x.ndim == 0:
        raise ValueError("x must have shape [..., D], got a scalar")
    if (eps := arguments.static_number("eps", eps)) < 0:
        raise ValueError(f"eps must be 0 or more, got {eps}")
    options = NormOptions(eps, _output(x.dtype if out_dtype is None else out_dtype, group_size), batch_invariant)
    operands = vary_together(NormOperands(x, _weight(weight, x), _residual(residual, x)))

    if implementation == "xla":
        function = functools.partial(plain.forward, options=options)
        normed, total = forward_op.unbound(function, operands, options, batch_rank=0)
    else:
        normed, total = _fused(reverse_only(operands), options, implementation, config)
    if isinstance(normed, Quantized):
        normed = not_differentiable(jax.lax.stop_gradient(normed), operands)
    return normed if total is None else (normed, total)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _fused(
    operands: NormOperands, options: NormOptions, implementation: arguments.Implementation, config: NormConfig | None
) -> Any:
    return forward_op(operands, options, batch_rank=0, implementation=implementation, config=config)


def _fused_forward(
    primals: Any, options: NormOptions, implementation: arguments.Implementation, config: NormConfig | None
) -> Any:
    operands = custom_vjp_primal_tree_values(primals)
    normed, total = _fused(operands, options, implementation, config)
    return (normed, total), {wanted_types(primals): (operands.x if total is None else total, operands.weight)}


def _fused_backward(
    options: NormOptions,
    implementation: arguments.Implementation,
    config: NormConfig | None,
    residuals: Any,
    cotangents: Any,
) -> tuple[NormOperands]:
    [(wanted, (x, weight))] = residuals.items()
    d_normed, d_total = (None if isinstance(d, SymbolicZero | Quantized) else d for d in cotangents)
    dtypes = tuple(dict.fromkeys(like.dtype for like in wanted[::2] if like is not None))
    dx, d_weight = [d_total] * len(dtypes), None
    if d_normed is not None:
        dx, d_weight = backward_op(
            NormGradOperands(x, weight, d_normed, d_total if dtypes else None),
            NormGradOptions(options.eps, dtypes, weight_gradient=wanted[1] is not None),
            batch_rank=0,
            implementation=implementation,
            config=config,
        )
    d_x, d_residual = (None if like is None else dx[dtypes.index(like.dtype)] for like in wanted[::2])
    return (NormOperands(*as_wanted((d_x, d_weight, d_residual), wanted)),)


_fused.defvjp(_fused_forward, _fused_backward, symbolic_zeros=True)


def _weight(value: Any, x: jax.Array) -> jax.Array | None:
    if value is None:
        return None
    weight = arguments.array("weight", value, "floating")
    if weight.shape != x.shape[-1:]:
        raise ValueError(f"weight must have the shape of x's last axis, {x.shape[-1:]}, got {weight.shape}")
    return weight if weight.dtype in _FLOAT_DTYPES else weight.astype(jnp.float32)


def _residual(value: Any, x: jax.Array) -> jax.Array | None:
    if value is None:
        return None
    [residual] = arguments.float_operands(residual=value)
    if residual.shape != x.shape:
        raise ValueError(f"residual must have the shape of x, {x.shape}, got {residual.shape}")
    return residual


def _output(out_dtype: Any, group_size: Any) -> np.dtype | Scheme:
    dtype = arguments.one_of("out_dtype", out_dtype, (*_FLOAT_DTYPES, *FP8_DTYPES))
    if group_size is not None:
        if not isinstance(group_size, int | np.integer) or isinstance(group_size, bool):
            raise TypeError(f"group_size must be a static integer or None, got {type(group_size).__name__}")
        if group_size < 1:
            raise ValueError(f"group_size must be positive, got {group_size}")
        if dtype not in FP8_DTYPES:
            raise ValueError(f"group_size={group_size} needs an FP8 type in out_dtype, got {dtype}")
    return Scheme((group_size and int(group_size),), dtype, jnp.dtype(jnp.float32)) if dtype in FP8_DTYPES else dtype
