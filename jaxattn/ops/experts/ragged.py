"""`ragged_dot`."""

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxattn.configs.gemm import CONFIGS, GemmConfig
from jaxattn.lowering.primitive import own_rules, vary_together
from jaxattn.lowering.ragged.operands import RaggedOperands, RaggedOptions
from jaxattn.lowering.ragged.primitive import ragged_op
from jaxattn.ops import activations, arguments
from jaxattn.ops import weights as check
from jaxattn.ops.activations import Activation
from jaxattn.ops.experts import checks
from jaxattn.ops.weights import Matrix


def ragged_dot(
    a: ArrayLike,
    b: Matrix,
    group_sizes: ArrayLike,
    *,
    transpose_b: bool = False,
    bias: ArrayLike | None = None,
    activation: Activation | None = None,
    out_dtype: DTypeLike | None = None,
    implementation: arguments.Implementation = None,
    config: GemmConfig | None = None,
) -> jax.Array:
    """`activation(a[rows] @ b[g] + bias[g])` for the rows of each group `g`, as in `jax.lax.ragged_dot`.

    Rows past the last group give zeros and get zero gradients, whatever they hold. It is differentiable, in both modes,
    in every float operand that is not `Quantized`.

    Args:
        a: `[M, K]`, float16, bfloat16 or float32.
        b: `[G, K, N]`, of the same dtype, or `Quantized` as for `gemm`.
        group_sizes: `[G]` integers, which may be traced. Negative sizes count as 0, and groups end at row M.
        transpose_b: Whether `b` is `[G, N, K]`. Neither layout is copied.
        bias: `[G, N]`, of any floating type.
        activation: As in `gemm`.
        out_dtype: The default is that of `a`.
        implementation: `None` for the fastest backend known, `"triton"` for a kernel, `"portable"` for the plain-Triton
            kernel, or `"xla"` for plain JAX.
        config: Forces a kernel and its tiling, for all but the products of a reverse-mode gradient.
    """
    arguments.check_implementation(implementation, config)
    arguments.check_config(config, *CONFIGS)
    transpose_b = arguments.flag("transpose_b", transpose_b)
    a, b = checks.operands(a=a, b=b)
    if a.ndim != 2:
        raise ValueError(f"a must be [M, K], got shape {a.shape}")
    if b.ndim != 3 or b.shape[1 + transpose_b] != a.shape[1]:
        expected = f"[G, N, {a.shape[1]}] with transpose_b=True" if transpose_b else f"[G, {a.shape[1]}, N]"
        raise ValueError(f"b must be {expected} to go with a {a.shape}, got shape {b.shape}")
    groups, n = b.shape[0], b.shape[2 - transpose_b]
    if (sizes := checks.indices("group_sizes", group_sizes)).shape != (groups,):
        raise ValueError(f"group_sizes must be [{groups}], one for each matrix of b, got shape {sizes.shape}")
    operands = RaggedOperands(a, checks.stack("b", b, transpose_b), sizes, checks.bias("bias", bias, groups, n))
    operands, traced, arrays = activations.traced(activation, vary_together(operands), 0)
    operands = operands._replace(arrays=arrays)
    check.activated_width("b", b, n, activation)
    dtypes = [np.dtype(each) for each in arguments.KERNEL_DTYPES]
    options = RaggedOptions(
        a.dtype if out_dtype is None else arguments.one_of("out_dtype", out_dtype, dtypes),
        transpose_b=transpose_b,
        activation=traced,
        exact=arguments.needs_true_fp32(a.dtype),
    )
    if implementation == "xla":
        with own_rules():
            return ragged_op.differentiable_plain(operands, options)
    return ragged_op(operands, options, batch_rank=0, implementation=implementation, config=config)[0]
