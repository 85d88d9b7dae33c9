"""The tiling of the kernel that writes tokens into pages, and the rule that chooses one."""

from dataclasses import dataclass

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.quantize import MAX_BLOCK
from jaxattn.configs.selection import Choice, Config
from jaxattn.configs.tiles import cdiv, over_registers, power_of_two, powers_of_two, warp_counts


@dataclass(frozen=True)
class WriteProblem:
    rows: int
    """Tokens times heads."""
    width: int
    group: int
    """The channels that share a scale; all of them if there is none."""
    itemsize: int
    quantises: bool = False

    @property
    def row_elements(self) -> int:
        """Of a tile, whose sides are powers of two."""
        return power_of_two(cdiv(self.width, self.group)) * power_of_two(self.group)


@dataclass(frozen=True)
class WritePagesConfig(Config):
    """For `write_pages`. A thread block of `warps` warps takes `rows` heads."""

    rows: int
    warps: int

    def broken_limit(self, problem: WriteProblem, arch: Architecture) -> str | None:
        if problem.row_elements > MAX_BLOCK:
            return f"the kernel takes head dims that pad to {MAX_BLOCK} or less, got {problem.width}"
        return self.outside(
            rows=powers_of_two(1, MAX_BLOCK // problem.row_elements), warps=warp_counts(arch)
        ) or over_registers(self.rows * problem.row_elements, self.warps, arch)


def rule(problem: WriteProblem, arch: Architecture) -> Choice:
    per_thread = 32 if problem.rows * problem.width >= 16384 * arch.units else 8
    config = WritePagesConfig(max(1, 4 * arch.wave_size * per_thread // problem.row_elements), 4)
    limit = config.broken_limit(problem, arch)
    return Choice(None, limit) if limit else Choice(config, f"{per_thread} elements a thread")
