"""The config and the rule of the sm90 forward kernel over pages."""

from dataclasses import dataclass, replace
from typing import ClassVar

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.attention import decode
from jaxattn.configs.attention.decode_problem import DecodeProblem
from jaxattn.configs.attention.hopper import BLOCK_Q, HopperAttention
from jaxattn.configs.attention.problem import AttentionProblem
from jaxattn.configs.selection import Choice, Config
from jaxattn.configs.tiles import cdiv

_DECODE_COST = 2, 3
"""Of a block of 128 rows in the decode kernel, over its cost in this one: for 16-bit pages, and for FP8."""
_SHORT_CACHE = 1024
"""Keys. Up to here, spreading a few tiles over the chip saves less than merging them costs."""


@dataclass(frozen=True)
class HopperPagedAttention(Config):
    """The warp-specialised forward kernel for sm90, over pages. The decode kernel takes sequences of few queries."""

    portable: ClassVar[bool] = False

    # As in `HopperAttention`.
    block_k: int = 128
    q_stages: int = 1
    kv_stages: int = 2

    def broken_limit(self, problem: DecodeProblem, arch: Architecture) -> str | None:
        if problem.latent:
            return "it needs pages of values"
        for group, width in ((problem.key_group, problem.head_dim), (problem.value_group, problem.value_dim)):
            if group and (group < width or width > 128 or self.block_k > 64 or problem.float16):
                return "FP8 pages need one scale a head, head dims up to 128, block_k=64 and bfloat16 queries"
        sizes = problem.tokens, problem.kv_size, problem.q_heads, problem.kv_heads, problem.head_dim, problem.value_dim
        dense = HopperAttention(self.block_k, self.q_stages, self.kv_stages)
        limit = dense.broken_limit(AttentionProblem(1, *sizes, problem.itemsize), arch)
        return limit or (None if (few := for_few_queries(problem, arch)).config else few.reason)


def for_few_queries(problem: DecodeProblem, arch: Architecture) -> Choice:
    return decode.rule(problem.with_runs_of(decode.few(problem)), arch)


def eligible(problem: DecodeProblem, arch: Architecture) -> bool:
    """Whether it is likely to beat the decode kernel, which fills its tiles with heads and splits their keys."""
    if arch.name != "sm90" or problem.latent or problem.longest_run <= decode.few(problem):
        return False
    runs, queries = (
        (1, problem.tokens - problem.sequences + 1) if problem.packed else (problem.sequences, problem.longest_run)
    )
    tiles = runs * cdiv(queries, BLOCK_Q) * problem.q_heads
    packed = runs * cdiv(queries * problem.group, BLOCK_Q) * problem.kv_heads
    if problem.kv_size > _SHORT_CACHE:
        tiles = max(tiles, arch.units)
    return problem.invariant or (queries * problem.group > 64 and tiles <= _DECODE_COST[problem.key_group > 0] * packed)


def rule(problem: DecodeProblem, arch: Architecture) -> Choice:
    config = HopperPagedAttention(64)
    if limit := config.broken_limit(problem, arch):
        return Choice(None, f"not the sm90 forward kernel: {limit}")
    deeper = {"kv_stages": 4} if problem.key_group or problem.value_group else {"block_k": 128}
    for change in (deeper, {"q_stages": 2}):
        if not replace(config, **change).broken_limit(problem, arch):
            config = replace(config, **change)
    return Choice(config, f"prompts on sm90; the decode kernel takes sequences of up to {decode.few(problem)} queries")
