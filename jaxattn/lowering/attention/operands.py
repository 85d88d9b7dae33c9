"""One description of an attention call, dense or serving: queries, a KV source, visibility and score changes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jaxattn.kernels.attention.description import ScoreChanges, UserFunction, Visibility, axes_of


class Cache(NamedTuple):
    """Keys or values, plain or FP8. Here and below, shapes are given after the batch axes."""

    rows: Any
    scales: Any = None
    """Of FP8 rows: the last axis counts groups of channels, and any other may have size 1."""


class DenseKV(NamedTuple):
    """`[Sk, Hkv, D]`, for `q [Sq, Hq, D]`."""

    k: Cache
    v: Cache


class PagedKV(NamedTuple):
    """`[P, page_size, Hkv, D]`, for `q [B, Sq, Hq, D]`, or `[1, T, Hq, D]` if packed."""

    k: Cache
    v: Cache | None
    """None if the values are the keys' first channels."""
    table: Any
    """`[B, max_pages]`"""
    kv_lengths: Any = None
    q_lengths: Any = None
    """Both `[B]`, of any int32 values. A sequence's last query meets its last key."""
    bounds: Any = None
    """`[B + 1]`, in order, if packed."""


class SparseKV(NamedTuple):
    """Rows `[N, D]` that are keys and values at once, for `q [T, H, D]`."""

    k: Cache
    indices: Any
    """`[T, topk]`"""


@jax.tree_util.register_static
@dataclass(frozen=True)
class Static:
    """A number in the description that is known while tracing, and so is no operand."""

    value: float


class AttentionOperands(NamedTuple):
    q: Any
    kv: Any
    visibility: Visibility = Visibility()
    scores: ScoreChanges = ScoreChanges()
    q_scales: Any = None

    @classmethod
    def of(cls, q: Cache, kv: Any, visibility: Visibility, scores: ScoreChanges) -> "AttentionOperands":
        """From a description that holds bare numbers."""
        visibility, scores = jax.tree.map(
            lambda x: Static(x) if isinstance(x, int | float) else x, (visibility, scores)
        )
        return cls(q.rows, kv, visibility, scores, q.scales)

    @property
    def description(self) -> tuple[Visibility, ScoreChanges]:
        """With bare numbers."""
        return jax.tree.map(
            lambda x: x.value if isinstance(x, Static) else x, self[2:4], is_leaf=lambda x: isinstance(x, Static)
        )

    @property
    def isolated(self) -> bool:
        """Whether an example holds several sequences, between which not even a NaN may pass."""
        return self.visibility.first_key is not None or self.visibility.q_segments is not None

    @property
    def only_scaled(self) -> bool:
        """Whether a score is just a factor times q·k, or times its tanh. Any field not named here may change that."""
        harmless = ("scale", "softcap", "offset", "sinks", "dropout_")
        return all(x is None or name.startswith(harmless) for name, x in self.scores._asdict().items())

    @property
    def lse_terms(self) -> int:
        """Beside an addend such as -1e9, fp32 would lose the log of a row's sum. So that is kept apart."""
        return 1 if self.only_scaled else 2


def map_arrays[Part: (Visibility, ScoreChanges, UserFunction)](
    function: Callable[[Any, tuple[str, ...]], Any], part: Part
) -> Part:
    """Calls `function` on each array, with the names of its axes."""

    def mapped(x: Any, axes: tuple[str, ...]) -> Any:
        if isinstance(x, UserFunction):
            return map_arrays(function, x)
        if axes == ("whole",):
            return tuple(each if each is None else function(each, axes) for each in x)
        return function(x, axes) if hasattr(x, "shape") else x

    return type(part)._make(map(mapped, part, axes_of(part)))


@dataclass(frozen=True)
class AttentionOptions:
    """What is static, and is no part of the description."""

    dtype: str
    """Of the result."""
    value_dim: int
    groups: tuple[int, ...] = (0, 0, 0)
    """The channels that share a scale in q, k and v; 0 in one that is not FP8."""
    exact: bool = False
    """Whether fp32 products must be true fp32."""
    deterministic: bool = False
    invariant: bool = False
    """Whether a sequence's result must not depend, even in its rounding, on what shares its batch."""
    lse: bool = True
    """For the forward pass: whether the lse is a result."""
    wanted: tuple[str, ...] = ()
    """For the backward pass: the score changes whose gradient is asked for."""
    partial: bool = False
    """For the backward pass: whether `out` and `lse` are over more keys than these."""


class Residuals(NamedTuple):
    """The operands of the backward primitive. `d_lse` and each term of `lse` are `[Hq, Sq]`."""

    operands: AttentionOperands
    out: Any
    lse: Any
    d_out: Any
    d_lse: Any = None


class Gradients(NamedTuple):
    q: Any
    k: Any
    v: Any
    scores: ScoreChanges = ScoreChanges()

    @classmethod
    def primals(cls, operands: AttentionOperands, wanted: tuple[str, ...]) -> "Gradients":
        """The operands that have gradients."""
        scores = ScoreChanges(**{name: getattr(operands.scores, name) for name in wanted})
        if user := scores.score_fn:
            arrays = tuple(x if number in user.reads.arrays else None for number, x in enumerate(user.arrays))
            scores = scores._replace(score_fn=UserFunction(arrays=arrays))
        return cls(operands.q, operands.kv.k.rows, operands.kv.v.rows, scores)

    def put_into(self, operands: AttentionOperands) -> AttentionOperands:
        scores = jax.tree.map(
            lambda new, old: old if new is None else new, self.scores, operands.scores, is_leaf=lambda x: x is None
        )
        return operands._replace(q=self.q, kv=DenseKV(Cache(self.k), Cache(self.v)), scores=scores)
