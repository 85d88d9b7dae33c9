"""The portable attention kernels' tilings and order of work on AMD's chips.

None has been timed. They are those with the best bound in `jaxattn inspect` among the ones that spill no registers.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.attention.problem import MAX_SPLITS, AttentionProblem
from jaxattn.configs.tiles import Loop

WAVES_A_UNIT = 8
"""Two on each of its four SIMDs, so that one can multiply while the other loads."""


class Tilings(NamedTuple):
    """One pass's config fields, and for each of its kernels the tilings, the largest first."""

    query_major: tuple[Loop, ...]
    """The forward kernel's, or that of dQ."""
    key_major: tuple[Loop, ...] = ()
    fields: Mapping[str, Any] = {}


_TWO_WAVES, _RELOAD, _APART = {"waves_per_eu": 2}, {"reload": True}, {"separate_dv": True}
_WIDE = Tilings((Loop(128, 32, 4, 1), Loop(64, 32, 4, 1)))
_SMALL = (Loop(64, 32, 4, 1),)
_BOTH = (Loop(128, 32, 4, 1), *_SMALL)
_HALVED = (Loop(32, 32, 4, 1),)
"""Pairs of warps share their rows, and each sums half of the channels."""

# For 16-bit inputs, by the largest head dim served.
_CDNA3 = {
    64: Tilings((Loop(128, 64, 4, 2), Loop(64, 64, 4, 1)), (), _TWO_WAVES),
    128: Tilings((Loop(128, 32, 4, 2), Loop(64, 64, 4, 1)), (), _TWO_WAVES),
    256: _WIDE,
}
# These two copy straight into LDS, so a further stage costs no registers.
_CDNA4 = {
    128: Tilings((Loop(256, 64, 8, 3), Loop(128, 64, 4, 2), Loop(64, 64, 4, 2)), (), _TWO_WAVES),
    256: Tilings((Loop(128, 32, 4, 2), Loop(64, 32, 4, 2))),
}
_GFX1250 = {
    128: Tilings((Loop(128, 64, 4, 2), Loop(64, 64, 4, 2))),
    256: Tilings((Loop(128, 32, 4, 2), Loop(64, 32, 4, 2))),
}
_RADEON = {
    64: Tilings((Loop(128, 64, 8, 1), Loop(64, 32, 4, 1))),
    128: Tilings((Loop(128, 32, 8, 1), Loop(64, 32, 4, 1))),
    256: Tilings(_HALVED, (), _RELOAD),
}
_FORWARD = {"gfx90a": _CDNA3, "gfx942": _CDNA3, "gfx950": _CDNA4, "gfx1250": _GFX1250}
_FORWARD |= dict.fromkeys(("gfx1100", "gfx1201"), _RADEON)
_SAFE_INSTINCT = {256: Tilings(_SMALL, _SMALL)}

_CDNA3_BACKWARD = {64: Tilings(_BOTH, _BOTH), 128: Tilings(_BOTH, _SMALL), **_SAFE_INSTINCT}
_ROOMY_BACKWARD = {128: Tilings(_BOTH, _BOTH), **_SAFE_INSTINCT}
# Its matrix instruction holds each operand twice.
_GFX1100_BACKWARD = {
    64: Tilings(_SMALL, _SMALL, _RELOAD),
    128: Tilings(_SMALL, _SMALL, _RELOAD | _APART),
    256: Tilings(_HALVED, _HALVED, _RELOAD | _APART),
}
_GFX1201_BACKWARD = _GFX1100_BACKWARD | {64: Tilings(_SMALL, _SMALL)}
_BACKWARD = {"gfx90a": _CDNA3_BACKWARD, "gfx942": _CDNA3_BACKWARD, "gfx950": _ROOMY_BACKWARD}
_BACKWARD |= {"gfx1250": _ROOMY_BACKWARD, "gfx1100": _GFX1100_BACKWARD, "gfx1201": _GFX1201_BACKWARD}

_FP8_FORWARD = {"gfx942": (Loop(64, 64, 4, 1),), "gfx950": (Loop(128, 64, 8, 1), Loop(64, 64, 4, 1))}


def tilings(problem: AttentionProblem, arch: Architecture, backward: bool) -> tuple[Tilings, str]:
    tables = _BACKWARD if backward else _FORWARD
    table = tables.get(arch.name, _SAFE_INSTINCT if arch.wave_size == 64 else tables["gfx1100"])
    width = min(width for width in table if width >= problem.widest)
    chosen = table[width]
    hungry = problem.itemsize == 4 or problem.bias_itemsize or problem.mask or problem.dropout or problem.score_fn
    if hungry or (arch.radeon and width > 64 and (problem.irregular or problem.offsets)):
        # These take registers for every score, which only the smallest tiles have to spare.
        # One stage, since Triton's pipeliner fails on a mask.
        smallest = (chosen.query_major[-1]._replace(stages=1),)
        fields = {**chosen.fields, "waves_per_eu": 0} | (_RELOAD | (_APART if backward else {}) if arch.radeon else {})
        chosen = Tilings(smallest, chosen.key_major[-1:], fields)
    elif not backward and (problem.irregular or problem.offsets):  # These take fewer. It fails on segments too.
        loops = _BOTH if width <= 128 and arch.wave_size == 64 else chosen.query_major
        chosen = chosen._replace(query_major=tuple(loop._replace(stages=1) for loop in loops))
    elif not backward and (problem.key_group or problem.value_group) and width == 128:  # And FP8's scales.
        chosen = chosen._replace(query_major=_FP8_FORWARD.get(arch.name, chosen.query_major))
    return chosen, f"{arch.name if arch.name in tables else 'safe'} tiling for head dims to {width}"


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
    # Radeon has no registers for a loop over two tiles.
    paired = lopsided and not arch.radeon and tiles >= 2 * heads and 3 * tiles >= 5 * arch.units
    # A chiplet's share of the programs is fixed, so in chiplet order each range of heads must weigh the same.
    alike = not (problem.irregular and (problem.examples > 1 or problem.mask))
    divides = paired or not lopsided or heads % arch.chiplets == 0
    return {
        "chiplets": arch.chiplets if alike and divides else 1,
        "paired": paired,
        "reverse": problem.irregular or problem.upper is not None,
        "buffer_loads": True,
    }


def matrix_side(loop: Loop, arch: Architecture) -> int:
    """32 halves the instructions to issue, and the exchanges between lanes for a row's maximum and sum."""
    return 32 if arch.wave_size == 64 and loop.own >= 32 * loop.warps and loop.step >= 32 else 16


def phases(arch: Architecture) -> int:
    """On Radeon the compiler gives each of two loops its own copy of the tile's rows, and spills the one that waits."""
    return 1 if arch.radeon else 2


def lane_bits(arch: Architecture, matrix_side: int) -> int:
    """For `Tiling`. In MFMA's results a thread has runs of 4 columns, and in WMMA's runs of 8, or on gfx11 of 1."""
    if arch.wave_size == 64:
        return 12 if matrix_side == 16 else 4
    return 1 if arch.name.startswith("gfx11") else 8
