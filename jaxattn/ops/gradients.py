"""For `custom_vjp` rules with symbolic zeros, whose operands are a flat named tuple."""

from collections.abc import Iterable
from typing import Any

import jax

from jaxattn.lowering.primitive import sum_to


def wanted_types(primals: Iterable[Any]) -> tuple[Any, ...]:
    """The type of each gradient, or None. These are static, so they travel as a key in the residuals' structure."""
    return tuple(jax.typeof(x.value).to_ct_aval() if x is not None and x.perturbed else None for x in primals)


def as_wanted(gradients: Iterable[Any], wanted: tuple[Any, ...]) -> list[Any]:
    pairs = zip(gradients, wanted, strict=True)
    return [None if like is None or gradient is None else sum_to(gradient, like) for gradient, like in pairs]
