"""`quantize_weights`, and how the layers read a kernel that may be `Quantized`."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxattn.formats import E2M1, E8M0
from jaxattn.lowering.quantize.operands import Quantized, checked_block
from jaxattn.ops import weights as check
from jaxattn.ops.experts.checks import merged_like
from jaxattn.ops.quantize import quantize

GATED = -1


def quantize_weights(
    model: nnx.Module,
    dtype: DTypeLike,
    block: int | Sequence[int | None] | None,
    *,
    scale_dtype: DTypeLike | None = None,
) -> None:
    """Replaces the kernels of this package's layers in `model` by `Quantized` ones, in place, for serving.

    Biases, norms, routers and other packages' layers stay as they are.

    Args:
        model: A layer, or any module that holds some. Their kernels may be stacked, as for a `scan` over layers.
        dtype: As in `quantize`.
        block: How many of a column's input features share a scale: 32, 64, 128, or None for all, bare or as a tuple of
            one. Two sizes are a block of the kernel, `[in_features, out_features]`.
        scale_dtype: As in `quantize`. The default is `float8_e8m0fnu` for `float4_e2m1fn`, and otherwise float32.
    """
    sizes = checked_block(block if isinstance(block, tuple | list) else (block,))
    if len(sizes) > 2:
        raise ValueError(f"block must have one size or two, got {block!r}")
    if scale_dtype is None:
        scale_dtype = E8M0.dtype if dtype == E2M1.dtype else jnp.float32
    layers = [module for _, module in nnx.iter_modules(model) if isinstance(module, HasKernels)]
    kernels = [(layer, *kernel) for layer in layers for kernel in layer.kernels()]
    if not kernels:
        raise ValueError(f"model has no layer of jaxattn.flax with weights to quantise, got a {type(model).__name__}")
    scheme = _Scheme((*sizes, 1)[:2], dtype, scale_dtype)
    # All is checked before anything changes, so that an error leaves the model whole.
    for layer, name, in_rank, out_rank in kernels:
        jax.eval_shape(functools.partial(scheme.convert, in_rank, out_rank), _plain_kernel(layer, name))
    for variable, ranks in {id(x := getattr(layer, name)): (x, ranks) for layer, name, *ranks in kernels}.values():
        kernel = variable.get_value()
        variable.set_raw_value(jax.jit(scheme.convert, static_argnums=(0, 1))(*ranks, kernel))
        if GATED not in ranks and isinstance(names := variable.get_metadata().get("out_sharding"), tuple):
            *stack, inputs, outputs = _runs((*names, *[None] * kernel.ndim)[: kernel.ndim], *ranks)
            variable.set_metadata(out_sharding=(*stack, inputs[0], outputs[0]))


class HasKernels:
    """A layer that `quantize_weights` converts."""

    def kernels(self) -> list[tuple[str, int, int]]:
        """The name of each parameter, and how many of its last axes are input features and then output features.

        With `GATED` for the last number, those are `[2, F]`, and stay two axes.
        """
        return [("kernel", 1, 1)]


@dataclass(frozen=True)
class _Scheme:
    block: tuple[int | None, ...]
    dtype: Any
    scale_dtype: Any

    def convert(self, in_rank: int, out_rank: int, kernel: jax.Array) -> Quantized:
        """To `[..., K, N]`, since a block may span several heads."""
        how: dict[str, Any] = {"dtype": self.dtype, "scale_dtype": self.scale_dtype, "implementation": "xla"}
        if out_rank == GATED:
            along_k, across = self.block
            result = quantize(kernel, (along_k, across and 1, across), **how)
            check.blocked("a kernel", merged_like("a kernel", result, result.ndim - 2), k_first=True)
            return result
        *stack, inputs, outputs = _runs(kernel.shape, in_rank, out_rank)
        matrix = kernel.reshape(*stack, math.prod(inputs), math.prod(outputs))
        result = quantize(matrix, self.block, **how)
        check.blocked("a kernel", result, k_first=True)
        return result


def _runs(axes: tuple[Any, ...], in_rank: int, out_rank: int) -> tuple[Any, ...]:
    """Those of a stack, then the inputs' as one tuple, and the outputs' as another."""
    return *axes[: -in_rank - out_rank], axes[-in_rank - out_rank : -out_rank], axes[-out_rank:]


def _plain_kernel(layer: HasKernels, name: str) -> jax.Array:
    kernel: jax.Array | Quantized = getattr(layer, name).get_value()
    if isinstance(kernel, Quantized):
        raise ValueError(f"{type(layer).__name__}.{name} is quantised already, as {kernel.dtype}")
    return kernel


def promoted(layer: Any, arrays: Any, dtype: DTypeLike | None) -> Any:
    """`layer.promote_dtype` of a pytree's plain arrays. `Quantized` ones stay as they are, and have no say."""
    leaves, structure = jax.tree.flatten(arrays, is_leaf=lambda x: isinstance(x, Quantized))
    plain = iter(layer.promote_dtype(tuple(x for x in leaves if not isinstance(x, Quantized)), dtype=dtype))
    return jax.tree.unflatten(structure, [x if isinstance(x, Quantized) else next(plain) for x in leaves])
