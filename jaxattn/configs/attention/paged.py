"""The config and the rule of the sm90 forward kernel over pages."""

import math
from dataclasses import dataclass
from typing import ClassVar

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.attention import decode
from jaxattn.configs.attention.decode_problem import DecodeProblem
from jaxattn.configs.attention.hopper import BLOCK_Q, HopperAttention
from jaxattn.configs.attention.problem import MAX_LENGTH, MAX_SPLITS, AttentionProblem
from jaxattn.configs.selection import Choice, Config
from jaxattn.configs.tiles import cdiv

_DECODE_COST = 2, 3
"""Of a block of 128 rows in the decode kernel, over its cost in this one: for 16-bit pages, and for FP8."""
_DECODE_ROWS = 64, 32
"""Likewise, the most rows for a KV head at which the decode kernel is the faster."""
_SHORT_CACHE = 1024
"""Keys. Up to here, spreading a few tiles over the chip saves less than merging them costs."""
_LEAST_PART = 256
"""Keys."""
_WIDENED_KEYS = 16
"""The most keys for each query at which widening them all beforehand pays."""
_WIDENED_BYTES = 2**28
"""The copy may take so much, or else as much as the queries do."""


@dataclass(frozen=True)
class HopperPagedAttention(Config):
    """The warp-specialised forward kernel for sm90, over pages. The decode kernel takes sequences of few queries."""

    portable: ClassVar[bool] = False

    # As in `HopperAttention`.
    block_k: int = 128
    q_stages: int = 1
    kv_stages: int = 2
    splits: int = 1
    widened: bool = False
    """XLA first copies the table's FP8 pages into 16-bit ones. Otherwise each tile widens the blocks that it reads."""

    def broken_limit(self, problem: DecodeProblem, arch: Architecture) -> str | None:
        if problem.latent:
            return "it needs pages of values"
        if problem.float16:
            return "FP8 pages need bfloat16 queries"
        if problem.invariant and (self.splits > 1 or self.widened):
            return "splits and widened follow the batch, which batch_invariant=True forbids"
        if self.widened and not (problem.fp8 and problem.listed <= MAX_LENGTH):
            return f"widened needs FP8 pages, and a table of at most {MAX_LENGTH} keys in all"
        for group, width in ((problem.key_group, problem.head_dim), (problem.value_group, problem.value_dim)):
            if group and not self.widened and (group < width or width > 128 or self.block_k > 64):
                return "FP8 pages that are not widened first need one scale a head, head dims up to 128 and block_k=64"
        sizes = problem.tokens, problem.kv_size, problem.q_heads, problem.kv_heads, problem.head_dim, problem.value_dim
        dense = HopperAttention(self.block_k, self.q_stages, self.kv_stages, splits=self.splits)
        limit = dense.broken_limit(AttentionProblem(1, *sizes, problem.itemsize), arch)
        return limit or (None if (few := for_few_queries(problem, arch)).config else few.reason)


def for_few_queries(problem: DecodeProblem, arch: Architecture) -> Choice:
    return decode.rule(problem.with_runs_of(decode.few(problem)), arch)


def tile_heads(problem: DecodeProblem) -> int:
    """The query heads that divide a tile's rows, and so share each read of a block. Each has 16 rows or more."""
    # Several heads cost 2%, and here they could not save as much.
    if not (problem.packed or problem.invariant) and 50 * (-problem.longest_run % BLOCK_Q) <= problem.longest_run:
        return 1
    return math.gcd(problem.group, BLOCK_Q // 16)


def _prompts(problem: DecodeProblem) -> tuple[int, int]:
    """How many, and the queries of each. A packed batch counts as one prompt beside single tokens."""
    return (1, problem.tokens - problem.sequences + 1) if problem.packed else (problem.sequences, problem.longest_run)


def _tiles(problem: DecodeProblem) -> int:
    (runs, queries), heads = _prompts(problem), tile_heads(problem)
    return runs * cdiv(queries * heads, BLOCK_Q) * problem.q_heads // heads


def _splits(problem: DecodeProblem, arch: Architecture) -> int:
    if problem.invariant or problem.kv_size <= _SHORT_CACHE:
        return 1
    return max(min(arch.units // _tiles(problem), problem.kv_size // _LEAST_PART, MAX_SPLITS), 1)


def _widens_first(problem: DecodeProblem) -> bool:
    """In the kernel, widening adds half to the time of every tile that reads a block."""
    runs, queries = _prompts(problem)
    copy = problem.listed * problem.kv_heads * sum(problem.widened().row_bytes)
    room = max(_WIDENED_BYTES, problem.tokens * problem.q_heads * problem.head_dim * problem.itemsize)
    often = problem.listed <= _WIDENED_KEYS * runs * queries and queries * problem.group >= 4 * BLOCK_Q
    return problem.fp8 and not problem.invariant and often and copy <= room


def eligible(problem: DecodeProblem, arch: Architecture) -> bool:
    """Whether it is likely to beat the decode kernel, which evens out sequences of different lengths."""
    if arch.name != "sm90" or problem.latent or problem.longest_run <= decode.few(problem):
        return False
    (runs, queries), tiles = _prompts(problem), _tiles(problem)
    packed = runs * cdiv(queries * problem.group, BLOCK_Q) * problem.kv_heads
    if problem.kv_size > _SHORT_CACHE:
        tiles = max(tiles, arch.units // _splits(problem, arch))
    many = queries * problem.group > _DECODE_ROWS[problem.fp8]
    return problem.invariant or (many and tiles <= _DECODE_COST[problem.fp8] * packed)


def rule(problem: DecodeProblem, arch: Architecture) -> Choice:
    config = HopperPagedAttention(64, splits=_splits(problem, arch), widened=_widens_first(problem))
    if limit := config.broken_limit(problem, arch):
        return Choice(None, f"not the sm90 forward kernel: {limit}")
    deeper = {"kv_stages": 4} if problem.fp8 and not config.widened else {"block_k": 128}
    config = config.improved(problem, arch, deeper, {"q_stages": 2})
    return Choice(config, f"prompts on sm90; the decode kernel takes sequences of up to {decode.few(problem)} queries")
