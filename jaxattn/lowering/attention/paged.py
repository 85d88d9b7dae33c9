"""The primitives of `paged_attention` and `sparse_attention`, and what all serving primitives share."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.attention.decode_problem import DecodeProblem
from jaxattn.lowering.attention import families, plain, plain_paged
from jaxattn.lowering.attention.layout import Layout
from jaxattn.lowering.attention.operands import (
    AttentionOperands,
    AttentionOptions,
    PagedKV,
    SparseKV,
    Static,
    map_arrays,
)
from jaxattn.lowering.attention.primitive import described_axes
from jaxattn.lowering.primitive import Call, Op
from jaxattn.lowering.sharding.division import Axes

PAGES = Axes((None, None, "heads"))


class ServingOp(Op):
    def _refuse_derivative(self, *_: Any, call: Call) -> NoReturn:
        raise TypeError(
            f'{self.name} has no gradient; use jax.lax.stop_gradient on its operands, or implementation="xla"'
        )


def for_each_example(function: Callable[[Any], Any], operands: Any, batch_rank: int) -> Any:
    """Maps `function` over the batch axes. An operand that the examples share is not copied."""
    if not batch_rank:
        return function(operands)
    [size] = jnp.broadcast_shapes(*(x.shape[:1] for x in jax.tree.leaves(operands)))
    axes = jax.tree.map(lambda x: 0 if len(x) == size else None, operands)
    operands = jax.tree.map(lambda x: x if len(x) == size else x[0], operands)
    return jax.vmap(lambda one: for_each_example(function, one, batch_rank - 1), (axes,))(operands)


class _Paged(ServingOp):
    """Gives `out [B, Sq, Hq, Dv]` and `lse [B, Sq, Hq]`."""

    name = "paged_attention"
    registry = families.PAGED

    def as_paged(self, operands: AttentionOperands) -> AttentionOperands:
        return operands

    def results(self, operands: AttentionOperands, call: Call) -> Any:
        rows = (*call.batch(operands), *operands.q.shape[call.batch_rank : -1])
        out = jax.ShapeDtypeStruct((*rows, call.options.value_dim), call.options.dtype)
        return out, jax.ShapeDtypeStruct(rows, jnp.float32)

    def problem(self, operands: AttentionOperands, call: Call) -> DecodeProblem:
        options, examples = call.options, math.prod(call.batch(operands))
        q, kv, visibility = jax.eval_shape(self.as_paged, operands)[:3]
        page_size, kv_heads, head_dim = kv.k.rows.shape[-3:]
        kv_size, lower = kv.table.shape[-1] * page_size, visibility.lower
        return DecodeProblem(
            sequences=examples * kv.table.shape[-2],
            tokens=examples * math.prod(q.shape[-4:-2]),
            kv_size=min(kv_size, 1 - int(lower.value)) if isinstance(lower, Static) else kv_size,
            q_heads=q.shape[-2],
            kv_heads=kv_heads,
            head_dim=head_dim,
            value_dim=options.value_dim,
            itemsize=q.dtype.itemsize,
            page_size=page_size,
            latent=kv.v is None,
            key_group=options.groups[1],
            value_group=options.groups[2],
            packed=kv.bounds is not None,
            ragged=kv.kv_lengths is not None,
            exact=options.exact,
            float16=any(options.groups) and q.dtype == jnp.float16,
            invariant=options.invariant,
            listed=examples * math.prod(kv.table.shape[-2:]) * page_size,
        )

    def axes(self, operands: AttentionOperands, call: Call) -> tuple[Any, Any]:
        sequences = "sequences" if operands.kv.bounds is None else None
        q, each = Axes((sequences, None, "heads")), Axes((sequences,))
        kv = PagedKV._make([PAGES, PAGES, each, each, each, Axes()])
        mask_fn = described_axes(operands.visibility, divided=("heads", sequences)).mask_fn
        visibility = map_arrays(lambda *_: each, operands.visibility)._replace(mask_fn=mask_fn)
        return AttentionOperands(q, kv, visibility, described_axes(operands.scores, divided=("heads", sequences))), q

    def unbatched(self, operands: AttentionOperands, options: AttentionOptions) -> Any:
        """Plain JAX, for operands with no batch axes."""
        out, lse = plain_paged.attention(self.as_paged(operands), options)
        return out.reshape(*operands.q.shape[:-1], options.value_dim), lse.reshape(operands.q.shape[:-1])

    def plain(self, operands: AttentionOperands, call: Call) -> Any:
        return for_each_example(lambda one: self.unbatched(one, call.options), operands, call.batch_rank)

    def kernels(self, operands: AttentionOperands, call: Call, config: Any, arch: Architecture) -> Any:
        layout = Layout(self.as_paged(operands), call.options, call.batch(operands), self.problem(operands, call), arch)
        out, *lse = self.launches(config).forward(layout, config)
        return [
            x.reshape(like.shape) for x, like in zip((out, plain.total(lse)), self.results(operands, call), strict=True)
        ]


class _Sparse(_Paged):
    """A sequence for each query, in pages of one row."""

    name = "sparse_attention"

    def as_paged(self, operands: AttentionOperands) -> AttentionOperands:
        k = jax.tree.map(lambda x: x[..., None, None, :], operands.kv.k)
        return operands._replace(q=operands.q[..., None, :, :], kv=PagedKV(k, None, operands.kv.indices))

    def axes(self, operands: AttentionOperands, call: Call) -> tuple[Any, Any]:
        q, kv = Axes(("sequences", "heads")), SparseKV._make([Axes(), Axes(("sequences",))])
        return AttentionOperands(q, kv, operands.visibility, described_axes(operands.scores)), q


paged = _Paged()
sparse = _Sparse()
