"""`write_pages`, and `page_slots`, which finds where to write."""

import functools

import jax
from jax.typing import ArrayLike

from jaxattn.configs.pages import WritePagesConfig
from jaxattn.lowering.attention.operands import Cache
from jaxattn.lowering.pages import plain
from jaxattn.lowering.pages.operands import WriteOperands
from jaxattn.lowering.pages.primitive import write_op
from jaxattn.lowering.primitive import vary_together
from jaxattn.lowering.quantize.operands import Quantized, block_sizes
from jaxattn.lowering.sharding.partition import mesh_of
from jaxattn.ops import caches
from jaxattn.ops.arguments import Implementation, check_config, check_implementation
from jaxattn.ops.attention.options import places
from jaxattn.ops.derivatives import not_differentiable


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
        slots: `[...]`, each `page * page_size + row`, as from `page_slots`. One that lies outside the cache, such as
            -1, is skipped. Slots should differ: what two tokens leave in one slot is not defined.
        implementation: None for the fastest, `"triton"` for a kernel even on CPU, or `"xla"` for plain JAX.
        config: Forces a tiling.
    """
    check_implementation(implementation, config)
    check_config(config, WritePagesConfig)
    (old, new), _ = caches.stored(pages=pages, x=x)
    caches.check_pages("pages", old, any_size=True)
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
        given = jax.lax.stop_gradient(operands) if isinstance(old, Quantized) else operands
        rows, scales = write_op.unbound(lambda x: plain.write(x, group), given, group, batch_rank=0)
    else:
        rows, scales = write_op(
            vary_together(operands), group, batch_rank=0, implementation=implementation, config=config
        )
    if not isinstance(old, Quantized):
        return rows
    return not_differentiable(Quantized(rows, scales if fixed is None else fixed, old.block), operands)  # type: ignore[return-value]


def page_slots(
    block_table: ArrayLike, positions: ArrayLike, pages: jax.Array | Quantized, *, cu_seqlens: ArrayLike | None = None
) -> jax.Array:
    """The slots of tokens, for `write_pages`: int32, in the shape of `positions`.

    A token gets -1, which `write_pages` skips, if its position is negative or past the table, or its page is not one of
    the cache's. So no token lands on another's row.

    Args:
        block_table: `[B, max_pages]`, each sequence's pages in order.
        positions: Each token's place in its sequence: `[B]` or `[B, S]`, or `[T]` with `cu_seqlens`.
        pages: `[P, page_size, Hkv, D]`. Only their shape is read.
        cu_seqlens: `[B + 1]`. Sequence `b` has the tokens from entry `b` up to entry `b + 1`. Others get -1.
    """
    table, positions = places("block_table", block_table), places("positions", positions)
    if not hasattr(pages, "shape"):
        raise TypeError(f"pages must be the cache, an array or Quantized [P, page_size, Hkv, D], got {pages!r}")
    caches.check_pages("pages", pages, any_size=True)
    if table.ndim != 2:
        raise ValueError(f"block_table must have shape [B, max_pages], got {table.shape}")
    batch = table.shape[0]
    if cu_seqlens is None:
        if positions.shape[:1] != (batch,) or positions.ndim > 2:
            raise ValueError(
                f"positions must have shape [{batch}] or [{batch}, S] to match block_table {table.shape}, "
                f"or [T] with cu_seqlens, got {positions.shape}"
            )
    else:
        cu_seqlens = places("cu_seqlens", cu_seqlens, (batch + 1,))
        if positions.ndim != 1:
            raise ValueError(f"positions must have shape [T] with cu_seqlens, got {positions.shape}")

    find = functools.partial(plain.find_slots, pages.shape[0], pages.shape[1])
    mesh = mesh_of([jax.typeof(table), jax.typeof(positions)])
    if not mesh.explicit_axes:
        return find(table, positions, cu_seqlens)
    with jax.sharding.use_abstract_mesh(mesh):  # Over Explicit axes JAX refuses most gathers.
        find = jax.sharding.auto_axes(find, axes=mesh.explicit_axes, out_sharding=jax.typeof(positions).sharding.spec)
        return jax.jit(find)(table, positions, cu_seqlens)


def _already_quantised(x: Quantized, pages: jax.Array | Quantized, target: Cache, group: int) -> Cache:
    if not isinstance(pages, Quantized) or target.scales is None:
        raise TypeError("x may be Quantized only if the pages have scales for each token; pass x.dequantize(dtype)")
    if (x.dtype, x.scales.dtype) != (pages.dtype, pages.scales.dtype):
        raise TypeError(
            f"x must have the pages' {pages.dtype} values and {pages.scales.dtype} scales, "
            f"got {x.dtype} and {x.scales.dtype}"
        )
    if x.scales.shape[:-1] != x.shape[:-1] or block_sizes(x.shape, x.block)[-1] != group:
        raise ValueError(
            f"x must have the block of the pages, {pages.block} with scales {pages.scales.shape}, "
            f"got {x.block} with scales {x.scales.shape}"
        )
    return Cache(x.values, x.scales)
