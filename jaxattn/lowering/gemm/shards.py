"""One device's part of a GEMM."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.formats import SCALE_BLOCK
from jaxattn.lowering.gemm import plain
from jaxattn.lowering.gemm.operands import GemmOperands, GemmOptions
from jaxattn.lowering.primitive import Call, Run
from jaxattn.lowering.quantize.operands import Quantized
from jaxattn.lowering.sharding.division import Axes, Division


def axes(operands: GemmOperands, options: GemmOptions) -> tuple[Any, Axes]:
    def matrix(x: Any, names: tuple[str, str], transposed: bool) -> Axes:
        order = names[::-1] if transposed else names
        # A shard holds whole blocks of scales.
        blocks = zip(order, x.block, strict=True) if isinstance(x, Quantized) else ()
        return Axes(order, grains={name: size for name, size in blocks if size})

    a = matrix(operands.a, ("m", "k"), options.transpose_a)
    b = matrix(operands.weights[0], ("k", "n"), options.transpose_b)
    # A joined result is the longest along n, and twice as long as the weights.
    grain = 2 * b.grains.get("n", 1) if options.joined else options.halves // len(operands.weights)
    if options.narrowed:  # A shard holds whole blocks of the results too.
        grain = SCALE_BLOCK * (2 if options.joined else options.halves // len(operands.weights))
    out = Axes(("m", "n"), summed=("k",), grains={"n": grain})
    return GemmOperands(a, b, Axes(("n",)), Axes(), Axes(("m", "n")), Axes(("m", "n")), Axes(("k",))), out


def product(operands: GemmOperands, call: Call, division: Division, run: Run) -> list[jax.Array]:
    options: GemmOptions = call.options
    summed = ["k", *(f"batch{call.batch_rank + axis}" for axis in options.summed)]
    is_partial = math.prod(map(division.parts, summed)) > 1
    cut_across = division.parts("n") > 1
    halves_apart = cut_across and options.halves > len(operands.weights)
    if is_partial or halves_apart:
        operands = plain.normed(operands, options, division.over("k"))
        # The epilogue waits for the other devices, and the result is still rounded once.
        bare = replace(call, options=options.bare(jnp.float32))
        totals = [plain.biased(run(each._replace(bias=None), bare)[0], each.bias) for each in operands.products()]
        first, *rest = plain.activated([paired(totals[0], division)] if halves_apart else totals, operands, options)
    else:
        first, *rest = run(operands, call)
    return [jax.tree.map(lambda x: in_order(x, division), first) if cut_across and options.joined else first, *rest]


def paired(x: jax.Array, division: Division) -> jax.Array:
    """Trades half-shards, so that device `i` of `n` holds numbers `i` and `n + i`: a gate, and what it multiplies."""
    parts, held = division.parts("n"), jnp.split(x, 2, -1)

    def fetched(first: int) -> jax.Array:
        # Each device gets its half-shard from one of the two permutes, and zeros from the other.
        routes = [[(h // 2, h - first) for h in range(first, first + parts) if h % 2 == slot] for slot in (0, 1)]
        return division.send(held[0], "n", routes[0]) + division.send(held[1], "n", routes[1])

    return jnp.concatenate([fetched(0), fetched(parts)], -1)


def in_order(x: jax.Array, division: Division) -> jax.Array:
    """Undoes `paired`."""
    parts, held = division.parts("n"), jnp.split(x, 2, -1)

    def fetched(slot: int) -> jax.Array:
        routes = [[(h - first, h // 2) for h in range(first, first + parts) if h % 2 == slot] for first in (0, parts)]
        return division.send(held[0], "n", routes[0]) + division.send(held[1], "n", routes[1])

    return jnp.concatenate([fetched(0), fetched(1)], -1)
