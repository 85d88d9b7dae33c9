"""What follows a product: the sum over splits of K, the bias and the activation, all in fp32."""

import triton
import triton.language as tl

from jaxattn.kernels.batch import Batched, example_start


@triton.jit
def _times_sigmoid(x: tl.tensor, of: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp2(of * -1.4426950408889634))


@triton.jit
def biased(x: tl.tensor, bias: Batched, example: tl.tensor, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    if bias is not None:
        x += tl.load(example_start(bias, example) + columns, inside, other=0.0).to(tl.float32)[None, :]
    return x


@triton.jit
def finished(
    halves: tl.tuple, bias: Batched, example: tl.tensor, columns: tl.tensor, n: tl.tensor, ACTIVATION: tl.constexpr
) -> tl.tensor:
    """`halves` holds the product at `columns` and, for swiglu, at `columns + n`."""
    x = biased(halves[0], bias, example, columns, columns < n)
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)  # A maximum would drop NaN.
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh u) / 2 is sigmoid 2u.
        x = _times_sigmoid(x, 1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "silu":
        x = _times_sigmoid(x, x)
    elif ACTIVATION == "swiglu":
        x = _times_sigmoid(x, x) * biased(halves[1], bias, example, columns + n, columns < n)
    return x


@triton.jit
def _sum_of_splits(pointers: tl.tensor, inside: tl.tensor, stride: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    total = tl.load(pointers, inside)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(pointers + split * stride, inside)
    return total


@triton.jit
def gemm_sum_splits(
    partials: tl.tensor, bias: Batched, m: tl.tensor, n: tl.tensor, out: tl.tensor, SPLITS: tl.constexpr,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Adds up `partials [examples, SPLITS, m, columns]` in a fixed order, so that every run gives the same bits."""
    HALVES: tl.constexpr = 2 if ACTIVATION == "swiglu" else 1
    across, down = tl.cdiv(n, COLUMNS), tl.cdiv(m, ROWS)
    band = tl.program_id(0) // across
    example = (band // down).to(tl.int64)
    rows = (band % down * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    inside = (rows < m) & (columns < n)[None, :]
    pointers = partials + (example * SPLITS * m + rows) * (HALVES * n) + columns[None, :]
    halves = ()
    for half in tl.static_range(HALVES):
        halves += (_sum_of_splits(pointers + half * n, inside, m.to(tl.int64) * (HALVES * n), SPLITS),)
    result = finished(halves, bias, example, columns, n, ACTIVATION)
    tl.store(out + (example * m + rows) * n + columns[None, :], result.to(out.dtype.element_ty), inside)
