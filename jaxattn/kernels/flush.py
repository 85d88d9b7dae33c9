"""Empties the cache before a timed call."""

import triton
import triton.language as tl


@triton.jit
def flush_cache(filler: tl.tensor, sums: tl.tensor, SIZE: tl.constexpr) -> None:
    """Only reads the filler, so that it leaves the next kernel nothing to write back."""
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(filler + tl.program_id(0) * SIZE + tl.arange(0, SIZE))))
