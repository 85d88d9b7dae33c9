"""Flax's RMS norm, on `rms_norm`."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxattn.configs.norm import NormConfig
from jaxattn.flax.arguments import size
from jaxattn.lowering.quantize.operands import Quantized
from jaxattn.ops.arguments import Implementation, check_implementation, flag
from jaxattn.ops.norm import rms_norm


class RMSNorm(nnx.Module):
    """`nnx.RMSNorm` over the last axis, with the same parameter, `scale`, and optionally a residual in the same kernel.

    Args:
        zero_centered: Multiply by `1 + scale`, as Gemma's checkpoints expect.
        dtype: Of the result. The default is the common type of the input and `scale`, as in Flax.
        scale_init: The default makes the factor 1.
        batch_invariant: As in `rms_norm`.
        implementation: As in `rms_norm`.
        config: As in `rms_norm`.
    """

    def __init__(
        self,
        num_features: int,
        *,
        epsilon: float = 1e-6,
        zero_centered: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        use_scale: bool = True,
        scale_init: nnx.Initializer | None = None,
        scale_metadata: Mapping[str, Any] = MappingProxyType({}),
        batch_invariant: bool = False,
        implementation: Implementation = None,
        config: NormConfig | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_implementation(implementation, config)
        self.num_features, self.zero_centered = size("num_features", num_features), flag("zero_centered", zero_centered)
        self.epsilon, self.dtype, self.implementation, self.config = epsilon, dtype, implementation, config
        self.batch_invariant = flag("batch_invariant", batch_invariant)
        self.scale: nnx.Param[Any] | None
        if flag("use_scale", use_scale):
            scale_init = scale_init or (nnx.initializers.zeros if zero_centered else nnx.initializers.ones)
            self.scale = nnx.Param(scale_init(rngs.params(), (self.num_features,), param_dtype), **scale_metadata)
        else:
            self.scale = nnx.data(None)

    def __call__(self, x: ArrayLike, *, residual: ArrayLike | None = None) -> Any:
        """The normed `x [..., num_features]`, or with a `residual`, `(normed, x + residual)`."""
        x = jnp.asarray(x)
        if x.shape[-1:] != (self.num_features,):
            raise ValueError(f"x must have shape [..., {self.num_features}], got {x.shape}")
        return rms_norm(
            x,
            self._weight(),
            eps=self.epsilon,
            residual=residual,
            out_dtype=self._result_dtype(x),
            batch_invariant=self.batch_invariant,
            implementation=self.implementation,
            config=self.config,
        )

    def _weight(self) -> jax.Array | None:
        scale = None if self.scale is None else self.scale[...]
        return 1 + scale.astype(jnp.float32) if scale is not None and self.zero_centered else scale

    def _result_dtype(self, x: jax.Array) -> DTypeLike:
        common = x.dtype if self.scale is None or self.scale.dtype == x.dtype else jnp.float32
        return common if self.dtype is None else self.dtype


def in_prologue(norm: Any, x: jax.Array, layer: Any) -> tuple[jax.Array, dict[str, Any]]:
    """The input of `layer`'s product, and the keywords with which it applies `norm`. If it cannot, `norm` runs now."""
    if norm is None:
        return x, {}
    ours = type(norm) is RMSNorm and norm.scale is not None and norm.config is None
    ours = ours and norm.batch_invariant <= layer.batch_invariant
    if ours and norm.implementation == layer.implementation and norm._result_dtype(x) == x.dtype:
        kept, kernel = layer.dtype is not None and layer.dtype == x.dtype, layer.kernel.get_value()
        if kept or (layer.dtype is None and (isinstance(kernel, Quantized) or kernel.dtype == x.dtype)):
            return x, {"norm_weight": norm._weight(), "eps": norm.epsilon}
    return norm(x), {}
