"""The arguments of the attention kernels."""

from typing import Any, NamedTuple

from jaxattn.kernels.attention.description import ScoreChanges, Visibility

TOKEN_PADDING = 256
"""Arrays with a number for each token are padded to a multiple of this, so that any block can be read whole."""


class Spec(NamedTuple):
    """What is fixed when a kernel is compiled."""

    q_heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    folded: bool
    """Whether one positive factor turns a score into an exponent of 2, so that scaling costs no instruction."""
    precision: str
    fast_tanh: bool
    isolated: bool
    """Whether an example holds several sequences, between which not even a NaN may pass."""
    lse_terms: int
    """1; or 2 for a row's peak and the log of its sum, where a huge bias could round the second away."""
    rounds_bf16: bool = True
    """Whether the chip has an instruction that rounds to bfloat16."""


class Tiling(NamedTuple):
    """Also fixed when compiled."""

    own: int
    step: int
    key_major: bool
    never_empty: bool
    """Whether a tile that sees nothing still takes one, wholly masked, step."""
    sharing: int = 1
    """The query heads of one tile. Key-major, each such set has its own dK and dV. Over pages they divide its rows."""
    # The portable kernels' own. `PortableAttention` describes the first four.
    chiplets: int = 1
    paired: bool = False
    reverse: bool = False
    page_size: int = 0
    """For the sm90 forward kernel over pages."""
    reload: bool = False
    part: int = 256
    """The most channels that one tensor holds."""
    phases: int = 2
    """A loop for the blocks that need a mask and one for the rest; or 1, for one loop that masks every block."""
    lane_bits: int = 6
    """The bits of a score's column that the matrix instruction's layout takes from the thread's number."""


class Tensor(NamedTuple):
    """An array `[examples, rows, heads, width]`. `data` is a pointer or, on sm90, a tuple of descriptors."""

    data: Any
    examples: Any
    """Each example's place in `data`, or None if each has its own."""


class Pairwise(NamedTuple):
    """A mask or bias `[examples, heads, rows, columns]`. The size of an axis that broadcasts is None."""

    data: Any
    examples: Any
    heads: Any
    rows: Any
    columns: Any


class TokenScales(NamedTuple):
    """Of FP8 queries and keys: `[examples, heads, padded size]`."""

    q: Any
    k: Any
    """None if a head's keys share one, which is then a factor of the queries'."""
    v: Any = None
    """`[examples, q_heads]`, if p·v is taken in FP8."""


class Params(NamedTuple):
    """Everything but q and k that decides the weights. Arrays have one batch axis, and their tokens are padded."""

    q_size: Any
    kv_size: Any
    visibility: Visibility
    scores: ScoreChanges
    scales: Any
    """`TokenScales`, or None."""
    pages: Any = None
    """For the sm90 forward kernel over pages."""


class Schedule(NamedTuple):
    """How a launch's tiles are numbered."""

    total: Any
    """Of tiles, or of pairs if they are paired."""
    heads: Any
    """Of all examples and parts."""
    tiles: Any
    """For each head."""
    examples: Any
    group: Any
    """So many heads are worked on together, heaviest tiles first. Their operands should fit in L2."""
    splits: Any
    """Each tile's walk is cut into so many parts, each with an output of its own; or None."""
    visits: Any
    """A `Pairwise` with a row for each tile: its number of edge blocks, its number of blocks, then the blocks, edges
    first. If tiles are paired, row `r` ends with the tile that has rank `r` by weight. None where arithmetic finds
    them."""
