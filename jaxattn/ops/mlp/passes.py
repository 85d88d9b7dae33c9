"""The MLP's forward and backward passes.

The backward pass starts with `dy @ down.T`, whose epilogue turns that into the gradient of the up product. There are
three ways to leave it what it needs:

- A smooth activation keeps only its inputs. The epilogue works out the slopes, and the hidden array again.
- Any other keeps its slopes and the hidden array, since a rounded input could cross the edge of a clamp. So does FP8,
  where the hidden array is quantised anyway.
- One whose slopes no kernel can give, or whose own arrays need gradients, is left to JAX.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxattn.formats import SCALE_BLOCK
from jaxattn.lowering.functions.records import continuous
from jaxattn.lowering.functions.tracing import Traced
from jaxattn.lowering.gemm import epilogues, plain
from jaxattn.lowering.gemm.derivatives import kept_dtype
from jaxattn.lowering.gemm.operands import GemmOperands, GemmOptions
from jaxattn.lowering.primitive import sum_to
from jaxattn.ops.gradients import wanted_of
from jaxattn.ops.mlp.products import Factor, Products


class MlpOperands(NamedTuple):
    """All have the batch axes of `x [..., M, D]`."""

    x: Any
    up: tuple[Any, ...]
    """One matrix, or a pair."""
    down: Any
    up_bias: tuple[Any, ...]
    """One for each matrix, or none."""
    down_bias: Any
    residual: Any
    arrays: Any = ()
    """Those that the activation closes over."""
    norm_weight: Any = None
    """Only `primal` takes one."""


@dataclass(frozen=True)
class MlpOptions:
    activation: Traced
    out_dtype: Any
    products: Products


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Fused:
    """The activation's backward pass, as an epilogue. Its outputs are the inputs' gradients, and maybe the value."""

    sources: tuple[jax.Array, ...]
    arrays: tuple[jax.Array, ...]
    function: Traced = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Kept:
    """The first four are factors. Each is None unless a gradient needs it."""

    x: Any
    up: list[Factor | None]
    hidden: Any
    down: Factor
    activation: Any
    """A `_Fused`, or JAX's own pullback."""
    wanted: MlpOperands = field(metadata={"static": True})
    """The type of each gradient that is asked for, and None for the rest."""


def primal(operands: MlpOperands, options: MlpOptions) -> jax.Array:
    products = options.products
    x = products.factors(operands.x, across=1, down=None).across
    up = [products.factors(w, across=None, down=SCALE_BLOCK).down for w in operands.up]
    more = {"bias": as_operand(operands.up_bias), "arrays": operands.arrays, "norm_weight": operands.norm_weight}
    [hidden] = products.multiply(x, up, products.dtype, options.activation, narrowed=1, **more)
    hidden = products.inner_factors(hidden, across=True, down=None).across
    return _down(hidden, products.factors(operands.down, across=None, down=SCALE_BLOCK).down, operands, options)


def as_operand(parts: tuple[Any, ...]) -> Any:
    """None, the only one, or the pair."""
    return parts[0] if len(parts) == 1 else parts or None


def _down(hidden: Any, down: Factor, operands: MlpOperands, options: MlpOptions) -> jax.Array:
    more = {"bias": operands.down_bias, "residual": operands.residual}
    return options.products.multiply(hidden, [down], options.out_dtype, **more)[0]


def _forward(primals: MlpOperands, options: MlpOptions) -> tuple[jax.Array, _Kept]:
    operands, wanted, products = custom_vjp_primal_tree_values(primals), wanted_of(primals, "mlp"), options.products
    x = products.factors(operands.x, across=1, down=1 if any(wanted.up) else None)
    up = [products.factors(w, across=SCALE_BLOCK if wanted.x else None, down=SCALE_BLOCK) for w in operands.up]
    down = products.factors(operands.down, across=SCALE_BLOCK, down=SCALE_BLOCK)
    value, activation = _activated(x.across, [w.down for w in up], operands, options, wanted)
    recomputed = isinstance(activation, _Fused) and len(activation.function.function.outputs) > len(activation.sources)
    hidden = products.inner_factors(value, across=True, down=1 if wanted.down and not recomputed else None)
    kept = _Kept(x.down, [w.across for w in up], hidden.down, down.across, activation, wanted)
    return _down(hidden.across, down.down, operands, options), kept


def _activated(
    x: Factor, up: Sequence[Factor], operands: MlpOperands, options: MlpOptions, wanted: MlpOperands
) -> tuple[jax.Array, Any]:
    """The hidden array, and what the activation's backward pass needs."""
    products, activation = options.products, options.activation
    sloped = None if any(wanted.arrays) else activation.with_slopes(jnp.float32, operands.arrays, operands.x.ndim - 2)
    if sloped is None:
        biases = operands.up_bias or [None] * len(up)
        inputs = [products.multiply(x, [w], jnp.float32, bias=bias)[0] for w, bias in zip(up, biases, strict=True)]
        return jax.vjp(
            functools.partial(_as_traced, GemmOptions(products.dtype, activation=activation)), inputs, operands.arrays
        )
    function, arrays = sloped[0].function, sloped[1]
    smooth = products.fp8 is None and continuous(function) is function
    forward = Traced(epilogues.keeping(function, kept_dtype(products.dtype), inputs=smooth))
    value, *kept = products.multiply(
        x, up, products.dtype, forward, narrowed=1, bias=as_operand(operands.up_bias), arrays=arrays
    )
    if smooth:
        return value, _Fused(tuple(kept), arrays, Traced(epilogues.gradient_from_inputs(function, products.dtype)))
    return value, _Fused(tuple(kept), (), Traced(epilogues.gradient_from_slopes(len(kept), products.dtype)))


def _as_traced(options: GemmOptions, products: Sequence[jax.Array], arrays: Any) -> jax.Array:
    return plain.activated_as_traced(plain.halves(products, options), GemmOperands(None, None, arrays=arrays), options)[
        0
    ]


def _backward(options: MlpOptions, kept: _Kept, cotangent: Any) -> tuple[MlpOperands]:
    products, wanted = replace(options.products, invariant=False), kept.wanted
    if isinstance(cotangent, SymbolicZero):
        return (MlpOperands._make([None] * len(wanted)),)
    dy = products.factors(cotangent, across=1, down=SCALE_BLOCK if wanted.down else None)
    d_inner, hidden, d_arrays = _through_activation(dy.across, kept, products)
    dx: Any = None
    d_up = []
    for gradient, weights, like in zip(d_inner, kept.up, wanted.up, strict=True):
        dz = products.inner_factors(gradient, across=bool(wanted.x), down=SCALE_BLOCK if like else None)
        d_up.append(like and products.weight_gradient(kept.x, dz.down, like))
        if weights is not None:
            [dx] = products.multiply(dz.across, [weights], products.dtype, residual=dx)
    gradients = MlpOperands(
        x=wanted.x and sum_to(dx, wanted.x),
        up=tuple(d_up),
        down=wanted.down and products.weight_gradient(hidden, dy.down, wanted.down),
        up_bias=tuple(map(_bias_gradient, d_inner, wanted.up_bias)),
        down_bias=_bias_gradient(cotangent, wanted.down_bias),
        residual=wanted.residual and sum_to(cotangent, wanted.residual),
        arrays=tuple(like and gradient for gradient, like in zip(d_arrays, wanted.arrays, strict=True)),
    )
    return (gradients,)


def _through_activation(dy: Factor, kept: _Kept, products: Products) -> tuple[Sequence[jax.Array], Any, Sequence[Any]]:
    """The gradient of each matrix's up product, the hidden array as a factor, and the gradients of the arrays."""
    rule, matrices = kept.activation, len(kept.up)
    if not isinstance(rule, _Fused):
        d_inner, d_arrays = rule(products.multiply(dy, [kept.down], products.dtype)[0])
        return d_inner, kept.hidden, d_arrays
    results = products.multiply(
        dy,
        [kept.down],
        products.dtype,
        rule.function,
        joined=len(rule.sources) > matrices,
        narrowed=0 if any(kept.wanted.up_bias) else matrices,  # A bias's gradient sums it unrounded.
        sources=rule.sources,
        arrays=rule.arrays,
    )
    hidden = Factor(results[-1], k_first=True) if len(results) > matrices else kept.hidden
    return results[:matrices], hidden, [None] * len(kept.wanted.arrays)


def _bias_gradient(cotangent: jax.Array, like: Any) -> jax.Array | None:
    return None if like is None else sum_to(cotangent.sum(-2, jnp.float32), like)


fused = jax.custom_vjp(primal, nondiff_argnums=(1,))
fused.defvjp(_forward, _backward, symbolic_zeros=True)
