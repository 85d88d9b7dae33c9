"""Flax's dense layers, on `gemm`."""

import math
from typing import Any

import jax
from flax import nnx
from jax.typing import ArrayLike

from jaxattn.configs.gemm.hopper import HopperGemm
from jaxattn.configs.gemm.portable import PortableGemm
from jaxattn.flax.arguments import matmul_precision
from jaxattn.ops.arguments import Implementation, check_implementation
from jaxattn.ops.gemm import Activation, gemm


class Linear(nnx.Linear):
    """`nnx.Linear` on `gemm`, with the same parameters, and optionally an activation in the same kernel.

    Args:
        activation: One of `gemm`'s. With `"swiglu"` the kernel has `out_features` columns and the result half as many.
        implementation: As in `gemm`.
        config: As in `gemm`.
        options: The keywords of `nnx.Linear`, all but `dot_general`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        activation: Activation | None = None,
        implementation: Implementation = None,
        config: PortableGemm | HopperGemm | None = None,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        if "dot_general" in options:
            raise TypeError("dot_general cannot be set: this layer's product is gemm")
        check_implementation(implementation, config)
        super().__init__(in_features, out_features, rngs=rngs, **options)
        self.activation, self.implementation, self.config = activation, implementation, config

    def __call__(self, inputs: ArrayLike, out_sharding: Any = None) -> jax.Array:
        """`[..., in_features]` to `[..., out_features]`. `out_sharding` is for a mesh with Explicit axes."""
        options = {"activation": self.activation, "implementation": self.implementation, "config": self.config}
        return _resharded(_product(self, inputs, (self.in_features,), **options), out_sharding)


class Projection(nnx.LinearGeneral):
    """Attention's projections, whose kernels keep the heads on an axis of their own, as Flax's do."""

    def __init__(self, in_features: tuple[int, ...], out_features: tuple[int, ...], **options: Any) -> None:
        super().__init__(in_features, out_features, axis=tuple(range(-len(in_features), 0)), **options)

    def __call__(self, inputs: ArrayLike, out_sharding: Any = None, implementation: Implementation = None) -> jax.Array:
        y = _product(self, inputs, self.in_features, implementation=implementation)
        return _resharded(y.reshape(*y.shape[:-1], *self.out_features), out_sharding)


def _product(layer: nnx.Linear | nnx.LinearGeneral, inputs: Any, features: tuple[int, ...], **options: Any) -> Any:
    """Contracts the trailing `features` of `inputs`. The result has all of the kernel's other axes as one."""
    bias = None if layer.bias is None else layer.bias[...].ravel()
    x, kernel, bias = layer.promote_dtype((inputs, layer.kernel[...], bias), dtype=layer.dtype)
    if x.shape[-len(features) :] != features:
        raise ValueError(f"inputs must have shape [..., {', '.join(map(str, features))}], got {x.shape}")
    rows, depth = x.shape[: -len(features)], math.prod(features)
    a, b = x.reshape(*(rows or (1,)), depth), kernel.reshape(depth, math.prod(kernel.shape[len(features) :]))
    with matmul_precision(layer.precision):
        y = gemm(a, b, bias=bias, out_dtype=layer.preferred_element_type, **options)
    return y if rows else y[0]


def _resharded(x: jax.Array, sharding: Any) -> jax.Array:
    return x if sharding is None else jax.reshard(x, sharding)
