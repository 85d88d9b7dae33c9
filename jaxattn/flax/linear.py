"""Flax's dense layers, on `gemm`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from jaxattn.configs.gemm import GemmConfig
from jaxattn.flax.adapters import has_qwix_rule, hidden_from_qwix, is_under_lora
from jaxattn.flax.arguments import matmul_precision, xla_if_few
from jaxattn.flax.norm import in_prologue
from jaxattn.flax.weights import HasKernels, promoted
from jaxattn.lowering.quantize.operands import Quantized
from jaxattn.ops import weights as check
from jaxattn.ops.activations import Activation, activate
from jaxattn.ops.arguments import Implementation, check_implementation, flag
from jaxattn.ops.gemm import gemm


class Linear(nnx.Linear, HasKernels):
    """`nnx.Linear` on `gemm`, with the same parameters, and optionally an activation in the same kernel.

    The value of `kernel` may be `Quantized`.

    Args:
        activation: One of `gemm`'s. With a gated one the kernel has `out_features` columns and the result half as many.
        batch_invariant: As in `gemm`.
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
        batch_invariant: bool = False,
        implementation: Implementation = None,
        config: GemmConfig | None = None,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        if "dot_general" in options:
            raise TypeError("dot_general cannot be set: this layer's product is gemm")
        check_implementation(implementation, config)
        super().__init__(in_features, out_features, rngs=rngs, **options)
        self.activation, self.implementation, self.config = activation, implementation, config
        self.batch_invariant = flag("batch_invariant", batch_invariant)

    def __call__(self, inputs: ArrayLike, out_sharding: Any = None) -> jax.Array:
        """`[..., in_features]` to `[..., out_features]`. `out_sharding` is for a mesh with Explicit axes."""
        if self.activation is not None and is_under_lora(self):
            raise ValueError(
                "nnx.LoRA would add its term after this Linear's activation, and not to the product. Wrap a Linear "
                "that has no activation, or use qwix.apply_lora_to_model"
            )
        x = _checked(inputs, (self.in_features,))
        if _under_qwix(self, has_qwix_rule()):
            y = super().__call__(x, out_sharding)
            return activate(self.activation, y)
        options = {"activation": self.activation, "implementation": self.implementation, "config": self.config}
        return _resharded(_product(self, x, 1, **options), out_sharding)


class Projection(nnx.LinearGeneral, HasKernels):
    """Attention's projections, whose kernels keep the heads on an axis of their own, as Flax's do.

    Under `nnx.LoRA`, which knows one axis of features, the heads of the input and of the result are joined.
    """

    def __init__(
        self,
        in_features: tuple[int, ...],
        out_features: tuple[int, ...],
        *,
        implementation: Implementation,
        mergeable: bool = False,
        batch_invariant: bool = False,
        **options: Any,
    ) -> None:
        """A `mergeable` product shares its input with others."""
        super().__init__(in_features, out_features, axis=tuple(range(-len(in_features), 0)), **options)
        self.implementation, self.mergeable, self.batch_invariant = implementation, mergeable, batch_invariant

    def kernels(self) -> list[tuple[str, int, int]]:
        return [("kernel", len(self.in_features), len(self.out_features))]

    def __call__(
        self, inputs: ArrayLike, out_sharding: Any = None, *, norm: Any = None, residual: jax.Array | None = None
    ) -> jax.Array:
        """The module `norm` goes first, and `residual` is added last, both in the product's own launch if it can."""
        joined = is_under_lora(self)
        features = (math.prod(self.in_features),) if joined else self.in_features
        x = _checked(inputs, features)
        rows = x.shape[: -len(features)]
        if _under_qwix(self, has_qwix_rule()):
            x = x if norm is None else norm(x)
            y = added(super().__call__(x.reshape(*rows, *self.in_features), out_sharding), residual)
        else:
            implementation = self.implementation
            if self.mergeable and not self.batch_invariant and not isinstance(self.kernel.get_value(), Quantized):
                implementation = xla_if_few(math.prod(rows), implementation)
            x, normed = in_prologue(norm, x, self)
            y = _product(self, x, len(features), implementation=implementation, residual=residual, **normed)
        outputs = (math.prod(self.out_features),) if joined else self.out_features
        return _resharded(y.reshape(*rows, *outputs), out_sharding)


def project(
    name: str,
    module: Any,
    x: jax.Array,
    rank: int,
    outputs: tuple[int, ...],
    sharding: Any,
    *,
    norm: Any = None,
    residual: jax.Array | None = None,
) -> jax.Array:
    """Calls whatever stands in a projection's place, to turn the last `rank` axes of `x` into `outputs`."""
    rows, ours = x.shape[:-rank], type(module) is Projection
    x = x if norm is None or ours else norm(x)
    if ours:
        y = module(x, sharding, norm=norm, residual=residual)
    elif isinstance(module, nnx.Linear | nnx.LoRA):
        y = module(jax.lax.collapse(x, -rank))
    else:
        y = module(x) if sharding is None else module(x, out_sharding=sharding)
    if y.shape not in ((*rows, *outputs), (*rows, math.prod(outputs))):
        raise ValueError(f"{name} must give shape {(*rows, *outputs)}, with or without its heads joined, got {y.shape}")
    return _resharded(added(y.reshape(*rows, *outputs), None if ours else residual), sharding)


def added(y: jax.Array, residual: ArrayLike | None) -> jax.Array:
    """As a product's epilogue adds a residual."""
    check.check_residual(residual := check.residual(residual), y.shape)
    dtype = check.result_dtype(y.dtype, residual)
    return y if residual is None else y.astype(dtype) + residual.astype(dtype)


def _under_qwix(layer: Linear | Projection, has_rule: bool) -> bool:
    # qwix may have put an object of its own in the kernel's place.
    quantised = isinstance(layer.kernel, nnx.Variable) and isinstance(layer.kernel.get_value(), Quantized)
    if has_rule and (layer.batch_invariant or quantised):
        raise ValueError("a qwix rule cannot apply to a layer that is batch_invariant, or whose kernel is Quantized")
    return has_rule


def _checked(inputs: ArrayLike, features: tuple[int, ...]) -> jax.Array:
    x = jnp.asarray(inputs)
    if x.shape[-len(features) :] != features:
        raise ValueError(f"inputs must have shape [..., {', '.join(map(str, features))}], got {x.shape}")
    return x


@hidden_from_qwix
def _product(layer: Linear | Projection, x: Any, rank: int, **options: Any) -> Any:
    """Contracts the last `rank` axes of `x`. The result has all of the kernel's other axes as one."""
    bias = None if layer.bias is None else layer.bias[...].ravel()
    x, kernel, bias = promoted(layer, (x, layer.kernel.get_value(), bias), layer.dtype)
    rows, depth = x.shape[:-rank], math.prod(x.shape[-rank:])
    if not isinstance(kernel, Quantized):
        kernel = kernel.reshape(depth, math.prod(kernel.shape[np.size(layer.in_features) :]))
    options |= {"out_dtype": layer.preferred_element_type, "batch_invariant": layer.batch_invariant}
    with matmul_precision(layer.precision):
        y = gemm(x.reshape(*(rows or (1,)), depth), kernel, bias=bias, **options)
    return y if rows else y[0]


def _resharded(x: jax.Array, sharding: Any) -> jax.Array:
    return x if sharding is None else jax.reshard(x, sharding)
