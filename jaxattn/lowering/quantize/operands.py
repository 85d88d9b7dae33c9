"""Quantised arrays, the shapes of their blocks, and what `quantize` is given."""

import functools
import itertools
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
WEIGHT_DTYPES = tuple(each.dtype for each in formats.WEIGHTS)
WEIGHT_SCALE_DTYPES = tuple(scale.dtype for scale in formats.WEIGHT_SCALES)
UNSIGNED_DTYPES = tuple(each.dtype for each in formats.UNSIGNED)
_ZERO_POINT_DTYPES = tuple(map(np.dtype, ("uint8", "uint4", "int8", "int32", "float32", "bfloat16", "float16")))
_LEAVES = ("values", "scales", "zero_points")


def fp8_dtype() -> np.dtype:
    """The device's own FP8 type: `float8_e4m3fnuz` on gfx942, and `float8_e4m3fn` everywhere else."""
    return np.dtype(target.current().likeliest.fp8 or formats.E4M3.name)


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, eq=False, init=False)
class Quantized:
    """`values` that stand for `(values - zero_points) * scales`, with one scale for each block. A pytree.

    `values` is FP8, int8, int4, float4_e2m1fn, uint8 or uint4. The last two may have `zero_points`, shaped like
    `scales`.

    `block` is static, and gives a block's size on the trailing axes. `None` is a whole axis, and earlier axes have
    size 1. `scales` has the rank of `values`, each axis `ceil(size / block)`, and is float32, float8_e8m0fnu, bfloat16
    or float16.
    """

    values: jax.Array
    scales: jax.Array
    block: Block
    zero_points: jax.Array | None

    def __init__(self, values: Any, scales: Any, block: Sequence[int | None], zero_points: Any = None) -> None:
        leaves = (jnp.asarray(x) if isinstance(x, np.ndarray | list) else x for x in (values, scales, zero_points))
        vars(self).update(zip(_LEAVES, leaves, strict=True), block=checked_block(block))
        if (
            isinstance(self.zero_points, jax.Array) and self.zero_points.dtype == jnp.uint4
        ):  # Now, and not in each call.
            vars(self).update(zero_points=self.zero_points.astype(jnp.uint8))
        # Other leaves describe one: the `in_axes` of `vmap`, or shardings.
        if hasattr(self.values, "dtype"):
            self.check()

    @classmethod
    def from_packed(
        cls, bytes: Any, scales: Any, block: Sequence[int | None], *, dtype: Any, zero_points: Any = None
    ) -> Self:
        """From uint8 `[..., K / 2]`, each holding two values of the 4-bit `dtype`, the low nibble first."""
        if (got := getattr(bytes, "dtype", type(bytes).__name__)) != np.uint8 or bytes.ndim == 0:
            raise TypeError(f"bytes must be a uint8 array [..., K / 2], got {got}{list(np.shape(bytes))}")
        allowed = [each.dtype for each in formats.WEIGHTS if each.bits == 4]
        if dtype not in allowed:
            raise TypeError(f"dtype must be {_either(allowed)}, got {getattr(dtype, '__name__', dtype)}")
        return cls(_unpacked(bytes, np.dtype(dtype)), scales, block, zero_points)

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

    @property
    def mT(self) -> Self:
        """With the last two axes swapped."""
        *outer, rows, columns = (1, *self.block) if len(self.block) == 1 else self.block
        return self.tree_unflatten((*outer, columns, rows), [x.mT for x in jax.tree.leaves(self)])

    def dequantize(self, dtype: Any = jnp.float32) -> jax.Array:
        """`(values - zero_points) * scales`, worked out in fp32."""
        if not jnp.issubdtype(dtype, jnp.floating) or jnp.dtype(dtype).itemsize == 1:
            raise TypeError(f"dtype must be a floating type of 16 bits or more, got {jnp.dtype(dtype)}")
        self.check()
        values = self.values.astype(jnp.float32)
        if self.zero_points is not None:
            values -= spread(self.zero_points, self.shape, self.block)
        return (values * spread(self.scales, self.shape, self.block)).astype(dtype)

    def check(self) -> None:
        """Raises unless the leaves go together. Mapping over them may have broken that."""
        _check_dtype("values", self.values, WEIGHT_DTYPES)
        _check_dtype("scales", self.scales, WEIGHT_SCALE_DTYPES)
        check_scales_shape(self.scales.shape, self.shape, self.block)
        if self.zero_points is not None:
            if self.dtype not in UNSIGNED_DTYPES:
                raise TypeError(f"zero_points go with {_either(UNSIGNED_DTYPES)} values, got {self.dtype}")
            _check_dtype("zero_points", self.zero_points, _ZERO_POINT_DTYPES)
            if (shape := self.zero_points.shape) != self.scales.shape:
                raise ValueError(f"zero_points must have the shape of scales, {self.scales.shape}, got {shape}")

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Block]:
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _LEAVES], self.block

    @classmethod
    def tree_unflatten(cls, block: Block, leaves: Sequence[Any]) -> Self:
        self = object.__new__(cls)  # Unchecked: transformations put all sorts of things in the leaves.
        vars(self).update(itertools.zip_longest(_LEAVES, leaves), block=block)
        return self


def _either(dtypes: Sequence[np.dtype]) -> str:
    return " or ".join(map(str, dtypes))


def _check_dtype(name: str, x: Any, allowed: Sequence[np.dtype]) -> None:
    if not hasattr(x, "dtype") or x.dtype not in allowed:
        raise TypeError(f"{name} must be an array of {_either(allowed)}, got {getattr(x, 'dtype', type(x).__name__)}")


@functools.partial(jax.jit, static_argnums=1)
def _unpacked(packed: jax.Array, dtype: np.dtype) -> jax.Array:
    return jax.lax.bitcast_convert_type(packed, dtype).reshape(*packed.shape[:-1], 2 * packed.shape[-1])


def in_whole_bytes(values: jax.Array, *, halves: int = 1) -> tuple[jax.Array, formats.Format]:
    """An array as the kernels take it, and its format there. A 4-bit one is uint8 `[..., N / 2]`, and is not copied.

    But if a row, or each of its `halves`, would end inside a byte, the values are widened to 8 bits.
    """
    record = formats.of(values.dtype)
    if record.bits >= 8:
        return values, record
    if values.shape[-1] % (2 * halves):
        wider = formats.INT8 if record.integer else formats.E4M3
        return values.astype(jnp.float32).astype(wider.dtype), wider
    return jax.lax.bitcast_convert_type(values.reshape(*values.shape[:-1], -1, 2), jnp.uint8), record


def check_fp8(name: str, x: Quantized) -> None:
    """For all but a product's weights."""
    if x.dtype not in FP8_DTYPES or x.scales.dtype not in SCALE_DTYPES:
        raise TypeError(
            f"{name} must have FP8 values and {_either(SCALE_DTYPES)} scales, got {x.dtype} and {x.scales.dtype}; "
            "the other formats are for weights"
        )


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

    @property
    def for_weights(self) -> bool:
        """Whether only a product's weights may be so."""
        return self.dtype not in FP8_DTYPES or self.scale_dtype not in SCALE_DTYPES

    def abstract(self, shape: tuple[int, ...]) -> Quantized:
        scales = jax.ShapeDtypeStruct(scales_shape(shape, self.block), self.scale_dtype)
        zero_points = jax.ShapeDtypeStruct(scales.shape, np.uint8) if self.dtype in UNSIGNED_DTYPES else None
        return Quantized(jax.ShapeDtypeStruct(shape, self.dtype), scales, self.block, zero_points)


class QuantizeOperands(NamedTuple):
    x: jax.Array
    scales: jax.Array | None
    """To use as they are."""
    zero_points: jax.Array | None = None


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
