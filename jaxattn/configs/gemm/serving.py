"""The config of the sm90 kernel for few rows or quantised weights, and the tilings worth trying."""

from dataclasses import dataclass, replace
from typing import ClassVar

from jaxattn import formats
from jaxattn.configs.architectures import KIB, Architecture
from jaxattn.configs.gemm.problem import FEW_ROWS, GemmProblem
from jaxattn.configs.selection import Config, over_shared_memory
from jaxattn.configs.tiles import cdiv, power_of_two, powers_of_two

MAX_STAGES = 16
_SPLITS = range(1, 9)
_CLUSTER_ROOM = 0.85
"""The share of a chip's places that clusters of three or more fill evenly. Each must lie within one GPC, and some SMs
take none. With more, a few SMs get an extra thread block, and all wait for those."""
_USEFUL_STAGES = 6
_BYTES_IN_FLIGHT = 44 * KIB
"""For each SM. That keeps memory busy, and more is slower."""


def ineligible(problem: GemmProblem, arch: Architecture) -> str | None:
    if arch.name != "sm90":
        return f"it needs an sm90 GPU, and the target is {arch.name}"
    if problem.examples > 1 or problem.transpose_a or problem.reads or problem.extra_writes:
        return "the sm90 serving kernel takes one matrix of weights, and no product of a backward pass"
    if problem.itemsizes[0] != 2 or problem.b_dtype == formats.E4M3_FNUZ.name:
        return "the sm90 serving kernel takes a 16-bit a, and no float8_e4m3fnuz"
    if "float" in (problem.b_zero_points or ""):
        return "the sm90 serving kernel takes only integers as zero points"
    row = problem.k if problem.transpose_b else problem.n // problem.halves
    if problem.k % 8 or row * problem.b_bits % 128:
        return "the sm90 serving kernel takes only rows that are multiples of 16 bytes"
    if problem.quantised and problem.n * cdiv(problem.k, problem.b_group) >= 2**31:
        return "the sm90 serving kernel takes under 2^31 scales"
    return problem.too_large()


def queues_scales(problem: GemmProblem) -> bool:
    """Whether the copy engine fetches the scales and zero points. It needs long rows of them."""
    return problem.b_scales == "group" and not problem.transpose_b


def _may_round(problem: GemmProblem) -> bool:
    """Whether scaled weights may be rounded to the dtype of `a`: the result has no more bits, and they fit."""
    return problem.out_dtype is None and (problem.dtype == "bfloat16" or problem.b_scale_dtype == "float16")


@dataclass(frozen=True)
class HopperServingGemm(Config):
    """The sm90 kernel for few rows or quantised weights. A tile is `block_m` rows by `block_n` columns of `b`."""

    portable: ClassVar[bool] = False

    block_m: int = 16
    block_n: int = 128
    block_k: int = 128
    stages: int = 4
    splits: int = 1
    """Cuts K into so many parts, which a cluster of thread blocks adds up in a fixed order."""
    warps: int = 4

    @property
    def step(self) -> int:
        return self.block_k

    def scaling(self, problem: GemmProblem) -> str | None:
        """What the scales multiply. For a few rows each group's sums cost less to scale than its weights."""
        if not problem.quantised:
            return None
        if problem.b_scales == "column":
            return "result"
        return "weights" if _may_round(problem) and (self.block_m > 16 or problem.invariant) else "sums"

    def synchronous(self, problem: GemmProblem) -> bool:
        """Whether each warp multiplies on its own, and not each warpgroup."""
        few = problem.quantised and self.block_m <= 16 and not problem.invariant
        return few or self.scaling(problem) == "sums"

    def group(self, problem: GemmProblem) -> int:
        """How much of a step has one scale for each column."""
        return self.block_k if problem.b_scales in (None, "column") else min(self.block_k, problem.b_group)

    def fuses_norm(self, problem: GemmProblem) -> bool:
        """The rows are weighted before they are normalised, which fp16 lacks the range for."""
        return self.block_m <= FEW_ROWS and problem.dtype == "bfloat16" and not problem.invariant

    def registers(self, problem: GemmProblem) -> int:
        """That a thread needs, roughly."""
        sums = self.block_m * (1 + (self.scaling(problem) == "sums"))
        return 64 + self.block_n * (sums + 32 * problem.quantised) // (32 * self.warps)

    def resident_blocks(self, problem: GemmProblem) -> int:
        """How many thread blocks an SM has the registers for."""
        return 2048 // (self.warps * self.registers(problem))

    def shared_memory(self, problem: GemmProblem) -> int:
        step = self.block_k * (2 * self.block_m + self.block_n * problem.b_bits // 8 + 4 * problem.normed)
        if queues_scales(problem):  # Each has at most four bytes.
            step += 4 * (1 + bool(problem.b_zero_points)) * self.block_n * self.block_k // self.group(problem)
        sums = 4 * self.block_n * (self.block_m if self.block_m <= FEW_ROWS else 32)
        inboxes = sums * (1 + (self.splits.bit_count() > 1)) + 2 * KIB * problem.normed
        return max(self.stages * step, 2 * sums) + inboxes * (self.splits > 1) + KIB

    def broken_limit(self, problem: GemmProblem, arch: Architecture) -> str | None:
        return (
            ineligible(problem, arch)
            or self.outside(warps=(4, 8), block_m=powers_of_two(8, 256), block_k=powers_of_two(64, 256))
            or self.outside(block_n=powers_of_two(16 * self.warps * problem.halves, 256))
            or self.outside(stages=range(2, MAX_STAGES + 1), splits=_SPLITS if self.block_m <= FEW_ROWS else (1,))
            or problem.bad_splits(self.splits, self.block_k, in_cluster=True)
            or ("its sums and weights do not fit the registers" if self.registers(problem) > 240 else None)
            or over_shared_memory(self.shared_memory(problem), arch)
        )


def _fit(blocks: int, config: HopperServingGemm, problem: GemmProblem, arch: Architecture) -> bool:
    """Whether an SM has the shared memory for so many thread blocks. The driver keeps a KiB for each."""
    return blocks * (config.shared_memory(problem) + KIB) <= arch.shared_memory + KIB


def _filled(config: HopperServingGemm, problem: GemmProblem, arch: Architecture) -> HopperServingGemm:
    """With as many stages as help, and leave room for the thread blocks that should share an SM."""
    total, stages = problem.tiles(config.block_m, config.block_n) * config.splits, _USEFUL_STAGES
    # Clusters do not spread evenly, since each must lie within one GPC.
    blocks = cdiv(total, arch.units) + (config.splits > 1)
    blocks = max(min(blocks, config.resident_blocks(problem), 4 if config.block_m <= 16 else 2), 1)
    if config.block_m <= 16:
        step = min(total, blocks * arch.units) * config.block_k * config.block_n * problem.b_bits // 8
        stages = min(max(cdiv(_BYTES_IN_FLIGHT * arch.units, step), 2) + (not config.synchronous(problem)), stages)
    deepest = (replace(config, stages=count) for count in range(stages, 2, -1))
    return next((x for x in deepest if _fit(blocks, x, problem, arch)), replace(config, stages=2))


def _splits(problem: GemmProblem, tiles: int, arch: Architecture) -> list[int]:
    """For quantised weights, first the most that leave no SM a third thread block. Above 16 rows, 3 lose to 4."""
    most = int(_CLUSTER_ROOM * 2 * arch.units / tiles)
    return [most] * (problem.quantised and most in _SPLITS and (most != 3 or problem.m <= 16)) + [1, 2, 4, 8]


def _depth(problem: GemmProblem, rows: int, columns: int, splits: int) -> int:
    """Long steps save instructions, but must leave shared memory for a second thread block."""
    if not problem.quantised or rows > 16:
        return 128
    if columns == 256:
        return (1024 if problem.transpose_b else 512) // problem.b_bits
    if problem.transpose_b:
        return 256
    return 256 if problem.b_dtype == formats.E2M1.name and rows == 8 and problem.k >= 1024 * splits else 128


def _for_few_rows(problem: GemmProblem, arch: Architecture) -> list[HopperServingGemm]:
    """The widest tile that gives the SMs enough work, with splits of K that fill them evenly, or else the fewest.

    Plain weights need only one thread block on most SMs. Widening needs two, so that one works while the other waits.
    But up to 16 rows of 8-bit weights, one on nearly every SM beats two that are spread unevenly.
    """
    rows, enough = min(max(power_of_two(problem.m), 8), FEW_ROWS), arch.units * (1.4 if problem.quantised else 0.7)
    narrow = 64 * problem.halves
    tiles = [
        HopperServingGemm(rows, columns, block_k, splits=splits)
        for columns in ((2 * narrow, narrow) if problem.quantised else (narrow,))
        for longest in (256, 128, 64)
        for splits in _splits(problem, problem.tiles(rows, columns), arch)
        if problem.k >= 2 * splits * (block_k := min(_depth(problem, rows, columns, splits), longest)) or splits == 1
    ]
    tiles = [x for x in tiles if x.splits.bit_count() == 1 or _fit(2, replace(x, stages=2), problem, arch)]
    if not (problem.quantised or problem.transpose_b) and enough <= problem.tiles(rows, 256) <= arch.units:
        tiles.insert(0, HopperServingGemm(rows, 256, 64))  # Memory is faster in longer runs.
    tiles.sort(key=lambda x: max(enough - problem.tiles(rows, x.block_n) * x.splits, 0))
    blocks = problem.tiles(rows, tiles[0].block_n) * tiles[0].splits / arch.units
    if problem.b_bits == 8 and rows <= 16 and not 0.8 <= blocks / 2 <= _CLUSTER_ROOM:
        widths = (narrow,) if problem.transpose_b else (256, 128, 64)
        lone = (HopperServingGemm(rows, n, 16 * KIB // n, splits=splits) for splits in (1, 2) for n in widths)
        tiles[:0] = (x for x in lone if 0.8 <= problem.tiles(rows, x.block_n) * x.splits / arch.units <= 1)
    return list(dict.fromkeys(tiles))


def _for_many_rows(problem: GemmProblem, arch: Architecture) -> list[HopperServingGemm]:
    """Two thread blocks on an SM hide each other's epilogues. One tall one widens half as many weights."""
    if problem.m <= FEW_ROWS or problem.tiles(128, 128) < arch.units:
        return []
    tiles = [HopperServingGemm(128, 128, 64), HopperServingGemm(256, 128, 64, warps=8)]
    costly = problem.transpose_b or not formats.of(problem.dtypes[1]).integer
    return tiles[::-1] if costly and problem.m > 512 and problem.tiles(256, 128) >= 2 * arch.units else tiles


def ranked(problem: GemmProblem, arch: Architecture) -> list[HopperServingGemm]:
    """Legal configs, the likeliest to be fastest first."""
    if ineligible(problem, arch):
        return []
    tiles = _for_many_rows(problem, arch) + _for_few_rows(problem, arch)
    if problem.invariant:  # Each group's sum is rounded, so its length must be the same for every M.
        tiles = [tile for tile in tiles if tile.splits == 1 and (tile.block_k == 64 or tile.scaling(problem) != "sums")]
    configs = [_filled(config, problem, arch) for config in tiles]
    return [config for config in configs if not config.broken_limit(problem, arch)]
