"""A transformer's feed-forward layer, on `mlp`."""

import operator
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Initializer, PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jaxattn.flax.adapters import has_qwix_rule, hidden_from_qwix
from jaxattn.flax.arguments import matmul_precision, size
from jaxattn.flax.linear import Linear, added
from jaxattn.flax.norm import RMSNorm, in_prologue
from jaxattn.flax.weights import promoted
from jaxattn.ops import arguments
from jaxattn.ops.activations import Activation, activate, is_gated
from jaxattn.ops.mlp.dense import COMPUTE_DTYPES, mlp
from jaxattn.ops.weights import DEFAULT_EPS

_NONE: Mapping[str, Any] = MappingProxyType({})
_LECUN = nnx.initializers.lecun_normal()


class MlpProjection(Linear):
    def is_bare(self) -> bool:
        """Whether a call would be just its product. qwix tells which layer asks by the `self` of the calling frame."""
        return self.activation is None and self.config is None and not has_qwix_rule()


class MLP(nnx.Module):
    """`down(activation(gate(x), up(x)))`, or with no `gate` if the activation is not gated.

    The projections have the parameters of `nnx.Linear`, and the arguments that it has mean the same. Any module may
    wrap or replace one, and the layer then calls each in turn.

    Args:
        activation: As in `gemm`.
        use_norm: Puts an `RMSNorm`, called `norm`, in front.
        norm_eps: Its epsilon.
        compute_dtype: As in `mlp`.
        kernel_metadata: For `gate` and `up`, as `bias_metadata` is. Those that begin with `out_` are for `down`.
        batch_invariant: As in `mlp`.
        implementation: For every op in the layer.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        *,
        activation: Activation | None = "swiglu",
        use_bias: bool = False,
        use_norm: bool = False,
        norm_eps: float = DEFAULT_EPS,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        compute_dtype: DTypeLike | None = None,
        precision: PrecisionLike = None,
        kernel_init: Initializer = _LECUN,
        out_kernel_init: Initializer | None = None,
        bias_init: Initializer = nnx.initializers.zeros,
        kernel_metadata: Mapping[str, Any] = _NONE,
        out_kernel_metadata: Mapping[str, Any] = _NONE,
        bias_metadata: Mapping[str, Any] = _NONE,
        out_bias_metadata: Mapping[str, Any] = _NONE,
        batch_invariant: bool = False,
        implementation: arguments.Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features, self.hidden_features = (
            size("in_features", in_features),
            size("hidden_features", hidden_features),
        )
        self.out_features = size("out_features", out_features, default=in_features)
        if not use_norm and norm_eps != DEFAULT_EPS:
            raise ValueError("norm_eps has no effect without use_norm=True")
        if compute_dtype is not None:
            arguments.one_of("compute_dtype", compute_dtype, COMPUTE_DTYPES)
        self.activation, self.dtype, self.compute_dtype = activation, dtype, compute_dtype
        self.precision, self.implementation = precision, implementation
        self.batch_invariant = arguments.flag("batch_invariant", batch_invariant)
        common: dict[str, Any] = {
            "dtype": dtype,
            "param_dtype": param_dtype,
            "batch_invariant": batch_invariant,
            "implementation": implementation,
            "rngs": rngs,
        }
        linear: dict[str, Any] = common | {"use_bias": use_bias, "precision": precision, "bias_init": bias_init}
        inner: dict[str, Any] = linear | {
            "kernel_init": kernel_init,
            "kernel_metadata": kernel_metadata,
            "bias_metadata": bias_metadata,
        }

        self.norm = nnx.data(RMSNorm(in_features, epsilon=norm_eps, **common) if use_norm else None)
        self.gate = nnx.data(MlpProjection(in_features, hidden_features, **inner) if is_gated(activation) else None)
        self.up = MlpProjection(in_features, hidden_features, **inner)
        self.down = MlpProjection(
            hidden_features,
            self.out_features,
            kernel_init=out_kernel_init or kernel_init,
            kernel_metadata=out_kernel_metadata,
            bias_metadata=out_bias_metadata,
            **linear,
        )

    def __call__(
        self, inputs: ArrayLike, *, norm: Any = None, residual: ArrayLike | None = None, out_sharding: Any = None
    ) -> jax.Array:
        """`[..., in_features]` to `[..., out_features]`, plus `residual`. `out_sharding` is for Explicit axes.

        `norm` is a module that goes first, for a layer that has none of its own.
        """
        if norm is not None and self.norm is not None:
            raise ValueError("norm cannot be given to a layer that has its own, from use_norm=True")
        x = arguments.array("inputs", inputs, "floating")
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(f"inputs must have shape [..., {self.in_features}], got {x.shape}")
        norm = self.norm if norm is None else norm
        inner = [self.up] if self.gate is None else [self.gate, self.up]
        if self._can_fuse([*inner, self.down]):
            x, normed = in_prologue(norm, x, self.up)
            y = self._fused(x, inner, residual, **normed)
        else:
            y = self._in_turn(x if norm is None else norm(x), inner, residual)
        return y if out_sharding is None else jax.reshard(y, out_sharding)

    def _can_fuse(self, layers: list[Any]) -> bool:
        """Not if anything was put round a projection, or set on one alone."""
        if not all(type(layer) is MlpProjection and layer.is_bare() for layer in layers):
            return False
        settings = operator.attrgetter("dtype", "precision", "batch_invariant", "implementation")
        return all(settings(layer) == settings(self) for layer in layers)

    @hidden_from_qwix
    def _fused(self, x: Any, inner: list[Any], residual: ArrayLike | None, **normed: Any) -> jax.Array:
        parameters = [
            (layer.kernel.get_value(), None if layer.bias is None else layer.bias[...]) for layer in (*inner, self.down)
        ]
        x, (*first, (down, down_bias)) = promoted(self.up, (x, parameters), self.dtype)
        up, up_bias = first[0] if len(first) == 1 else zip(*first, strict=True)
        with matmul_precision(self.precision):
            return mlp(
                x,
                up,
                down,
                activation=self.activation,
                up_bias=None if self.up.bias is None else up_bias,
                down_bias=down_bias,
                residual=residual,
                compute_dtype=self.compute_dtype,
                batch_invariant=self.batch_invariant,
                implementation=self.implementation,
                **normed,
            )

    def _in_turn(self, x: jax.Array, inner: list[Any], residual: ArrayLike | None) -> jax.Array:
        if self.compute_dtype is not None:
            raise ValueError(
                "compute_dtype needs the layer's own projections, with no adapter, qwix rule or setting apart"
            )
        return added(self.down(activate(self.activation, *(layer(x) for layer in inner))), residual)
