"""The sm90 GEMM kernel's config, and the tilings worth trying."""

from dataclasses import dataclass, replace
from typing import ClassVar

from jaxattn.configs.architectures import KIB, Architecture
from jaxattn.configs.gemm.problem import GemmProblem, estimate
from jaxattn.configs.selection import Config, over_shared_memory
from jaxattn.formats import SCALE_BLOCK

WIDTHS = (16, 32, 48, 64, 80, 96, 128, 144, 160, 192, 256)
"""Each is a power of two, or the sum of two."""
MAX_STAGES = 12


def ineligible(problem: GemmProblem, arch: Architecture) -> str | None:
    if arch.name != "sm90":
        return f"it needs an sm90 GPU, and the target is {arch.name}"
    if problem.examples > 1:
        return "the sm90 kernel takes one matrix of weights"
    if problem.itemsizes != (2, 2):
        if not problem.native_fp8(arch):
            return "the sm90 kernel takes two 16-bit operands, or two of float8_e4m3fn"
        if problem.transpose_a or not problem.transpose_b:
            return "the sm90 kernel takes FP8 only with transpose_b=True"
        if problem.b_scales == "group":
            return "the sm90 kernel takes no weights with a scale for each column's group of 128"
        if problem.b_group != SCALE_BLOCK:
            return "the sm90 kernel takes FP8 only in blocks of 128 or more along K"
        if problem.gated and problem.b_scales == "block" and problem.n % (2 * SCALE_BLOCK):
            return "the sm90 kernel takes a gated activation only if each half of the weights is whole blocks of scales"
    rows = problem.m if problem.transpose_a else problem.k, problem.k if problem.transpose_b else problem.n
    if any(row * problem.itemsizes[0] % 16 for row in rows) or problem.n % (16 if problem.gated else 8):
        return "the sm90 kernel takes only rows that are multiples of 16 bytes"
    return problem.too_large()


def _fp8_depths(block_n: int) -> tuple[int, ...]:
    """Each block of a step has a product of its own, and all must fit the registers."""
    return tuple(SCALE_BLOCK * blocks for blocks in (1, 2, 4) if blocks == 1 or blocks * block_n <= 256)


@dataclass(frozen=True)
class HopperGemm(Config):
    """The persistent GEMM kernel for sm90. A tile is `block_m` rows by `block_n` columns of the weights."""

    portable: ClassVar[bool] = False

    block_m: int = 128
    block_n: int = 256
    block_k: int = 64
    stages: int = 4
    splits: int = 1
    """Cuts K into so many parts, which a second kernel adds up in a fixed order."""

    @property
    def step(self) -> int:
        return self.block_k

    @property
    def staged(self) -> bool:
        """Whether results leave through shared memory. A small tile is done sooner straight from registers."""
        return self.block_m * self.block_n > 64 * 64 and self.block_m >= 64

    def widths(self, problem: GemmProblem, halves: int) -> tuple[int, ...]:
        """The powers of two that a tile's columns of the result are cut into."""
        columns = self.block_n // halves
        if problem.quantised and columns == 256:  # One block of scales each.
            return SCALE_BLOCK, SCALE_BLOCK
        return tuple(1 << bit for bit in range(8, -1, -1) if columns >> bit & 1)

    def shared_memory(self, problem: GemmProblem) -> int:
        rows = max(self.block_m, 64)
        step = (rows + self.block_n) * self.block_k * problem.itemsizes[0]
        return self.stages * step + self.staged * 2 * min(rows, 128) * 128 + KIB

    def time(self, problem: GemmProblem, arch: Architecture) -> float:
        return estimate(problem, arch, self.block_m, self.block_n, self.splits, least_rows=64)

    def feed_stages(self, problem: GemmProblem) -> int:
        """How many of the epilogue's 16-bit tiles a warpgroup can have on their way through shared memory."""
        whole_pieces = self.block_m >= 64 and self.block_n % (64 * problem.halves) == 0
        return self.stages if whole_pieces and self.block_k * problem.itemsizes[0] == 128 else 0

    def broken_limit(self, problem: GemmProblem, arch: Architecture) -> str | None:
        widths = tuple(width for width in WIDTHS if width % 32 == 0 or not problem.gated)
        if problem.b_scales == "block":  # No part may straddle two blocks of scales.
            widths = tuple(width for width in widths if width.bit_count() == 1 or width in (48, 96, 192))
        return (
            ineligible(problem, arch)
            or self.outside(block_m=problem.sm90_heights(self.block_n), block_n=widths)
            or self.outside(block_k=_fp8_depths(self.block_n) if problem.quantised else (64, 128, 256))
            or self.outside(stages=range(2, MAX_STAGES + 1))
            or problem.bad_splits(self.splits, self.block_k)
            or over_shared_memory(self.shared_memory(problem), arch)
        )


def _filled(block_m: int, block_n: int, problem: GemmProblem, arch: Architecture) -> HopperGemm:
    """With as many stages as fit. Narrow tiles take longer steps, since each step has a fixed cost."""
    if problem.quantised:
        depths = {96: 512, 192: 256, 384: 128}
    elif block_m == 16:
        depths = {80: 256, 128: 128, 384: 64}
    else:
        depths = {128: 128, 384: 64}
    block_k = next(depth for rows, depth in depths.items() if max(block_m, 64) + block_n <= rows)
    configs = (HopperGemm(block_m, block_n, block_k, stages) for stages in range(MAX_STAGES, 1, -1))
    return next(config for config in configs if config.shared_memory(problem) <= arch.shared_memory)


def ranked(problem: GemmProblem, arch: Architecture) -> list[HopperGemm]:
    """Legal configs, the likeliest to be fastest first. Each tile comes unsplit, and with its best splits."""

    def time(config: HopperGemm) -> float:
        return config.time(problem, arch)

    if ineligible(problem, arch):
        return []
    heights: tuple[int, ...] = (64,) if problem.m <= 64 else (64, 128)
    if not problem.transpose_a and (problem.m <= 16 or problem.tiles(16, 32) <= arch.units):
        heights = (16,) if problem.m <= 16 else (16, *heights)
    all_splits = (1,) if problem.invariant else (1, 2, 3, 4, 6, 8, 16)
    configs: list[HopperGemm] = []
    for block_m in heights:
        for block_n in (32, 64, 96, 128, 192, 256) if problem.quantised else (16, 32, 64, 128, 144, 160, 192, 256):
            tile = _filled(block_m, block_n, problem, arch)
            if not tile.broken_limit(problem, arch) and (block_n % 64 == 0 or block_n < 64 or not problem.reads):
                counts = [splits for splits in all_splits if not problem.bad_splits(splits, tile.block_k)]
                configs += dict.fromkeys([tile, min((replace(tile, splits=splits) for splits in counts), key=time)])
    return sorted(configs, key=time)
