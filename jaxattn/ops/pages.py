"""`write_pages`."""

import jax
from jax.typing import ArrayLike

from jaxattn.configs.pages import WritePagesConfig
from jaxattn.lowering.pages import plain
from jaxattn.lowering.pages.operands import WriteOperands
from jaxattn.lowering.pages.primitive import write_op
from jaxattn.lowering.primitive import vary_together
from jaxattn.lowering.quantize.operands import Quantized
from jaxattn.lowering.serving.operands import Cache
from jaxattn.ops import caches
from jaxattn.ops.arguments import Implementation, check_config, check_implementation
from jaxattn.ops.attention.options import places


def write_pages[Pages: (jax.Array, Quantized)](
    pages: Pages,
    x: ArrayLike | Quantized,
    slots: ArrayLike,
    *,
    implementation: Implementation = None,
    config: WritePagesConfig | None = None,
) -> Pages:
    """Writes tokens into a paged cache, and returns it. Under `jit`, donated pages are updated in place.

    Args:
        pages: `[P, page_size, Hkv, D]`, plain or `Quantized`. Scales for each token are written with it. Scales for
            the whole cache never change: finite values that they leave out of range saturate, and an infinity
            becomes NaN.
        x: `[..., Hkv, D]`, of the dtype of plain pages. `Quantized` pages quantise a plain `x`, and copy a `Quantized`
            one that has their dtypes and block.
        slots: `[...]`, each `page * page_size + row`. One that lies outside the cache, such as -1, is skipped. Slots
            should differ: what two tokens leave in one slot is not defined.
        implementation: None for the fastest, `"triton"` for a kernel even on CPU, or `"xla"` for plain JAX.
        config: Forces a tiling.
    """
    check_implementation(implementation, config)
    check_config(config, WritePagesConfig)
    (old, new), _ = caches.stored(pages=pages, x=x)
    caches.check_pages("pages", old)
    if new.shape[-2:] != old.shape[-2:]:
        heads, width = old.shape[-2:]
        raise ValueError(f"x must have shape [..., {heads}, {width}] to match pages {old.shape}, got {new.shape}")
    slots = places("slots", slots, new.shape[:-2])
    target, group = caches.cache("pages", old, 2)
    fixed = None
    if isinstance(old, Quantized) and not caches.has_token_scales(old, 2):
        target, fixed = Cache(target.rows), target.scales
    source = _already_quantised(new, old, target, group) if isinstance(new, Quantized) else Cache(new)

    operands = WriteOperands(target, source, slots, fixed)
    if implementation == "xla":
        rows, scales = write_op.unbound(lambda x: plain.write(x, group), operands, group, batch_rank=0)
    else:
        rows, scales = write_op(
            vary_together(operands), group, batch_rank=0, implementation=implementation, config=config
        )
    return Quantized(rows, scales if fixed is None else fixed, old.block) if isinstance(old, Quantized) else rows  # type: ignore[return-value]


def _already_quantised(x: Quantized, pages: jax.Array | Quantized, target: Cache, group: int) -> Cache:
    if not isinstance(pages, Quantized) or target.scales is None:
        raise TypeError("x may be Quantized only if the pages have scales for each token; pass x.dequantize(dtype)")
    if (x.dtype, x.scales.dtype) != (pages.dtype, pages.scales.dtype):
        raise TypeError(
            f"x must have the pages' {pages.dtype} values and {pages.scales.dtype} scales, "
            f"got {x.dtype} and {x.scales.dtype}"
        )
    if x.scales.shape[:-1] != x.shape[:-1] or min(x.block[-1] or x.shape[-1], x.shape[-1]) != group:
        raise ValueError(
            f"x must have the block of the pages, {pages.block} with scales {pages.scales.shape}, "
            f"got {x.block} with scales {x.scales.shape}"
        )
    return Cache(x.values, x.scales)
