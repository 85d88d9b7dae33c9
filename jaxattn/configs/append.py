"""The tiling of the kernel that turns new tokens and appends them to a paged cache, and the rule that chooses one."""

from dataclasses import dataclass

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.rope import MAX_ROWS, HeadLayout, Tiling, oversize_head
from jaxattn.configs.selection import Choice, Config, over_shared_memory
from jaxattn.configs.tiles import cdiv, over_registers, power_of_two, powers_of_two, snug, warp_counts

_MAX_STEPS = 8
_ONE_TILE = 4096
"""The most elements of keys for which one thread block takes a whole sequence."""


@dataclass(frozen=True)
class AppendProblem:
    sequences: int
    length: int
    q_heads: int
    kv_heads: int
    layout: HeadLayout
    itemsize: int
    invariant: bool = False
    """Whether the tile, which orders the norm's sums, must be the same for any number of tokens."""

    @property
    def group(self) -> int:
        """A mesh may divide the query heads further than the KV heads, so this is rounded up."""
        return cdiv(self.q_heads, self.kv_heads)

    @property
    def steps(self) -> int:
        """The tiles of queries that are loaded at once."""
        return max(steps for steps in range(1, _MAX_STEPS + 1) if self.group % steps == 0)


@dataclass(frozen=True)
class AppendConfig(Config):
    """For `rope_append`. A thread block of `warps` warps takes up to `rows` keys, with their values and queries."""

    rows: int
    warps: int

    def tiling(self, problem: AppendProblem) -> Tiling:
        heads, length = power_of_two(problem.kv_heads), self.rows if problem.invariant else power_of_two(problem.length)
        if heads * length > self.rows:
            heads = snug(problem.kv_heads, self.rows)
        return Tiling(problem.kv_heads, min(self.rows // heads, length), heads, problem.steps)

    def broken_limit(self, problem: AppendProblem, arch: Architecture) -> str | None:
        elements = self.rows * problem.layout.slots
        return (
            oversize_head(problem.layout)
            or self.outside(rows=powers_of_two(1, MAX_ROWS), warps=warp_counts(arch))
            or over_registers((problem.steps + 4) * elements, self.warps, arch)
            or over_shared_memory(4 * elements, arch)
        )


def rule(problem: AppendProblem, arch: Architecture) -> Choice:
    if limit := oversize_head(problem.layout):
        return Choice(None, limit)
    slots, counts = problem.layout.slots, warp_counts(arch)
    rows = power_of_two(problem.length) * power_of_two(problem.kv_heads)
    if not problem.invariant and rows <= MAX_ROWS and rows * slots <= _ONE_TILE:
        # Many threads share the sines, but a head stays in one warp, whose pairs then meet without a barrier.
        warps = min(max(rows * slots // max(2 * arch.wave_size, slots), counts[0]), 16)
        return Choice(AppendConfig(rows, warps), "one thread block a sequence, which updates its length in place")
    warps = min(max(4, slots // (8 * arch.wave_size)), 16)
    return Choice(AppendConfig(min(max(8 * warps * arch.wave_size // slots, 1), MAX_ROWS), warps), "16-byte loads")
