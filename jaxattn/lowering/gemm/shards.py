"""One device's part of a GEMM."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.lowering.gemm import plain
from jaxattn.lowering.gemm.plain import Operands, Options
from jaxattn.lowering.primitive import Call, Run
from jaxattn.lowering.quantize.operands import Quantized
from jaxattn.lowering.sharding.division import Axes, Division


def axes(operands: Operands, options: Options) -> tuple[Any, Axes]:
    def matrix(x: Any, names: tuple[str, str], transposed: bool) -> Axes:
        order = names[::-1] if transposed else names
        # A shard holds whole blocks of scales.
        blocks = zip(order, x.block, strict=True) if isinstance(x, Quantized) else ()
        return Axes(order, grains={name: size for name, size in blocks if size})

    a, b = matrix(operands.a, ("m", "k"), options.transpose_a), matrix(operands.b, ("k", "n"), options.transpose_b)
    out = Axes(("m", "n"), summed=("k",), grains={"n": 2} if options.activation == "swiglu" else {})
    return Operands(a, b, Axes(("n",))), out


def product(operands: Operands, call: Call, division: Division, run: Run) -> jax.Array:
    options: Options = call.options
    summed = ["k", *(f"batch{call.batch_rank + axis}" for axis in options.summed)]
    is_partial = math.prod(map(division.parts, summed)) > 1
    halves_apart = options.activation == "swiglu" and division.parts("n") > 1
    if not is_partial and not halves_apart:
        return run(operands, call)
    # The epilogue waits for the other devices, and the result is still rounded once.
    bare = replace(call, options=replace(options, activation=None, out_dtype=jnp.dtype(jnp.float32)))
    total = plain.epilogue(run(operands._replace(bias=None), bare), operands.bias, bare.options)
    return plain.epilogue(_paired(total, division) if halves_apart else total, None, options)


def _paired(x: jax.Array, division: Division) -> jax.Array:
    """Trades half-shards, so that device `i` of `n` holds numbers `i` and `n + i`: a gate, and what it multiplies."""
    parts, held = division.parts("n"), jnp.split(x, 2, -1)

    def fetched(first: int) -> jax.Array:
        # Each device gets its half-shard from one of the two permutes, and zeros from the other.
        routes = [[(h // 2, h - first) for h in range(first, first + parts) if h % 2 == slot] for slot in (0, 1)]
        return division.send(held[0], "n", routes[0]) + division.send(held[1], "n", routes[1])

    return jnp.concatenate([fetched(0), fetched(parts)], -1)
