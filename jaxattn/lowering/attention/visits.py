"""Finds the blocks that each tile must visit, where arrays decide that: segments, masks, or packed sequences."""

import jax
import jax.numpy as jnp

from jaxattn.configs.tiles import cdiv
from jaxattn.kernels.attention.records import Tiling
from jaxattn.lowering.attention import user_functions
from jaxattn.lowering.attention.operands import AttentionOperands
from jaxattn.lowering.attention.plain import key_range

SPAN_BLOCK = 64
"""The keys that are judged together, in finding where those that `mask_fn` shows begin and end."""
_SKETCH_WORDS = 16


def needs_list(operands: AttentionOperands) -> bool:
    return operands.isolated or operands.visibility.mask is not None or operands.visibility.mask_fn is not None


def classify(operands: AttentionOperands, block_q: int, block_k: int) -> tuple[jax.Array, jax.Array]:
    """Whether each block may have a visible pair, and whether it surely has only such, apart from `mask_fn`.

    Both are `[..., Hq or 1, query blocks, key blocks]`, with batch axes that broadcast.
    """
    visibility, q_size, kv_size = operands.visibility, operands.q.shape[-3], operands.kv.k.rows.shape[-3]
    rows = jnp.arange(cdiv(q_size, block_q) * block_q, dtype=jnp.int32)
    first, last = (in_blocks(x, block_q)[..., None, :] for x in key_range(operands, rows))
    low = jnp.arange(0, kv_size, block_k, dtype=jnp.int32).reshape((1,) * (operands.q.ndim - 2) + (-1,))
    high = low + block_k - 1
    some = (first.min(-1) <= high) & (low <= last.max(-1))
    every = (first.max(-1) <= low) & (high <= last.min(-1))
    if visibility.q_segments is not None:
        shared, same = _compare_segments(
            in_blocks(visibility.q_segments, block_q), in_blocks(visibility.kv_segments, block_k)
        )
        some, every = some & shared, every & same
    some, every = some[..., None, :, :], every[..., None, :, :]
    if visibility.mask is not None:
        blocks = in_blocks(in_blocks(visibility.mask, block_k), block_q, axis=-3)
        # One pass over the mask gives both answers.
        count = blocks.sum(-3, dtype=jnp.int32).sum(-1)
        some, every = some & (count > 0), every & (count == blocks.shape[-3] * blocks.shape[-1])
    return some, every


def mask_bounds(operands: AttentionOperands, block_q: int, block_k: int) -> tuple[jax.Array, jax.Array]:
    """Whether `mask_fn` surely shows all of each block, and whether it may show some."""
    rows, keys = (jnp.arange(x.shape[-3], dtype=jnp.int32) for x in (operands.q, operands.kv.k.rows))
    user, batch_rank = operands.description[0].mask_fn, operands.q.ndim - 3
    return user_functions.block_bounds(user, in_blocks(rows, block_q), in_blocks(keys, block_k), batch_rank)


def visit_list(some: jax.Array, every: jax.Array, tiling: Tiling) -> jax.Array:
    """`[..., heads or 1, tiles, 2 + blocks]`: how many edge blocks and blocks in all to visit, then those.

    If tiles are paired, one more column lists them from the lightest to the heaviest.
    """
    if tiling.sharing > 1:  # One walk serves all the query heads of a tile.
        heads = max(1, some.shape[-3] // tiling.sharing)
        some, every = (x.reshape(*x.shape[:-3], heads, -1, *x.shape[-2:]) for x in (some, every))
        some, every = some.any(-3), every.all(-3)
    if tiling.key_major:
        some, every = some.mT, every.mT
    kind = jnp.where(some, every.astype(jnp.int32), 2)
    counts = jnp.stack([(kind == 0).sum(-1, dtype=jnp.int32), some.sum(-1, dtype=jnp.int32)], -1)
    blocks = kind.shape[-1]
    columns = [counts, jnp.sort(kind * blocks + jnp.arange(blocks, dtype=jnp.int32)) % blocks]
    if tiling.paired:
        columns.append(jnp.argsort(counts[..., 1:], axis=-2).astype(jnp.int32))
    return jnp.concatenate(columns, -1)


def visible_span(operands: AttentionOperands) -> tuple[jax.Array, jax.Array]:
    """`[..., 1]`: the keys outside these are hidden from every query. So a mask over a half-empty cache saves work."""
    visibility, size = operands.visibility, operands.kv.k.rows.shape[-3]
    keys, seen = jnp.arange(size, dtype=jnp.int32), jnp.ones(size, bool)
    if visibility.mask is not None:
        seen &= visibility.mask.any((-3, -2))
    if visibility.mask_fn is not None:
        maybe = jnp.atleast_3d(mask_bounds(operands, operands.q.shape[-3], SPAN_BLOCK)[1]).any((-3, -2))
        seen &= maybe[..., jnp.minimum(keys // SPAN_BLOCK, maybe.shape[-1] - 1)]
    if visibility.q_segments is not None:
        seen &= (visibility.q_segments[..., None] == visibility.kv_segments[..., None, :]).any(-2)
    if visibility.first_key is not None:
        seen &= ((visibility.first_key[..., None] <= keys) & (keys <= visibility.last_key[..., None])).any(-2)
    return jnp.where(seen, keys, size).min(-1, keepdims=True), jnp.where(seen, keys + 1, 0).max(-1, keepdims=True)


def in_blocks(x: jax.Array, block: int, axis: int = -1) -> jax.Array:
    """Cuts an axis into `[blocks, block]`, repeating its last entry to fill up. An axis that broadcasts stays so."""
    axis %= x.ndim
    if x.shape[axis] == 1:
        return jnp.expand_dims(x, axis)
    x = jnp.pad(x, [(0, -size % block if i == axis else 0) for i, size in enumerate(x.shape)], mode="edge")
    return x.reshape(*x.shape[:axis], -1, block, *x.shape[axis + 1 :])


def _compare_segments(queries: jax.Array, keys: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whether two blocks may share an id, and whether they hold one and the same."""
    q_low, q_high = queries.min(-1)[..., :, None], queries.max(-1)[..., :, None]
    k_low, k_high = keys.min(-1)[..., None, :], keys.max(-1)[..., None, :]
    # Ranges tell sorted ids apart exactly. Sketches do it for ids in any order, with rare false alarms.
    sketches_meet = (_sketch(queries)[..., :, None, :] & _sketch(keys)[..., None, :, :]).any(-1)
    return (q_low <= k_high) & (k_low <= q_high) & sketches_meet, (q_low == k_high) & (q_high == k_low)


def _sketch(ids: jax.Array) -> jax.Array:
    """A 512-bit set of the hashes of each block's ids."""
    bit = ids.astype(jnp.uint32)[..., None, :] * jnp.uint32(2654435761) >> 23
    words = jnp.arange(_SKETCH_WORDS, dtype=jnp.uint32)[:, None]
    return jnp.bitwise_or.reduce(jnp.where(bit // 32 == words, jnp.uint32(1) << bit % 32, 0), axis=-1)
