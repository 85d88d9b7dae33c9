"""Ragged products take GEMM's configs and rules. Only the problem differs."""

from dataclasses import dataclass

from jaxattn.configs.gemm.problem import GemmProblem
from jaxattn.configs.tiles import cdiv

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
    """If not 0, so many numbers choose groups, and each of those multiplies all `m` rows. `examples` is the most."""

    def tiles(self, block_m: int, block_n: int) -> int:
        """As expected: with ragged rows, a group's last tile is half full."""
        if self.slots:
            return super().tiles(block_m, block_n)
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
