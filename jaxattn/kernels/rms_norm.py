"""RMS norm of the rows of `[examples, height, width]`, and its gradient.

A tile is a tuple of equal pieces. They share a layout, so a row's sum takes one reduction however many there are.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from jaxattn.kernels import casts
from jaxattn.kernels.batch import Batched, example_offset
from jaxattn.kernels.norm import inverse_rms


class Place(NamedTuple):
    """Where a tile lies in its example."""

    top: tl.tensor
    row: tl.tensor
    """`[rows, 1]`, from `top`"""
    column: tl.tensor
    """`[1, columns]`, of the first piece"""
    live: tl.tensor
    """Which rows exist."""


@triton.jit
def rms_norm_forward(
    x: Batched,
    residual: Batched,
    weight: Batched,
    squares: tl.tensor,
    height: tl.tensor,
    eps: tl.tensor,
    normed: tl.tensor,
    scales: tl.tensor,
    total: tl.tensor,
    TILING: tl.constexpr,
    GROUP: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    """A program takes one tile. `squares` holds each row's sum of them, if a tile does not hold whole rows."""
    tile, tiles = tl.program_id(0) // TILING.across, tl.cdiv(height, TILING.rows)
    example = (tile // tiles).to(tl.int64)
    at = _place(tile % tiles, height, TILING)
    first = example * height + at.top

    xs = _load(x, example, height, at, TILING)
    # A large tile leaves no registers for the weight, which then comes a piece at a time.
    LATE: tl.constexpr = weight is not None and scales is None and TILING.pieces * TILING.columns > 8192
    weights = _load_weights(None if LATE else weight, example, at, TILING)
    if residual is not None:
        xs = _store_sum(total, first, xs, _load(residual, example, height, at, TILING), at, TILING)

    squared, ys = tl.zeros((TILING.rows, TILING.columns), tl.float32), ()
    for i in tl.static_range(TILING.pieces):
        piece = xs[i].to(tl.float32)
        squared += piece * piece
        ys += (piece * weights[i],)
    inverse = inverse_rms(_row_sum(squared, squares, first, at), eps, TILING.width)

    if scales is None:
        for i in tl.static_range(TILING.pieces):
            y = ys[i] * _load_weight(weight if LATE else None, example, i, at, TILING)
            _store(normed, first, y * inverse, i, at, TILING)
    elif TILING.width <= GROUP:
        _store_scaled_rows(normed, scales, first, ys, inverse, at, TILING, FORMAT)
    else:
        for i in tl.static_range(TILING.pieces):
            _store_scaled_groups(normed, scales, first, ys[i] * inverse, i, at, TILING, GROUP, FORMAT)


@triton.jit
def rms_norm_backward(
    x: Batched,
    weight: Batched,
    d_normed: Batched,
    d_total: Batched,
    squares: tl.tensor,
    products: tl.tensor,
    height: tl.tensor,
    eps: tl.tensor,
    shares: tl.tensor,
    dx: tl.tuple,
    d_weight: tl.tensor,
    TILING: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """An example's tiles are dealt in turn into `shares`. A program takes one, and writes its part of `d_weight`.

    `dx` has an array for each dtype in which that gradient is wanted. `squares` and `products` hold each row's sums of
    `x * x` and `x * weight * d_normed`, if a tile does not hold whole rows.
    """
    share = tl.program_id(0) // TILING.across
    example = (share // shares).to(tl.int64)
    origin = _place(tl.cast(0, tl.int32), height, TILING)
    weights, sums = _load_weights(weight, example, origin, TILING), ()
    for _ in tl.static_range(TILING.pieces):
        sums += (tl.zeros((TILING.rows, TILING.columns), tl.float32),)

    for tile in tl.range(share % shares, tl.cdiv(height, TILING.rows), shares, num_stages=STAGES):
        at = _place(tile, height, TILING)
        first = example * height + at.top
        xs, dys = _load(x, example, height, at, TILING), _load(d_normed, example, height, at, TILING)
        if d_total is not None:
            passed = _load(d_total, example, height, at, TILING)

        squared = tl.zeros((TILING.rows, TILING.columns), tl.float32)
        product = tl.zeros((TILING.rows, TILING.columns), tl.float32)
        for i in tl.static_range(TILING.pieces):
            piece = xs[i].to(tl.float32)
            squared += piece * piece
            product += piece * dys[i].to(tl.float32) * weights[i]
        # With no eps, a row of padding would put NaN in the sums.
        inverse = tl.where(at.live, inverse_rms(_row_sum(squared, squares, first, at), eps, TILING.width), 0.0)
        slope = _row_sum(product, products, first, at) * inverse * (1.0 / TILING.width)

        added = ()
        for i in tl.static_range(TILING.pieces):
            normed, dy = xs[i].to(tl.float32) * inverse, dys[i].to(tl.float32)
            added += (sums[i] + dy * normed,)
            gradient = (dy * weights[i] - normed * slope) * inverse
            if d_total is not None:
                gradient += passed[i].to(tl.float32)
            for j in tl.static_range(len(dx)):
                _store(dx[j], first, gradient, i, at, TILING)
        sums = added

    if d_weight is not None:
        for i in tl.static_range(TILING.pieces):
            column = origin.column + i * TILING.columns
            pointers = d_weight + share.to(tl.int64) * TILING.width + column
            tl.store(pointers, tl.sum(sums[i], 0, keep_dims=True), column < TILING.width)


@triton.jit
def _place(tile: tl.tensor, height: tl.tensor, TILING: tl.constexpr) -> Place:
    top = tl.cast(tile, tl.int64) * TILING.rows
    row, column = tl.arange(0, TILING.rows)[:, None], tl.arange(0, TILING.columns)[None, :]
    if TILING.across > 1:
        column += tl.program_id(0) % TILING.across * (TILING.pieces * TILING.columns)
    return Place(top, row, column, row < tl.minimum(height - top, TILING.rows).to(tl.int32))


@triton.jit
def _piece(array: tl.tensor, first: tl.tensor, i: tl.constexpr, at: Place, TILING: tl.constexpr) -> tuple:
    """The pointers and the mask of a piece whose top row is the array's `first`."""
    column = at.column + i * TILING.columns
    return array + first * TILING.width + (at.row * TILING.width + column), at.live & (column < TILING.width)


@triton.jit
def _load(x: Batched, example: tl.tensor, height: tl.tensor, at: Place, TILING: tl.constexpr) -> tuple:
    first, pieces = example_offset(x, example) * height + at.top, ()
    for i in tl.static_range(TILING.pieces):
        pointers, mask = _piece(x.data, first, i, at, TILING)
        pieces += (tl.load(pointers, mask, 0.0),)
    return pieces


@triton.jit
def _load_weight(weight: Batched, example: tl.tensor, i: tl.constexpr, at: Place, TILING: tl.constexpr) -> tl.tensor:
    """Loaded for every row, it gets the tile's layout with no trip through shared memory."""
    if weight is None:
        piece = tl.cast(1.0, tl.float32)
    else:
        column = tl.broadcast_to(at.column + i * TILING.columns, (TILING.rows, TILING.columns))
        start = weight.data + example_offset(weight, example) * TILING.width
        piece = tl.load(start + column, column < TILING.width, 0.0).to(tl.float32)
    return piece


@triton.jit
def _load_weights(weight: Batched, example: tl.tensor, at: Place, TILING: tl.constexpr) -> tuple:
    pieces = ()
    for i in tl.static_range(TILING.pieces):
        pieces += (_load_weight(weight, example, i, at, TILING),)
    return pieces


@triton.jit
def _row_sum(terms: tl.tensor, known: tl.tensor, first: tl.tensor, at: Place) -> tl.tensor:
    if known is None:
        total = tl.sum(terms, 1, keep_dims=True)
    else:
        total = tl.load(known + first + at.row, at.live, 0.0)
    return total


@triton.jit
def _store(array: tl.tensor, first: tl.tensor, x: tl.tensor, i: tl.constexpr, at: Place, TILING: tl.constexpr) -> None:
    pointers, mask = _piece(array, first, i, at, TILING)
    tl.store(pointers, x.to(array.dtype.element_ty), mask)


@triton.jit
def _store_sum(total: tl.tensor, first: tl.tensor, a: tl.tuple, b: tl.tuple, at: Place, TILING: tl.constexpr) -> tuple:
    """Returns it too, rounded as it was stored."""
    pieces = ()
    for i in tl.static_range(TILING.pieces):
        piece = (a[i].to(tl.float32) + b[i].to(tl.float32)).to(total.dtype.element_ty)
        _store(total, first, piece, i, at, TILING)
        pieces += (piece,)
    return pieces


@triton.jit
def _store_scaled_rows(
    values: tl.tensor,
    scales: tl.tensor,
    first: tl.tensor,
    ys: tl.tuple,
    inverse: tl.tensor,
    at: Place,
    TILING: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    largest = tl.zeros((TILING.rows, TILING.columns), tl.int32)
    for i in tl.static_range(TILING.pieces):
        largest = tl.maximum(largest, casts.magnitude(ys[i] * inverse))
    factor = casts.store_scale(scales + first + at.row, tl.max(largest, 1, keep_dims=True), at.live, FORMAT)
    for i in tl.static_range(TILING.pieces):
        pointers, mask = _piece(values, first, i, at, TILING)
        casts.store(pointers, ys[i] * inverse * factor, mask, FORMAT)


@triton.jit
def _store_scaled_groups(
    values: tl.tensor,
    scales: tl.tensor,
    first: tl.tensor,
    y: tl.tensor,
    i: tl.constexpr,
    at: Place,
    TILING: tl.constexpr,
    GROUP: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    GROUPS: tl.constexpr = (TILING.width + GROUP - 1) // GROUP
    IN_PIECE: tl.constexpr = TILING.columns // GROUP
    piece = tl.program_id(0) % TILING.across * TILING.pieces + i
    group = piece * IN_PIECE + tl.arange(0, IN_PIECE)[None, :]
    y = tl.reshape(y, (TILING.rows, IN_PIECE, GROUP))
    largest = tl.max(casts.magnitude(y), 2)
    factor = casts.store_scale(scales + (first + at.row) * GROUPS + group, largest, at.live & (group < GROUPS), FORMAT)
    pointers, mask = _piece(values, first, i, at, TILING)
    casts.store(pointers, tl.reshape(y * factor[:, :, None], (TILING.rows, TILING.columns)), mask, FORMAT)
