"""Tilings of the quantising kernels, and the rule that chooses one."""

from dataclasses import dataclass

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.selection import Choice, Config
from jaxattn.configs.tiles import over_registers, power_of_two, powers_of_two, warp_counts

MAX_BLOCK = 32768
"""Elements of a block that a thread block can hold, after each side is rounded up to a power of two."""
MAX_WIDTH = 2**30


@dataclass(frozen=True)
class QuantizeProblem:
    size: int
    width: int
    """Of the last axis."""
    block: tuple[int, int] | None
    """Rows and columns, if the scales are found in the same pass as the values."""

    @property
    def block_elements(self) -> int:
        """The least tile. Narrow blocks of several rows go side by side, or most of each cache line is wasted."""
        rows, columns = self.block or (1, 1)
        return power_of_two(rows) * power_of_two(columns if rows == 1 else max(columns, 32))

    @property
    def oversize(self) -> str | None:
        if self.width > MAX_WIDTH:
            return f"the last axis has {self.width} elements, and the kernels take up to {MAX_WIDTH}"
        return None


@dataclass(frozen=True)
class QuantizeConfig(Config):
    """For `quantize`. A thread block of `warps` warps takes up to `elements` elements."""

    elements: int
    warps: int

    def broken_limit(self, problem: QuantizeProblem, arch: Architecture) -> str | None:
        return (
            problem.oversize
            or self.outside(elements=powers_of_two(problem.block_elements, MAX_BLOCK), warps=warp_counts(arch))
            or over_registers(self.elements, self.warps, arch)
        )


def rule(problem: QuantizeProblem, arch: Architecture) -> Choice:
    if problem.oversize:
        return Choice(None, problem.oversize)
    per_thread = 32 if problem.size >= 16384 * arch.units else 16
    elements = max(4 * arch.wave_size * per_thread, problem.block_elements)
    warps = max(4, elements // (64 * arch.wave_size))
    reason = "a tile holds whole blocks: one pass" if problem.block else "the scales come first, then the values"
    return Choice(QuantizeConfig(elements, warps), reason)
