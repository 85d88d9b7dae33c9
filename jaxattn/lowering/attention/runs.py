"""Describes a batch, padded or packed, as runs of queries, and cuts those into tiles.

A `Run` here holds many: its fields are int32, and broadcast to `[..., runs]`. What is known while tracing stays in
NumPy, so that it costs nothing at run time.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.configs.attention.decode_problem import packed_tiles
from jaxattn.configs.tiles import cdiv
from jaxattn.kernels.attention.decode.records import Run
from jaxattn.kernels.attention.description import FAR, UserFunction
from jaxattn.lowering.attention import user_functions, visits
from jaxattn.lowering.attention.operands import AttentionOperands, PagedKV

_FEW = 512
"""Up to so many entries, comparing all pairs takes one small kernel where a scan or a search takes several."""


def namespace(arrays: Any) -> Any:
    return jnp if any(isinstance(x, jax.Array) for x in jax.tree.leaves(arrays)) else np


def _running_sum(x: Any) -> Any:
    """Along the last axis."""
    if x.shape[-1] > _FEW:
        return x.cumsum(-1, dtype=np.int32)
    return jnp.where(jnp.tri(x.shape[-1], dtype=bool), x[..., None, :], 0).sum(-1, dtype=jnp.int32)


def runs_of(operands: AttentionOperands) -> Run:
    """One for each sequence."""
    return _paged_runs(operands) if isinstance(operands.kv, PagedKV) else _dense_runs(operands)


def _dense_runs(operands: AttentionOperands) -> Run:
    visibility, q_size, kv_size = operands.description[0], operands.q.shape[-3], operands.kv.k.rows.shape[-3]

    def each(value: Any, default: int) -> Any:
        return value[..., None] if isinstance(value, jax.Array) else np.array([default if value is None else value])

    first: Any = 0
    stop = each(visibility.kv_length, kv_size)
    if visits.needs_list(operands):
        first, end = visits.visible_span(operands)
        stop = jnp.minimum(stop, end)
    band = each(visibility.lower, -q_size), each(visibility.upper, kv_size)
    return Run(0, 0, q_size, 0, each(visibility.q_length, q_size), *band, first, stop)


def _paged_runs(operands: AttentionOperands) -> Run:
    kv, visibility, q_size = operands.kv, operands.description[0], operands.q.shape[-3]
    count, capacity = kv.table.shape[-2], kv.table.shape[-1] * kv.k.rows.shape[-3]

    def given(value: Any, default: int) -> Any:
        return default if value is None else value

    sequence = (jnp if jax.export.is_symbolic_dim(count) else np).arange(count, dtype=np.int32)
    lower, upper = given(visibility.lower, -capacity), given(visibility.upper, capacity)
    query: Any = 0
    asking, stop = q_size, capacity
    if kv.kv_lengths is not None:  # Positions follow the lengths as given, so one past the table shifts no diagonal.
        keys = jnp.clip(kv.kv_lengths, 0, FAR)
        asking = q_size if kv.q_lengths is None else jnp.clip(kv.q_lengths, 0, FAR)
        query, stop = keys - asking, jnp.minimum(keys, capacity)
    if kv.bounds is None:
        return Run(sequence, sequence * q_size, q_size, query, query + asking, lower, upper, 0, stop)

    def padded(x: Any, ends: tuple[int, int] = (0, 0)) -> Any:
        """The tokens before the first sequence and after the last are two more runs, which see nothing."""
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(1, 1)], constant_values=ends) if np.ndim(x) else x

    bounds, q_stop = padded(kv.bounds, (0, q_size)), padded(query + jnp.diff(kv.bounds))
    return Run(
        padded(sequence),
        bounds[..., :-1],
        jnp.diff(bounds),
        padded(query),
        q_stop,
        padded(lower),
        upper,
        0,
        padded(stop),
    )


def narrowed_runs(operands: AttentionOperands) -> Run:
    """`runs_of`, less the first keys over pages that `mask_fn` hides from all of a run."""
    runs, user = runs_of(operands), operands.visibility.mask_fn
    if user is None or not isinstance(kv := operands.kv, PagedKV):
        return runs
    capacity, batch_rank = kv.table.shape[-1] * kv.k.rows.shape[-3], kv.table.ndim - 2
    keys = visits.in_blocks(jnp.arange(capacity, dtype=jnp.int32), visits.SPAN_BLOCK)
    rows, spread = jnp.arange(runs.query.shape[-1])[:, None], jnp.maximum(runs.q_stop - runs.query - 1, 0)
    user = at_places(user, jnp.asarray(runs.sequence), runs.query)
    maybe = user_functions.block_bounds(user, rows, keys, batch_rank, spread).high
    first = jnp.where(jnp.atleast_3d(maybe).any(-3), keys[:, 0], capacity).min(-1)
    return runs._replace(first_key=jnp.broadcast_to(first, jnp.broadcast_shapes(first.shape, runs.query.shape)))


def at_places(user: UserFunction, sequences: jax.Array, positions: jax.Array) -> UserFunction:
    """A function over pages, as one over queries that have these sequences and positions."""
    numbers = None if user.examples is None else user.examples[..., :1] + sequences
    return user._replace(examples=None, sequences=numbers, positions=positions)


def divided(runs: Run, most: int, packed: bool) -> tuple[Run, Run]:
    """For two kernels: the runs of more than `most` queries, and then the others. The first has all the idle rows."""
    asking = runs.q_stop - runs.query
    few = (asking > 0) & (jnp.minimum(asking, runs.size) <= most)
    many = runs._replace(size=jnp.where(few, 0, runs.size)) if packed else runs
    many = many._replace(q_stop=jnp.where(few, runs.query, runs.q_stop))
    return many, runs._replace(size=jnp.where(few, jnp.minimum(runs.size, most), 0))


def cut(runs: Run, tokens: int, total: int) -> Run:
    """Runs of at most `tokens` queries, with no more keys than they see. Those that are left over have size 0.

    `total` is the sum of the sizes, and is needed only if they are traced.
    """
    xp = namespace(runs)
    whole = Run(*xp.broadcast_arrays(*(xp.asarray(x, np.int32) for x in runs)))
    count = whole.size.shape[-1]
    if isinstance(runs.size, int):
        each = cdiv(runs.size, tokens)
        parent = Run(*(xp.repeat(x, each, -1) for x in whole))
        skipped = xp.arange(count * each, dtype=np.int32) % each * tokens
    else:
        each = cdiv(whole.size, tokens)
        ends, tiles = _running_sum(each), jnp.arange(packed_tiles(total, count, tokens), dtype=jnp.int32)
        index = jnp.minimum((ends[..., None, :] <= tiles[:, None]).sum(-1, dtype=jnp.int32), count - 1)
        parent = Run(*(jnp.take_along_axis(x, index, -1) for x in whole))
        skipped = (tiles - jnp.take_along_axis(ends - each, index, -1)) * tokens
    size, query = xp.clip(parent.size - skipped, 0, tokens), parent.query + skipped
    q_stop = xp.minimum(parent.q_stop, query + size)
    first, stop = xp.maximum(parent.first_key, query + parent.lower), xp.minimum(parent.stop_key, q_stop + parent.upper)
    seen = (query < q_stop) & (first < stop)
    return parent._replace(
        token=parent.token + skipped,
        size=size,
        query=query,
        q_stop=q_stop,
        first_key=xp.where(seen, first, 0),
        stop_key=xp.where(seen, stop, 0),
    )
