"""Arithmetic for tiles."""

from typing import NamedTuple

from jaxattn.configs.architectures import Architecture

MAX_PER_THREAD = 256
"""Elements of a tile. More would spill registers, and take minutes to compile."""


class Loop(NamedTuple):
    """One attention kernel's tiling: it owns so many rows, and walks the other axis in steps of so many."""

    own: int
    step: int
    warps: int
    stages: int


def power_of_two(n: int) -> int:
    """The least that is `n` or more."""
    return 1 << max(n - 1, 0).bit_length()


def powers_of_two(low: int, high: int) -> tuple[int, ...]:
    return tuple(1 << i for i in range(low.bit_length() - 1, high.bit_length()))


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def warp_counts(arch: Architecture) -> tuple[int, ...]:
    """A program has at most 1,024 threads, and ROCm's launcher starts them 64 at a time."""
    return powers_of_two(64 // arch.wave_size if arch.platform == "rocm" else 1, 1024 // arch.wave_size)


def amd_switches(arch: Architecture) -> dict[str, tuple[int, ...] | range]:
    """The values allowed in the config fields that are there for AMD. Any chip can run programs in chiplet order."""
    nvidia = arch.platform == "cuda"
    return {
        "waves_per_eu": (0,) if nvidia else range(9),
        "buffer_loads": (False,) if nvidia else (False, True),
        "chiplets": range(1, 17),
    }


def over_registers(elements: int, warps: int, arch: Architecture) -> str | None:
    each = elements // (warps * arch.wave_size)
    return (
        f"each thread would hold {each} elements, and the most is {MAX_PER_THREAD}" if each > MAX_PER_THREAD else None
    )


def snug(size: int, most: int) -> int:
    """The largest power of two, up to `most`, whose tiles cover `size` with no more than a fifth of them padding."""
    return max(tile for tile in powers_of_two(1, most) if 4 * cdiv(size, tile) * tile <= 5 * size)
