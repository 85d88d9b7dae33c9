"""For `custom_vjp` rules with symbolic zeros, whose operands are a flat named tuple."""

from collections.abc import Iterable
from typing import Any

import jax

from jaxattn.lowering.primitive import sum_to
from jaxattn.lowering.quantize.operands import Quantized


def wanted_types(primals: Iterable[Any]) -> tuple[Any, ...]:
    """The type of each gradient, or None. These are static, so they travel as a key in the residuals' structure."""
    return tuple(jax.typeof(x.value).to_ct_aval() if x is not None and x.perturbed else None for x in primals)


def wanted_of[T](primals: T, op: str) -> T:
    """The same for any pytree of operands, whose weights may be `Quantized`."""

    def like(x: Any) -> Any:
        if not isinstance(x, Quantized):
            return wanted_types([x])[0]
        if any(leaf.perturbed for leaf in jax.tree.leaves(x)):
            raise TypeError(f"{op} has no derivative in Quantized weights; use jax.lax.stop_gradient on them")
        return None

    return jax.tree.map(like, primals, is_leaf=lambda x: isinstance(x, Quantized))


def as_wanted(gradients: Iterable[Any], wanted: tuple[Any, ...]) -> list[Any]:
    pairs = zip(gradients, wanted, strict=True)
    return [None if like is None or gradient is None else sum_to(gradient, like) for gradient, like in pairs]
