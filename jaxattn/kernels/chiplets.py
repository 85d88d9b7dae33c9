"""The order in which programs take their work, on a chip whose chiplets each have a cache of their own."""

import triton
import triton.language as tl


@triton.jit
def chiplet_order(CHIPLETS: tl.constexpr, working: tl.tensor = None) -> tl.tensor:
    """Programs go to chiplets in turn. This numbers them so that each chiplet gets one unbroken range.

    Only the first so many are `working`, if that is given.
    """
    chiplet, programs = tl.program_id(0) % CHIPLETS, tl.num_programs(0) if working is None else working
    return chiplet * (programs // CHIPLETS) + tl.minimum(chiplet, programs % CHIPLETS) + tl.program_id(0) // CHIPLETS
