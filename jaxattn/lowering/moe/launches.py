"""The launches that route tokens and add up their results."""

import jax
import jax.numpy as jnp

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.tiles import cdiv, power_of_two
from jaxattn.kernels import routing
from jaxattn.lowering.moe.plain import Routing
from jaxattn.lowering.runtime.launch import launch
from jaxattn.lowering.runtime.records import Output, Stride

_ROUTING_THREADS = 512
_SLOTS_EACH = 8


def route(experts: jax.Array, weights: jax.Array, count: int, arch: Architecture) -> Routing:
    slots = experts.size
    block = min(power_of_two(slots), _ROUTING_THREADS * _SLOTS_EACH)
    shapes = [(count,), (slots,), (slots,), experts.shape]
    results = launch(
        routing.route,
        count,
        arch,
        {"num_warps": max(block // _SLOTS_EACH // arch.wave_size, 4)},
        experts=experts,
        weights=weights,
        slots=Stride(slots),
        routing=routing.Routing(*map(Output, shapes, [jnp.int32, jnp.int32, jnp.float32, jnp.int32])),
        TOP=experts.shape[1],
        BLOCK=block,
    )
    return Routing(*results)


def combine(results: jax.Array, rows: jax.Array, weights: jax.Array | None, arch: Architecture) -> jax.Array:
    (tokens, top), width = rows.shape, results.shape[-1]
    elements = 8 * 4 * arch.wave_size  # 16 bytes for each thread of four warps
    columns = min(power_of_two(width), elements)
    return launch(
        routing.combine,
        cdiv(tokens, elements // columns) * cdiv(width, columns),
        arch,
        {"num_warps": 4},
        results=results,
        rows=rows,
        weights=weights,
        experts=len(results) if results.ndim == 3 else None,
        tokens=tokens,
        width=Stride(width),
        out=Output((tokens, width), results.dtype),
        TOP=top,
        ROWS=elements // columns,
        COLUMNS=columns,
    )[0]
