"""`gemm`."""

import jax
import numpy as np

from jaxattn.configs.gemm import CONFIGS, GemmConfig
from jaxattn.lowering.gemm.operands import GemmOperands, GemmOptions, plain_dtype, unpaired
from jaxattn.lowering.gemm.primitive import gemm_op
from jaxattn.lowering.primitive import vary_together
from jaxattn.ops import activations, arguments
from jaxattn.ops import weights as check
from jaxattn.ops.activations import Activation
from jaxattn.ops.derivatives import differentiated_as
from jaxattn.ops.weights import DEFAULT_EPS, Matrix, OrPair


def gemm(
    a: Matrix,
    b: OrPair[Matrix],
    *,
    transpose_b: bool = False,
    bias: OrPair[jax.typing.ArrayLike] | None = None,
    activation: Activation | None = None,
    out_dtype: jax.typing.DTypeLike | None = None,
    norm_weight: jax.typing.ArrayLike | None = None,
    eps: float = DEFAULT_EPS,
    residual: jax.typing.ArrayLike | None = None,
    batch_invariant: bool = False,
    implementation: arguments.Implementation = None,
    config: GemmConfig | None = None,
) -> jax.Array:
    """`activation(a @ b + bias) + residual`, accumulated in fp32 and rounded once.

    It is differentiable, in both modes, in every operand that is not `Quantized`. The norm has only a gradient.

    Args:
        a: `[..., M, K]`, float16, bfloat16 or float32. It may be FP8 `Quantized`, with a block that is whole or 128
            along K, and 1, 128 or whole along its other axis.
        b: `[K, N]`, of the same dtype, or `Quantized` in any format, whose block may also be 32 or 64 along K.
            For a gated activation it may be a pair `(gate, up)` of such matrices.
        transpose_b: Whether `b` is `[N, K]`. Neither layout is copied.
        bias: `[N]`, of any floating type, or a pair if `b` is one.
        activation: A name, a function of one fp32 scalar, or `gated(f)`. A gated one, such as `"swiglu"`, takes the
            first half of the columns as its gate, and gives N / 2 columns.
        out_dtype: The default is that of the plain operands, or bfloat16 if both are `Quantized`; and float32 beside a
            residual of another dtype.
        norm_weight: `[K]`. `a` first goes through `rms_norm` with it.
        eps: The norm's.
        residual: In the shape of the result.
        batch_invariant: Gives each row the same bits, whatever the other rows are and however many.
        implementation: `None` for the fastest backend known, `"triton"` for a kernel, `"portable"` for the plain-Triton
            kernel, or `"xla"` for plain JAX.
        config: Forces a kernel and its tiling, for all but the products of a reverse-mode gradient.
    """
    arguments.check_implementation(implementation, config)
    arguments.check_config(config, *CONFIGS)
    batch_invariant = arguments.flag("batch_invariant", batch_invariant)
    implementation = arguments.invariant_implementation(batch_invariant, implementation)
    transpose_b = arguments.flag("transpose_b", transpose_b)
    a, b = check.matrices(a=a, b=b)
    if check.single("a", a).ndim < 2:
        raise ValueError(f"a must be [..., M, K], got shape {a.shape}")
    k, shape, batch_rank = a.shape[-1], unpaired(b)[0].shape, a.ndim - 2
    if len(shape) != 2 or shape[transpose_b] != k:
        expected = f"[N, {k}] with transpose_b=True" if transpose_b else f"[{k}, N]"
        raise ValueError(f"b must be {expected} to go with a {a.shape}, got shape {shape}")
    n, dtype = shape[not transpose_b], plain_dtype(a, b)
    norm = check.Norm(eps, implementation, batch_invariant)
    a, norm_weight = norm.or_left_to_product(a, norm.weight("a", a, norm_weight))
    operands = GemmOperands(
        check.inputs("a", a),
        check.weights("b", b, batch_rank, k_first=not transpose_b),
        check.bias("bias", bias, n, batch_rank, paired=isinstance(b, tuple)),
        residual=check.residual(residual),
        norm_weight=norm_weight,
    )
    operands, traced, arrays = activations.traced(activation, vary_together(operands), batch_rank)
    operands = operands._replace(arrays=arrays)
    check.check_residual(operands.residual, (*a.shape[:-1], check.activated_width("b", b, n, activation)))
    if out_dtype is None:
        out_dtype = check.result_dtype(dtype, operands.residual)
    options = GemmOptions(
        arguments.one_of("out_dtype", out_dtype, [np.dtype(each) for each in arguments.KERNEL_DTYPES]),
        transpose_b=transpose_b,
        activation=traced,
        exact=arguments.needs_true_fp32(dtype),
        eps=float(eps),
        invariant=norm.invariant,
    )

    if implementation == "xla":
        return gemm_op.differentiable_plain(operands, options, batch_rank)

    def product(given: GemmOperands) -> jax.Array:
        result: jax.Array = gemm_op(
            given, options, batch_rank=batch_rank, implementation=implementation, config=config
        )[0]
        return result

    def unfused(given: GemmOperands) -> jax.Array:
        return product(given._replace(a=norm(given.a, given.norm_weight), norm_weight=None))

    return product(operands) if norm_weight is None else differentiated_as(unfused, product, operands)
