"""Epilogues that only ragged products have."""

from typing import NamedTuple

import triton
import triton.language as tl

from jaxattn.kernels.gemm.epilogue import ActivationInputs, Block, activated


class WeightedInputs(NamedTuple):
    activation: ActivationInputs
    weights: tl.tensor
    """One for each row."""
    m: int
    overhangs: bool | None
    """None unless the last piece of a row runs past its end."""
    dots: tl.tensor
    """An output, `[pieces, m]`."""


@triton.jit
def repeated(sums: tl.tuple, block: Block, inputs: tl.tuple, COUNT: tl.constexpr) -> tuple:
    """Puts zeros into every output, when it is given those for sums."""
    return (sums[0],) * COUNT


@triton.jit
def weighted(sums: tl.tuple, block: Block, inputs: WeightedInputs, FUNCTION: tl.constexpr) -> list:
    """An activation's backward pass, for rows whose results were multiplied by weights.

    The function's last output is the activation's value. Its dot product with the sums is the weight's gradient.
    """
    live = block.rows < block.row_stop
    weights = tl.load(inputs.weights + block.rows, live, 0.0)[:, None]
    results = activated(sums, block, inputs.activation, FUNCTION)
    terms = sums[0] * results[-1]
    if inputs.overhangs is not None:
        terms = tl.where((block.columns < block.n)[None, :], terms, 0.0)
    first = tl.min(block.columns, 0)
    piece = (first // block.columns.shape[0]).to(tl.int64)
    tl.store(inputs.dots + piece * inputs.m + block.rows, tl.sum(terms, 1), live & (first < block.n))
    return [result * weights for result in results]
