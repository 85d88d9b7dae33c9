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

_FEW = 512
"""Up to so many entries, comparing all pairs takes one small kernel where a scan or a search takes several."""


def namespace(arrays: Any) -> Any:
    return jnp if any(isinstance(x, jax.Array) for x in jax.tree.leaves(arrays)) else np


def running_sum(x: Any) -> Any:
    """Along the last axis."""
    if isinstance(x, np.ndarray) or x.shape[-1] > _FEW:
        return x.cumsum(-1, dtype=np.int32)
    return jnp.where(jnp.tri(x.shape[-1], dtype=bool), x[..., None, :], 0).sum(-1, dtype=jnp.int32)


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
        skipped = np.arange(count * each, dtype=np.int32) % each * tokens
    else:
        each = cdiv(whole.size, tokens)
        ends, tiles = running_sum(each), jnp.arange(packed_tiles(total, count, tokens), dtype=jnp.int32)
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
