"""Chunks and tilings of `linear_cross_entropy`, and the rule that chooses them."""

from dataclasses import dataclass

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.selection import Choice, Config
from jaxattn.configs.tiles import cdiv, power_of_two, warp_counts

MAX_VOCABULARY = 2**30
CHUNK_TOKENS = 4096
"""Each chunk reads and writes all of w's gradient, which only a product this deep can hide."""
CHUNK_LOGITS = 2**30
MAX_ROUNDED_CHUNKS = 4
"""So many roundings of a sum stay within twice the error of one, plus one step."""


@dataclass(frozen=True)
class LossProblem:
    tokens: int
    """Of all examples."""
    width: int
    vocabulary: int
    dtype: str
    transpose_w: bool
    softcap: bool
    x_gradient: bool
    w_gradient: bool

    @property
    def oversize(self) -> str | None:
        if self.vocabulary > MAX_VOCABULARY:
            return f"the vocabulary has {self.vocabulary} entries, and the kernels take up to {MAX_VOCABULARY}"
        return None

    @property
    def chunk(self) -> int:
        """The default."""
        return min(CHUNK_TOKENS, power_of_two(cdiv(CHUNK_LOGITS, max(self.vocabulary, 1)) + 1) // 2)


@dataclass(frozen=True)
class LossConfig(Config):
    """For `linear_cross_entropy`. The logits of up to `chunk` tokens exist at a time.

    A thread block of `warps` warps takes one token's, with `loads` 16-byte loads in flight for each thread. With
    `round_sums`, a bfloat16 gradient of w that takes at most four chunks is kept in bfloat16 between them.
    """

    chunk: int
    warps: int
    loads: int
    round_sums: bool = False

    def broken_limit(self, problem: LossProblem, arch: Architecture) -> str | None:
        return problem.oversize or self.outside(chunk=range(1, 2**20 + 1), warps=warp_counts(arch), loads=range(1, 9))


def rule(problem: LossProblem, arch: Architecture) -> Choice:
    if problem.oversize:
        return Choice(None, problem.oversize)
    # A row is read twice. Large thread blocks keep the rows in progress few enough to stay in the caches meanwhile.
    vectors = cdiv(problem.vocabulary, 4 if problem.dtype == "float32" else 8)
    threads = min(max(power_of_two(vectors // 12), 64), 512)
    loads = min(cdiv(vectors, threads), 4)
    return Choice(
        LossConfig(problem.chunk, threads // arch.wave_size, loads, round_sums=True),
        "logits become their gradient in place",
    )
