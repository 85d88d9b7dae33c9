"""FP8 arrays with their scales, and quantisation in plain JAX."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.tiles import cdiv
from jaxattn.lowering.runtime import target
from jaxattn.lowering.runtime.records import Output

type Block = tuple[int | None, ...]

E4M3, E4M3_FNUZ, E8M0 = map(np.dtype, (jnp.float8_e4m3fn, jnp.float8_e4m3fnuz, jnp.float8_e8m0fnu))
FP8_DTYPES = (E4M3, E4M3_FNUZ)
SCALE_DTYPES = (np.dtype(np.float32), E8M0)
SMALLEST_AMAX = 1e-12


def fp8_dtype() -> np.dtype:
    """The device's own FP8 type: `float8_e4m3fnuz` on gfx942, and `float8_e4m3fn` everywhere else."""
    return E4M3_FNUZ if target.current().likeliest.fp8 == E4M3_FNUZ.name else E4M3


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, eq=False, init=False)
class Quantized:
    """FP8 `values` that stand for `values * scales`, with one scale for each block. A pytree.

    `block` is static, and gives a block's size on the trailing axes. `None` is a whole axis, and earlier axes have
    size 1. `scales` has the rank of `values`, each axis `ceil(size / block)`, and is float32 or float8_e8m0fnu.
    """

    values: jax.Array
    scales: jax.Array
    block: Block

    def __init__(self, values: Any, scales: Any, block: Sequence[int | None]) -> None:
        values, scales = (jnp.asarray(x) if isinstance(x, np.ndarray | list) else x for x in (values, scales))
        vars(self).update(values=values, scales=scales, block=checked_block(block))
        # Other leaves describe one: the `in_axes` of `vmap`, or shardings.
        if hasattr(values, "dtype"):
            self._check()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """Of `values`."""
        return self.values.dtype

    def dequantize(self, dtype: Any = jnp.float32) -> jax.Array:
        """`values * scales`, worked out in fp32."""
        if not jnp.issubdtype(dtype, jnp.floating) or jnp.dtype(dtype).itemsize == 1:
            raise TypeError(f"dtype must be a floating type of 16 bits or more, got {jnp.dtype(dtype)}")
        self._check()  # Mapping over the leaves may have broken the shapes.
        return (self.values.astype(jnp.float32) * _spread(self.scales, self.shape, self.block)).astype(dtype)

    def _check(self) -> None:
        if self.dtype not in FP8_DTYPES:
            raise TypeError(f"values must be float8_e4m3fn or float8_e4m3fnuz, got {self.dtype}")
        if (dtype := getattr(self.scales, "dtype", type(self.scales).__name__)) not in SCALE_DTYPES:
            raise TypeError(f"scales must be an array of float32 or float8_e8m0fnu, got {dtype}")
        check_scales_shape(self.scales.shape, self.shape, self.block)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Block]:
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in ("values", "scales")], self.block

    @classmethod
    def tree_unflatten(cls, block: Block, leaves: Sequence[Any]) -> Self:
        self = object.__new__(cls)  # Unchecked: transformations put all sorts of things in the leaves.
        vars(self).update(values=leaves[0], scales=leaves[1], block=block)
        return self


def checked_block(block: Any) -> Block:
    def is_size(size: Any) -> bool:
        return size is None or (isinstance(size, int | np.integer) and not isinstance(size, bool))

    if not isinstance(block, tuple | list) or not all(map(is_size, block)):
        raise TypeError(f"block must be a tuple of static integers or None, such as (128,) or (None,), got {block!r}")
    if not block or any(size is not None and size < 1 for size in block):
        raise ValueError(f"block must hold at least one size, each positive or None, got {block!r}")
    return tuple(size and int(size) for size in block)


def _full(block: Block, shape: tuple[int, ...]) -> Block:
    if len(block) > len(shape):
        raise ValueError(f"block must have at most one size for each axis of the shape {shape}, got {block}")
    return (1,) * (len(shape) - len(block)) + block


def block_sizes(shape: tuple[int, ...], block: Block) -> tuple[int, ...]:
    """A block's extent on every axis."""
    return tuple(max(min(size or n, n), 1) for n, size in zip(shape, _full(block, shape), strict=True))


def scales_shape(shape: tuple[int, ...], block: Block) -> tuple[int, ...]:
    return tuple(cdiv(n, size) if size else 1 for n, size in zip(shape, _full(block, shape), strict=True))


def check_scales_shape(got: tuple[int, ...], shape: tuple[int, ...], block: Block) -> None:
    if got != (expected := scales_shape(shape, block)):
        raise ValueError(f"scales must have shape {expected} for values {shape} in blocks of {block}, got {got}")


@dataclass(frozen=True)
class Scheme:
    """How to quantise an array."""

    block: Block
    dtype: np.dtype
    scale_dtype: np.dtype

    def abstract(self, shape: tuple[int, ...]) -> Quantized:
        scales = jax.ShapeDtypeStruct(scales_shape(shape, self.block), self.scale_dtype)
        return Quantized(jax.ShapeDtypeStruct(shape, self.dtype), scales, self.block)

    def outputs(self, shape: tuple[int, ...], arch: Architecture) -> tuple[Output, Output]:
        """A kernel's values and scales. Triton has no e8m0, and refuses or emulates a flavour that the chip lacks."""
        values = Output(shape, self.dtype if arch.fp8 == self.dtype.name else jnp.uint8)
        return values, Output(scales_shape(shape, self.block), jnp.uint8 if self.scale_dtype == E8M0 else jnp.float32)

    def wrap(self, values: jax.Array, scales: jax.Array) -> Quantized:
        """From what a kernel wrote."""
        bitcast = jax.lax.bitcast_convert_type
        return Quantized(bitcast(values, self.dtype), bitcast(scales, self.scale_dtype), self.block)

    def find_scales(self, x: jax.Array, mesh_axes: tuple[Any, ...] = ()) -> jax.Array:
        """For blocks that continue on the other devices along `mesh_axes`."""
        amax = jnp.abs(_in_blocks(x, self.block)).max(range(1, 2 * x.ndim, 2), initial=0).astype(jnp.float32)
        if mesh_axes:  # As integers, whose maximum keeps a NaN on every backend.
            amax = jax.lax.pmax(jnp.abs(amax).view(jnp.int32), mesh_axes).view(jnp.float32)
        amax, largest = jnp.maximum(amax, SMALLEST_AMAX), np.float32(jnp.finfo(self.dtype).max)
        if self.scale_dtype != E8M0:
            return amax / largest
        # ceil(log2(amax / largest)), in integers: a rounded quotient could land on the power of two below.
        exponent = (amax.view(jnp.int32) - largest.view(np.int32) + 0x7FFFFF) >> 23
        return jnp.where(jnp.isfinite(amax), 127 + exponent, 0xFF).astype(jnp.uint8).view(E8M0)

    def apply(self, x: jax.Array, scales: jax.Array | None = None) -> Quantized:
        """Quantises in plain JAX."""
        scales = self.find_scales(x) if scales is None else scales
        largest = float(jnp.finfo(self.dtype).max)
        values = jnp.clip(x.astype(jnp.float32) / _spread(scales, x.shape, self.block), -largest, largest)
        # On a GPU, XLA would drop this rounding if the same program widened the values again.
        return Quantized(jax.lax.optimization_barrier(values.astype(self.dtype)), scales, self.block)


def _split_shape(shape: tuple[int, ...], block: Block) -> list[tuple[int, int]]:
    """The number of blocks and their size, for each axis."""
    return list(zip(scales_shape(shape, block), block_sizes(shape, block), strict=True))


def _in_blocks(x: jax.Array, block: Block) -> jax.Array:
    """Splits each axis in two, padding its last block with zeros."""
    split = _split_shape(x.shape, block)
    padded = jnp.pad(x, [(0, count * size - n) for (count, size), n in zip(split, x.shape, strict=True)])
    return padded.reshape([n for pair in split for n in pair])


def _spread(scales: jax.Array, shape: tuple[int, ...], block: Block) -> jax.Array:
    """Each element's scale, in fp32."""
    split = _split_shape(shape, block)
    spread = jax.lax.broadcast_in_dim(
        scales.astype(jnp.float32), [n for pair in split for n in pair], range(0, 2 * len(shape), 2)
    )
    return jax.lax.slice(spread.reshape([count * size for count, size in split]), [0] * len(shape), shape)
