"""What `write_pages` is given."""

from typing import Any, NamedTuple

import jax

from jaxattn.lowering.attention.operands import Cache


class WriteOperands(NamedTuple):
    """Shapes are given after the batch axes."""

    pages: Cache
    """What is written: it has scales only if each token has its own."""
    x: Cache
    """`[..., Hkv, D]`, with scales if it is quantised already."""
    slots: jax.Array
    fixed_scales: Any = None
    """`[1, 1, Hkv or 1, groups]`, of the whole cache."""
