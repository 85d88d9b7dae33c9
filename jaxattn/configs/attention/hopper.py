"""Configs and rules for the sm90 attention kernels."""

from dataclasses import dataclass, replace
from typing import ClassVar

from jaxattn.configs.architectures import KIB, Architecture
from jaxattn.configs.attention import portable
from jaxattn.configs.attention.problem import AttentionProblem
from jaxattn.configs.selection import Choice, Config, over_shared_memory

_BARRIERS = KIB
"""Shared memory for barriers and the warps' arguments."""


def parts(width: int, *, whole: bool = False) -> tuple[int, ...]:
    """Powers of two that add up to at least `width`: one if `whole`, else one or two."""
    if width <= 64:
        return (64,)
    if whole or width > 192 or 96 < width <= 128:
        return (128,) if width <= 128 else (256,)
    return (64, 16) if width <= 80 else (64, 32) if width <= 96 else (128, 64)


def _ineligible(problem: AttentionProblem, arch: Architecture) -> str | None:
    if arch.name != "sm90":
        return f"it needs an sm90 GPU, and the target is {arch.name}"
    if problem.itemsize != 2:
        return "the sm90 kernels take only float16 and bfloat16"
    if problem.head_dim % 8 or problem.value_dim % 8:
        return "the sm90 kernels take only head dims that are multiples of 8"
    if problem.examples * max(problem.q_size, problem.kv_size, 2 * problem.q_heads) >= 2**30:
        return "the sm90 kernels take fewer than 2^30 tokens"
    return problem.too_large()


@dataclass(frozen=True)
class HopperAttention(Config):
    """The warp-specialised forward kernel for sm90."""

    portable: ClassVar[bool] = False

    block_q: int = 128
    """64 for each warpgroup."""
    block_k: int = 128
    q_stages: int = 1
    kv_stages: int = 2
    q_in_registers: bool = False
    take_turns: bool = True
    """Warpgroups start their MMAs in strict rotation."""
    staged_output: bool = True
    """The output leaves through shared memory and the copy engine."""
    dynamic: bool = False
    """Tiles are dealt at run time."""
    splits: int = 1
    """Cuts each query tile's keys into so many parts, to be merged afterwards."""
    pin: bool = False

    def broken_limit(self, problem: AttentionProblem, arch: Architecture) -> str | None:
        qk, value = sum(parts(problem.head_dim)), sum(parts(problem.value_dim))
        registers = value // 2 + self.block_k * 3 // 4 + qk // 4 * self.q_in_registers
        available = 208 if self.block_q == 128 else 144
        rows = self.block_q * (self.q_stages * qk + self.staged_output * value)
        stageable = self.splits == 1 and len(parts(problem.value_dim)) == 1
        return (
            _ineligible(problem, arch)
            or self.outside(block_q=(128, 192), block_k=(64, 128), q_stages=(1, 2), kv_stages=range(2, 7))
            or self.outside(splits=portable.SPLITS)
            or (
                "staged_output needs splits=1, and a value dim that is one part"
                if self.staged_output and not stageable
                else None
            )
            or (f"its tiles take {registers} registers, over the {available} free" if registers > available else None)
            or over_shared_memory(2 * (rows + self.kv_stages * self.block_k * (qk + value)) + _BARRIERS, arch)
        )


@dataclass(frozen=True)
class HopperAttentionGrad(Config):
    """The warp-specialised backward kernels for sm90."""

    portable: ClassVar[bool] = False

    block_q: int = 64
    stages: int = 2
    kv_stages: int = 1
    fuse_dq: bool = True
    """The dK and dV kernel also adds up dQ, in no fixed order. Otherwise dQ has a kernel of its own."""
    dynamic: bool = False
    """Tiles are dealt at run time."""
    splits: int = 1
    """Cuts each key tile's queries into so many parts, to be summed afterwards."""
    variant: int = 0

    def widths(self, problem: AttentionProblem) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The parts of the head dim and the value dim."""
        return parts(problem.head_dim, whole=self.fuse_dq), parts(problem.value_dim, whole=self.fuse_dq)

    def broken_limit(self, problem: AttentionProblem, arch: Architecture) -> str | None:
        if limit := _ineligible(problem, arch):
            return limit
        qk, value = map(sum, self.widths(problem))
        if self.fuse_dq and problem.deterministic:
            return "fuse_dq adds in no fixed order, which deterministic_grad=True forbids"
        if self.fuse_dq and (problem.widest > 128 or value > qk):
            return "fuse_dq needs head dims up to 128, and a value dim that pads to no more than the head dim"
        keys = block_k(problem)
        if problem.widest > 128:
            exchange = 2 * keys * self.block_q * 4
        else:
            exchange = self.fuse_dq * (2 * keys * self.block_q * 2 + 32 * KIB)
        rows = self.kv_stages * keys + self.stages * self.block_q
        blocks = (64 * 128 // qk,) if self.fuse_dq else (64, 128) if problem.widest <= 64 else (64,)
        return (
            self.outside(block_q=blocks, stages=range(2, 6), kv_stages=(1, 2), splits=portable.SPLITS)
            or over_shared_memory(2 * rows * (qk + value) + self.stages * 8 * self.block_q + exchange + _BARRIERS, arch)
        )  # fmt: skip


def block_k(problem: AttentionProblem) -> int:
    """The keys that a backward program owns."""
    return 128 if problem.widest <= 128 else 64


def dq_tiling(problem: AttentionProblem) -> tuple[int, int, int, int]:
    """For the dQ kernel: keys a step, then the stages of its queries, keys and values."""
    width = sum(parts(problem.head_dim)) + sum(parts(problem.value_dim))
    if width <= 128:
        return 128, 2, 3, 3
    return (64, 2, 3, 2) if width <= 256 else (64, 1, 3, 3) if width <= 320 else (64, 1, 2, 1)


def _fall_back(choice: Choice, why: str) -> Choice:
    return replace(choice, reason=f"{why}; {choice.reason}") if choice.config else choice


def _deal_at_run_time(tiles: int, problem: AttentionProblem, arch: Architecture) -> bool:
    return problem.uneven and tiles > arch.units * (1 if problem.irregular else 2)


def forward_rule(problem: AttentionProblem, arch: Architecture) -> Choice:
    if why := _ineligible(problem, arch):
        return _fall_back(portable.forward_rule(problem, arch), why)
    if problem.widest <= 128:
        config = HopperAttention(q_stages=2)
    else:
        config = HopperAttention(block_k=64, staged_output=False)
    splits = problem.forward_splits(config.block_q, arch)
    tiles = problem.query_tiles(config.block_q) * splits
    config = replace(config, splits=splits, dynamic=_deal_at_run_time(tiles, problem, arch))
    if config.broken_limit(problem, arch):
        config = replace(config, staged_output=False)
    return Choice(config, f"16-bit inputs on sm90; {tiles / arch.units:.3g} tiles a unit")


def backward_rule(problem: AttentionProblem, arch: Architecture) -> Choice:
    if why := _ineligible(problem, arch):
        return _fall_back(portable.backward_rule(problem, arch), why)
    config = HopperAttentionGrad(block_q=128 if problem.widest <= 64 else 64)
    if config.broken_limit(problem, arch):
        config = replace(config, fuse_dq=False)
    splits = problem.backward_splits(block_k(problem), arch)
    tiles = problem.key_tiles(block_k(problem)) * splits
    config = replace(config, splits=splits, dynamic=_deal_at_run_time(tiles, problem, arch))
    return Choice(config, f"16-bit inputs on sm90; {tiles / arch.units:.3g} tiles a unit")
