"""The arguments of the decode kernels."""

from typing import Any, NamedTuple


class CacheLayout(NamedTuple):
    """How keys or values are stored."""

    width: int
    pieces: tuple[Any, ...]
    """Each has a `start`, a `size`, a `stride`, and the `group` whose scale it takes."""
    format: Any
    """The record of its numbers' format."""
    token_scales: bool
    scale_heads: int
    groups: int
    ptx: bool
    """Whether the kernel may use NVIDIA's assembly."""
    pinned: bool
    """Whether pieces are widened before they take a matrix instruction's layout."""
    eviction: str
    """The policy of its loads. A cache that is read once should not push out of L2 what the next launches need."""


class Packing(NamedTuple):
    """Fixed when compiled. Row `r` of a tile is token `r // heads`, and head `r % heads` of its lane."""

    tokens: int
    heads: int
    lanes: int
    page_size: int
    keys: CacheLayout
    values_: CacheLayout
    branch: bool
    """Whether to branch round the mask. The branch also hides from Triton that one product feeds the next, so warps
    that have the same rows divide the first one, where otherwise each would compute all of it."""
    whole_rows: bool
    """Whether each row of the scores lies within one warp."""
    by_tile: bool
    """Whether each tile is cut into shares by itself, and not end to end with the others."""
    searched: int
    """Otherwise, the tiles that a program looks through at once. A bisection would wait for memory at each turn."""
    merged_rows: int
    merged_parts: int
    """A merge takes so many rows of so many parts at a time."""


class Store(NamedTuple):
    """Keys or values."""

    rows: Any
    """A `Tensor` of shape `[examples, size, heads, width]`."""
    scales: Any
    """One of shape `[examples, size or 1, heads or 1, groups]`, or None."""


class Caches(NamedTuple):
    k: Store
    v: Any
    """None if the values are the keys' first pieces."""
    size: Any
    """The rows of one example."""
    table: Any
    """A `Tensor` of shape `[examples, sequences, width]` that lists pages, or None for rows in order."""
    sequences: Any
    width: Any


class Run(NamedTuple):
    """Consecutive queries of one sequence, such as a tile's, and the keys that they see."""

    sequence: Any
    token: Any
    """The place of the run's first query among all the tokens of q."""
    size: Any
    query: Any
    """The number of that query. Query `i` sees the keys from `i + lower` to `i + upper`, if `i < q_stop`."""
    q_stop: Any
    lower: Any
    upper: Any
    first_key: Any
    """No key outside these two is read."""
    stop_key: Any


class Lengths(NamedTuple):
    """Of paged sequences, as the caller gave them. A sequence's last query meets its last key."""

    queries: Any
    keys: Any
    capacity: Any


class Plan(NamedTuple):
    """The kernel works out its schedule from these, so that no launch need go before it."""

    runs: Run
    """Each field is a number, or an array `[examples * count]`. If `sequence` and `token` are None, they count up."""
    lengths: Any
    """`Lengths` in place of the runs' `query`, `q_stop` and `stop_key`; or None."""
    count: Any
    """The runs of one example, or None if there is only one example."""
    each: Any
    """The tiles of one run, or None for 1."""
    tiles: Any
    shares: Any
    """Of all tiles together, or of each if `Packing.by_tile`."""
    least: Any
    """The fewest steps of a share."""


class Share(NamedTuple):
    """A program's work: the tiles from `first_tile` to `stop_tile`."""

    number: Any
    lane: Any
    kv_head: Any
    size: Any
    """The steps of a full share."""
    first_tile: Any
    stop_tile: Any
    start: Any
    """The step of its first tile at which it begins."""
    stop: Any
    """The step of its last tile at which it ends."""


class Span(NamedTuple):
    """What a share has of one tile."""

    example: Any
    run: Run
    first_block: Any
    stop_block: Any
    opens: Any
    """Whether that includes the tile's first step."""
    whole: Any
    first_share: Any
    stop_share: Any
    """The tile lies in these."""


class Rows(NamedTuple):
    """A tile's rows."""

    numbers: Any
    tokens: Any
    """Counted from the tile's first."""
    heads: Any
    real: Any
    """Whether the row has a place in the result."""
    asking: Any
    """Whether it also lies within its sequence's length."""


class Results(NamedTuple):
    out: Any
    lse: Any
    """An array for each term."""
    parts: Any
    """`Parts`, or None if no tile lies in two shares."""


class Parts(NamedTuple):
    """A share has a slot for the tile that it takes over, and one for the tile that it begins and leaves unfinished.

    A share of a single tile has one slot.
    """

    out: Any
    """`[slots, lanes, rows, value_dim]`, float32."""
    lse: Any
    counters: Any
    """`[tiles * lanes, 2]`, if the last program to finish a tile merges it. Otherwise None."""
    unfinished: Any
    """`[shares, 2]`, if a second kernel merges: the tile that a share left unfinished or -1, and its `stop_share`."""
