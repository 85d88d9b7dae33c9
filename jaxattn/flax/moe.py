"""A mixture of experts with a top-k router, on `moe`."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Initializer, PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jaxattn.flax.arguments import matmul_precision, size
from jaxattn.flax.weights import GATED, HasKernels
from jaxattn.lowering.primitive import own_rules
from jaxattn.lowering.quantize.operands import Quantized
from jaxattn.ops import arguments
from jaxattn.ops.activations import Activation, is_gated
from jaxattn.ops.experts.moe import moe
from jaxattn.ops.mlp.dense import COMPUTE_DTYPES, cast

_NONE: Mapping[str, Any] = MappingProxyType({})
_LECUN = nnx.initializers.lecun_normal()


class MoE(HasKernels, nnx.Module):
    """Sends each token to the `top_k` experts with the largest logits, and weighs them by their softmax.

    The `router` is an `nnx.Linear` that works in fp32. The parameters `up [E, D, 2, F]` (without the 2 if the
    activation is not gated), `down [E, F, N]`, `up_bias` and `down_bias` are as `moe` takes them.

    Args:
        activation: As in `gemm`.
        normalize: Whether a token's weights are scaled to add up to 1.
        use_bias: For the router and the experts.
        compute_dtype: As in `moe`.
        kernel_init: For the router, and for each expert's matrices one at a time.
        kernel_metadata: For `up`, as `bias_metadata` is for its bias. Those that begin with `out_` are for `down`.
        implementation: As in `moe`.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        num_experts: int,
        top_k: int,
        out_features: int | None = None,
        *,
        activation: Activation | None = "swiglu",
        normalize: bool = True,
        use_bias: bool = False,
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
        implementation: arguments.Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features = d = size("in_features", in_features)
        self.hidden_features = f = size("hidden_features", hidden_features)
        self.out_features = n = size("out_features", out_features, default=in_features)
        self.num_experts, self.top_k = size("num_experts", num_experts), size("top_k", top_k)
        if top_k > num_experts:
            raise ValueError(f"top_k must be at most num_experts, {num_experts}, got {top_k}")
        if compute_dtype is not None:
            arguments.one_of("compute_dtype", compute_dtype, COMPUTE_DTYPES)
        self.activation, self.normalize = activation, arguments.flag("normalize", normalize)
        self.dtype, self.compute_dtype = dtype, compute_dtype
        self.precision, self.implementation = precision, implementation

        def stacked(init: Initializer, inputs: tuple[int, ...], outputs: tuple[int, ...], metadata: Any) -> Any:
            keys = jax.random.split(rngs.params(), num_experts)
            each = jax.vmap(lambda key: init(key, (*inputs, math.prod(outputs)), param_dtype))(keys)
            return nnx.Param(each.reshape(num_experts, *inputs, *outputs), **metadata)

        self.router = nnx.Linear(
            d,
            num_experts,
            use_bias=use_bias,
            dtype=jnp.float32,
            param_dtype=param_dtype,
            precision=precision,
            kernel_init=kernel_init,
            bias_init=bias_init,
            rngs=rngs,
        )
        hidden = (2, f) if is_gated(activation) else (f,)
        self.up = stacked(kernel_init, (d,), hidden, kernel_metadata)
        self.down = stacked(out_kernel_init or kernel_init, (f,), (n,), out_kernel_metadata)
        self.up_bias = nnx.data(stacked(bias_init, (), hidden, bias_metadata) if use_bias else None)
        self.down_bias = nnx.data(stacked(bias_init, (), (n,), out_bias_metadata) if use_bias else None)

    def __call__(self, inputs: ArrayLike, *, mask: ArrayLike | None = None, return_loss: bool = False) -> Any:
        """`[..., in_features]` to `[..., out_features]`, and with `return_loss` also the router's balancing loss.

        Tokens whose `mask [...]` is False give zeros, cost no work, and do not count in the loss.
        """
        x = arguments.array("inputs", inputs, "floating")
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(f"inputs must have shape [..., {self.in_features}], got {x.shape}")
        if mask is not None:
            if (mask := arguments.array("mask", mask, "boolean")).shape != x.shape[:-1]:
                raise ValueError(f"mask must have shape {x.shape[:-1]}, one for each token, got {mask.shape}")
            with own_rules():
                x = jnp.where(mask[..., None], x, 0)
        scores, experts, weights = self.route(x)
        with own_rules():
            experts = experts if mask is None else jnp.where(mask[..., None], experts, -1)
            y = self._experts(x, experts, weights)
            return (y, _balancing_loss(scores, experts)) if arguments.flag("return_loss", return_loss) else y

    def route(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Every expert's probability, and the chosen experts with their weights. Override it for another router."""
        logits = self.router(x)
        scores, (largest, experts) = jax.nn.softmax(logits), jax.lax.top_k(logits, self.top_k)
        total = jax.nn.logsumexp(largest if self.normalize else logits, -1, keepdims=True)
        return scores, experts, jnp.exp(largest - total)

    def kernels(self) -> list[tuple[str, int, int]]:
        return [("up", 1, GATED if is_gated(self.activation) else 1), ("down", 1, 1)]

    def _experts(self, x: jax.Array, experts: jax.Array, weights: jax.Array) -> jax.Array:
        matrices = self.up.get_value(), self.down.get_value()
        dtype = self.dtype or jnp.result_type(x, *(w for w in matrices if not isinstance(w, Quantized)))
        up, down = (cast(w, jnp.dtype(dtype)) for w in matrices)
        up_bias, down_bias = (None if bias is None else bias[...] for bias in (self.up_bias, self.down_bias))
        with matmul_precision(self.precision):
            return moe(
                x.astype(dtype),
                up,
                down,
                experts,
                weights,
                activation=self.activation,
                up_bias=up_bias,
                down_bias=down_bias,
                compute_dtype=self.compute_dtype,
                implementation=self.implementation,
            )


def _balancing_loss(scores: jax.Array, experts: jax.Array) -> jax.Array:
    """Switch Transformer's: E times the sum over experts of their share of the tokens times their mean probability."""
    count, tokens = scores.shape[-1], range(scores.ndim - 1)
    chosen = (experts[..., None] == jnp.arange(count)).sum(-2, jnp.float32)
    counted = chosen.any(-1, keepdims=True)
    total = jnp.maximum(counted.sum(dtype=jnp.float32), 1)
    return count * (chosen.sum(tokens) / total * jnp.where(counted, scores, 0).sum(tokens) / total).sum()
