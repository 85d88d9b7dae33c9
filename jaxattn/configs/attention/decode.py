"""The config and the rule of the decode kernel."""

import math
from dataclasses import dataclass, replace
from typing import Any

from jaxattn.configs.architectures import KIB, Architecture
from jaxattn.configs.attention.decode_problem import DecodeProblem
from jaxattn.configs.attention.problem import MAX_LENGTH, AttentionProblem
from jaxattn.configs.selection import Choice, Config, over_shared_memory
from jaxattn.configs.tiles import amd_switches, cdiv, over_registers, power_of_two, warp_counts

BLOCKS = (16, 32, 64, 128)
FEW_QUERIES = 16
MANY_KEYS = 256
MAX_SHARES = 2**14
MAX_SPLITS = 256
MAX_STEPS = 2**30
LEAST_SHARE = 2
"""Steps. A shorter share would cost more to merge than it saves."""
INVARIANT_SHARE = 256
"""The least keys of a batch-invariant share. It must suit a large batch too."""

_SPECULATIVE = 4
"""The queries of a sequence that count as few."""
_FUSED_MERGE = 20 * 1024
"""The most numbers that one program merges sooner than a second kernel would."""
_SHORT_CACHE = 2048
"""Keys. Up to here, what a program takes to find its share outweighs uneven work."""
_STAGE_BYTES = 40 * KIB
"""The most that one block of keys and values should take."""


@dataclass(frozen=True)
class DecodeAttention(Config):
    """The decode kernel. A tile's rows are the query heads of one KV head, for one or more tokens."""

    block_rows: int = 16
    block_k: int = 64
    warps: int = 4
    stages: int = 2
    shares: int = 1
    """The key blocks of the whole batch are cut into so many equal shares. Each has a program for each KV head."""
    # As in `PortableAttention`.
    waves_per_eu: int = 0
    chiplets: int = 1
    buffer_loads: bool = False
    splits: int = 0
    """In place of `shares`: each tile's key blocks are cut into at most so many, whatever the other tiles hold."""
    fused_merge: bool = False
    """The last program to finish a tile merges its parts. Otherwise a second kernel does."""

    def broken_limit(self, problem: DecodeProblem | AttentionProblem, arch: Architecture) -> str | None:
        problem = DecodeProblem.of(problem)
        warps = tuple(count for count in warp_counts(arch) if count <= 16)
        return (
            problem.too_large()
            or self.outside(block_rows=BLOCKS, block_k=BLOCKS, warps=warps, stages=range(1, 7))
            or self.outside(shares=range(1, MAX_SHARES + 1), **amd_switches(arch))
            or self.outside(splits=range(int(problem.invariant), MAX_SPLITS + 1))
            or ("it takes shares or splits, not both" if self.splits and self.shares > 1 else None)
            or too_many_steps(problem, self.block_rows, self.block_k)
            or over_registers(self.block_rows * power_of_two(problem.value_dim), self.warps, arch)
            or over_shared_memory(self.shared_memory(problem, arch), arch)
        )

    def compiler_stages(self, problem: DecodeProblem, arch: Architecture) -> int:
        """Where Triton fetches a block's page numbers ahead, it spends half of its stages on those."""
        gathers = problem.page_size % self.block_k and self.block_k < 32 * self.warps
        return 2 * self.stages - 1 if gathers and arch.platform == "cuda" else self.stages

    def shared_memory(self, problem: DecodeProblem, arch: Architecture) -> int:
        """An estimate of what Triton allocates. Lowering checks the real figure."""
        keys, values = (
            [piece.padded * problem.itemsize for piece in x] for x in (problem.key_pieces, problem.value_pieces)
        )
        pairs = self.block_rows * self.block_k
        stage = self.block_k * (sum(problem.row_bytes) + 8 * len(keys)) + pairs * problem.pair_bytes
        if arch.platform == "rocm":  # Operands only pass through on their way to registers, unless fetched ahead.
            passing = max(self.block_rows, self.block_k) * max(keys + values)
            return max(passing, (self.stages - 1) * stage + 4 * pairs)
        # Asynchronous MMAs read from shared memory, so the stage in use takes a buffer too, as does widened FP8.
        asynchronous = arch.name in ("sm90", "sm100") and self.block_rows >= 64
        scratch = pairs * problem.itemsize + KIB
        if (asynchronous and problem.fp8) or problem.itemsize == 4:
            scratch += self.block_k * (sum(keys) + sum(values))
        return self.block_rows * sum(keys) + max(1, self.stages - (not asynchronous)) * stage + scratch


def too_many_steps(problem: DecodeProblem, block_rows: int, block_k: int) -> str | None:
    steps = problem.tiles(block_rows) * (cdiv(problem.kv_size, block_k) + 1)
    return f"it could take {steps} steps, and the most is {MAX_STEPS}" if steps > MAX_STEPS else None


def reloads(problem: DecodeProblem, arch: Architecture) -> bool:
    """Whether a tile's queries are loaded again at every step, because they would spill."""
    # gfx11 holds them twice. Beside FP8 keys they would be reloaded two bytes at a time.
    most = 64 if arch.name.startswith("gfx11") and not problem.key_group else 128
    return arch.radeon and (problem.head_dim > most or problem.itemsize == 4)


def few_queries(problem: AttentionProblem, arch: Architecture) -> bool:
    """Whether a dense call is better served by this kernel."""
    return problem.q_size <= FEW_QUERIES and problem.kv_size >= MANY_KEYS


def rule(problem: DecodeProblem | AttentionProblem, arch: Architecture) -> Choice:
    problem = DecodeProblem.of(problem)
    if limit := problem.too_large():
        return Choice(None, limit)
    return choice(_invariant(problem, arch) if problem.invariant else _fastest(problem, arch), problem, arch)


def _fastest(problem: DecodeProblem, arch: Architecture) -> DecodeAttention:
    config = _fitted(_preferred(problem, arch), problem, arch)
    programs, tiles = arch.units * _resident(config, problem, arch), problem.tiles(config.block_rows)
    shares = share_count(problem, config.block_rows, config.block_k, programs)
    even = tiles == 1 or not problem.ragged or problem.kv_size <= _SHORT_CACHE
    even = even and not problem.packed
    spare = arch.units // (tiles * problem.lanes(config.block_rows))
    if even and spare and arch.name == "sm90" and config.warps == 4 and config.block_rows == 16:
        config = _alone(config, problem, arch, spare)
        shares = min(share_count(problem, config.block_rows, config.block_k, programs), spare * tiles)
    merged = (cdiv(shares, tiles) + 1) * math.prod(problem.packing(config.block_rows)) * problem.value_dim
    would_spill = arch.radeon and problem.value_dim > 256
    config = replace(config, fused_merge=merged <= _FUSED_MERGE and not would_spill)
    if even and shares % tiles == 0:
        return replace(config, splits=min(shares // tiles, MAX_SPLITS))
    return replace(config, shares=shares)


def _alone(config: DecodeAttention, problem: DecodeProblem, arch: Architecture, splits: int) -> DecodeAttention:
    """For one program an SM, which leaves half as many parts to merge as two would."""
    keys = cdiv(problem.kv_size, splits)
    if keys <= LEAST_SHARE * 32 and problem.kv_size <= 512:  # Shorter steps reach more of the chip.
        config = replace(config, block_k=min(config.block_k, 32))
    # A stage more keeps as much in flight. But over pages, one that stays empty delays the first step.
    idle = problem.page_size and keys <= 3 * config.block_k
    return _fitted(replace(config, stages=3 if idle else 4), problem, arch)


def _invariant(problem: DecodeProblem, arch: Architecture) -> DecodeAttention:
    """For the sequences with few queries. It follows from the heads and the cache's format alone."""
    problem = replace(problem.with_runs_of(few(problem)), kv_size=MAX_LENGTH)
    config = _fitted(_preferred(problem, arch), problem, arch)
    splits = min(max(arch.units // problem.lanes(config.block_rows), 4), 32)
    return replace(config, splits=splits, fused_merge=True)


def few(problem: DecodeProblem) -> int:
    """Where two kernels share a batch, the most queries of a sequence that is left to the one for decoding."""
    return max(min(_SPECULATIVE, 32 // problem.group), 16 // problem.group, 1)


def for_prompts(problem: DecodeProblem, arch: Architecture) -> DecodeAttention:
    """For the other sequences of a batch-invariant call, where no kernel for many queries can take them."""
    problem = replace(problem.with_runs_of(BLOCKS[-1]), kv_size=MAX_LENGTH)
    return replace(_fitted(_preferred(problem, arch), problem, arch), splits=1)


def choice(config: Any, problem: DecodeProblem, arch: Architecture) -> Choice:
    if limit := config.broken_limit(problem, arch):
        return Choice(None, limit)
    tokens, heads = problem.packing(config.block_rows)
    shares = config.splits * problem.tiles(config.block_rows) or config.shares
    load = shares * problem.lanes(config.block_rows) / arch.units
    return Choice(config, f"{tokens * heads} rows a tile, {heads} for each token; {load:.3g} programs a unit")


def _preferred(problem: DecodeProblem, arch: Architecture) -> DecodeAttention:
    """The largest tiles that keep their registers. Only sm90's have been timed."""
    tokens = cdiv(problem.tokens, problem.sequences)
    if problem.packed and tokens > 1:  # Some sequences have many more queries than the mean.
        tokens *= 2
    width, amd = max(problem.value_dim, problem.head_dim // 2), arch.platform == "rocm"
    radeon = amd and arch.wave_size == 32 and arch.shared_memory <= 64 * KIB
    if radeon:
        most = 16
    elif problem.itemsize == 4:
        most = 32 if width <= 128 else 16
    elif arch.name == "sm90":
        most = 128 if width <= 128 else 64
    else:
        roomy = amd or not (problem.fp8 or arch.name == "sm100")
        most = 64 if width <= 128 and roomy else 32
    rows = min(max(16, power_of_two(tokens * problem.group)), most)
    widened = problem.itemsize * sum(x.padded for x in problem.key_pieces + problem.value_pieces * (not problem.latent))
    block_k = next((size for size in (64, 32) if size * widened <= _STAGE_BYTES), 16)
    if arch.platform == "cpu":
        return DecodeAttention(rows, 64, 4, 1)
    if amd:
        chiplets = arch.chiplets if problem.group > rows else 1  # Then several programs read the same keys.
        # gfx11 holds each operand of a product twice.
        if arch.name.startswith("gfx11") or (radeon and (width > 128 or problem.fp8)):
            block_k = 16
        elif radeon:
            block_k = min(block_k, 32)
        warps = 2 if radeon and block_k * problem.row_bytes[0] < 16 * 128 else 4  # For 16 bytes a thread
        return DecodeAttention(
            rows, block_k, warps, 1, 1, 2 if width * problem.itemsize <= 256 and rows == 16 else 1, chiplets, True
        )
    if arch.name == "sm90" and rows == 16 and problem.itemsize == 2 and sum(problem.row_bytes) <= 256:
        return _for_narrow_rows(problem)
    warps = 8 if rows == 128 or rows * width > 64 * 128 else 4
    deep = warps == 8 or 2 * block_k * sum(problem.row_bytes) <= _STAGE_BYTES
    return DecodeAttention(rows, block_k, warps, 2 if problem.itemsize == 4 else 4 if deep and rows < 128 else 3)


def _for_narrow_rows(problem: DecodeProblem) -> DecodeAttention:
    """With so few bytes a key, barriers and the start of each tile would show. More and smaller programs hide them."""
    size = sum(problem.row_bytes)
    if size > 128 and problem.key_group:
        return DecodeAttention(16, 128, 4, 3) if problem.kv_size > 2048 else DecodeAttention(16, 32, 2, 4)
    return DecodeAttention(16, 32 if size > 128 else 64, 2 if size > 64 else 1, 3)


def _fitted(config: DecodeAttention, problem: DecodeProblem, arch: Architecture) -> DecodeAttention:
    while config.shared_memory(problem, arch) > arch.shared_memory:
        if config.stages > 3 or (config.block_k == 16 and config.stages > 2):
            config = replace(config, stages=config.stages - 1)
        elif config.block_k > 16:
            config = replace(config, block_k=config.block_k // 2)
        elif config.block_rows > 16:
            config = replace(config, block_rows=config.block_rows // 2, warps=4)
        else:
            break
    return config


def _resident(config: DecodeAttention, problem: DecodeProblem, arch: Architecture) -> int:
    """The programs that a unit runs at once."""
    most = config.waves_per_eu if arch.platform == "rocm" else 8 // config.warps
    return max(min(most, arch.shared_memory // config.shared_memory(problem, arch)), 1)


def share_count(problem: DecodeProblem, block_rows: int, block_k: int, programs: int) -> int:
    """Enough for so many programs; or a few less, if sequences of one length then end where shares do."""
    tiles = problem.tiles(block_rows)
    worthwhile = max(tiles, tiles * cdiv(problem.kv_size, block_k) // LEAST_SHARE)
    most = max(1, min(programs // problem.lanes(block_rows), worthwhile, MAX_SHARES))
    return next((n for n in range(most, most * 4 // 5, -1) if n % tiles == 0 or tiles % n == 0), most)
