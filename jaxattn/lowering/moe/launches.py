"""The launches that route tokens and add up their results."""

import jax
import jax.numpy as jnp

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.tiles import cdiv, power_of_two
from jaxattn.kernels import routing
from jaxattn.lowering.moe.plain import Routing
from jaxattn.lowering.runtime.launch import launch
from jaxattn.lowering.runtime.records import Output, Stride

_BLOCK = 128
"""Slots that are ranked against each other."""
_MOST_PROGRAMS = 128
"""Each reads the counts of all."""
_COUNTS = 8192
"""That it reads at a time."""
_ALONE = 2048
"""Up to so many slots, each program counts them all."""


def route(experts: jax.Array, weights: jax.Array, count: int, arch: Architecture) -> Routing:
    span = cdiv(experts.size, _MOST_PROGRAMS * _BLOCK) * _BLOCK
    programs, bins, options = cdiv(experts.size, span), max(power_of_two(count), 64), {"num_warps": 4}
    common = {"slots": routing.Slots(experts, experts.size, span, count), "BINS": bins, "BLOCK": _BLOCK}
    counts = None
    if experts.size > _ALONE:
        [counts] = launch(
            routing.count_slots, programs, arch, options, counts=Output((programs, bins), jnp.int32), **common
        )
    shapes = [(count,), (experts.size,), (experts.size,), experts.shape]
    results = launch(
        routing.route,
        programs,
        arch,
        options,
        weights=weights,
        counts=counts,
        routing=routing.Routing(*map(Output, shapes, [jnp.int32, jnp.int32, jnp.float32, jnp.int32])),
        TOP=experts.shape[1],
        COUNTS=max(power_of_two(experts.size), _BLOCK) if counts is None else _COUNTS // bins,
        **common,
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
