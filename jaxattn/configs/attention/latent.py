"""The config and the rule of the sm90 kernel for latent and sparse attention."""

from dataclasses import dataclass, replace
from typing import ClassVar

from jaxattn.configs.architectures import KIB, Architecture
from jaxattn.configs.attention import decode
from jaxattn.configs.attention.decode_problem import DecodeProblem
from jaxattn.configs.selection import Choice, Config, over_shared_memory


@dataclass(frozen=True)
class HopperLatentAttention(Config):
    """The warp-specialised decode kernel for sm90, for a 16-bit cache whose keys hold the values."""

    portable: ClassVar[bool] = False
    block_rows: ClassVar[int] = 64
    splits: ClassVar[int] = 0
    fused_merge: ClassVar[bool] = False

    block_k: int = 64
    stages: int = 2
    shares: int = 1
    """As in `DecodeAttention`."""

    def broken_limit(self, problem: DecodeProblem, arch: Architecture) -> str | None:
        if arch.name != "sm90":
            return f"it needs an sm90 GPU, and the target is {arch.name}"
        if problem.invariant:
            return "its rounding depends on the whole batch, which batch_invariant=True forbids"
        if not problem.latent or problem.key_group or problem.itemsize != 2:
            return "it takes only a float16 or bfloat16 cache whose keys hold the values"
        if problem.value_dim not in (256, 512) or problem.head_dim - problem.value_dim not in (0, 64):
            return "it takes only a value dim of 256 or 512, and a head dim that is the same or 64 more"
        rows, weights = self.block_rows + self.stages * self.block_k, self.block_rows * self.block_k
        return (
            self.outside(block_k=(32, 64), stages=range(2, 9), shares=range(1, decode.MAX_SHARES + 1))
            or decode.too_many_steps(problem, self.block_rows, self.block_k)
            or over_shared_memory(2 * (rows * problem.head_dim + weights) + 2 * KIB, arch)
        )


def eligible(problem: DecodeProblem, arch: Architecture) -> bool:
    return arch.name == "sm90" and problem.latent


def rule(problem: DecodeProblem, arch: Architecture) -> Choice:
    config = HopperLatentAttention()
    if limit := config.broken_limit(problem, arch):
        return Choice(None, f"not the sm90 latent kernel: {limit}")
    shares = decode.share_count(problem, config.block_rows, config.block_k, arch.units)
    return decode.choice(replace(config, shares=shares), problem, arch)
