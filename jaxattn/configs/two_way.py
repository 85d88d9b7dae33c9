"""The config and rule of the kernel that quantises a matrix for products along both of its axes."""

from dataclasses import dataclass

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.selection import Choice, Config
from jaxattn.configs.tiles import over_registers, warp_counts
from jaxattn.formats import SCALE_BLOCK

MAX_SIZE = 2**30


@dataclass(frozen=True)
class TwoWayProblem:
    matrices: int
    height: int
    width: int
    dtype: str
    straight: int | None
    transposed: int | None
    """Rows in a block of each copy, if it is made."""

    @property
    def oversize(self) -> str | None:
        if max(self.height, self.width) > MAX_SIZE:
            return f"the kernel takes up to 2^30 rows and columns, got {self.height} and {self.width}"
        return None


@dataclass(frozen=True)
class TwoWayConfig(Config):
    """A thread block takes a square of one block each way."""

    warps: int

    def broken_limit(self, problem: TwoWayProblem, arch: Architecture) -> str | None:
        return (
            problem.oversize
            or self.outside(warps=warp_counts(arch))
            or over_registers(SCALE_BLOCK**2, self.warps, arch)
        )


def rule(problem: TwoWayProblem, arch: Architecture) -> Choice:
    if problem.oversize:
        return Choice(None, problem.oversize)
    return Choice(TwoWayConfig(8), "one read serves both copies")
