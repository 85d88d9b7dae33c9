"""The primitives of `paged_attention` and `sparse_attention`, and what all serving primitives share."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.attention.decode_problem import DecodeProblem
from jaxattn.configs.attention.problem import AttentionProblem
from jaxattn.lowering.attention import families
from jaxattn.lowering.attention import operands as dense
from jaxattn.lowering.attention.layout import Layout
from jaxattn.lowering.primitive import Call, Op
from jaxattn.lowering.serving import plain
from jaxattn.lowering.serving.operands import Cache, Operands, runs_of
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

    def as_paged(self, operands: Operands) -> Operands:
        return operands

    def results(self, operands: Operands, call: Call) -> Any:
        rows = (*call.batch(operands), *operands.q.shape[call.batch_rank : -1])
        out = jax.ShapeDtypeStruct((*rows, call.options.value_dim), operands.q.dtype)
        return out, jax.ShapeDtypeStruct(rows, jnp.float32)

    def problem(self, operands: Operands, call: Call) -> DecodeProblem:
        options, examples = call.options, math.prod(call.batch(operands))
        q, k, v, table = jax.eval_shape(self.as_paged, operands)[:4]
        page_size, kv_heads, head_dim = k.rows.shape[-3:]
        kv_size = table.shape[-1] * page_size
        return DecodeProblem(
            *(examples * table.shape[-2], examples * math.prod(q.shape[-4:-2])),
            kv_size if options.left is None else min(kv_size, options.left + 1),
            *(q.shape[-2], kv_heads, head_dim, options.value_dim, q.dtype.itemsize, page_size),
            latent=v is None,
            key_group=0 if k.scales is None else options.groups[0],
            value_group=0 if (v or k).scales is None else options.groups[1],
            packed=operands.bounds is not None,
            ragged=operands.kv_lengths is not None,
            exact=options.exact,
        )

    def axes(self, operands: Operands, call: Call) -> tuple[Any, Any]:
        sequences = "sequences" if operands.bounds is None else None
        q, each, heads = Axes((sequences, None, "heads")), Axes((sequences,)), Axes(("heads",))
        return Operands._make([q, PAGES, PAGES, each, each, each, each, Axes(), Axes(), heads, heads]), q

    def unbatched(self, operands: Operands, options: Any) -> Any:
        """Plain JAX, for operands with no batch axes."""
        out, lse = plain.attention(self.as_paged(operands), options)
        return out.reshape(*operands.q.shape[:-1], options.value_dim), lse.reshape(operands.q.shape[:-1])

    def plain(self, operands: Operands, call: Call) -> Any:
        return for_each_example(lambda one: self.unbatched(one, call.options), operands, call.batch_rank)

    def kernels(self, operands: Operands, call: Call, config: Any, arch: Architecture) -> Any:
        results, problem = self.results(operands, call), self.problem(operands, call)
        operands, options = self.as_paged(operands), call.options
        q, k, v = jax.tree.map(lambda x: jax.lax.collapse(x, -4, -2), operands[:3])
        scored = dense.Operands(q, k.rows, k.rows, scale=operands.scale, slopes=operands.slopes, sinks=operands.sinks)
        windowed = options.left is not None or operands.left is not None
        # The runs hold the real bounds, and number the queries by their positions.
        static = dense.Options(options.scale, 0 if windowed else None, 0, 0, options.softcap, exact=options.exact)
        batch, heads = call.batch(operands), (problem.q_heads, problem.kv_heads, problem.head_dim, problem.value_dim)
        flat = AttentionProblem(
            math.prod(batch), q.shape[-3], k.rows.shape[-3], *heads, problem.itemsize, problem.exact
        )
        found = self.launches(config).decode(
            Layout(scored, static, batch, flat, arch), problem, config, runs_of(operands, options), k, v, operands.table
        )
        return [x.reshape(like.shape) for x, like in zip(found, results, strict=True)]


class _Sparse(_Paged):
    """Takes `q [T, H, D]`, rows `[N, D]` and a table `[T, topk]`: a sequence for each query, in pages of one row."""

    name = "sparse_attention"

    def as_paged(self, operands: Operands) -> Operands:
        k = Cache(*(x if x is None else x[..., None, None, :] for x in operands.k))
        return operands._replace(q=operands.q[..., None, :, :], k=k)

    def axes(self, operands: Operands, call: Call) -> tuple[Any, Any]:
        q, heads = Axes(("sequences", "heads")), Axes(("heads",))
        return Operands._make([q, Axes(), Axes(), Axes(("sequences",)), *[Axes()] * 5, heads, heads]), q


paged = _Paged()
sparse = _Sparse()
