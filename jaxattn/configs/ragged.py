"""Ragged products take GEMM's configs and rules. Only the problem differs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from jaxattn.configs import gemm
from jaxattn.configs.architectures import Architecture
from jaxattn.configs.gemm import serving
from jaxattn.configs.gemm.hopper import HopperGemm
from jaxattn.configs.gemm.problem import GemmProblem
from jaxattn.configs.selection import Choice, Config
from jaxattn.configs.tiles import cdiv

_TALL = HopperGemm(192, 256, 64, 3)
_TALL_K = 2560
"""With less, the fourth stage that shorter tiles have room for gains more."""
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

    def sm90_heights(self, block_n: int) -> tuple[int, ...]:
        """The sums of the tallest leave no registers for an activation or for scales."""
        tall = block_n == 256 and self.epilogue in (None, "bias") and not (self.quantised or self.transpose_a)
        return super().sm90_heights(block_n) + (192,) * tall

    def too_large(self) -> str | None:
        row_tiles = self.groups * cdiv(self.m, 16) if self.transpose_a else self.row_tiles(16)
        if row_tiles * cdiv(self.n, 16) > MAX_TILES:
            return f"the kernels take results of up to 2^39 elements, got {self.m} by {self.n} in {self.groups} groups"
        return super().too_large()

    def bad_splits(self, splits: int, step: int, in_cluster: bool = False) -> str | None:
        if splits == 1 or in_cluster:
            return super().bad_splits(splits, step)
        return f"splits must be 1 in a ragged product, got {splits}"


def copies_rows(rows: int, groups: int, columns: int, arch: Architecture) -> bool:
    """Whether to gather rows beforehand, for products of so many `columns` in all.

    On sm90 a loader that picks rows slows a product by about 8%, which from 3,000 columns on is more than a copy takes.
    """
    return arch.name == "sm90" and columns >= 4096 and rows >= 128 * groups


def suits_hopper(problem: RaggedProblem, arch: Architecture) -> bool:
    return arch.name == "sm90" and not problem.slots


def hopper_rule(problem: RaggedProblem, arch: Architecture) -> Choice:
    choice = gemm.hopper_rule(problem, arch)
    if choice.config == HopperGemm() and _suits_tall(problem, arch):
        return Choice(_TALL, "groups divide into tiles of two and three bands, which read the least")
    return choice


def _suits_tall(problem: RaggedProblem, arch: Architecture) -> bool:
    enough = problem.k >= _TALL_K and problem.tiles(_TALL.block_m, _TALL.block_n) >= 8 * arch.units
    return enough and suits_hopper(problem, arch) and not _TALL.broken_limit(problem, arch)


def suits_serving(problem: RaggedProblem, arch: Architecture) -> bool:
    """For 16-bit weights the other kernels are as fast, however few the rows."""
    return problem.quantised and not serving.ineligible(problem, arch)


def _serving_ranked(problem: RaggedProblem, arch: Architecture) -> list[serving.HopperServingGemm]:
    """As for a dense product in each group."""
    return serving.ranked(replace(problem, m=problem.group_rows, slots=problem.slots or problem.m), arch)


def serving_rule(problem: RaggedProblem, arch: Architecture) -> Choice:
    return Choice(_serving_ranked(problem, arch)[0], "the weights are the MMA's first operand")


def candidates(problem: RaggedProblem, arch: Architecture) -> Sequence[Config]:
    own = _serving_ranked(problem, arch) if suits_serving(problem, arch) else []
    return [
        *own,
        *[_TALL] * _suits_tall(problem, arch),
        *(x for x in gemm.candidates(problem, arch) if x.portable or suits_hopper(problem, arch)),
    ]
