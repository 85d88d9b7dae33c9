"""A decoder's self-attention layer."""

import functools
import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from flax.typing import Initializer, PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jaxattn.configs.rope import RopeConfig
from jaxattn.flax import rotary
from jaxattn.flax.adapters import hidden_from_qwix
from jaxattn.flax.arguments import are_few, matmul_precision, size, xla_if_few
from jaxattn.flax.cache import PagedCache, Rotary
from jaxattn.flax.linear import Projection, project
from jaxattn.flax.merging import merged
from jaxattn.lowering.append.operands import apart
from jaxattn.ops import arguments, weights
from jaxattn.ops.attention import options as check
from jaxattn.ops.attention.dense import flash_attention
from jaxattn.ops.rope import DEFAULT_EPS, qk_norm_rope_quant

_NONE: Mapping[str, Any] = MappingProxyType({})
_LECUN = nnx.initializers.lecun_normal()
_INVARIANT_ROPE = RopeConfig(rows=8, steps=1, warps=4)
"""Its tile, which orders the norm's sums, is the same for any number of tokens."""


class Attention(nnx.Module):
    """Self-attention for decoders: projections, QK norm, RoPE, attention, and a paged KV cache.

    The arguments that `nnx.MultiHeadAttention` has mean the same, and the four projections have its names and shapes.
    Any module may wrap or replace one. A head has `qkv_features // num_heads` channels.

    Args:
        causal: Hides later tokens.
        scale: As in `flash_attention`, and static.
        window: Likewise. A model's `sliding_window=W` is `(W - 1, 0)`.
        softcap: Likewise.
        use_sinks: Learns one sink for each head, in the parameter `sinks`.
        qk_norm: RMS-normalises each head of q and k, times the parameters `query_scale` and `key_scale`.
        norm_eps: The norm's epsilon.
        rope: The base θ of the rotary frequencies, or the frequencies themselves (radians a position, one for each
            pair of channels), or None for no rotation.
        rope_dim: With a base, how many of a head's first channels turn. The default is all.
        rope_interleaved: Pairs are neighbours, and not `c` with `c + rope_dim / 2`.
        dropout_rate: Of the weights. Each head and example has a mask of its own.
        cache_shape: `(batch, max_length)`, to make the cache now and not with `init_cache`.
        cache_dtype: The layer's own by default, or an FP8 type.
        cache_pages: Makes the cache a pool of so many pages, which `cache.reserve` hands to the sequences.
        page_size: Tokens in a page of the cache.
        sinks_metadata: For `sinks`, `[num_heads]`, as `kernel_metadata` is for a kernel.
        cache_metadata: Likewise for the pages, `[P, page_size, num_kv_heads, D]`.
        deterministic_grad: As in `flash_attention`.
        batch_invariant: A sequence's result is the same, bit for bit, whatever shares its batch.
        implementation: For every op in the layer.
    """

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        qkv_features: int | None = None,
        out_features: int | None = None,
        num_kv_heads: int | None = None,
        *,
        causal: bool = True,
        scale: float | None = None,
        window: tuple[int | None, int | None] | None = None,
        softcap: float | None = None,
        use_sinks: bool = False,
        qk_norm: bool = False,
        norm_eps: float = DEFAULT_EPS,
        rope: float | Sequence[float] | np.ndarray | None = 10_000.0,
        rope_dim: int | None = None,
        rope_interleaved: bool = False,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        decode: bool = False,
        cache_shape: tuple[int, int] | None = None,
        cache_dtype: DTypeLike | None = None,
        cache_pages: int | None = None,
        page_size: int = 64,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        kernel_init: Initializer = _LECUN,
        out_kernel_init: Initializer | None = None,
        bias_init: Initializer = nnx.initializers.zeros,
        out_bias_init: Initializer | None = None,
        kernel_metadata: Mapping[str, Any] = _NONE,
        out_kernel_metadata: Mapping[str, Any] = _NONE,
        bias_metadata: Mapping[str, Any] = _NONE,
        out_bias_metadata: Mapping[str, Any] = _NONE,
        sinks_metadata: Mapping[str, Any] = _NONE,
        cache_metadata: Mapping[str, Any] = _NONE,
        deterministic_grad: bool = False,
        batch_invariant: bool = False,
        implementation: arguments.Implementation = None,
        rngs: nnx.Rngs,
        keep_rngs: bool = True,
    ) -> None:
        self.num_heads, self.in_features = size("num_heads", num_heads), size("in_features", in_features)
        self.qkv_features = size("qkv_features", qkv_features, default=in_features)
        self.out_features = size("out_features", out_features, default=in_features)
        self.num_kv_heads = size("num_kv_heads", num_kv_heads, default=num_heads)
        if self.qkv_features % num_heads:
            raise ValueError(f"qkv_features must be a multiple of num_heads, {num_heads}, got {self.qkv_features}")
        if num_heads % self.num_kv_heads:
            raise ValueError(f"num_heads must be a multiple of num_kv_heads, {num_kv_heads}, got {num_heads}")
        self.head_dim = self.qkv_features // num_heads
        if rope is None and (rope_dim is not None or rope_interleaved):
            raise ValueError("rope_dim and rope_interleaved have no effect with rope=None")
        if not qk_norm and norm_eps != DEFAULT_EPS:
            raise ValueError("norm_eps has no effect without qk_norm=True")
        if sinks_metadata and not use_sinks:
            raise ValueError("sinks_metadata has no effect without use_sinks=True")
        check.band(causal, window, ())
        arguments.check_implementation(implementation, None)
        self.batch_invariant = arguments.flag("batch_invariant", batch_invariant)
        arguments.invariant_implementation(batch_invariant, implementation)

        self.causal, self.scale, self.window, self.softcap = causal, scale, window and tuple(window), softcap
        self.frequencies = () if rope is None else rotary.frequencies(rope, rope_dim, self.head_dim)
        self.rope_interleaved, self.norm_eps = rope_interleaved, norm_eps
        self.dropout_rate, self.deterministic, self.decode = dropout_rate, deterministic, decode
        self.dtype, self.param_dtype, self.precision = dtype, param_dtype, precision
        self.deterministic_grad, self.implementation = deterministic_grad, implementation

        def projection(inputs: tuple[int, ...], outputs: tuple[int, ...], **options: Any) -> Projection:
            options |= {"use_bias": use_bias, "dtype": dtype, "param_dtype": param_dtype, "precision": precision}
            options |= {"batch_invariant": self.batch_invariant, "implementation": implementation}
            return Projection(inputs, outputs, rngs=rngs, **options)

        self.query, self.key, self.value = (
            projection(
                (in_features,),
                (heads, self.head_dim),
                mergeable=True,
                kernel_init=kernel_init,
                bias_init=bias_init,
                kernel_metadata=kernel_metadata,
                bias_metadata=bias_metadata,
            )
            for heads in (num_heads, self.num_kv_heads, self.num_kv_heads)
        )
        self.qkv: Any = nnx.data(None)
        self.out = projection(
            (num_heads, self.head_dim),
            (self.out_features,),
            kernel_init=out_kernel_init or kernel_init,
            bias_init=out_bias_init or bias_init,
            kernel_metadata=out_kernel_metadata or kernel_metadata,
            bias_metadata=out_bias_metadata or bias_metadata,
        )
        self.query_scale, self.key_scale = (
            nnx.data(nnx.Param(jnp.ones(self.head_dim, param_dtype)) if qk_norm else None) for _ in range(2)
        )
        self.sinks = nnx.data(nnx.Param(jnp.zeros(num_heads, param_dtype), **sinks_metadata) if use_sinks else None)
        self.rngs = nnx.data(rngs.dropout.fork() if keep_rngs and dropout_rate else None)

        self.cache_dtype, self.page_size = cache_dtype, size("page_size", page_size)
        self.cache_pages = None if cache_pages is None else size("cache_pages", cache_pages)
        self.cache_metadata = tuple(cache_metadata.items())
        self.cache: PagedCache | None = nnx.data(None)
        if cache_shape is not None:
            if np.shape(cache_shape) != (2,):
                raise ValueError(f"cache_shape must be (batch, max_length), got {cache_shape!r}")
            self.init_cache((*cache_shape, in_features))

    def init_cache(
        self, input_shape: Sequence[int], dtype: DTypeLike | None = None, *, pages: int | None = None
    ) -> None:
        """Makes an empty cache for inputs `[batch, max_length, in_features]`.

        `dtype` and `pages` override `cache_dtype` and `cache_pages`.
        """
        if len(input_shape) != 3 or input_shape[2] != self.in_features:
            raise ValueError(
                f"the cache is for inputs [batch, max_length, {self.in_features}], got {tuple(input_shape)}"
            )
        sizes = size("the cache's batch", input_shape[0]), size("the cache's max_length", input_shape[1])
        dtype = next(each for each in (dtype, self.cache_dtype, self.dtype, self.param_dtype) if each is not None)
        shape = (*sizes, self.num_kv_heads, self.head_dim)
        pool = self.cache_pages if pages is None else size("pages", pages)
        self.cache = PagedCache(shape, dtype, self.page_size, dict(self.cache_metadata), self.window, pool)

    def merge_qkv(self) -> None:
        """For serving: replaces `query`, `key` and `value` with one projection, `qkv`, which takes one launch."""
        if self.qkv is None:
            self.qkv = merged(query=self.query, key=self.key, value=self.value)
            del self.query, self.key, self.value

    def set_view(self, deterministic: bool | None = None, decode: bool | None = None) -> None:
        """For `nnx.view`.

        Args:
          deterministic: Turns dropout off.
          decode: Uses the cache.
        """
        self.deterministic = self.deterministic if deterministic is None else deterministic
        self.decode = self.decode if decode is None else decode

    def __call__(
        self,
        inputs: ArrayLike,
        *,
        norm: Any = None,
        residual: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        lengths: ArrayLike | None = None,
        decode: bool | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        out_sharding: Any = None,
        qkv_sharding: Any = None,
    ) -> jax.Array:
        """`[..., S, in_features]` to `[..., S, out_features]`.

        Args:
            norm: A module that goes first. After `merge_qkv`, an `RMSNorm` runs inside the product.
            residual: Is added to the result, inside the last product.
            positions: Integers `[..., S]`, for RoPE alone. The default counts on from what the cache holds, or from 0.
            segment_ids: `[..., S]`, for packed documents. They need no `positions`, since RoPE sees only distances.
            lengths: `[...]`: how many of each sequence's S tokens are real. The rest are not seen and not cached.
            decode: Appends the tokens, any number of them, to the cache and attends to all that it holds. A sequence
                that outgrows the cache, or needs a page that lies outside it, gives NaN.
            deterministic: Turns dropout off. It and `decode` override the attributes.
            rngs: For dropout, in place of the layer's own.
            out_sharding: Of the result, on a mesh with Explicit axes.
            qkv_sharding: Of q, k and v, `[..., S, heads, D]`, likewise.
        """
        x = arguments.array("inputs", inputs, "floating")
        if x.ndim < 2:
            raise ValueError(f"inputs must have shape [..., S, {self.in_features}], got {x.shape}")
        dropping = bool(self.dropout_rate) and not (self.deterministic if deterministic is None else deterministic)
        cache = self._cache_for(x, segment_ids, dropping) if (self.decode if decode is None else decode) else None
        if positions is not None and not self.frequencies:
            raise ValueError("positions have no effect with rope=None")
        qkv, residual = self._projected(x, norm, qkv_sharding), weights.residual(residual)
        dropout = {"dropout_rate": self.dropout_rate, "dropout_key": self._dropout_key(rngs)} if dropping else {}
        out = self._attend(qkv, positions, lengths, cache, segment_ids=segment_ids, **dropout)
        return project("out", self.out, out, 2, (self.out_features,), out_sharding, residual=residual)

    def _projected(self, x: jax.Array, norm: Any, sharding: Any) -> tuple[jax.Array, ...]:
        """q, k and v, or one array that holds them."""
        if self.qkv is not None:
            outputs = self.num_kv_heads, self.num_heads // self.num_kv_heads + 2, self.head_dim
            return (project("qkv", self.qkv, x, 1, outputs, sharding, norm=norm),)
        x = x if norm is None else norm(x)
        heads = {"query": self.num_heads, "key": self.num_kv_heads, "value": self.num_kv_heads}
        copies = (x,) * 3 if are_few(math.prod(x.shape[:-1])) else _told_apart(x)
        return tuple(
            project(name, getattr(self, name), copy, 1, (heads[name], self.head_dim), sharding)
            for name, copy in zip(heads, copies, strict=True)
        )

    @hidden_from_qwix
    def _attend(self, qkv: Any, positions: Any, lengths: Any, cache: PagedCache | None, **dense_options: Any) -> Any:
        qkv = tuple(promote_dtype(qkv, dtype=self.dtype))  # An adapter may have widened one of them.
        options: dict[str, Any] = {"scale": self.scale, "window": self.window, "softcap": self.softcap}
        options |= {"sinks": _value(self.sinks), "batch_invariant": self.batch_invariant}
        options |= {"implementation": self.implementation}
        with matmul_precision(self.precision):
            if cache is not None:
                arguments.float_operands(q=qkv[0])
                return cache.attend(qkv, lengths, self._rotary(positions, qkv[0].shape[:2]), **options)
            q, k, v = apart(qkv)
            q, k = self._normalised_and_turned(q, k, positions)
            options |= {"q_lengths": lengths, "kv_lengths": lengths, "deterministic_grad": self.deterministic_grad}
            return flash_attention(q, k, v, causal=self.causal, q_offset=0, **options, **dense_options)

    def _rotary(self, positions: Any, tokens: tuple[int, ...]) -> Rotary:
        if positions is not None:
            positions = jnp.broadcast_to(check.places("positions", rotary.checked(positions, tokens)), tokens)
        frequencies = jnp.asarray(self.frequencies, jnp.float32) if self.frequencies else None
        if self.query_scale is None:
            return Rotary(positions, frequencies, self.rope_interleaved)
        scales = tuple(_readable(_value(each)) for each in (self.query_scale, self.key_scale))
        return Rotary(positions, frequencies, self.rope_interleaved, scales, float(self.norm_eps))

    def _cache_for(self, x: jax.Array, segment_ids: Any, dropping: bool) -> PagedCache:
        if self.cache is None:
            raise ValueError("decode=True needs a cache: call init_cache first, or give the layer a cache_shape")
        if not self.causal:
            raise ValueError("decode=True needs causal=True")
        if segment_ids is not None:
            raise ValueError("decode=True takes no segment_ids: pad on the right, and give lengths")
        if dropping:
            raise ValueError("decode=True has no dropout: give deterministic=True, or call eval()")
        batch, most = self.cache.lengths.shape[0], self.cache.max_length
        if x.shape[:-2] != (batch,) or x.shape[-2] > most:
            raise ValueError(f"the cache is for inputs [{batch}, up to {most}, {self.in_features}], got {x.shape}")
        return self.cache

    def _dropout_key(self, rngs: nnx.Rngs | nnx.RngStream | None) -> jax.Array:
        stream = self.rngs if rngs is None else rngs.dropout if isinstance(rngs, nnx.Rngs) else rngs
        if stream is None:
            raise ValueError("dropout needs rngs in each call, since the layer was made with keep_rngs=False")
        return stream()

    def _normalised_and_turned(self, q: jax.Array, k: jax.Array, positions: Any) -> tuple[jax.Array, jax.Array]:
        if not self.frequencies and self.query_scale is None:
            return q, k
        how: dict[str, Any] = {"implementation": self.implementation}
        if self.batch_invariant:  # Nor may XLA work out a few angles while it compiles, with other rounding.
            how["config"] = _INVARIANT_ROPE
            positions = jax.lax.optimization_barrier(jnp.arange(q.shape[-3]) if positions is None else positions)
        elif self.query_scale is None:  # XLA would take several launches for the norms.
            how["implementation"] = xla_if_few(math.prod(q.shape[:-2]), self.implementation)
        fused = functools.partial(
            qk_norm_rope_quant,
            norm=self.query_scale is not None,
            q_weight=_value(self.query_scale),
            k_weight=_value(self.key_scale),
            eps=self.norm_eps,
            interleaved=self.rope_interleaved,
            **how,
        )
        return rotary.turn(fused, q, k, positions, self.frequencies)


@jax.custom_jvp
def _told_apart(x: jax.Array) -> tuple[jax.Array, ...]:
    """`x` thrice. XLA merges products that share an operand, and then has to split results and join gradients."""
    return jax.lax.optimization_barrier((x, x, x))


_told_apart.defjvp(lambda x, tangent: (_told_apart(*x), tuple(tangent) * 3))


def _readable(x: Any) -> jax.Array:
    return x if x.dtype in arguments.KERNEL_DTYPES else x.astype(jnp.float32)


def _value(parameter: Any) -> jax.Array | None:
    return None if parameter is None else parameter[...]
