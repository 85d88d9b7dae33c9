"""Merges the parts of the tiles that lie in several shares."""

import triton
import triton.language as tl

from jaxattn.kernels.attention.decode.plan import place_of, run_of, share_size, unpack
from jaxattn.kernels.attention.decode.records import Parts, Plan
from jaxattn.kernels.attention.decode.results import part_start
from jaxattn.kernels.attention.portable.rows import padded
from jaxattn.kernels.attention.softmax import finite, lse_terms, store_lse


@triton.jit
def attention_decode_merge(
    parts: Parts, plan: Plan, q_size: tl.tensor, out: tl.tensor, lse: tl.tuple, spec: tl.constexpr,
    packing: tl.constexpr, ROWS: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes `ROWS` rows of one lane of the tile that a share left unfinished, `PARTS` parts at a time."""
    BANDS: tl.constexpr = (packing.tokens * packing.heads + ROWS - 1) // ROWS
    share, lane = tl.program_id(0) // BANDS // packing.lanes, tl.program_id(0) // BANDS % packing.lanes
    index = tl.load(parts.unfinished + share)
    size, _total = share_size(plan)
    if index >= 0:
        run, stop = run_of(index, plan), tl.cdiv(tl.load(plan.table + index), size)
        rows = unpack(tl.program_id(0) % BANDS * ROWS + tl.arange(0, ROWS), lane, run, spec, packing)
        columns = tl.arange(0, padded(spec.value_dim))
        peak, total = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)
        acc = tl.zeros([ROWS, padded(spec.value_dim)], tl.float32)
        for first in range(share, stop, PARTS):
            shares = first + tl.arange(0, PARTS)[None, :]
            part = part_start(shares, shares == share, lane, packing) + rows.numbers[:, None]
            live = rows.real[:, None] & (shares < stop)
            lses = tl.load(parts.lse[0] + part, live, float("-inf"))
            inside = live[:, :, None] & (columns < spec.value_dim)
            outs = tl.load(parts.out + part[:, :, None] * spec.value_dim + columns, inside, 0.0)
            top = tl.maximum(peak, tl.max(lses, 1))
            weights, decay = tl.exp(lses - finite(top)[:, None]), tl.exp(peak - finite(top))
            if spec.lse_terms == 2:
                weights *= tl.exp(tl.load(parts.lse[1] + part, live, 0.0))
            peak, total = top, total * decay + tl.sum(weights, 1)
            acc = acc * decay[:, None] + tl.sum(outs * weights[:, :, None], 1)
        target = place_of(rows, index // plan.tiles_each, run, q_size, spec)
        acc *= tl.where(total == 0, 0.0, 1 / total)[:, None]
        inside_out = rows.real[:, None] & (columns < spec.value_dim)
        tl.store(out + target[:, None] * spec.value_dim + columns, acc.to(out.dtype.element_ty), inside_out)
        store_lse(lse, target, lse_terms(peak, total, total == 0, spec), rows.real)
