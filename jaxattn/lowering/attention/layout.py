"""Lays one attention call out as the records that its kernels take."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.tiles import cdiv
from jaxattn.kernels.attention.records import (
    TOKEN_PADDING,
    Pairwise,
    Params,
    Schedule,
    Spec,
    Tensor,
    Tiling,
    TokenScales,
)
from jaxattn.lowering.attention import visits
from jaxattn.lowering.attention.operands import AttentionOperands, AttentionOptions, map_arrays
from jaxattn.lowering.functions.tracing import loadable
from jaxattn.lowering.runtime.batch import example_table, flat, per_example
from jaxattn.lowering.runtime.imports import late
from jaxattn.lowering.runtime.records import Output, Stride

_L2_BYTES = 24 * 2**20
"""For the operands of the heads that are worked on together."""
_SHORT = 512
"""Up to so many keys memory sets the sm90 kernels' pace, so a head's tiles run at once and read its keys only once."""


def heads_together(walked_bytes: int, readers: int, enough: int, programs: int) -> int:
    """`Schedule.group`, where so many heads read the same bytes, and each has so many programs.

    With fewer than `enough` programs in the last group, its heaviest would finish long after the rest.
    """
    return max(_L2_BYTES // walked_bytes * readers, cdiv(enough, programs))


def _padded(x: jax.Array) -> jax.Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % TOKEN_PADDING)])


@dataclass(frozen=True)
class Layout:
    operands: AttentionOperands
    options: AttentionOptions
    batch: tuple[int, ...]
    problem: Any
    """An `AttentionProblem` or, for the decode kernels, a `DecodeProblem`."""
    arch: Architecture

    @property
    def spec(self) -> Spec:
        problem, operands, (_, scores) = self.problem, self.operands, self.operands.description
        positive = scores.softcap is not None or (isinstance(scores.scale, float) and scores.scale > 1e-30)
        return Spec(
            problem.q_heads,
            problem.kv_heads,
            problem.head_dim,
            problem.value_dim,
            # Folding adds a rounding error that only fp32 results would show.
            folded=positive and operands.only_scaled and problem.itemsize == 2,
            # Triton's tf32 truncates its operands. Three bf16 products are nearly as fast, and more accurate.
            precision="ieee" if problem.exact or problem.itemsize == 2 else "bf16x3",
            fast_tanh=self.arch.platform == "cuda" and problem.itemsize == 2,
            isolated=operands.isolated,
            lse_terms=operands.lse_terms,
            rounds_bf16=self.arch.rounds_bf16,
        )

    @functools.cached_property
    def params(self) -> Params:
        def laid_out(x: jax.Array, axes: tuple[str, ...]) -> Any:
            if axes == ("whole",):
                shared = math.prod(x.shape[: len(self.batch)]) == 1
                return Tensor(loadable(x), 0) if shared else self.tensor(loadable(x))
            if "queries" in axes and "keys" in axes:
                return self.pairwise(x)
            return per_example(_padded(x) if "queries" in axes or "keys" in axes else x, self.batch)

        def for_kernels(user: Any) -> Any:
            if user is None:
                return None
            examples, heads = jax.tree.map(lambda x: x[:, 0] if x.ndim > 1 else x, (user.examples, user.heads))
            return user._replace(examples=examples, heads=heads, reads=None)

        visibility, scores = self.operands.description
        visibility, scores = map_arrays(laid_out, visibility), map_arrays(laid_out, scores)
        visibility = visibility._replace(mask_fn=for_kernels(visibility.mask_fn))
        scores = scores._replace(score_fn=for_kernels(scores.score_fn))
        sizes = self.operands.q.shape[-3], self.operands.kv.k.rows.shape[-3]
        return Params(*sizes, visibility, scores, self.token_scales)

    @property
    def token_scales(self) -> TokenScales | None:
        """Of q and k, if they are FP8. Past a length they may be NaN: that of a key is masked, but not a query's."""
        operands, k = self.operands, self.operands.kv.k
        if operands.q_scales is None:
            return None

        def by_head(x: jax.Array, scales: jax.Array, length: Any) -> jax.Array:
            size, heads = x.shape[-3:-1]
            scales = jnp.broadcast_to(scales[..., 0].mT.astype(jnp.float32), (*self.batch, heads, size))
            if length is not None:
                scales = jnp.where(jnp.arange(size) < length[..., None, None], scales, 0)
            return _padded(scales)

        def by_query_head(scales: jax.Array) -> jax.Array:
            return jnp.repeat(scales.astype(jnp.float32), self.problem.q_heads // scales.shape[-2], -2)

        q_scales, k_scales, v_scales = operands.q_scales.astype(jnp.float32), None, operands.kv.v.scales
        if k.scales.shape[-3] == 1:
            q_scales *= by_query_head(k.scales)
        else:
            k_scales = by_head(k.rows, k.scales, None)
        if v_scales is not None:
            v_scales = per_example(by_query_head(v_scales)[..., 0, :, 0], self.batch)
        return TokenScales(by_head(operands.q, q_scales, operands.visibility.q_length), k_scales, v_scales)

    def tensor(self, x: jax.Array) -> Tensor:
        return Tensor(flat(x, self.batch), example_table(x.shape, self.batch))

    def pairwise(self, x: jax.Array) -> Pairwise:
        heads, rows, columns = (size if size > 1 else None for size in x.shape[-3:])
        return Pairwise(*self.tensor(x), heads, rows, columns and Stride(columns))

    def output(self, like: Any, splits: int = 1, *, dtype: Any = None) -> Output:
        """With the last three axes of `like`. The parts of a split follow one another, in fp32."""
        shape = (splits * self.problem.examples, *like.shape[-3:])
        return Output(shape, jnp.float32 if splits > 1 else dtype or like.dtype)

    def lse(self, splits: int) -> tuple[Output, ...]:
        """A term for each that is a result, or that merging the splits needs."""
        shape = (splits * self.problem.examples, self.problem.q_heads, self.problem.q_size)
        return (Output(shape, jnp.float32),) * self.operands.lse_terms * (self.options.lse or splits > 1)

    def classify(self, tiling: Tiling) -> tuple[jax.Array, jax.Array]:
        """As `visits.classify`, with `mask_fn` too."""
        block_q, block_k = tiling[1::-1] if tiling.key_major else tiling[:2]
        some, every = visits.classify(self.operands, block_q, block_k)
        if self.operands.visibility.mask_fn is None:
            return some, every
        whole, maybe = visits.mask_bounds(self.operands, block_q, block_k)
        settle = late("jaxattn.lowering.attention.launches.blocks").settle
        some, whole = settle(some & maybe, whole, self.params, self.batch, block_q, block_k, self.arch)
        return some, every & whole

    def schedule(self, tiling: Tiling, splits: int = 1) -> Schedule:
        problem = self.problem
        row_bytes = (problem.head_dim + problem.value_dim) * problem.itemsize
        size, heads = problem.q_size, splits * problem.examples * problem.q_heads // tiling.sharing
        walk = problem.kv_size * row_bytes, problem.group, 2 * self.arch.units
        if tiling.key_major:
            size, walk = problem.kv_size, (problem.q_size * tiling.sharing * 2 * row_bytes, 1, self.arch.units)
        tiles = cdiv(size, tiling.own)
        programs = cdiv(tiles, 2) if tiling.paired else tiles
        together = heads_together(*walk, programs) if problem.uneven else 1
        short = problem.uneven and problem.kv_size <= _SHORT and heads * programs > 3 * self.arch.units
        if short and tiling.never_empty and not tiling.key_major:
            together = cdiv(self.arch.units, programs)
        # Each chiplet takes a range of heads. A group that straddled two would leave one the heavy end.
        if tiling.chiplets > 1:
            share, most = cdiv(heads, tiling.chiplets), cdiv(together, tiling.chiplets)
            together = max(count for count in range(1, min(share, most) + 1) if share % count == 0)
        listed = None
        if visits.needs_list(self.operands):
            listed = self.pairwise(visits.visit_list(*self.classify(tiling), tiling))
        parts = splits if splits > 1 else None
        return Schedule(heads * programs, heads, tiles, problem.examples, min(together, heads), parts, listed)
