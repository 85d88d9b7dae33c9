"""Widens the FP8 operands that a backend cannot read as they are."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.lowering.attention.operands import AttentionOperands, AttentionOptions, Cache, DenseKV, PagedKV


def holding(dtype: Any) -> Any:
    """The type for widened operands of a result of `dtype`. fp16 lacks the range of their scales."""
    return jnp.dtype(jnp.float32 if jnp.dtype(dtype) == jnp.float16 else dtype)


def widened(x: Cache, group: int, dtype: Any) -> jax.Array:
    """`group` channels share a scale, and the other axes broadcast."""
    if x.scales is None:
        return x.rows.astype(dtype)
    scales = jnp.repeat(x.scales.astype(jnp.float32), group, -1)[..., : x.rows.shape[-1]]
    return (x.rows.astype(jnp.float32) * scales).astype(dtype)


def dequantized(operands: AttentionOperands, options: AttentionOptions, dtype: Any, names: str) -> AttentionOperands:
    """With those of q, k and v that `names` lists in `dtype`."""
    stored = Cache(operands.q, operands.q_scales), *operands.kv
    q, k, v = (
        Cache(widened(x, group, dtype)) if name in names else x
        for name, x, group in zip("qkv", stored, options.groups, strict=True)
    )
    return operands._replace(q=q.rows, q_scales=q.scales, kv=DenseKV(k, v))


def widened_pages(kv: PagedKV, options: AttentionOptions) -> PagedKV:
    """A new cache with a page for each entry of the table. Entries outside the cache stay so."""
    *batch, sequences, width = kv.table.shape

    def listed(x: jax.Array) -> jax.Array:
        return jnp.take_along_axis(x, kv.table.reshape(*batch, sequences * width, 1, 1, 1), -4, mode="clip")

    k, v = (
        Cache(widened(jax.tree.map(listed, x), group, options.dtype))
        for x, group in zip(kv[:2], options.groups[1:], strict=True)
    )
    found = (kv.table >= 0) & (kv.table < kv.k.rows.shape[-4])
    return kv._replace(
        k=k, v=v, table=jnp.where(found, jnp.arange(sequences * width, dtype=jnp.int32).reshape(-1, width), -1)
    )


def shared_flavour(operands: AttentionOperands) -> str:
    """The dtype of q and k, if a chip that has it can multiply them as they are."""
    q, k = operands.q, operands.kv.k
    whole = all(x is not None and x.shape[-1] == 1 for x in (operands.q_scales, k.scales))
    # FP8 matrix instructions take 32 channels at a time.
    return q.dtype.name if whole and q.dtype == k.rows.dtype and q.shape[-1] > 16 else ""


def narrow_values(operands: AttentionOperands) -> bool:
    """Whether v has the `shared_flavour` too, and a scale for each head. Repairs between sequences need it wide."""
    v = operands.kv.v
    whole = v.scales is not None and v.scales.shape[-3] == v.scales.shape[-1] == 1
    return whole and v.rows.dtype.name == shared_flavour(operands) and not operands.isolated


def itemsizes(operands: AttentionOperands, options: AttentionOptions) -> tuple[int, int]:
    """Of the operands in the kernels for many queries, and of q in the decode kernel, which widens the cache itself."""
    own, wide = jnp.dtype(options.dtype).itemsize, holding(options.dtype).itemsize
    q_group, k_group, v_group = options.groups
    needs_range = v_group or ((q_group or k_group) and not shared_flavour(operands))
    return wide if needs_range else own, wide if q_group else own


def for_tiles(operands: AttentionOperands, options: AttentionOptions, kept: str) -> AttentionOperands:
    """With many queries, widening an operand once costs less than widening each block for every tile.

    `kept` names those of q, k and v that the kernel multiplies in FP8.
    """
    dtype = jnp.dtype(jnp.float32 if itemsizes(operands, options)[0] == 4 else options.dtype)
    if kept:
        return dequantized(operands, options, dtype, "" if "v" in kept else "v")
    if dtype == jnp.float16 and shared_flavour(operands):  # The values fit, and the kernel applies their scales.
        k = operands.kv.k._replace(rows=operands.kv.k.rows.astype(dtype))
        return operands._replace(q=operands.q.astype(dtype), kv=operands.kv._replace(k=k))
    return dequantized(operands, options, dtype, "qkv")
