"""Configs and rules for the sm90 attention kernels."""

from dataclasses import dataclass, replace
from typing import ClassVar

from jaxattn.configs.architectures import KIB, Architecture
from jaxattn.configs.attention import portable
from jaxattn.configs.attention.problem import AttentionProblem
from jaxattn.configs.selection import Choice, Config, over_shared_memory

BLOCK_Q = 128
"""The queries that a program of the forward or the dQ kernel owns."""

_BARRIERS = KIB
"""Shared memory for barriers and the roles' arguments."""
_TILE_REGISTERS = 208
"""Of a thread's 232, those that scores and accumulators may take."""
_LONG_WALK = 1024
"""Keys a query. Up to here, what a tile costs to begin and end outweighs what its steps cost."""


def parts(width: int, *, whole: bool = False) -> tuple[int, ...]:
    """Powers of two that add up to at least `width`: one if `whole`, else one or two."""
    if width <= 64:
        return (64,)
    if whole or width > 192 or 96 < width <= 128:
        return (128,) if width <= 128 else (256,)
    return (64, 16) if width <= 80 else (64, 32) if width <= 96 else (128, 64)


def _ineligible(problem: AttentionProblem, arch: Architecture, staged_bias: bool = False) -> str | None:
    if arch.name != "sm90":
        return f"it needs an sm90 GPU, and the target is {arch.name}"
    if problem.itemsize != 2:
        return "the sm90 kernels take only float16 and bfloat16"
    if problem.head_dim % 8 or problem.value_dim % 8:
        return "the sm90 kernels take only head dims that are multiples of 8"
    if problem.examples * max(problem.q_size, problem.kv_size, 2 * problem.q_heads) >= 2**30:
        return "the sm90 kernels take fewer than 2^30 tokens"
    if staged_bias and (problem.bias_itemsize != 2 or problem.kv_size % 8 or problem.widest > 128):
        return "staged_bias needs a 16-bit bias for every pair, a multiple of 8 keys, and head dims up to 128"
    return problem.too_large()


@dataclass(frozen=True)
class HopperAttention(Config):
    """The warp-specialised forward kernel for sm90."""

    portable: ClassVar[bool] = False

    block_k: int = 128
    q_stages: int = 1
    kv_stages: int = 2
    take_turns: bool = True
    """The two warpgroups start their MMAs in strict alternation."""
    lazy_softmax: bool = False
    """Rescales only when a score far outgrows its row's shift."""
    staged_bias: bool = False
    """The copy engine brings the bias through shared memory."""
    dynamic: bool = False
    """Tiles are dealt at run time."""
    splits: int = 1
    """Cuts each query tile's keys into so many parts, to be merged afterwards."""

    def fp8_operands(self, problem: AttentionProblem, arch: Architecture) -> str:
        """As in `PortableAttention`. Each part of the head dim must fill an FP8 instruction."""
        if problem.fp8 != arch.fp8 or problem.head_dim % 16 or min(parts(problem.head_dim)) < 32:
            return ""
        fits = problem.value_dim <= 128 and self.block_k == 128 and not problem.dropout
        return "qkv" if problem.fp8_values and fits else "qk"

    def broken_limit(self, problem: AttentionProblem, arch: Architecture) -> str | None:
        qk, value = sum(parts(problem.head_dim)), sum(parts(problem.value_dim))
        registers = value // 2 + self.block_k * 3 // 4
        narrow = self.fp8_operands(problem, arch)
        qk_bytes, value_bytes = qk * (1 if narrow else 2), 128 if "v" in narrow else 2 * value
        stage = self.block_k * (qk_bytes + value_bytes + 4 * bool(narrow) + self.staged_bias * 2 * BLOCK_Q)
        return (
            _ineligible(problem, arch, self.staged_bias)
            or self.outside(block_k=(64, 128), q_stages=(1, 2), kv_stages=range(2, 7), splits=portable.SPLITS)
            or (f"its tiles take {registers} registers of {_TILE_REGISTERS}" if registers > _TILE_REGISTERS else None)
            or over_shared_memory(self.q_stages * BLOCK_Q * qk_bytes + self.kv_stages * stage + _BARRIERS, arch)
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
    share_heads: bool = True
    """One program sums over a KV head's query heads. Otherwise each has its own, and XLA adds them up."""
    staged_bias: bool = False
    dynamic: bool = False
    splits: int = 1
    """Cuts each key tile's queries into so many parts, to be summed afterwards."""

    def widths(self, problem: AttentionProblem) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The parts of the head dim and the value dim, in the kernel that owns keys."""
        whole = problem.widest <= 128
        return parts(problem.head_dim, whole=whole), parts(problem.value_dim, whole=whole)

    def broken_limit(self, problem: AttentionProblem, arch: Architecture) -> str | None:
        if limit := _ineligible(problem, arch, self.staged_bias):
            return limit
        qk, value = map(sum, self.widths(problem))
        if self.fuse_dq and problem.deterministic:
            return "fuse_dq adds in no fixed order, which deterministic_grad=True forbids"
        if self.fuse_dq and (problem.widest > 128 or value > qk):
            return "fuse_dq needs head dims up to 128, and a value dim that pads to no more than the head dim"
        keys = block_k(problem)
        pairs = keys * self.block_q
        exchange = 8 * pairs if problem.widest > 128 else self.fuse_dq * (4 * pairs + 32 * KIB)
        stage = self.block_q * (2 * (qk + value) + 8) + self.staged_bias * 2 * pairs
        needed = self.kv_stages * keys * 2 * (qk + value) + self.stages * stage + exchange + _BARRIERS
        blocks = (64,) if problem.widest > 64 else (128,) if self.fuse_dq else (64, 128)
        limit = self.outside(block_q=blocks, stages=range(2, 6), kv_stages=(1, 2), splits=portable.SPLITS)
        return limit or over_shared_memory(needed, arch)


def block_k(problem: AttentionProblem) -> int:
    """The keys that a backward program owns."""
    return 128 if problem.widest <= 128 else 64


def dq_tiling(problem: AttentionProblem) -> tuple[int, int, int, int]:
    """For the dQ kernel: keys a step, then the stages of its queries, keys and values."""
    width = sum(parts(problem.head_dim) + parts(problem.value_dim))
    if width > 256:
        return (64, 1, 3, 3) if width <= 320 else (64, 1, 2, 1)
    if problem.bias_itemsize:
        return 64, 1, 3, 2
    return (128, 2, 3, 3) if width == 128 else (64, 2, 3, 2)


def _deal_at_run_time(tiles: int, problem: AttentionProblem, arch: Architecture) -> bool:
    # Up to two rounds, there and back again is the best order for work that is known.
    return problem.uneven and tiles > arch.units * (1 if problem.irregular else 2)


def forward_rule(problem: AttentionProblem, arch: Architecture) -> Choice:
    if why := _ineligible(problem, arch):
        return Choice(None, why)
    splits = problem.forward_splits(BLOCK_Q, arch)
    tiles = problem.query_tiles(BLOCK_Q) * splits
    lazy = not (problem.dropout or problem.bias_itemsize)  # With dropout it spills.
    config = HopperAttention(
        block_k=64,
        # Otherwise the softmax and not the MMAs sets the pace, and the warpgroups do best left to themselves.
        take_turns=lazy or problem.widest > 64,
        lazy_softmax=lazy,
        dynamic=_deal_at_run_time(tiles, problem, arch),
        splits=splits,
    )
    config = config.improved(problem, arch, {"block_k": 128}, {"staged_bias": True}, {"q_stages": 2})
    if "v" in config.fp8_operands(problem, arch):  # Its steps are short, so the copies must run further ahead.
        config = config.improved(problem, arch, {"kv_stages": 4})
    inputs = {"": "16-bit inputs", "qk": "q·k in FP8", "qkv": "q·k and p·v in FP8"}[config.fp8_operands(problem, arch)]
    return Choice(config, f"{inputs} on sm90; {tiles / arch.units:.3g} tiles a unit")


def backward_rule(problem: AttentionProblem, arch: Architecture) -> Choice:
    if why := _ineligible(problem, arch):
        return Choice(None, why)
    if max(problem.q_size, problem.kv_size, problem.widest) <= 64 and problem.key_tiles(64) > 4 * arch.units:
        return Choice(None, "many short sequences, which would fill a quarter of each sm90 tile")
    config = HopperAttentionGrad(block_q=128 if problem.widest <= 64 else 64, fuse_dq=False)
    # Fusing saves two of seven products, but clears, sums and reads back an fp32 dQ.
    if problem.mean_keys > _LONG_WALK + BLOCK_Q:
        config = config.improved(problem, arch, {"fuse_dq": True})
    # Programs that share heads drift apart, and their sums of dQ then miss L2.
    tiles = problem.key_tiles(block_k(problem))
    share = problem.group == 1 or (not config.fuse_dq and tiles >= 2 * arch.units)
    splits = problem.backward_splits(block_k(problem), arch, share)
    tiles *= splits * (1 if share else problem.group)
    config = replace(config, share_heads=share, dynamic=_deal_at_run_time(tiles, problem, arch), splits=splits)
    deeper = [] if config.fuse_dq or problem.widest > 128 else [{"kv_stages": 2}, {"stages": 3}]
    config = config.improved(problem, arch, {"staged_bias": True}, *deeper)
    return Choice(
        config, f"16-bit inputs on sm90; {problem.mean_keys} keys a query; {tiles / arch.units:.3g} tiles a unit"
    )
