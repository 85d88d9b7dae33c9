"""Quantised arrays, the shapes of their blocks, and what `quantize` is given."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn import formats
from jaxattn.configs.tiles import cdiv
from jaxattn.lowering.runtime import target

type Block = tuple[int | None, ...]

FP8_DTYPES = tuple(flavour.dtype for flavour in formats.FP8)
SCALE_DTYPES = tuple(scale.dtype for scale in formats.SCALES)


def fp8_dtype() -> np.dtype:
    """The device's own FP8 type: `float8_e4m3fnuz` on gfx942, and `float8_e4m3fn` everywhere else."""
    return np.dtype(target.current().likeliest.fp8 or formats.E4M3.name)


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
        return (self.values.astype(jnp.float32) * spread(self.scales, self.shape, self.block)).astype(dtype)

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


jax.export.register_pytree_node_serialization(
    Quantized,
    serialized_name="jaxattn.Quantized",
    serialize_auxdata=lambda block: json.dumps(block).encode(),
    deserialize_auxdata=lambda text: tuple(json.loads(text)),
)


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

    def extent(n: Any, size: int | None) -> Any:
        return (size or n) if jax.export.is_symbolic_dim(n) else max(min(size or n, n), 1)

    return tuple(map(extent, shape, _full(block, shape)))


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


class QuantizeOperands(NamedTuple):
    x: jax.Array
    scales: jax.Array | None
    """To use as they are."""


def split_shape(shape: tuple[int, ...], block: Block) -> list[tuple[int, int]]:
    """The number of blocks and their size, for each axis."""
    return list(zip(scales_shape(shape, block), block_sizes(shape, block), strict=True))


def spread(scales: jax.Array, shape: tuple[int, ...], block: Block) -> jax.Array:
    """Each element's scale, in fp32."""
    split = split_shape(shape, block)
    each = jax.lax.broadcast_in_dim(
        scales.astype(jnp.float32), [n for pair in split for n in pair], range(0, 2 * len(shape), 2)
    )
    return jax.lax.slice(each.reshape([count * size for count, size in split]), [0] * len(shape), shape)
