"""The portable GEMM kernel's config, and the tilings worth trying."""

from dataclasses import dataclass, replace
from typing import Any

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.gemm.problem import FEW_ROWS, GemmProblem, estimate
from jaxattn.configs.selection import Config, over_shared_memory
from jaxattn.configs.tiles import amd_switches, cdiv, over_registers, power_of_two, powers_of_two, warp_counts
from jaxattn.formats import E2M1, FP8, SCALE_BLOCK

_STAGE_IN_REGISTERS = ("gfx90a", "gfx942", "gfx1100", "gfx1201")
"""These cannot copy straight into shared memory, so one stage of the pipeline needs none."""


@dataclass(frozen=True)
class PortableGemm(Config):
    """The portable GEMM kernel. A program takes `block_m` rows, and `block_n` columns of the weights."""

    block_m: int = 64
    block_n: int = 64
    block_k: int = 32
    warps: int = 4
    stages: int = 2
    splits: int = 1
    """Cuts K into so many parts, which a second kernel adds up in a fixed order."""
    slices: int = 1
    """For M up to 16: a step takes so many blocks of K, one for each warp."""
    waves_per_eu: int = 0
    """AMD only: the occupancy that the compiler should leave registers for. 0 leaves it free."""
    chiplets: int = 1
    """Numbers the programs so that neighbouring tiles share the cache of one of so many chiplets."""
    buffer_loads: bool = False
    """AMD only: reads and writes arrays under 2 GiB with 32-bit offsets."""

    @property
    def step(self) -> int:
        return self.slices * self.block_k

    def deepest(self, problem: GemmProblem, arch: Architecture) -> int:
        """The longest block of K, for quantised operands.

        One that spans several groups scales the weights first, and rounds them to bfloat16. So does the plain form,
        where that is the type of the result.
        """
        bf16 = {problem.dtype, problem.out_dtype or "bfloat16"} <= {"bfloat16", *(x.name for x in FP8)}
        return SCALE_BLOCK if bf16 and self.slices == 1 and not problem.native_fp8(arch) else problem.b_group

    def shared_memory(self, problem: GemmProblem, arch: Architecture) -> int:
        """An upper estimate of what Triton allocates. Lowering checks the real figure."""
        a_size, b_size = problem.itemsizes
        step = self.step * (self.block_m * a_size + self.block_n * problem.b_bits // 8)
        scales = 4 * self.slices * (self.block_m + self.block_n) * problem.quantised
        # An operand that is converted or transposed on its way to the matrix units passes through one more copy.
        converted = a_size == 4 or (problem.quantised and not (arch.platform == "rocm" and problem.native_fp8(arch)))
        lines = self.block_n + self.block_m * (arch.platform != "rocm" or a_size != 2)
        copy = self.step * lines * max(a_size, b_size, 2) * converted
        if arch.name in _STAGE_IN_REGISTERS:
            return max(self.stages - 1, 1) * (step + scales) + copy
        padding = step // 16 if arch.platform == "rocm" else 0
        return self.stages * (step + scales + padding) + copy

    def broken_limit(self, problem: GemmProblem, arch: Architecture) -> str | None:
        depths = powers_of_two(32, self.deepest(problem, arch)) if problem.quantised else powers_of_two(16, 512)
        sums = self.slices * self.block_m * self.block_n * (2 if problem.quantised else 1)
        return (
            problem.too_large()
            or self.outside(block_m=powers_of_two(16, 256), block_n=powers_of_two(32 if problem.gated else 16, 256))
            or self.outside(block_k=depths, warps=warp_counts(arch), stages=range(1, 9))
            or self.outside(slices=(1, self.warps) if self.block_m == 16 else (1,))
            or self.outside(**amd_switches(arch))
            or problem.bad_splits(self.splits, self.step)
            or over_registers(sums, self.warps, arch)
            or over_shared_memory(self.shared_memory(problem, arch), arch)
        )


def _fitted(config: PortableGemm, problem: GemmProblem, arch: Architecture) -> PortableGemm:
    """Takes shorter and fewer steps, until they suit K and fit shared memory."""
    deepest = config.deepest(problem, arch) if arch.platform == "rocm" else problem.b_group
    longest = min(power_of_two(cdiv(problem.k, config.slices)), deepest if problem.quantised else config.block_k)
    config = replace(config, block_k=max(min(config.block_k, longest), 32))
    while config.shared_memory(problem, arch) > arch.shared_memory:
        if config.stages > 3 or (config.stages == 3 and config.block_k <= 64):
            config = replace(config, stages=config.stages - 1)
        elif config.block_k > 32:
            config = replace(config, block_k=config.block_k // 2)
        else:
            break
    return config


def _tilings(problem: GemmProblem, arch: Architecture) -> list[PortableGemm]:
    if arch.platform == "cpu":  # Few, large steps: each costs the interpreter about the same.
        return [PortableGemm(16, 64, 32, slices=4)] * (problem.m <= 16) + [PortableGemm(64, 64, 128)]
    stages = 4 if arch.platform == "cuda" else 2
    if problem.m <= 16:
        tilings = [PortableGemm(16, 16, 128, 4, stages, slices=4), PortableGemm(16, 32, 64, 4, stages, slices=4)]
        tilings += [PortableGemm(16, 64, 128, 4, stages), PortableGemm(16, 128, 128, 4, stages)]
    else:
        tiles = [(32, 32, 4), (64, 64, 4), (64, 128, 4), (128, 64, 4), (128, 128, 8)]
        if problem.itemsizes == (2, 2) and arch.name not in ("gfx1100", "gfx1201"):
            tiles.append((256, 128, 8) if arch.platform == "rocm" else (128, 256, 8))
        depth = 128 if problem.quantised else 128 // problem.itemsizes[0]
        tilings = [PortableGemm(rows, columns, depth, warps, stages) for rows, columns, warps in tiles]
    if arch.platform == "cuda":
        if problem.itemsizes == (2, 2) and problem.m > FEW_ROWS and problem.k >= 4096:
            return tilings[2:]  # The smallest tiles would wait on L2, where parts of K can fill the chip.
        return tilings
    if problem.b_bits == 4 or problem.b_group < SCALE_BLOCK:  # Short or narrow blocks of these have too few bytes.
        tilings = [config for config in tilings if config.slices == 1 and config.block_n >= 64]
    if arch.microscaling and problem.b_dtype == E2M1.name and problem.transpose_b:
        # gfx950 copies a narrower block to LDS in 4-byte pieces.
        tilings = [config for config in tilings if config.block_n >= 64 * problem.halves]
    elif problem.quantised and problem.m <= 16:  # Widening takes the registers that wider tiles would need.
        tilings = [config for config in tilings if config.block_n <= 64]
    if problem.quantised and arch.radeon:
        tilings = [replace(x, stages=1) for x in tilings if x.block_m * x.block_n <= 64 * 64]
    elif arch.radeon:
        tilings = [replace(x, warps=8) if x.block_m * x.block_n > 64 * 64 else x for x in tilings]
        if problem.examples * max(problem.m, problem.n) * problem.k * problem.itemsizes[0] >= 2**31:
            tilings = [x for x in tilings if x.block_m * x.block_n < 128 * 128]  # Addresses then take two registers.
    if problem.itemsizes == (2, 2) and problem.m > 16:
        if arch.name == "gfx950":
            tilings = [replace(config, stages=3) for config in tilings]
        elif arch.name == "gfx942" and not (problem.epilogue or problem.reads or problem.extra_writes):
            tilings.append(PortableGemm(256, 256, 64, 8, stages))  # It leaves no registers for an epilogue.
    switches: dict[str, Any] = {"waves_per_eu": 2, "chiplets": arch.chiplets, "buffer_loads": True}
    tilings = [_loading_wide(replace(config, **switches), problem, arch) for config in tilings]
    return [x for x in tilings if not problem.quantised or x.block_m * x.block_n <= 64 * x.warps * arch.wave_size]


def _loading_wide(config: PortableGemm, problem: GemmProblem, arch: Architecture) -> PortableGemm:
    """Takes longer steps, or else fewer warps, until each operand's block has 16 bytes for every thread."""
    narrowest = min(config.block_m * problem.itemsizes[0], config.block_n // problem.halves * problem.b_bits // 8)
    deepest = SCALE_BLOCK
    if problem.quantised:  # gfx950 copies shorter rows of FP8 to LDS in 4-byte pieces.
        fits = replace(config, block_k=deepest).shared_memory(problem, arch) <= arch.shared_memory
        deepest = deepest if fits and not arch.radeon else deepest // 2
        config = replace(config, block_k=deepest)
    while config.slices == 1 and narrowest * config.block_k < 16 * config.warps * arch.wave_size:
        if config.block_k < deepest:
            config = replace(config, block_k=2 * config.block_k)
        elif config.warps > min(warp_counts(arch)):
            config = replace(config, warps=config.warps // 2)
        else:
            break
    return config


def _deepened(config: PortableGemm, problem: GemmProblem, arch: Architecture) -> PortableGemm:
    """A thread block that has its SM to itself has only its own stages to hide the wait for memory."""
    alone = problem.tiles(config.block_m, config.block_n) * config.splits <= arch.units
    if arch.name != "sm90" or problem.itemsizes != (2, 2) or problem.m <= FEW_ROWS or not alone:
        return config
    return _fitted(replace(config, stages=8), problem, arch)


def ranked(problem: GemmProblem, arch: Architecture) -> list[PortableGemm]:
    """Legal configs, the likeliest to be fastest first."""
    all_splits: tuple[int, ...] = (1, 2, 4, 8, 16)
    if problem.invariant:  # Tilings differ in the matrix instructions that they compile to, so every M gets one.
        problem, all_splits = replace(problem, m=FEW_ROWS), (1,)
    tilings = [_fitted(config, problem, arch) for config in _tilings(problem, arch)]
    configs = [_deepened(replace(x, splits=splits), problem, arch) for x in tilings for splits in all_splits]
    legal = [config for config in configs if not config.broken_limit(problem, arch)]
    return sorted(legal, key=lambda c: estimate(problem, arch, c.block_m, c.block_n, c.splits))
