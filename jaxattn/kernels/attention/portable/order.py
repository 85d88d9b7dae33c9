"""Which tiles a program of the portable kernels takes, and in which order it visits their blocks."""

import triton
import triton.language as tl

from jaxattn.kernels.attention.records import Schedule, Tiling
from jaxattn.kernels.attention.tiles import Walk, block_start, deal, steps
from jaxattn.kernels.chiplets import chiplet_order


@triton.jit
def first_place(schedule: Schedule, tiling: tl.constexpr) -> tuple:
    """For `locate`. If tiles are paired this is the lighter one, and `partner` gives the other."""
    return deal(chiplet_order(tiling.chiplets), schedule, tiling.paired)


@triton.jit
def partner(place: tl.tuple, schedule: Schedule) -> tuple:
    """The tile that is as far from the heaviest as this one is from the lightest."""
    return place[0], schedule.tiles - 1 - place[1]


@triton.jit
def turns(place: tl.tuple, schedule: Schedule, tiling: tl.constexpr) -> tl.tensor:
    """How many tiles the program takes. The middle one of an odd number is its own partner."""
    count = 1
    if tiling.paired:
        count = tl.where(partner(place, schedule)[1] == place[1], 1, 2)
    return count


@triton.constexpr_function
def at_edge(phase: int, tiling: Tiling) -> bool:
    """Whether phase 0 or 1 of a walk is the one that needs a mask. A reversed walk starts with it."""
    return tiling.phases == 1 or phase != tiling.reverse


@triton.jit
def phase_steps(walk: Walk, EDGE: tl.constexpr, tiling: tl.constexpr) -> tuple:
    """The range of steps in a phase."""
    if tiling.phases == 1:
        return walk.first, walk.stop
    else:
        return steps(walk, EDGE)


@triton.jit
def next_start(walk: Walk, step: tl.tensor, first: tl.tensor, stop: tl.tensor, tiling: tl.constexpr) -> tl.tensor:
    """`block_start`, for a loop from `first` to `stop` that may be walked backwards."""
    if tiling.reverse:
        step = first + stop - 1 - step
    return block_start(walk, step, tiling)
