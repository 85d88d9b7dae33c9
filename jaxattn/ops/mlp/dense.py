"""`mlp`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxattn.configs.gemm import CONFIGS, GemmConfig
from jaxattn.lowering.gemm.operands import GemmOperands, GemmOptions, unpaired
from jaxattn.lowering.gemm.primitive import gemm_op
from jaxattn.lowering.primitive import vary_together
from jaxattn.lowering.quantize.operands import FP8_DTYPES, Quantized
from jaxattn.ops import activations, arguments
from jaxattn.ops import weights as check
from jaxattn.ops.activations import Activation
from jaxattn.ops.derivatives import differentiated_as, reverse_only
from jaxattn.ops.mlp.passes import MlpOperands, MlpOptions, as_operand, fused, primal
from jaxattn.ops.mlp.products import Products
from jaxattn.ops.weights import DEFAULT_EPS, Matrix, OrPair

COMPUTE_DTYPES = (*map(np.dtype, arguments.KERNEL_DTYPES), *FP8_DTYPES)


def mlp(
    x: ArrayLike,
    up: OrPair[Matrix],
    down: Matrix,
    *,
    activation: Activation | None = "swiglu",
    up_bias: OrPair[ArrayLike] | None = None,
    down_bias: ArrayLike | None = None,
    norm_weight: ArrayLike | None = None,
    eps: float = DEFAULT_EPS,
    residual: ArrayLike | None = None,
    compute_dtype: DTypeLike | None = None,
    batch_invariant: bool = False,
    implementation: arguments.Implementation = None,
    config: GemmConfig | None = None,
) -> jax.Array:
    """`activation(x @ up + up_bias) @ down + down_bias + residual`, with a fused gradient of its own.

    Args:
        x: `[..., D]`, float16, bfloat16 or float32.
        up: `[D, F]`, of x's dtype or `Quantized`. For a gated activation it is `[D, 2F]` with the gate first, or a
            pair `(gate, up)` of `[D, F]`.
        down: `[F, N]`, likewise. N is usually D.
        activation: As in `gemm`.
        up_bias: One for each column of `up`, and a pair if that is one.
        down_bias: `[N]`.
        norm_weight: `[D]`. `x` first goes through `rms_norm` with it.
        eps: The norm's.
        residual: In the shape of the result, which is float32 if this has another dtype than `x`.
        compute_dtype: What the products multiply, those of the gradient too. FP8 takes its scales from the data in
            this call. The result and the gradients keep their dtypes.
        batch_invariant: As in `gemm`.
        implementation: `None` for the fastest backend known for each product, `"triton"` for kernels, `"portable"` for
            the plain-Triton kernels, or `"xla"` for plain JAX.
        config: Forces the kernel and tiling of the two products that hold the activation and its derivative.
    """
    arguments.check_implementation(implementation, config)
    arguments.check_config(config, *CONFIGS)
    batch_invariant = arguments.flag("batch_invariant", batch_invariant)
    implementation = arguments.invariant_implementation(batch_invariant, implementation)
    if isinstance(x, Quantized):
        raise TypeError("x must be a plain array, got a Quantized; an FP8 compute_dtype quantises it")
    x, up, down = check.matrices(x=x, up=up, down=down)
    _check_shapes(check.single("x", x), unpaired(up)[0], check.single("down", down))
    residual, shape = check.residual(residual), (*x.shape[:-1], down.shape[1])
    check.check_residual(residual, shape)
    out_dtype = check.result_dtype(x.dtype, residual)
    dtype = x.dtype if compute_dtype is None else arguments.one_of("compute_dtype", compute_dtype, COMPUTE_DTYPES)
    fp8, dtype = (dtype, x.dtype) if dtype in FP8_DTYPES else (None, dtype)

    norm = check.Norm(eps, implementation, batch_invariant)
    weight = norm.weight("x", x, norm_weight)
    rows, weight = norm.or_left_to_product(x, weight) if compute_dtype is None else (norm(x, weight), None)
    rows = rows.astype(dtype)
    # A transposed FP8 copy has all the tokens on its last axis.
    if flat := x.ndim == 1 or (fp8 is not None and x.ndim > 2):
        rows, residual = jax.tree.map(flattened, (rows, residual))
    rank, n = rows.ndim - 2, unpaired(up)[0].shape[1]
    up_bias = check.bias("up_bias", up_bias, n, rank, paired=isinstance(up, tuple))
    operands = MlpOperands(
        rows,
        check.weights("up", tuple(cast(w, dtype) for w in unpaired(up)), rank),
        check.weights("down", cast(down, dtype), rank),
        () if up_bias is None else unpaired(up_bias),
        check.bias("down_bias", down_bias, down.shape[1], rank),
        residual,
        norm_weight=weight,
    )
    operands, traced, arrays = activations.traced(or_identity(activation), vary_together(operands), rank)
    if (hidden := check.activated_width("up", up, n, activation)) != down.shape[0]:
        raise ValueError(f"down must be [{hidden}, N], a row for each output of the activation, got shape {down.shape}")

    assert traced
    operands = operands._replace(arrays=arrays)
    products = Products(
        dtype, fp8, arguments.needs_true_fp32(dtype), implementation, config, float(eps), norm.invariant
    )
    options = MlpOptions(traced, out_dtype, products)

    def norm_first(given: MlpOperands) -> jax.Array:
        return fused(reverse_only(given._replace(x=norm(given.x, given.norm_weight), norm_weight=None)), options)

    if implementation == "xla" and fp8 is None:
        y = _plain(operands, options)
    elif weight is None:
        y = norm_first(operands)
    else:
        y = differentiated_as(norm_first, lambda given: primal(given, options), operands)
    return unflattened(y, x) if flat else y


def _check_shapes(x: jax.Array, up: Any, down: Any) -> None:
    if x.ndim == 0:
        raise ValueError("x must be [..., D], got a scalar")
    if up.ndim != 2 or up.shape[0] != x.shape[-1]:
        raise ValueError(f"up must be [{x.shape[-1]}, F], or 2F if gated, to go with x {x.shape}, got shape {up.shape}")
    if down.ndim != 2:
        raise ValueError(f"down must be [F, N], got shape {down.shape}")


def cast(weights: Any, dtype: np.dtype) -> Any:
    return weights if isinstance(weights, Quantized) else weights.astype(dtype)


def or_identity(activation: Activation | None) -> Activation:
    return (lambda x: x) if activation is None else activation


def _plain(operands: MlpOperands, options: MlpOptions) -> jax.Array:
    """JAX differentiates this to any order."""
    x, products, rank = operands.x, options.products, operands.x.ndim - 2
    first = GemmOperands(x, as_operand(operands.up), as_operand(operands.up_bias), operands.arrays)
    hidden = gemm_op.differentiable_plain(
        first, GemmOptions(x.dtype, activation=options.activation, exact=products.exact), rank
    )
    second = GemmOperands(hidden, operands.down, operands.down_bias, residual=operands.residual)
    return gemm_op.differentiable_plain(second, GemmOptions(options.out_dtype, exact=products.exact), rank)


def flattened(x: jax.Array) -> jax.Array:
    *tokens, features = jax.typeof(x).sharding.spec
    over = tuple(axis for axes in tokens if axes for axis in unpaired(axes))
    return _reshaped(x, (math.prod(x.shape[:-1]), x.shape[-1]), jax.P(over or None, features))


def unflattened(y: jax.Array, x: jax.Array) -> jax.Array:
    tokens, features = tuple(jax.typeof(x).sharding.spec)[:-1], jax.typeof(y).sharding.spec[-1]
    taken = {axis for axes in tokens if axes for axis in unpaired(axes)}
    return _reshaped(
        y, (*x.shape[:-1], y.shape[-1]), jax.P(*tokens, None if taken & {*unpaired(features)} else features)
    )


def _reshaped(x: jax.Array, shape: tuple[int, ...], spec: jax.P) -> jax.Array:
    sharding = jax.typeof(x).sharding
    return jnp.reshape(x, shape, out_sharding=sharding.update(spec=spec) if sharding.mesh.explicit_axes else None)
