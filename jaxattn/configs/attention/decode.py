"""The problem record, config and rule of the decode kernel, which serves paged, sparse and contiguous caches."""

from dataclasses import dataclass
from typing import NamedTuple

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.selection import Choice, Config
from jaxattn.configs.tiles import cdiv, power_of_two

MAX_KEY_DIM = 1024
MAX_VALUE_DIM = 512
MIN_GROUP = 16
MAX_SHARES = 2**16
BLOCKS = (16, 32, 64, 128)


class Piece(NamedTuple):
    """Consecutive channels that are multiplied at once, and share a scale."""

    start: int
    size: int
    group: int

    @property
    def padded(self) -> int:
        return max(16, power_of_two(self.size))


def pieces(start: int, stop: int, group: int) -> tuple[Piece, ...]:
    """Triton's tensors have power-of-two sides, so a width such as 192 goes in two pieces."""
    found: list[Piece] = []
    for number in range(start // group, cdiv(stop, group) if start < stop else 0):
        low, high = max(start, number * group), min(stop, (number + 1) * group)
        half = power_of_two(high - low) // 2
        middle = low + half if half >= 64 and 2 * (high - low) <= 3 * half else high
        found += [Piece(a, b - a, number) for a, b in ((low, middle), (middle, high)) if a < b]
    return tuple(found)


@dataclass(frozen=True)
class DecodeProblem:
    sequences: int
    tokens: int
    """The queries of all sequences."""
    kv_size: int
    """The most keys that a query can see."""
    q_heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    itemsize: int
    """Of q."""
    page_size: int = 0
    """0 for a contiguous cache."""
    latent: bool = False
    """Whether the values are the keys' first channels."""
    key_group: int = 0
    """The channels that share a scale in an FP8 cache, else 0."""
    value_group: int = 0
    packed: bool = False
    ragged: bool = False
    """Whether arrays decide how many keys a query sees."""
    exact: bool = False

    @property
    def group(self) -> int:
        return self.q_heads // self.kv_heads

    @property
    def value_pieces(self) -> tuple[Piece, ...]:
        return pieces(0, self.value_dim, self.value_group or self.head_dim + self.value_dim)

    @property
    def key_pieces(self) -> tuple[Piece, ...]:
        group = self.key_group or self.head_dim
        return (
            self.value_pieces + pieces(self.value_dim, self.head_dim, group)
            if self.latent
            else pieces(0, self.head_dim, group)
        )

    def packing(self, block_rows: int) -> tuple[int, int]:
        """The tokens and the query heads that make up a tile's rows."""
        heads = min(self.group, block_rows)
        return min(block_rows // heads, self.tokens if self.packed else self.tokens // self.sequences), heads

    def lanes(self, block_rows: int) -> int:
        """The programs that work on one share: one for each KV head, or more if its query heads fill several tiles."""
        return self.kv_heads * cdiv(self.group, block_rows)

    def tiles(self, block_rows: int) -> int:
        """For each lane. In a packed batch, an upper bound."""
        tokens, _ = self.packing(block_rows)
        if self.packed:
            return min(self.tokens, self.tokens // tokens + 3 * self.sequences)
        return self.sequences * cdiv(self.tokens // self.sequences, tokens)

    def too_large(self) -> str | None:
        """Why the kernel cannot run this with any config, if so."""
        if self.head_dim > MAX_KEY_DIM or self.value_dim > MAX_VALUE_DIM:
            dims = f"{self.head_dim} and {self.value_dim}"
            return f"the kernel takes head dims up to {MAX_KEY_DIM} and value dims up to {MAX_VALUE_DIM}, got {dims}"
        for group, width in ((self.key_group, self.head_dim), (self.value_group, self.value_dim)):
            if 0 < group < min(MIN_GROUP, width):
                return f"the decode kernel takes scales for groups of at least {MIN_GROUP} channels, got {group}"
        return None


@dataclass(frozen=True)
class DecodeAttention(Config):
    """The decode kernel. A tile's rows are the query heads of one KV head, for one or more tokens."""

    block_rows: int = 16
    block_k: int = 64
    warps: int = 4
    stages: int = 2
    shares: int = 1
    """The key blocks of the whole batch are cut into so many equal shares. Each has a program for each KV head."""
    waves_per_eu: int = 0

    def broken_limit(self, problem: DecodeProblem, arch: Architecture) -> str | None:
        return problem.too_large()


def rule(problem: DecodeProblem, arch: Architecture) -> Choice:
    return Choice(None, "there is no kernel yet")
