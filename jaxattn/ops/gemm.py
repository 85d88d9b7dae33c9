"""`gemm`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.configs.gemm.hopper import HopperGemm
from jaxattn.configs.gemm.portable import PortableGemm
from jaxattn.formats import SCALE_BLOCK
from jaxattn.lowering.gemm.operands import GemmOperands, GemmOptions, plain_dtype, sizes
from jaxattn.lowering.gemm.primitive import gemm_op
from jaxattn.lowering.primitive import vary_together
from jaxattn.lowering.quantize.operands import Quantized
from jaxattn.ops import activations, arguments
from jaxattn.ops.activations import Activation


def gemm(
    a: jax.typing.ArrayLike | Quantized,
    b: jax.typing.ArrayLike | Quantized,
    *,
    transpose_b: bool = False,
    bias: jax.typing.ArrayLike | None = None,
    activation: Activation | None = None,
    out_dtype: jax.typing.DTypeLike | None = None,
    implementation: arguments.Implementation = None,
    config: PortableGemm | HopperGemm | None = None,
) -> jax.Array:
    """`activation(a @ b + bias)`, accumulated in fp32 and rounded once.

    It is differentiable, in both modes, in every operand that is not `Quantized`.

    Args:
        a: `[..., M, K]`, float16, bfloat16 or float32. Either operand may be `Quantized`, with a block that is whole
            or 128 along K, and 1, 128 or whole along its other axis.
        b: `[K, N]`, of the same dtype.
        transpose_b: Whether `b` is `[N, K]`. Neither layout is copied.
        bias: `[N]`, of any floating type.
        activation: A name, a function of one fp32 scalar, or `gated(f)`. A gated one, such as `"swiglu"`, takes the
            first half of the columns as its gate, and gives N / 2 columns.
        out_dtype: The default is that of the plain operands, or bfloat16 if both are `Quantized`.
        implementation: `None` for the fastest backend known, `"triton"` for a kernel, `"portable"` for the plain-Triton
            kernel, or `"xla"` for plain JAX.
        config: Forces a kernel and its tiling, for all but the products of a reverse-mode gradient.
    """
    arguments.check_implementation(implementation, config)
    arguments.check_config(config, PortableGemm, HopperGemm)
    transpose_b = arguments.flag("transpose_b", transpose_b)
    operands = _operands(a, b, bias, transpose_b)
    dtype, batch_rank = plain_dtype(operands.a, operands.b), operands.a.ndim - 2
    allowed = [np.dtype(each) for each in arguments.KERNEL_DTYPES]
    operands, traced, arrays = activations.traced(activation, vary_together(operands), batch_rank)
    operands = operands._replace(arrays=arrays)
    options = GemmOptions(
        dtype if out_dtype is None else arguments.one_of("out_dtype", out_dtype, allowed),
        transpose_b=transpose_b,
        activation=traced,
        exact=arguments.needs_true_fp32(dtype),
    )
    if (n := sizes(operands, options)[1]) % options.halves:
        shown = f'"{activation}"' if isinstance(activation, str) else "gated(f)"
        raise ValueError(f"activation={shown} needs b to have an even N, got {n}")

    if implementation == "xla":
        return gemm_op.differentiable_plain(operands, options, batch_rank)
    return gemm_op(operands, options, batch_rank=batch_rank, implementation=implementation, config=config)[0]


def _operands(a: Any, b: Any, bias: Any, transpose_b: bool) -> GemmOperands:
    """Checked, and with the batch axes of `a` in front of each."""
    named = {"a": a, "b": b}
    if floats := {name: x for name, x in named.items() if not isinstance(x, Quantized)}:
        named |= zip(floats, arguments.float_operands(**floats), strict=True)
    a, b = named.values()
    if a.ndim < 2:
        raise ValueError(f"a must be [..., M, K], got shape {a.shape}")
    k = a.shape[-1]
    if b.ndim != 2 or b.shape[transpose_b] != k:
        expected = f"[N, {k}] with transpose_b=True" if transpose_b else f"[{k}, N]"
        raise ValueError(f"b must be {expected} to go with a {a.shape}, got shape {b.shape}")
    n = b.shape[not transpose_b]
    if bias is not None and (bias := arguments.array("bias", bias, "floating")).shape != (n,):
        raise ValueError(f"bias must be [{n}], one for each column of the product, got shape {bias.shape}")
    if bias is not None and bias.dtype not in arguments.KERNEL_DTYPES:
        bias = bias.astype(jnp.float32)
    shared = _blocked("b", b, k_first=not transpose_b), bias
    return GemmOperands(_blocked("a", a, k_first=False), *jax.tree.map(lambda x: x[(None,) * (a.ndim - 2)], shared))


def _blocked(name: str, x: Any, *, k_first: bool) -> Any:
    """A `Quantized` operand with its block as two sizes, each 1, 128 or None. Any other operand is left as it is."""
    if not isinstance(x, Quantized):
        return x
    Quantized(x.values, x.scales, x.block)  # Mapping over the leaves may have broken the shapes.
    full = (1,) * (x.ndim - len(x.block)) + x.block
    block = [None if _is_whole(size, extent) else size for size, extent in zip(full, x.shape, strict=True)]
    other, along_k = block[-2:][:: -1 if k_first else 1]
    if along_k not in (None, SCALE_BLOCK) or other not in (None, 1, SCALE_BLOCK) or set(block[:-2]) - {None, 1}:
        raise ValueError(
            f"{name} must have a block that is whole or 128 along K (axis {x.ndim - 1 - k_first}), and 1, 128 or whole"
            f" along its other axis, got {x.block} for shape {x.shape}"
        )
    if x.shape[-1 if k_first else -2] == 1:  # A single row, which `vmap` may stack with others.
        block[-1 if k_first else -2] = 1
    return Quantized.tree_unflatten(tuple(block[-2:]), [x.values, x.scales])


def _is_whole(size: int | None, extent: Any) -> bool:
    """Whether one block covers an axis. An empty axis has no blocks, and a symbolic one may have many."""
    return size is None or (not jax.export.is_symbolic_dim(extent) and 0 < extent <= size)
