"""Describes a batch, padded or packed, as runs of queries, and cuts those into tiles.

What is known while tracing stays in NumPy, so that it costs nothing at run time.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.configs.attention.decode_problem import packed_tiles
from jaxattn.configs.tiles import cdiv

_FEW = 512
"""Up to so many entries, comparing all pairs takes one small kernel where a scan or a search takes several."""


class Runs(NamedTuple):
    """Consecutive queries of one sequence each. The fields are int32, and broadcast to `[..., runs]`."""

    sequence: Any
    token: Any
    """The place of the run's first query among all the tokens of q."""
    size: Any
    query: Any
    """The number of that query. Query `i` sees the keys from `i + lower` to `i + upper`, if `i < q_stop`."""
    q_stop: Any
    lower: Any
    upper: Any
    first_key: Any
    """No key outside these two is read."""
    stop_key: Any


def namespace(arrays: Any) -> Any:
    return jnp if any(isinstance(x, jax.Array) for x in jax.tree.leaves(arrays)) else np


def running_sum(x: Any) -> Any:
    """Along the last axis."""
    if isinstance(x, np.ndarray) or x.shape[-1] > _FEW:
        return x.cumsum(-1, dtype=np.int32)
    return jnp.where(jnp.tri(x.shape[-1], dtype=bool), x[..., None, :], 0).sum(-1, dtype=jnp.int32)


def cut(runs: Runs, tokens: int, total: int) -> Runs:
    """Runs of at most `tokens` queries, with no more keys than they see. Those that are left over have size 0.

    `total` is the sum of the sizes, and is needed only if they are traced.
    """
    xp = namespace(runs)
    whole = Runs(*xp.broadcast_arrays(*(xp.asarray(x, np.int32) for x in runs)))
    count = whole.size.shape[-1]
    if isinstance(runs.size, int):
        each = cdiv(runs.size, tokens)
        parent = Runs(*(xp.repeat(x, each, -1) for x in whole))
        skipped = np.arange(count * each, dtype=np.int32) % each * tokens
    else:
        each = cdiv(whole.size, tokens)
        ends, tiles = running_sum(each), jnp.arange(packed_tiles(total, count, tokens), dtype=jnp.int32)
        index = jnp.minimum((ends[..., None, :] <= tiles[:, None]).sum(-1, dtype=jnp.int32), count - 1)
        parent = Runs(*(jnp.take_along_axis(x, index, -1) for x in whole))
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
