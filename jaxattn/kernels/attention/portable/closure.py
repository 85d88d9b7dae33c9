"""The gradients of the arrays that `score_fn` closes over.

Each pair's term goes to the element that it read. Terms that go to one element are first summed within their block, as
far as that is cheap, and then added atomically. Integer sums do not depend on their order, so a deterministic gradient
takes two launches: one finds the largest term, and the other adds them all in units of a small share of it.
"""

import triton
import triton.language as tl

from jaxattn.kernels.attention.portable.block import Inputs, block_gradient
from jaxattn.kernels.attention.records import Params, Schedule, Tensor
from jaxattn.kernels.attention.scores import array_start, block_of, call, load_bias
from jaxattn.kernels.attention.tiles import block_start, deal, locate

_NOWHERE = tl.constexpr(2**31 - 1)


@triton.jit
def attention_dclosure(
    inputs: Inputs, params: Params, schedule: Schedule, owners: tl.tensor, units: tl.tuple, sums: tl.tuple,
    spec: tl.constexpr, tiling: tl.constexpr, READS: tl.constexpr, LARGEST: tl.constexpr,
) -> None:  # fmt: skip
    """`sums` has cleared gradients for each of `READS`, and `owners` tells which of them each example adds to.

    They are fp32, or int64 if there are `units`. If `LARGEST`, each is one int32 for the bits of the largest term.
    """
    tile, walk = locate(deal(tl.program_id(0), schedule), params, schedule, spec, tiling)
    rows, owner = tile.start + tl.arange(0, tiling.own), tl.load(owners + tile.example)
    for step in range(walk.first, walk.stop):
        start = block_start(walk, step, tiling)
        block = block_of(tile.head, rows, start, tl.arange(0, tiling.step), tiling)
        x = block_gradient(inputs, load_bias(params, tile, block), start, block, tile, params, spec, tiling)
        found = call(READS.function, params.scores.score_fn, x.s, params, tile, block)
        for i in tl.static_range(len(sums)):
            terms = tl.where(x.visible, x.d_score * found[2 * i], 0.0)
            if LARGEST:
                bits = tl.max(tl.abs(terms).to(tl.int32, bitcast=True))
                tl.atomic_max(sums[i] + owner, bits, sem="relaxed")
            else:
                data, unit = sums[i], None
                if len(units) > 0:
                    data, unit = data.to(tl.pointer_type(tl.int64)), tl.load(units[i] + owner)
                target = array_start(Tensor(data, None), owner, READS.function.shapes[READS.arrays[i]])
                _scatter(terms, found[2 * i + 1], target, unit, READS.crowded[i])


@triton.jit
def _scatter(terms: tl.tensor, places: tl.tensor, target: tl.tensor, unit: tl.tensor, CROWDED: tl.constexpr) -> None:
    places += tl.zeros([1, 1], tl.int32)
    for axis in tl.static_range(2):
        if places.shape[axis] == 1:
            terms = tl.sum(terms, axis, keep_dims=True)
    place, last = tl.min(places), tl.max(places)
    if CROWDED or place == last:
        while place != _NOWHERE:
            _add(target + place, tl.sum(tl.where(places == place, terms, 0.0)), unit)
            place = tl.min(tl.where(places > place, places, _NOWHERE))
    else:
        _add(target + places, terms, unit)


@triton.jit
def _add(pointers: tl.tensor, terms: tl.tensor, unit: tl.tensor) -> None:
    if unit is not None:
        terms = tl.floor(terms / unit + 0.5).to(tl.int64)
    tl.atomic_add(pointers, terms, terms != 0, sem="relaxed")
