"""Checks of a product's operands, for every op that has weights."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.configs.gemm.problem import FEW_ROWS
from jaxattn.formats import SCALE_BLOCK, WEIGHT_GROUPS
from jaxattn.lowering.gemm.operands import unpaired
from jaxattn.lowering.quantize.operands import Quantized, check_fp8
from jaxattn.ops import arguments
from jaxattn.ops.activations import is_gated
from jaxattn.ops.norm import rms_norm

DEFAULT_EPS = 1e-6

type Matrix = jax.typing.ArrayLike | Quantized
type OrPair[T] = T | tuple[T, T]


def matrices(**named: Any) -> list[Any]:
    """Each is an array, a `Quantized` or a pair of like ones. The arrays must share a dtype."""
    parts: dict[str, Any] = {}
    for name, x in named.items():
        parts |= {f"{name}[0]": x[0], f"{name}[1]": x[1]} if _is_pair(x, 2) else {name: x}
    if floats := {name: x for name, x in parts.items() if not isinstance(x, Quantized)}:
        parts |= zip(floats, arguments.float_operands(**floats), strict=True)
    return [parts[name] if name in parts else _alike(name, parts[f"{name}[0]"], parts[f"{name}[1]"]) for name in named]


def _is_pair(x: Any, rank: int) -> bool:
    return isinstance(x, tuple | list) and len(x) == 2 and all(getattr(each, "ndim", None) == rank for each in x)


def _alike(name: str, *pair: Any) -> tuple[Any, ...]:
    first, second = map(_described, pair)
    if first != second:
        raise ValueError(f"the two matrices of {name} must be alike, got {first} and {second}")
    return pair


def _described(x: Any) -> str:
    if not isinstance(x, Quantized):
        return f"{x.dtype}{list(x.shape)}"
    zero_points = "" if x.zero_points is None else f" and {x.zero_points.dtype} zero points"
    return f"{x.dtype}{list(x.shape)} in blocks of {x.block} with {x.scales.dtype} scales{zero_points}"


def single(name: str, x: Any) -> Any:
    if isinstance(x, tuple):
        raise TypeError(f"{name} must be one array, got a pair")
    return x


def weights(name: str, b: Any, batch_rank: int, *, k_first: bool = True) -> Any:
    """From `matrices`, as the primitive takes them."""
    parts = _shared(tuple(blocked(name, x, k_first=k_first) for x in unpaired(b)), batch_rank)
    return parts if isinstance(b, tuple) else parts[0]


def bias(name: str, value: Any, n: int, batch_rank: int, *, paired: bool = False) -> Any:
    """For a matrix of `n` columns, or for a pair of them."""
    if value is None:
        return None
    if paired:
        if not _is_pair(value, 1):
            raise TypeError(f"{name} must be a pair of [{n}] arrays, to go with a pair of matrices")
        return tuple(bias(name, each, n, batch_rank) for each in value)
    if (x := arguments.array(name, value, "floating")).shape != (n,):
        raise ValueError(f"{name} must be [{n}], one for each column of the product, got shape {x.shape}")
    return _shared(x if x.dtype in arguments.KERNEL_DTYPES else x.astype(jnp.float32), batch_rank)


def _shared[T](arrays: T, batch_rank: int) -> T:
    return jax.tree.map(lambda x: x[(None,) * batch_rank], arrays)


def activated_width(name: str, b: Any, n: int, activation: Any) -> int:
    """The columns that come out of the activation. `b`, or each of its pair, has `n`."""
    halves = 1 + is_gated(activation)
    if isinstance(b, tuple):
        if halves == 1:
            raise ValueError(f"{name} may be a pair only with a gated activation, got activation={activation!r}")
        return n
    if n % halves:
        shown = f'"{activation}"' if isinstance(activation, str) else "gated(f)"
        raise ValueError(f"activation={shown} needs {name} to have an even N, got {n}")
    return n // halves


def residual(value: Any) -> jax.Array | None:
    return None if value is None else arguments.float_operands(residual=value)[0]


def check_residual(value: jax.Array | None, shape: tuple[int, ...]) -> None:
    if value is not None and value.shape != shape:
        raise ValueError(f"residual must have the shape of the result, {shape}, got {value.shape}")


def result_dtype(dtype: np.dtype, residual: jax.Array | None) -> np.dtype:
    return dtype if residual is None or residual.dtype == dtype else np.dtype(np.float32)


@dataclass(frozen=True)
class Norm:
    """The RMS norm in front of a product, but for its weight."""

    eps: float
    implementation: arguments.Implementation
    invariant: bool

    def weight(self, name: str, x: Any, value: Any) -> jax.Array | None:
        """Checks the `norm_weight` for the input `x`."""
        if arguments.static_number("eps", self.eps) != DEFAULT_EPS and value is None:
            raise ValueError("eps has no effect without norm_weight")
        if value is None:
            return None
        if self.eps < 0:
            raise ValueError(f"eps must be 0 or more, got {self.eps}")
        if isinstance(x, Quantized):
            raise TypeError(f"norm_weight needs a plain {name}; give rms_norm an FP8 out_dtype instead")
        if (weight := arguments.array("norm_weight", value, "floating")).shape != x.shape[-1:]:
            raise ValueError(
                f"norm_weight must be [{x.shape[-1]}], as the last axis of {name} is, got shape {weight.shape}"
            )
        return weight if weight.dtype in arguments.KERNEL_DTYPES else weight.astype(jnp.float32)

    def __call__(self, x: Any, weight: jax.Array | None) -> Any:
        if weight is None:
            return x
        how: dict[str, Any] = {"implementation": self.implementation, "batch_invariant": self.invariant}
        return rms_norm(x, weight.reshape(weight.shape[-1]), eps=self.eps, **how)

    def or_left_to_product(self, x: Any, weight: jax.Array | None) -> tuple[Any, jax.Array | None]:
        """The normed `x`; or, if the product's own launch might do the norm, `x` and the weight as an operand."""
        if weight is None or self.implementation == "xla" or self.invariant or x.dtype != jnp.bfloat16:
            return self(x, weight), None
        if jax.export.is_symbolic_dim(rows := math.prod(x.shape[:-1])) or rows > FEW_ROWS:
            return self(x, weight), None
        return x, _shared(weight, max(x.ndim - 2, 0))


def inputs(name: str, x: Any) -> Any:
    """The first operand, as the primitive takes it."""
    if isinstance(x, Quantized):
        check_fp8(name, x)
    return blocked(name, x, k_first=False, groups=(SCALE_BLOCK,))


def blocked(name: str, x: Any, *, k_first: bool, groups: tuple[int, ...] = WEIGHT_GROUPS) -> Any:
    """A `Quantized` operand with its block as two sizes, None where it is whole. Any other is left as it is."""
    if not isinstance(x, Quantized):
        return x
    x.check()
    full = (1,) * (x.ndim - len(x.block)) + x.block
    block = [None if _is_whole(size, extent) else size for size, extent in zip(full, x.shape, strict=True)]
    other, along_k = block[-2:][:: -1 if k_first else 1]
    if along_k not in (None, *groups) or other not in (None, 1, SCALE_BLOCK) or set(block[:-2]) - {None, 1}:
        raise ValueError(
            f"{name} must have a block that is whole or {' or '.join(map(str, groups))} along K"
            f" (axis {x.ndim - 1 - k_first}), and 1, 128 or whole along its other axis,"
            f" got {x.block} for shape {x.shape}"
        )
    if x.shape[-1 if k_first else -2] == 1:  # A single row, which `vmap` may stack with others.
        block[-1 if k_first else -2] = 1
    return Quantized.tree_unflatten(tuple(block[-2:]), [x.values, x.scales, x.zero_points])


def _is_whole(size: int | None, extent: Any) -> bool:
    """Whether one block covers an axis. An empty axis has no blocks, and a symbolic one may have many."""
    return size is None or (not jax.export.is_symbolic_dim(extent) and 0 < extent <= size)
