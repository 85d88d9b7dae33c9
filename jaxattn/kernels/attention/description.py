"""What decides a call's attention weights, apart from q and k: its visibility, and its changes to the scores.

The ops, the plain form and the kernels all read these two records. A field that is None is absent, and is compiled away
with all the code that reads it. Any other is an array with the axes that its annotation names, after the batch axes;
a `Scalar` may also be a number. Sharding, the ring and the layout for the kernels follow from those axes.
"""

from typing import Annotated, Any, NamedTuple, get_args

FAR = 2**30 - 1
"""Offsets and window sizes are clamped to this, so that no sum of them overflows."""

Scalar = Annotated[Any, ()]
PerHead = Annotated[Any, ("heads",)]
PerQuery = Annotated[Any, ("queries",)]
PerKey = Annotated[Any, ("keys",)]
PerHeadAndQuery = Annotated[Any, ("heads", "queries")]
PerPair = Annotated[Any, ("heads", "queries", "keys")]
"""Any of its axes may have size 1."""
PerSequence = Annotated[Any, ("sequences",)]
"""Over pages it has that axis. Elsewhere an example is one sequence, and it has none."""
Closure = Annotated[Any, ("whole",)]
"""A tuple of arrays of any shapes, which every device holds whole."""
Fixed = Annotated[Any, ()]
"""No array."""


class UserFunction(NamedTuple):
    """`mask_fn` or `score_fn`, and where its arguments come from. Those that it does not read are None."""

    function: Fixed = None
    """Of `(s, b, h, p, j)`. A mask ignores `s`."""
    arrays: Closure = ()
    examples: PerSequence = None
    sequences: PerQuery = None
    """`b` is one of these two. Like `heads`, they are arrays so that each device gets its own part.

    The kernels are given only an example's first of each.
    """
    heads: PerHead = None
    offset: Scalar = None
    positions: PerQuery = None
    """`p` is `i + offset`, or in packed sequences `positions[i]`."""
    first_keys: PerQuery = None
    """In packed sequences, the key that `j` counts from."""
    slope: Fixed = None
    """A score's derivative in `s`, unless that is 1."""
    reads: Fixed = None
    """Its derivatives in the arrays."""


Nested = Annotated[Any, ()]
"""A `UserFunction`."""


class Visibility(NamedTuple):
    """Which keys a query sees. Over pages, each `Scalar` that is an array has a number for each sequence."""

    q_length: Scalar = None
    kv_length: Scalar = None
    """Both lie within their arrays."""
    lower: Scalar = None
    upper: Scalar = None
    """Query `i` sees the keys from `i + lower` to `i + upper`."""
    first_lost: Scalar = None
    """The queries from here on stand past the end of the keys' array, and give NaN."""
    first_key: PerQuery = None
    last_key: PerQuery = None
    """For packed sequences, in place of `lower` and `upper`."""
    q_segments: PerQuery = None
    kv_segments: PerKey = None
    mask: PerPair = None
    mask_fn: Nested = None


class ScoreChanges(NamedTuple):
    """What turns q·k into weights, in the order in which it applies."""

    scale: Scalar = None
    softcap: Scalar = None
    bias: PerPair = None
    slopes: PerHead = None
    offset: Scalar = None
    positions: PerQuery = None
    """For ALiBi's `slopes`, query `i` stands at `i + offset`, or in packed sequences at `positions[i]`."""
    score_fn: Nested = None
    sinks: PerHead = None
    dropout_rows: PerHeadAndQuery = None
    dropout_columns: PerKey = None
    dropout_threshold: Scalar = None
    """A weight is kept if the 32-bit product of its row's and its column's odd random words reaches this."""
    dropout_gain: Scalar = None


def axes_of(part: Visibility | ScoreChanges | UserFunction) -> list[tuple[str, ...]]:
    """For each field."""
    return [get_args(annotation)[1] for annotation in type(part).__annotations__.values()]
