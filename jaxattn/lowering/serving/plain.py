"""Attention over pages in plain JAX. It gathers the keys of one sequence at a time, and never the whole cache."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.configs.tiles import cdiv
from jaxattn.kernels.attention.decode.records import Run
from jaxattn.lowering.attention import operands as dense
from jaxattn.lowering.attention import plain
from jaxattn.lowering.attention.fp8 import widened
from jaxattn.lowering.serving.operands import Cache, Operands, Options, runs_of
from jaxattn.lowering.serving.runs import cut


def attention(operands: Operands, options: Options) -> tuple[jax.Array, jax.Array]:
    """`out [B, Sq, Hq, Dv]` and `lse [B, Sq, Hq]`, for operands with no batch axes."""
    q, dtype = operands.q.reshape(-1, *operands.q.shape[-2:]), operands.q.dtype
    (total, heads, _), (count, width) = q.shape, operands.table.shape
    pages, page_size = operands.k.rows.shape[:2]
    out, lse = jnp.zeros((total, heads, options.value_dim), dtype), jnp.full((total, heads), -jnp.inf, jnp.float32)
    if total and heads and count:
        tokens = min(cdiv(total, count), plain.CHUNK)
        static = dense.Options(scale=options.scale, upper=0, softcap=options.softcap, exact=options.exact)

        def tile(run: Run) -> Any:
            table, keys = operands.table[run.sequence], jnp.arange(width * page_size)
            used = jnp.repeat((table >= 0) & (table < pages), page_size)
            used &= (run.first_key <= keys) & (keys < run.stop_key)
            k = _gathered(operands.k, table, used, options.groups[0], dtype)
            v = k if operands.v is None else _gathered(operands.v, table, used, options.groups[1], dtype)
            rows = jnp.arange(tokens)
            one = dense.Operands(
                *(jnp.take(q, run.token + rows, 0, mode="clip"), k, v[..., : options.value_dim]),
                q_length=run.q_stop - run.query,
                lower=run.query + run.lower,
                upper=run.query,
                offset=run.query,
                scale=operands.scale,
                slopes=operands.slopes,
                sinks=operands.sinks,
                mask=used[None, None],
            )
            return jnp.where(rows < run.size, run.token + rows, total), *plain.attention(one, static)

        places, outs, lses = jax.lax.map(tile, cut(runs_of(operands, options), tokens, total))
        out, lse = out.at[places].set(outs, mode="drop"), lse.at[places].set(lses.mT, mode="drop")
    return out.reshape(*operands.q.shape[:-1], options.value_dim), lse.reshape(operands.q.shape[:-1])


@jax.custom_jvp
def _take(x: jax.Array, table: jax.Array) -> jax.Array:
    """To gather FP8, XLA on a CPU widens the whole array. So it goes as bytes, at a point that cannot be hoisted."""
    x, table = jax.lax.optimization_barrier((x, table))
    return jnp.take(x.view(jnp.uint8) if x.dtype.itemsize == 1 else x, table, 0, mode="clip").view(x.dtype)


_take.defjvps(lambda tangent, _out, _x, table: jnp.take(tangent, table, 0, mode="clip"), None)


def _gathered(cache: Cache, table: jax.Array, used: jax.Array, group: int, dtype: Any) -> jax.Array:
    """One sequence's rows `[keys, Hkv, D]`, with zeros for those that are not `used`."""
    shape = (used.size, *cache.rows.shape[2:])
    if cache.rows.size == 0:
        return jnp.zeros(shape, dtype)

    def take(x: jax.Array) -> jax.Array:
        x = _take(x, table)
        x = jnp.broadcast_to(x, (table.size, cache.rows.shape[1], *x.shape[2:])).reshape(used.size, *x.shape[2:])
        return jnp.where(used[:, None, None], x.astype(jnp.float32), 0)

    rows = take(cache.rows)
    return (rows if cache.scales is None else widened(rows, take(cache.scales), group)).astype(dtype)
