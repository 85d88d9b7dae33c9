"""Ragged products take GEMM's configs and rules. Only the problem differs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from jaxattn.configs import gemm
from jaxattn.configs.architectures import Architecture
from jaxattn.configs.gemm import serving
from jaxattn.configs.gemm.problem import GemmProblem
from jaxattn.configs.selection import Choice, Config
from jaxattn.configs.tiles import cdiv

_BY_DEFAULT = False
"""The sm90 serving kernel has not run on a GPU."""
_FEW_GROUP_ROWS = 32
FEW_TOKENS = 16
FEW_SLOTS = 512
"""Up to both, `moe` does not sort its tokens."""
MAX_TILES = 2**31 - 2**16
"""Each program draws one number past the last."""


@dataclass(frozen=True)
class RaggedProblem(GemmProblem):
    """The groups share the `m` rows or, with `transpose_a`, the `k` that are summed over."""

    groups: int = 1
    gathered: str | None = None
    """The operand, `"a"` or `"b"`, whose rows the loader picks."""
    slots: int = 0
    """If not 0, so many numbers choose groups, and each of those multiplies all `m` rows."""

    @property
    def chosen(self) -> int:
        """The most groups that the slots can choose."""
        return min(self.slots, self.groups)

    @property
    def group_rows(self) -> int:
        """Enough for most groups, with ragged rows."""
        return self.m if self.slots else cdiv(3 * self.m, 2 * min(self.groups, self.m))

    def tiles(self, block_m: int, block_n: int) -> int:
        """As expected: with ragged rows, a group's last tile is half full."""
        if self.slots:
            return self.chosen * super().tiles(block_m, block_n)
        if self.transpose_a:
            return self.groups * super().tiles(block_m, block_n)
        groups = min(self.groups, self.m)
        return max(groups, self.m // block_m + groups // 2) * cdiv(self.n, block_n)

    def row_tiles(self, block_m: int) -> int:
        """The most that ragged rows can need, with those past the last group."""
        return min(self.m, cdiv(self.m, block_m) + self.groups)

    def too_large(self) -> str | None:
        row_tiles = self.groups * cdiv(self.m, 16) if self.transpose_a else self.row_tiles(16)
        if row_tiles * cdiv(self.n, 16) > MAX_TILES:
            return f"the kernels take results of up to 2^39 elements, got {self.m} by {self.n} in {self.groups} groups"
        return super().too_large()

    def bad_splits(self, splits: int, step: int) -> str | None:
        return None if splits == 1 else f"splits must be 1 in a ragged product, got {splits}"


def suits_hopper(problem: RaggedProblem, arch: Architecture) -> bool:
    return arch.name == "sm90" and not problem.slots


def suits_serving(problem: RaggedProblem, arch: Architecture) -> bool:
    """Quantised weights beside 16-bit inputs, and few rows in a group."""
    few = problem.group_rows <= _FEW_GROUP_ROWS
    return _BY_DEFAULT and arch.name == "sm90" and (problem.quantised or few) and not serving.ineligible(problem, arch)


def _serving_ranked(problem: RaggedProblem, arch: Architecture) -> list[serving.HopperServingGemm]:
    """As for a dense product in each group."""
    return serving.ranked(replace(problem, m=problem.group_rows, slots=problem.slots or problem.m), arch)


def serving_rule(problem: RaggedProblem, arch: Architecture) -> Choice:
    return Choice(_serving_ranked(problem, arch)[0], "the weights are the MMA's first operand")


def candidates(problem: RaggedProblem, arch: Architecture) -> Sequence[Config]:
    own = _serving_ranked(problem, arch) if suits_serving(problem, arch) else []
    return [*own, *(x for x in gemm.candidates(problem, arch) if x.portable or suits_hopper(problem, arch))]
