"""One block of scores worked out from nothing, for the kernels that keep no operand through their loop."""

from typing import NamedTuple

import triton
import triton.language as tl

from jaxattn.kernels.attention.portable.products import row_products
from jaxattn.kernels.attention.portable.rows import own_rows, step_rows, tensor_start
from jaxattn.kernels.attention.portable.statistics import Statistics, load_statistics
from jaxattn.kernels.attention.records import Params, Tensor
from jaxattn.kernels.attention.scores import Block, built_in_scores, hide, sloped, user_scores
from jaxattn.kernels.attention.softmax import rebuilt_weights, score_gradient
from jaxattn.kernels.attention.tiles import Tile


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    d_out: Tensor | None = None
    statistics: Statistics | None = None


class Gradient(NamedTuple):
    """Each is queries by keys."""

    visible: tl.tensor
    p: tl.tensor
    s: tl.tensor
    """What `score_fn` is given."""
    d_score: tl.tensor
    """Of what it gives."""
    d_bias: tl.tensor
    d_product: tl.tensor
    """Of q·k, less its factor of `scale`."""


@triton.jit
def query_rows(
    x: Tensor, WIDTH: tl.constexpr, tile: Tile, params: Params, spec: tl.constexpr, tiling: tl.constexpr
) -> tuple:
    head = tensor_start(x, tile.example, params.q_size, tile.head, spec.q_heads, WIDTH)
    return own_rows(head, tile, spec.q_heads, WIDTH, tiling)


@triton.jit
def key_rows(
    x: Tensor, WIDTH: tl.constexpr, start: tl.tensor, tile: Tile, params: Params, spec: tl.constexpr,
    tiling: tl.constexpr,
) -> tuple:  # fmt: skip
    kv_head = tile.head // (spec.q_heads // spec.kv_heads)
    head = tensor_start(x, tile.example, params.kv_size, kv_head, spec.kv_heads, WIDTH)
    return step_rows(head, start, tile.other_length, spec.kv_heads, WIDTH, tiling, USES=2)


@triton.jit
def block_gradient(
    inputs: Inputs, bias: tl.tensor, column: tl.tensor, block: Block, tile: Tile, params: Params, spec: tl.constexpr,
    tiling: tl.constexpr,
) -> Gradient:  # fmt: skip
    """For the tile's queries and the keys from `column` on."""
    queries = query_rows(inputs.q, spec.head_dim, tile, params, spec, tiling)
    keys = key_rows(inputs.k, spec.head_dim, column, tile, params, spec, tiling)
    values = key_rows(inputs.v, spec.value_dim, column, tile, params, spec, tiling)
    d_outs = query_rows(inputs.d_out, spec.value_dim, tile, params, spec, tiling)
    rows = tile.start + tl.arange(0, tiling.own)
    shifts, delta = load_statistics(inputs.statistics, tile.example, tile.head, rows, spec)
    qk, dp = row_products(queries, keys, spec), row_products(d_outs, values, spec)
    given, slope = built_in_scores(qk, bias, params, tile, block, spec)
    s, user_slope = user_scores(given, params, tile, block)
    s = hide(s, params, tile, block, tiling)
    p = rebuilt_weights(s, [x[:, None] for x in shifts], tile, spec)
    ds, visible = score_gradient(p, dp, delta[:, None], params, tile, block, spec), s != float("-inf")
    if spec.isolated:
        ds = tl.where(visible, ds, 0.0)
    d_bias = sloped(ds, user_slope, params)
    return Gradient(visible, p, given, ds, d_bias, d_bias * slope)
