"""The second kernel of a product whose K is split."""

import triton
import triton.language as tl

from jaxattn.kernels.gemm.epilogue import Block, fetched, inside, store


@triton.jit
def _sum_of_splits(pointers: tl.tensor, mask: tl.tensor, stride: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    total = tl.load(pointers, mask)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(pointers + split * stride, mask)
    return total


@triton.jit
def gemm_sum_splits(
    partials: tl.tensor, inputs: tl.tuple, sources: tl.tuple, m: tl.tensor, n: tl.tensor, out: tl.tuple,
    EPILOGUE: tl.constexpr, FUNCTION: tl.constexpr, SPLITS: tl.constexpr, HALVES: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Adds up `partials [examples, SPLITS, m, HALVES * n]` in a fixed order, so that every run gives the same bits."""
    across, down = tl.cdiv(n, COLUMNS), tl.cdiv(m, ROWS)
    band = tl.program_id(0) // across
    example = (band // down).to(tl.int64)
    rows = band % down * ROWS + tl.arange(0, ROWS)
    block = Block(example, rows, tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS), m, n, ())
    pointers = partials + (example * SPLITS * m + rows[:, None]) * (HALVES * n) + block.columns[None, :]
    sums = ()
    for half in tl.static_range(HALVES):
        sums += (_sum_of_splits(pointers + half * n, inside(block), m.to(tl.int64) * (HALVES * n), SPLITS),)
    results = EPILOGUE(sums, fetched(block, sources, m), inputs, FUNCTION)
    for i in tl.static_range(len(results)):
        store(out, results, i, block, example, m)
