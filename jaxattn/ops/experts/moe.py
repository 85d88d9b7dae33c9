"""`moe`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxattn.configs.gemm import CONFIGS, GemmConfig
from jaxattn.lowering.moe.operands import MoeOperands, MoeOptions, down_sizes
from jaxattn.lowering.primitive import vary_together
from jaxattn.lowering.quantize.operands import FP8_DTYPES
from jaxattn.ops import activations, arguments
from jaxattn.ops.activations import Activation
from jaxattn.ops.derivatives import reverse_only
from jaxattn.ops.experts import checks
from jaxattn.ops.experts.passes import How, fused, unfused
from jaxattn.ops.mlp.dense import COMPUTE_DTYPES, cast, flattened, or_identity, unflattened
from jaxattn.ops.weights import Matrix


def moe(
    x: ArrayLike,
    up: Matrix,
    down: Matrix,
    experts: ArrayLike,
    weights: ArrayLike,
    *,
    activation: Activation | None = "swiglu",
    up_bias: ArrayLike | None = None,
    down_bias: ArrayLike | None = None,
    transpose_weights: bool = False,
    compute_dtype: DTypeLike | None = None,
    implementation: arguments.Implementation = None,
    config: GemmConfig | None = None,
) -> jax.Array:
    """The sum over `i` of `weights[..., i] * mlp(x, up[e], down[e])`, where `e = experts[..., i]`.

    No token is dropped, and the results repeat bit for bit. It has a gradient in every float operand that is not
    `Quantized`.

    Args:
        x: `[..., D]`, float16, bfloat16 or float32.
        up: `[E, D, F]`, of x's dtype or `Quantized`. For a gated activation it is `[E, D, 2F]` with the gate first, or
            `[E, D, 2, F]`, which devices can divide along F as it lies.
        down: `[E, F, N]`, likewise. N is usually D.
        experts: `[..., top]` integers. One outside `0 … E - 1` adds nothing.
        weights: `[..., top]`, of any floating type.
        activation: As in `gemm`.
        up_bias: In the shape of `up`, without D.
        down_bias: `[E, N]`.
        transpose_weights: Whether `up` has D as its last axis, and `down` F. Neither layout is copied.
        compute_dtype: What the products multiply. FP8 takes its scales from the data in this call, and leaves the
            gradients of `up` and `down` to products in x's dtype. The result and the gradients keep their dtypes.
        implementation: `None` for the fastest backend known, `"triton"` for kernels, `"portable"` for the plain-Triton
            kernels, or `"xla"` for plain JAX.
        config: Forces the kernel and tiling of the two products that hold the activation and its derivative.
    """
    arguments.check_implementation(implementation, config)
    arguments.check_config(config, *CONFIGS)
    transposed = arguments.flag("transpose_weights", transpose_weights)
    x, up, down = checks.operands(x=x, up=up, down=down)
    experts, weights = checks.indices("experts", experts), arguments.array("weights", weights, "floating")
    _check_routing(x, experts, weights)
    hidden = _hidden_shape(x, up, down, activation, transposed)
    dtype = x.dtype if compute_dtype is None else arguments.one_of("compute_dtype", compute_dtype, COMPUTE_DTYPES)
    fp8, dtype = (dtype, x.dtype) if dtype in FP8_DTYPES else (None, dtype)

    rows, experts, weights = map(flattened, (x.astype(dtype), experts, weights.astype(jnp.float32)))
    operands = MoeOperands(
        rows,
        checks.stack("up", cast(up, dtype), transposed),
        checks.stack("down", cast(down, dtype), transposed),
        experts,
        weights,
        checks.bias("up_bias", up_bias, up.shape[0], *hidden),
        checks.bias("down_bias", down_bias, up.shape[0], down_sizes(down, transposed)[1]),
    )
    operands, traced, arrays = activations.traced(or_identity(activation), vary_together(operands), 0)
    assert traced
    operands = operands._replace(arrays=arrays)
    how = How(MoeOptions(traced, transposed, fp8, arguments.needs_true_fp32(dtype)), implementation, config)
    y = unfused(operands, how) if implementation == "xla" and fp8 is None else fused(reverse_only(operands), how)
    return unflattened(y, x).astype(x.dtype)


def _check_routing(x: jax.Array, experts: jax.Array, weights: jax.Array) -> None:
    if x.ndim == 0:
        raise ValueError("x must be [..., D], got a scalar")
    if experts.ndim != x.ndim or experts.shape[:-1] != x.shape[:-1]:
        expected = ", ".join([*map(str, x.shape[:-1]), "top"])
        raise ValueError(f"experts must be [{expected}] to go with x {x.shape}, got shape {experts.shape}")
    if weights.shape != experts.shape:
        raise ValueError(f"weights must have the shape of experts, {experts.shape}, got {weights.shape}")


def _hidden_shape(x: jax.Array, up: Any, down: Any, activation: Any, transposed: bool) -> tuple[int, ...]:
    """The axes of `up` that are neither E nor D."""
    if down.ndim != 3:
        raise ValueError(f"down must be {'[E, N, F]' if transposed else '[E, F, N]'}, got shape {down.shape}")
    f, d = down_sizes(down, transposed)[0], x.shape[-1]
    choices = [(2 * f,), (2, f)] if activations.is_gated(activation) else [(f,)]
    shapes = [(down.shape[0], *((*hidden, d) if transposed else (d, *hidden))) for hidden in choices]
    if up.shape not in shapes:
        raise ValueError(
            f"up must be {' or '.join(str(list(shape)) for shape in shapes)} to go with x {x.shape}, down {down.shape}"
            f" and {'a gated' if len(choices) == 2 else 'an ungated'} activation, got shape {up.shape}"
        )
    return choices[shapes.index(up.shape)]
