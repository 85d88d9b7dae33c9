"""The portable attention kernels' tilings and order of work on AMD's chips.

None has been timed. They start from what AMD's own libraries use, cut down until the compiler spills no registers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.attention.problem import MAX_SPLITS, AttentionProblem
from jaxattn.configs.tiles import Loop

WAVES_A_UNIT = 8
"""Two on each of its four SIMDs, so that one can multiply while the other loads."""


class Tilings(NamedTuple):
    """For each kernel its tilings, the largest first."""

    forward: tuple[Loop, ...]
    dq: tuple[Loop, ...]
    dkdv: tuple[Loop, ...]
    waves_per_eu: int = 0
    """Of the forward kernel. The backward ones need all the registers there are."""
    separate_dv: bool = False


_BACKWARD = Loop(128, 32, 4, 1), Loop(64, 32, 4, 1)
_WIDE = Tilings((Loop(128, 32, 4, 1), Loop(64, 32, 4, 1)), _BACKWARD[1:], _BACKWARD[1:])

# For 16-bit inputs, by the largest head dim served.
_CDNA3 = {
    64: Tilings((Loop(256, 64, 8, 1), Loop(128, 64, 4, 1), Loop(64, 64, 4, 1)), _BACKWARD, _BACKWARD, 2),
    128: Tilings((Loop(128, 32, 4, 1), Loop(64, 64, 4, 1)), _BACKWARD, _BACKWARD[1:], 2),
    256: _WIDE,
}
# It copies straight into LDS, so a second stage costs no registers.
_CDNA4 = {
    64: Tilings((Loop(256, 64, 8, 2), Loop(128, 64, 4, 2), Loop(64, 64, 4, 2)), _BACKWARD, _BACKWARD, 2),
    128: Tilings((Loop(128, 64, 4, 1), Loop(64, 64, 4, 2)), _BACKWARD, _BACKWARD, 2),
    256: _WIDE,
}
_GFX1250 = {
    128: Tilings((Loop(128, 64, 4, 1), Loop(64, 64, 4, 1)), _BACKWARD, _BACKWARD),
    256: _WIDE,
}
_RADEON = {
    64: Tilings((Loop(128, 32, 8, 1), Loop(64, 32, 4, 2)), (Loop(64, 16, 4, 1),), (Loop(64, 16, 4, 1),)),
    128: Tilings((Loop(128, 32, 8, 1), Loop(64, 32, 4, 1)), (Loop(64, 16, 4, 1),), (Loop(64, 16, 4, 1),), 0, True),
    256: Tilings((Loop(64, 16, 4, 1),), (Loop(32, 16, 4, 1),), (Loop(32, 16, 4, 1),), 0, True),
}
_SAFE_INSTINCT = {256: _WIDE._replace(forward=_WIDE.forward[1:])}
_FP8_FORWARD = {"gfx942": (Loop(64, 64, 4, 1),), "gfx950": (Loop(128, 64, 8, 1), Loop(64, 64, 4, 1))}

_TABLES = {
    "gfx90a": _CDNA3,
    "gfx942": _CDNA3,
    "gfx950": _CDNA4,
    "gfx1250": _GFX1250,
    "gfx1100": _RADEON,
    "gfx1201": _RADEON,
}


def tilings(problem: AttentionProblem, arch: Architecture) -> tuple[Tilings, str]:
    table = _TABLES.get(arch.name, _SAFE_INSTINCT if arch.wave_size == 64 else _RADEON)
    width = min(width for width in table if width >= problem.widest)
    chosen = table[width]
    if problem.itemsize == 4 or problem.bias_itemsize or problem.mask or problem.dropout:
        # These take registers for every score, which only the smallest tiles have to spare.
        # One stage, since Triton's pipeliner fails on a mask.
        forward = (chosen.forward[-1]._replace(stages=1),)
        chosen = Tilings(forward, chosen.dq[-1:], chosen.dkdv[-1:], 0, chosen.separate_dv)
    elif problem.irregular and width <= 128 and arch.wave_size == 64:  # Segment ids and packing take some too.
        chosen = chosen._replace(forward=(Loop(128, 32, width // 16, 1), Loop(64, 32, 4, 1)))
    elif (problem.key_group or problem.value_group) and width == 128:  # And FP8's scales.
        chosen = chosen._replace(forward=_FP8_FORWARD.get(arch.name, chosen.forward))
    return chosen, f"{arch.name if arch.name in _TABLES else 'safe'} tiling for head dims to {width}"


def largest_that_fills(choices: tuple[Loop, ...], tiles: Callable[[int], int], arch: Architecture) -> Loop:
    """The largest tiling that comes near to filling the chip, and whose rows are not mostly padding."""
    smallest = choices[-1]
    for loop in choices:
        fills = tiles(loop.own) >= arch.units * max(1, 0.8 * WAVES_A_UNIT / loop.warps)
        if fills and 4 * tiles(loop.own) * loop.own <= 5 * tiles(smallest.own) * smallest.own:
            return loop
    return smallest


def forward_splits(loop: Loop, problem: AttentionProblem, arch: Architecture) -> int:
    """Enough parts to fill the chip, of 512 keys or more each."""
    wanted = WAVES_A_UNIT * arch.units // (problem.query_tiles(loop.own) * loop.warps)
    return max(1, min(wanted, min(problem.kv_size, problem.band + loop.own) // 512, MAX_SPLITS))


def switches(tiles: int, heads: int, problem: AttentionProblem, arch: Architecture) -> dict[str, Any]:
    """For a kernel with so many tiles, on so many heads of all examples."""
    # Under a narrow window all tiles weigh the same.
    lopsided = problem.irregular or (problem.uneven and 2 * problem.band > problem.kv_size)
    paired = lopsided and tiles >= 2 * heads and 3 * tiles >= 5 * arch.units
    # A chiplet's share of the programs is fixed, so in chiplet order each range of heads must weigh the same.
    alike = not (problem.irregular and (problem.examples > 1 or problem.mask))
    divides = paired or not lopsided or heads % arch.chiplets == 0
    return {
        "chiplets": arch.chiplets if alike and divides else 1,
        "paired": paired,
        "reverse": problem.irregular or problem.upper is not None,
        "buffer_loads": True,
    }
