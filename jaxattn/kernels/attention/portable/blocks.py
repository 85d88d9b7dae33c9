"""Settles the blocks that interval arithmetic could not, by evaluating `mask_fn` on all their pairs."""

import triton
import triton.language as tl

from jaxattn.kernels.attention.records import Params
from jaxattn.kernels.attention.scores import Block, shown
from jaxattn.kernels.attention.tiles import tile_at

EDGE, WHOLE, HIDDEN = (tl.constexpr(kind) for kind in range(3))
"""What a block can be, in the order of a walk."""

SHARE = tl.constexpr(8)
"""The blocks that a program looks at."""


@triton.jit
def attention_blocks(
    params: Params, examples: tl.tensor, heads: tl.tensor, total: tl.tensor, guesses: tl.tensor, kinds: tl.tensor,
    tiling: tl.constexpr,
) -> None:  # fmt: skip
    """Both are `[len(examples), heads, query blocks, key blocks]`, `total` in all. A guess of `EDGE` may be wrong."""
    down, across = tl.cdiv(params.q_size, tiling.own), tl.cdiv(params.kv_size, tiling.step)
    # Doubtful blocks lie side by side, so neighbours go to different programs.
    mine = tl.program_id(0) + tl.arange(0, SHARE).to(tl.int64) * tl.num_programs(0)
    guessed = tl.load(guesses + mine, mine < total, HIDDEN)
    tl.store(kinds + mine, guessed, (mine < total) & (guessed != EDGE))
    doubtful = tl.sum((guessed == EDGE).to(tl.int32) << tl.arange(0, SHARE))
    for turn in range(tl.where(doubtful == 0, 0, SHARE)):
        if doubtful >> turn & 1:
            index = tl.program_id(0) + tl.cast(turn, tl.int64) * tl.num_programs(0)
            row, start = (index // across).to(tl.int32), (index % across).to(tl.int32) * tiling.step
            example = tl.load(examples + row // down // heads)
            tile = tile_at(params, example, row // down % heads, row % down * tiling.own, tiling)
            queries = tl.minimum(tile.start + tl.arange(0, tiling.own), params.q_size - 1)[:, None]
            keys = tl.minimum(start + tl.arange(0, tiling.step), params.kv_size - 1)[None, :]
            visible = shown(params, tile, Block(tile.head, queries, keys, start, keys - start))
            count = tl.sum(tl.broadcast_to(visible.to(tl.int32), tiling.own, tiling.step))
            tl.store(
                kinds + index, tl.where(count == 0, HIDDEN, tl.where(count == tiling.own * tiling.step, WHOLE, EDGE))
            )
