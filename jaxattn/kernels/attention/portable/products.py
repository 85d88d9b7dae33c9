"""The matrix products.

In true fp32 a product is one chain of multiply-adds, and each link is rounded at the size of the sum so far. A long
chain loses more than the vendors' blocked sums do, so there the chains are cut short and their results added.
"""

import triton
import triton.language as tl

from jaxattn.kernels.attention.portable.rows import read


@triton.jit
def _plus_product(acc: tl.tensor, x: tl.tensor, y: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    if y.dtype.is_fp32() and spec.precision == "ieee":  # Triton would fold a plain addition back into the chain.
        acc = tl.fma(tl.dot(x, y, input_precision=spec.precision), 1.0, acc)
    else:
        acc = tl.dot(x, y, acc, input_precision=spec.precision)
    return acc


@triton.jit
def row_products(x: tl.tuple, y: tl.tuple, spec: tl.constexpr) -> tl.tensor:
    """`x @ y.T`, for rows in parts."""
    left, right = read(x[0]), read(y[0], TRANSPOSED=True)
    if left.dtype.is_fp32() and spec.precision == "ieee" and left.shape[1] > 128:
        left = left.reshape(left.shape[0], 4, left.shape[1] // 4).permute(1, 0, 2)
        right = right.reshape(4, right.shape[0] // 4, right.shape[1])
        product = tl.sum(tl.dot(left, right, input_precision=spec.precision), 0)
    else:
        product = tl.dot(left, right, input_precision=spec.precision)
    for i in tl.static_range(1, len(x)):
        product = _plus_product(product, read(x[i]), read(y[i], TRANSPOSED=True), spec)
    return product


@triton.jit
def add_product(acc: tl.tuple, weights: tl.tensor, rows: tl.tuple, spec: tl.constexpr) -> tuple:
    """`acc + weights @ rows`, for rows in parts, with the weights in the rows' type."""
    sums = ()
    for i in tl.static_range(len(rows)):
        part = read(rows[i])
        sums += (_plus_product(acc[i], _rounded(weights, part.dtype, spec), part, spec),)
    return sums


@triton.jit
def _rounded(x: tl.tensor, dtype: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    if dtype.is_bf16() and not spec.rounds_bf16:
        # Ties round away from zero. To round them to even would take three times the instructions.
        return ((x.to(tl.uint32, bitcast=True) + 0x8000) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x.to(tl.float32)) < float("inf")


@triton.jit
def finite_part(acc: tl.tensor, weights: tl.tensor, rows: tl.tensor, visible: tl.tensor) -> tuple:
    """Operands for `acc + weights @ rows` in which an inf or a NaN reaches only the sums that it is `visible` to.

    In a plain product it reaches all of them, as a weight of 0 times it is NaN.
    """
    finite = is_finite(rows)
    touched = tl.dot(visible.to(tl.float16), (~finite).to(tl.float16)) > 0
    return (
        tl.where(touched, float("nan"), acc),
        tl.where(visible, weights, 0.0),
        tl.where(finite, rows, tl.zeros_like(rows)),
    )
