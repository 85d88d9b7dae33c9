"""Flax's RMS norm, on `rms_norm`."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxattn.configs.norm import NormConfig
from jaxattn.flax.arguments import size
from jaxattn.ops.arguments import Implementation, check_implementation, flag
from jaxattn.ops.norm import rms_norm


class RMSNorm(nnx.Module):
    """`nnx.RMSNorm` over the last axis, with the same parameter, `scale`, and optionally a residual in the same kernel.

    Args:
        zero_centered: Multiply by `1 + scale`, as Gemma's checkpoints expect.
        dtype: Of the result. The default is the common type of the input and `scale`, as in Flax.
        scale_init: The default makes the factor 1.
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
        implementation: Implementation = None,
        config: NormConfig | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_implementation(implementation, config)
        self.num_features, self.zero_centered = size("num_features", num_features), flag("zero_centered", zero_centered)
        self.epsilon, self.dtype, self.implementation, self.config = epsilon, dtype, implementation, config
        self.scale: nnx.Param[Any] | None
        if flag("use_scale", use_scale):
            scale_init = scale_init or (nnx.initializers.zeros if zero_centered else nnx.initializers.ones)
            self.scale = nnx.Param(scale_init(rngs.params(), (self.num_features,), param_dtype), **scale_metadata)
        else:
            self.scale = nnx.data(None)

    def __call__(self, x: ArrayLike, *, residual: ArrayLike | None = None) -> Any:
        """The normed `x [..., num_features]`, or with a `residual`, `(normed, x + residual)`."""
        x, scale = jnp.asarray(x), None if self.scale is None else self.scale[...]
        if x.shape[-1:] != (self.num_features,):
            raise ValueError(f"x must have shape [..., {self.num_features}], got {x.shape}")
        common = x.dtype if scale is None or scale.dtype == x.dtype else jnp.float32
        return rms_norm(
            x,
            1 + scale.astype(jnp.float32) if scale is not None and self.zero_centered else scale,
            eps=self.epsilon,
            residual=residual,
            out_dtype=common if self.dtype is None else self.dtype,
            implementation=self.implementation,
            config=self.config,
        )
