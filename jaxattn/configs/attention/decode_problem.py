"""What selection knows about a call of the decode kernel, which serves paged, sparse and contiguous caches."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from jaxattn.configs.attention.problem import AttentionProblem
from jaxattn.configs.tiles import cdiv, power_of_two

MAX_KEY_DIM = 1024
MAX_VALUE_DIM = 512
MIN_GROUP = 16


class Piece(NamedTuple):
    """Channels that are multiplied at once: `size` of them, `stride` apart. They share the scale of their `group`."""

    start: int
    size: int
    group: int
    stride: int = 1

    @property
    def padded(self) -> int:
        return max(16, power_of_two(self.size))


def pieces(start: int, stop: int, group: int, width: int) -> tuple[Piece, ...]:
    """Cuts up these channels of a row of `width`, of which `group` share a scale. That is 0 if the row is not FP8.

    Triton's tensors have power-of-two sides, so 192 channels go as 128 and 64. FP8 is read in pairs of bytes, because
    shared memory can transpose only 16-bit numbers quickly. The even and the odd channels are then a piece each.
    """
    found, paired, group = [], group > 0 and width % 2 == 0, group or width
    for number in range(start // group, cdiv(stop, group)):
        low, high = max(start, number * group), min(stop, (number + 1) * group)
        half = power_of_two(high - low) // 2
        middle = low + half if half >= 64 and 2 * (high - low) <= 3 * half else high
        for first, size in ((low, middle - low), (middle, high - middle)):
            if paired and size >= 32 and first % 2 == size % 2 == 0:
                found += [Piece(first + odd, size // 2, number, 2) for odd in (0, 1)]
            elif size > 0:
                found.append(Piece(first, size, number))
    return tuple(found)


def narrowed(found: tuple[Piece, ...], most: int) -> tuple[Piece, ...]:
    """With none of more than `most` channels."""
    return tuple(
        x._replace(start=x.start + at * x.stride, size=min(most, x.size - at))
        for x in found
        for at in range(0, x.size, most)
    )


def packed_tiles(total: int, runs: int, tokens: int) -> int:
    """The most tiles of `tokens` queries that runs of `total` queries in all can make."""
    return min(total, total // tokens + runs)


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
    pair_bytes: int = 0
    """Of a bias and a mask, for each query and key."""
    float16: bool = field(default=False, metadata={"keyed": False})
    """Whether FP8 pages meet float16 queries, whose type cannot hold them once they are scaled. Tables ignore it."""
    invariant: bool = False
    """Whether the config must not depend on the batch."""
    listed: int = field(default=0, metadata={"keyed": False})
    """The keys that the table has room for, in all sequences. Tables ignore it."""

    @classmethod
    def of(cls, problem: "AttentionProblem | DecodeProblem") -> "DecodeProblem":
        if isinstance(problem, DecodeProblem):
            return problem
        return cls(
            sequences=problem.examples,
            tokens=problem.examples * problem.q_size,
            kv_size=min(problem.kv_size, problem.band),
            q_heads=problem.q_heads,
            kv_heads=problem.kv_heads,
            head_dim=problem.head_dim,
            value_dim=problem.value_dim,
            itemsize=problem.decode_itemsize or problem.itemsize,
            key_group=problem.key_group,
            value_group=problem.value_group,
            ragged=problem.irregular,
            exact=problem.exact,
            pair_bytes=problem.bias_itemsize + problem.mask,
        )

    @property
    def group(self) -> int:
        return self.q_heads // self.kv_heads

    @property
    def longest_run(self) -> int:
        """The most queries that one sequence can have."""
        return self.tokens if self.packed else self.tokens // self.sequences

    def with_runs_of(self, queries: int) -> "DecodeProblem":
        return replace(self, tokens=self.sequences * queries, packed=False)

    @property
    def fp8(self) -> bool:
        return bool(self.key_group or self.value_group)

    def widened(self) -> "DecodeProblem":
        return replace(self, key_group=0, value_group=0)

    @property
    def value_pieces(self) -> tuple[Piece, ...]:
        return pieces(0, self.value_dim, self.value_group, self.head_dim if self.latent else self.value_dim)

    @property
    def key_pieces(self) -> tuple[Piece, ...]:
        shared, start = (self.value_pieces, self.value_dim) if self.latent else ((), 0)
        return shared + pieces(start, self.head_dim, self.key_group, self.head_dim)

    @property
    def row_bytes(self) -> tuple[int, int]:
        """That a key and its value take in a block."""
        keys, values = (sum(piece.padded for piece in x) for x in (self.key_pieces, self.value_pieces))
        return (
            keys * (1 if self.key_group else self.itemsize),
            0 if self.latent else values * (1 if self.value_group else self.itemsize),
        )

    def packing(self, block_rows: int) -> tuple[int, int]:
        """The tokens and the query heads that make up a tile's rows."""
        heads = min(self.group, block_rows)
        return min(block_rows // heads, self.longest_run), heads

    def lanes(self, block_rows: int) -> int:
        """The programs that work on one share: one for each KV head, or more if its query heads fill several tiles."""
        return self.kv_heads * cdiv(self.group, block_rows)

    def tiles(self, block_rows: int) -> int:
        """For each lane. In a packed batch, an estimate."""
        tokens, _ = self.packing(block_rows)
        if self.packed:
            return packed_tiles(self.tokens, self.sequences, tokens)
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
