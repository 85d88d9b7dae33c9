"""Dense attention on the decode kernel: each example is one sequence, with its keys in order."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.configs.attention.decode import DecodeAttention
from jaxattn.configs.attention.decode_problem import DecodeProblem
from jaxattn.kernels.attention.decode.records import Run
from jaxattn.lowering.attention import visits
from jaxattn.lowering.attention.layout import Layout
from jaxattn.lowering.attention.operands import Operands, setting
from jaxattn.lowering.serving.launches import decode
from jaxattn.lowering.serving.operands import Cache


def forward(layout: Layout, config: DecodeAttention) -> tuple[jax.Array, jax.Array]:
    operands, q_size, kv_size = layout.operands, layout.problem.q_size, layout.problem.kv_size

    def each(name: str, default: int) -> Any:
        value = setting(name, operands, layout.options)
        return value[..., None] if isinstance(value, jax.Array) else np.array([default if value is None else value])

    first: Any = 0
    stop = each("kv_length", kv_size)
    if visits.needs_list(operands):
        first, end = _visible_span(operands)
        stop = jnp.minimum(stop, end)
    runs = Run(0, 0, q_size, 0, each("q_length", q_size), each("lower", -q_size), each("upper", kv_size), first, stop)
    k, v = Cache(operands.k, operands.k_scales), Cache(operands.v, operands.v_scales)
    out, lse = decode(layout, DecodeProblem.of(layout.problem), config, runs, k, v, None)
    return out, lse.mT


def _visible_span(operands: Operands) -> tuple[jax.Array, jax.Array]:
    """`[..., 1]`: the keys outside these are hidden from every query. So a mask over a half-empty cache saves work."""
    size = operands.k.shape[-3]
    keys, seen = jnp.arange(size, dtype=jnp.int32), jnp.ones(size, bool)
    if operands.mask is not None:
        seen &= operands.mask.any((-3, -2))
    if operands.q_segments is not None:
        seen &= (operands.q_segments[..., None] == operands.kv_segments[..., None, :]).any(-2)
    if operands.first_key is not None:
        seen &= ((operands.first_key[..., None] <= keys) & (keys <= operands.last_key[..., None])).any(-2)
    return jnp.where(seen, keys, size).min(-1, keepdims=True), jnp.where(seen, keys + 1, 0).max(-1, keepdims=True)
