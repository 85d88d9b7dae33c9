"""What selection knows about each chip."""

import functools
import re
import warnings
from dataclasses import dataclass, replace
from typing import Literal

from jaxattn.formats import FP8

KIB = 1024

type Platform = Literal["cuda", "rocm", "cpu"]


@dataclass(frozen=True)
class Architecture:
    name: str
    platform: Platform
    units: int
    """Streaming multiprocessors or compute units, as the driver counts them: on Radeon, work-group processors."""
    shared_memory: int
    """Bytes of shared memory (LDS) that one program may use."""
    wave_size: int = 32
    chiplets: int = 1

    @property
    def fp8(self) -> str | None:
        """The name of the FP8 dtype that the chip converts in hardware."""
        return next((flavour.name for flavour in FP8 if flavour.native_on(self.name)), None)

    @property
    def radeon(self) -> bool:
        """Whether its compute units come in pairs, as work-group processors. A program may span a pair."""
        return bool(re.match(r"gfx1[01]|gfx120", self.name))

    @property
    def microscaling(self) -> bool:
        """Whether the portable kernels leave MXFP4's widening and scaling to its instructions."""
        return self.name in ("gfx950", "gfx1250")

    @property
    def rounds_bf16(self) -> bool:
        """Whether it has an instruction for that."""
        return self.platform != "rocm" or self.name in ("gfx950", "gfx1250")


INTERPRETER = Architecture("interpreter", "cpu", units=1, shared_memory=1024 * KIB)

ARCHITECTURES = {
    arch.name: arch
    for arch in (
        Architecture("sm80", "cuda", 108, 163 * KIB),
        Architecture("sm86", "cuda", 84, 99 * KIB),
        Architecture("sm89", "cuda", 128, 99 * KIB),
        Architecture("sm90", "cuda", 132, 227 * KIB),
        Architecture("sm100", "cuda", 148, 227 * KIB),
        Architecture("sm120", "cuda", 170, 99 * KIB),
        Architecture("gfx90a", "rocm", 104, 64 * KIB, wave_size=64),
        Architecture("gfx942", "rocm", 304, 64 * KIB, wave_size=64, chiplets=8),
        Architecture("gfx950", "rocm", 256, 160 * KIB, wave_size=64, chiplets=8),
        Architecture("gfx1250", "rocm", 256, 320 * KIB),
        Architecture("gfx1100", "rocm", 48, 64 * KIB),
        Architecture("gfx1201", "rocm", 32, 64 * KIB),
    )
}


def architecture(name: str, units: int | None = None) -> Architecture:
    """The record for a name such as `sm90` or `gfx942:sramecc+:xnack-`, with a real device's `units` if known.

    An unlisted chip gets limits that every chip of its family meets, and its family's safe rules.
    """
    plain = name.partition(":")[0].strip().lower().replace("_", "")
    if plain in ARCHITECTURES:
        arch = ARCHITECTURES[plain]
    elif re.fullmatch(r"sm\d{2,3}", plain):
        arch = Architecture(plain, "cuda", 64, 64 * KIB)
    elif re.fullmatch(r"gfx[0-9a-f]{3,4}", plain):
        arch = Architecture(plain, "rocm", 64, 64 * KIB, wave_size=64 if plain.startswith("gfx9") else 32)
        _warn_unlisted(plain)
    else:
        raise ValueError(f"{name!r} is not a GPU architecture; expected a name such as {', '.join(ARCHITECTURES)}")
    return replace(arch, units=units, chiplets=_chiplets(arch, units)) if units else arch


def _chiplets(arch: Architecture, units: int) -> int:
    """A smaller card or a partition of one has fewer chiplets, and on the smallest cards they have 20 units each."""
    sizes = (arch.units // arch.chiplets, 20) if arch.chiplets > 1 else ()
    return next((min(units // size, arch.chiplets) for size in sizes if units % size == 0), arch.chiplets)


@functools.cache
def _warn_unlisted(name: str) -> None:
    family = "Instinct" if name.startswith("gfx9") else "Radeon"
    warnings.warn(
        f"jaxattn has no rules for {name}, and uses safe ones for {family} cards. Check it with `jaxattn doctor`",
        stacklevel=1,
    )
