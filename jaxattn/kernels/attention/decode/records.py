"""The arguments of the decode kernels."""

from typing import Any, NamedTuple


class Format(NamedTuple):
    """How keys or values are stored."""

    width: int
    pieces: tuple[Any, ...]
    """Each has a `start`, a `size`, a `stride`, and the `group` whose scale it takes."""
    fnuz: bool
    token_scales: bool
    scale_heads: int
    groups: int


class Packing(NamedTuple):
    """Fixed when compiled. Row `r` of a tile is token `r // heads`, and head `r % heads` of its lane."""

    tokens: int
    heads: int
    lanes: int
    page_size: int
    keys: Format
    values_: Format
    branch: bool
    """Whether to branch round the mask. The branch also hides from Triton that one product feeds the next, so warps
    that have the same rows divide the first one, where otherwise each would compute all of it."""


class Store(NamedTuple):
    """Keys or values."""

    rows: Any
    """An `Operand` of shape `[examples, size, heads, width]`."""
    scales: Any
    """One of shape `[examples, size or 1, heads or 1, groups]`, or None."""


class Caches(NamedTuple):
    k: Store
    v: Any
    """None if the values are the keys' first pieces."""
    size: Any
    """The rows of one example."""
    table: Any
    """An `Operand` of shape `[examples, sequences, width]` that lists pages, or None for rows in order."""
    sequences: Any
    width: Any


class Plan(NamedTuple):
    runs: Any
    """`[9, tiles]`: the fields of each tile's `Run`."""
    ends: Any
    """`[tiles]`: the steps of all tiles up to and including each."""
    tiles: Any
    tiles_each: Any
    """Of one example."""
    shares: Any
    least: Any
    """The fewest steps of a share."""


class Run(NamedTuple):
    """A tile's queries, and the keys that they see."""

    sequence: Any
    token: Any
    size: Any
    query: Any
    q_stop: Any
    lower: Any
    upper: Any
    first_key: Any
    stop_key: Any


class Parts(NamedTuple):
    """A share has two slots: for the tile that it takes over, and for the one that it begins and leaves unfinished."""

    out: Any
    """`[2 * shares, lanes, rows, value_dim]`, float32."""
    lse: Any
    unfinished: Any
    """`[shares]`: the tile in the second slot, or -1."""
