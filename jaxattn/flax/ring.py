"""A cache that holds only a window: each sequence writes round a ring of pages."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxattn.configs.tiles import cdiv
from jaxattn.lowering.append import plain
from jaxattn.lowering.append.operands import AppendOperands, AppendOptions, Held
from jaxattn.lowering.primitive import own_rules
from jaxattn.ops.pages import page_slots

type Attend = Callable[[AppendOperands, AppendOptions], tuple[jax.Array, Held]]


def pages_each(left: int | None, page_size: int, width: int) -> int:
    """For the window and a page of new tokens; or all `width`, unless a ring would save half of them."""
    each = width if left is None else cdiv(left, page_size) + 1
    return each if 2 * each <= width else width


def holds(options: AppendOptions, length: int) -> bool:
    """Whether `length` new tokens overwrite no key that the first of them sees."""
    return options.ring is None or (options.left is not None and options.left + length <= options.ring)


@own_rules()
def unrolled(attend: Attend, operands: AppendOperands, options: AppendOptions) -> tuple[jax.Array, Held]:
    """Attends in temporary pages that hold the window and all the new tokens, and keeps the last of those."""
    assert options.ring is not None
    held, table, ring = operands.held, operands.table, options.ring
    (batch, width), (count, page_size, *_) = table.shape, held.keys.rows.shape
    before = plain.checked_lengths(held.lengths)[:, None]
    each = width if options.left is None else min(cdiv(options.left + operands.qkv[0].shape[1], page_size) + 1, width)
    first = plain.first_seen(before, options.left) // page_size
    sources = jnp.take_along_axis(table, first + jnp.arange(each), 1, mode="clip").ravel()
    entries = jnp.arange(width) - first
    listed = (entries >= 0) & (entries < each) & (table >= 0) & (table < count)
    straight = jnp.where(listed, jnp.arange(batch)[:, None] * each + entries, -1).astype(jnp.int32)
    keys, values = jax.tree.map(lambda x: x.at[sources].get(mode="clip"), held[:2])
    temporary = operands._replace(held=held._replace(keys=keys, values=values), table=straight)
    out, grown = attend(temporary, replace(options, ring=options.room))

    last = grown.lengths[:, None] - ring + jnp.arange(ring)
    last = jnp.where((last >= before) & (last < options.room), last, -1)
    read, written = page_slots(straight, last, keys.rows), page_slots(table, last, held.keys.rows)

    def keep(old: jax.Array, new: jax.Array) -> jax.Array:
        rows = new.at[read // page_size, read % page_size].get(mode="clip")
        return old.at[jnp.where(written < 0, count, written // page_size), written % page_size].set(rows, mode="drop")

    keys, values = jax.tree.map(keep, held[:2], grown[:2])
    return out, Held(keys, values, grown.lengths, jnp.maximum(grown.oldest, grown.lengths - ring))
