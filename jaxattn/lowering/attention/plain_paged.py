"""Attention over pages in plain JAX. It gathers the keys of one sequence at a time, and never the whole cache."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.configs.tiles import cdiv
from jaxattn.kernels.attention.decode.records import Run
from jaxattn.kernels.attention.description import UserFunction, Visibility
from jaxattn.lowering.attention import fp8, plain
from jaxattn.lowering.attention.operands import AttentionOperands, AttentionOptions, Cache, DenseKV
from jaxattn.lowering.attention.runs import cut, runs_of


def attention(operands: AttentionOperands, options: AttentionOptions) -> tuple[jax.Array, jax.Array]:
    """`out [B, Sq, Hq, Dv]` and `lse [B, Sq, Hq]`, for operands with no batch axes."""
    kv, (_, key_group, value_group) = operands.kv, options.groups
    dtype = fp8.holding(operands.q.dtype) if any(options.groups) else operands.q.dtype
    q = jax.lax.collapse(operands.q, 0, 2).astype(dtype)
    (total, heads, _), (count, width), (pages, page_size) = q.shape, kv.table.shape, kv.k.rows.shape[:2]
    out = jnp.zeros((total, heads, options.value_dim), options.dtype)
    lse = jnp.full((total, heads), -jnp.inf, jnp.float32)
    if 0 not in (total, heads, count):
        tokens = min(operands.q.shape[1] if kv.bounds is None else cdiv(total, count), plain.CHUNK)

        def tile(run: Run) -> Any:
            table, keys, rows = kv.table[run.sequence], jnp.arange(width * page_size), jnp.arange(tokens)
            found = jnp.repeat((table >= 0) & (table < pages), page_size)
            used = found & (run.first_key <= keys) & (keys < run.stop_key)
            k = _gathered(kv.k, table, used, key_group, dtype)
            v = k if kv.v is None else _gathered(kv.v, table, used, value_group, dtype)
            band = run.query + run.lower, run.query + run.upper
            mask_fn, score_fn = (_for_run(x, run) for x in (operands.visibility.mask_fn, operands.scores.score_fn))
            one = AttentionOperands(
                jnp.take(q, run.token + rows, 0, mode="clip"),
                DenseKV(Cache(k), Cache(v[..., : options.value_dim])),
                Visibility(run.q_stop - run.query, None, *band, mask=used[None, None], mask_fn=mask_fn),
                operands.scores._replace(offset=run.query, score_fn=score_fn),
            )
            out, terms = plain.attention(one, replace(options, groups=(0, 0, 0)))
            lse = plain.total(terms).T
            if operands.visibility.upper is not None:  # Causal, so a query is one of the keys.
                queries = run.query + rows
                lost = (queries >= 0) & (queries < run.q_stop) & ~jnp.append(found, False).take(queries, mode="clip")
                out, lse = jnp.where(lost[:, None, None], jnp.nan, out), jnp.where(lost[:, None], jnp.nan, lse)
            return jnp.where(rows < run.size, run.token + rows, total), out, lse

        places, outs, lses = jax.lax.map(tile, cut(runs_of(operands), tokens, total))
        out, lse = out.at[places].set(outs, mode="drop"), lse.at[places].set(lses, mode="drop")
    return out.reshape(*operands.q.shape[:-1], options.value_dim), lse.reshape(operands.q.shape[:-1])


def _for_run(user: UserFunction | None, run: Run) -> UserFunction | None:
    if user is None:
        return None
    return user._replace(examples=None if user.examples is None else user.examples[run.sequence], offset=run.query)


@jax.custom_jvp
def _take(x: jax.Array, table: jax.Array) -> jax.Array:
    """To gather FP8, XLA on a CPU widens the whole array. So it goes as bytes, at a point that cannot be hoisted."""
    x, table = jax.lax.optimization_barrier((x, table))
    return jnp.take(x.view(jnp.uint8) if x.dtype.itemsize == 1 else x, table, 0, mode="clip").view(x.dtype)


_take.defjvps(lambda tangent, _out, _x, table: jnp.take(tangent, table, 0, mode="clip"), None)


def _gathered(cache: Cache, table: jax.Array, used: jax.Array, group: int, dtype: Any) -> jax.Array:
    """One sequence's rows `[keys, Hkv, D]`, with zeros for those that are not `used`."""
    shape = (used.size, *cache.rows.shape[2:])
    if 0 in cache.rows.shape:
        return jnp.zeros(shape, dtype)

    def take(x: jax.Array) -> jax.Array:
        x = _take(x, table)
        x = jnp.broadcast_to(x, (table.size, cache.rows.shape[1], *x.shape[2:])).reshape(used.size, *x.shape[2:])
        return jnp.where(used[:, None, None], x.astype(jnp.float32), 0)

    return fp8.widened(jax.tree.map(take, cache), group, dtype)
