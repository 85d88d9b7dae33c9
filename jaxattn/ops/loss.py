"""`linear_cross_entropy`."""

import functools
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.typing import ArrayLike

from jaxattn.configs.loss import LossConfig
from jaxattn.lowering.loss import plain
from jaxattn.lowering.loss.operands import LossOperands, LossOptions, LossResults
from jaxattn.lowering.loss.primitive import loss_op
from jaxattn.lowering.primitive import own_rules, sum_to, vary_together
from jaxattn.ops import arguments
from jaxattn.ops.derivatives import reverse_only
from jaxattn.ops.gradients import as_wanted, wanted_types


def linear_cross_entropy(
    x: ArrayLike,
    w: ArrayLike,
    labels: ArrayLike,
    *,
    transpose_w: bool = False,
    weights: ArrayLike | None = None,
    softcap: float | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    reduction: Literal["mean", "sum", "none"] = "mean",
    implementation: arguments.Implementation = None,
    config: LossConfig | None = None,
) -> jax.Array:
    """The softmax cross-entropy of the logits `x @ w`, which are made a chunk of tokens at a time.

    The logits have x's dtype, and all that follows is in fp32. It has a gradient in `x`, `w` and `weights`.

    Args:
        x: `[..., D]`, in float16, bfloat16 or float32.
        w: `[D, V]`, in the same dtype.
        labels: Integers `[...]`. A token with a negative one is left out, whatever its row and weight hold. A label of
            V or more gives NaN.
        transpose_w: `w` is `[V, D]`, as an embedding is.
        weights: `[...]`, which multiply the tokens' losses. A boolean or integer mask will do.
        softcap: The logits become `softcap * tanh(logits / softcap)`.
        label_smoothing: The share of the target that is spread evenly over the vocabulary.
        z_loss: Adds this multiple of `logsumexp(logits) ** 2` to each token's loss.
        reduction: `"mean"` divides the sum by the counted tokens' weights, and is 0 if there are none. `"none"` gives
            `[...]`, and its gradient makes the logits again.
        implementation: `None`, `"triton"` for a kernel, or `"xla"` for plain JAX, which holds all the logits.
        config: Forces a chunk size and a tiling.
    """
    arguments.check_implementation(implementation, config)
    arguments.check_config(config, LossConfig)
    x, w = arguments.float_operands(x=x, w=w)
    options = _options(transpose_w, softcap, label_smoothing, z_loss, arguments.needs_true_fp32(x.dtype))
    _check_shapes(x, w, options)
    if not isinstance(reduction, str) or reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", got {reduction!r}')

    with own_rules():
        labels = _labels(labels, x)
        factors = _factors(weights, labels, mean=reduction == "mean")
        operands = vary_together(LossOperands(w, x, labels[..., None], factors[..., None]))
        how, unweighted = _How(options, implementation, config), operands._replace(factors=None)
        if implementation == "xla":
            losses = loss_op.unbound(functools.partial(_plain, options), unweighted, options, batch_rank=0).losses
        elif reduction == "none":
            losses = _losses(reverse_only(unweighted), how)
        else:
            return _weighted_sum(reverse_only(operands), how)
        weighted = _weighted(losses, operands.factors)[..., 0]
        return weighted if reduction == "none" else weighted.sum()


def _plain(options: LossOptions, operands: LossOperands) -> LossResults:
    return LossResults(plain.from_all_logits(operands, options), None, None)


def _weighted(losses: jax.Array, factors: Any) -> jax.Array:
    """The losses lie as the op's division left them, and the product as the caller's labels do."""
    return sum_to(losses, jax.typeof(factors)) * factors


@dataclass(frozen=True)
class _How:
    options: LossOptions
    implementation: arguments.Implementation
    config: LossConfig | None

    def run(self, operands: LossOperands, *, dw: bool = False, dx: bool = False) -> LossResults:
        operands = operands if dw or dx else operands._replace(factors=None)
        options = replace(self.options, w_gradient=dw, x_gradient=dx)
        return loss_op(operands, options, batch_rank=0, implementation=self.implementation, config=self.config)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _weighted_sum(operands: LossOperands, how: _How) -> jax.Array:
    """Its cotangent is one number. So the forward pass makes the gradients while it has the logits."""
    return _weighted(how.run(operands).losses, operands.factors).sum()


def _weighted_sum_forward(primals: Any, how: _How) -> Any:
    operands = custom_vjp_primal_tree_values(primals)
    losses, dw, dx = how.run(operands, dw=primals.w.perturbed, dx=primals.x.perturbed)
    gradients = dw, dx, None, losses if primals.factors.perturbed else None
    return _weighted(losses, operands.factors).sum(), {wanted_types(primals): gradients}


def _weighted_sum_backward(how: _How, residuals: Any, cotangent: Any) -> tuple[LossOperands | None]:
    [(wanted, gradients)] = residuals.items()
    if isinstance(cotangent, SymbolicZero):
        return (None,)
    return (LossOperands(*as_wanted(jax.tree.map(lambda gradient: gradient * cotangent, gradients), wanted)),)


_weighted_sum.defvjp(_weighted_sum_forward, _weighted_sum_backward, symbolic_zeros=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _losses(operands: LossOperands, how: _How) -> jax.Array:
    return how.run(operands).losses


def _losses_forward(primals: Any, how: _How) -> Any:
    operands = custom_vjp_primal_tree_values(primals)
    return _losses(operands, how), {wanted_types(primals): operands}


def _losses_backward(how: _How, residuals: Any, cotangent: Any) -> tuple[LossOperands | None]:
    [(wanted, operands)] = residuals.items()
    if isinstance(cotangent, SymbolicZero):
        return (None,)
    _, dw, dx = how.run(operands._replace(factors=cotangent), dw=wanted[0] is not None, dx=wanted[1] is not None)
    return (LossOperands(*as_wanted((dw, dx, None, None), wanted)),)


_losses.defvjp(_losses_forward, _losses_backward, symbolic_zeros=True)


def _options(transpose_w: Any, softcap: Any, label_smoothing: Any, z_loss: Any, exact: bool) -> LossOptions:
    if softcap is not None and (softcap := arguments.static_number("softcap", softcap)) <= 0:
        raise ValueError(f"softcap must be positive, or None, got {softcap}")
    if not 0 <= (label_smoothing := arguments.static_number("label_smoothing", label_smoothing)) <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, got {label_smoothing}")
    if (z_loss := arguments.static_number("z_loss", z_loss)) < 0:
        raise ValueError(f"z_loss must be 0 or more, got {z_loss}")
    return LossOptions(arguments.flag("transpose_w", transpose_w), softcap, label_smoothing, z_loss, exact)


def _check_shapes(x: jax.Array, w: jax.Array, options: LossOptions) -> None:
    if x.ndim == 0:
        raise ValueError("x must have shape [..., D], got a scalar")
    if w.ndim != 2 or w.shape[options.transpose_w] != x.shape[-1]:
        expected = f"[V, {x.shape[-1]}]" if options.transpose_w else f"[{x.shape[-1]}, V]"
        raise ValueError(f"w must have shape {expected} with transpose_w={options.transpose_w}, got {w.shape}")


def _labels(value: Any, x: jax.Array) -> jax.Array:
    # A label too wide for int32 must not wrap around into the vocabulary.
    top = np.iinfo(np.int32).max
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "iu" and value.itemsize == 8:
        value = value.clip(-1, top)
    labels = arguments.array("labels", value, "integer")
    if labels.shape != x.shape[:-1]:
        raise ValueError(f"labels must have shape {x.shape[:-1]}, one for each row of x, got {labels.shape}")
    if (limits := jnp.iinfo(labels.dtype)).max > top:
        labels = labels.clip(max(limits.min, -1), top)
    return labels.astype(jnp.int32)


def _factors(weights: Any, labels: jax.Array, *, mean: bool) -> jax.Array:
    """What each token's loss is multiplied by."""
    factors = (labels >= 0).astype(jnp.float32)
    if weights is not None:
        is_mask = getattr(weights, "dtype", np.dtype(float)).kind in "biu"
        weights = jnp.asarray(weights) if is_mask else arguments.array("weights", weights, "floating")
        if weights.shape != labels.shape:
            raise ValueError(f"weights must have the shape of labels, {labels.shape}, got {weights.shape}")
        factors = plain.counted(weights.astype(jnp.float32), labels)
    return factors / jnp.where(factors.any(), factors.sum(), 1) if mean else factors
