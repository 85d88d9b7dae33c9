"""One device's part of a ragged product."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.lowering.gemm import plain as dense
from jaxattn.lowering.gemm.shards import paired
from jaxattn.lowering.primitive import Call, Run
from jaxattn.lowering.quantize.operands import Quantized
from jaxattn.lowering.ragged.operands import RaggedOperands, RaggedOptions, bounds, in_groups
from jaxattn.lowering.sharding.division import Axes, Division


def matrices(x: Any, *names: str | None) -> Axes:
    """A shard holds whole blocks of scales."""
    blocks = zip(names[-2:], x.block, strict=True) if isinstance(x, Quantized) else ()
    return Axes(names, grains={name: size for name, size in blocks if name and size})


def axes(operands: RaggedOperands, options: RaggedOptions) -> tuple[Any, Axes]:
    none = Axes()
    if options.transpose_a:
        b, out = Axes(("m", "n")), Axes(("g", "k", "n"), summed=("m",))
    else:
        b = matrices(operands.b, "g", *("k", "n")[:: -1 if options.transpose_b else 1])
        out = Axes(("m", "n"), summed=("g", "k"), grains={"n": options.halves})
    return RaggedOperands(Axes(("m", "k")), b, none, Axes(("g", "n")), *[none] * 8), out


def part(division: Division, name: str) -> Any:
    """Which of the parts of `name` this device has."""
    return jax.lax.axis_index(division.over(name)) if division.parts(name) > 1 else 0


def product(operands: RaggedOperands, call: Call, division: Division, run: Run) -> list[jax.Array]:
    options: RaggedOptions = call.options
    if math.prod(map(division.parts, "mgkn")) == 1:
        return list(run(operands, call))
    rows, groups = operands.a.shape[-2], operands.sizes.shape[-1] // division.parts("g")
    edges = jnp.clip(bounds(operands.sizes, rows * division.parts("m")) - rows * part(division, "m"), 0, rows)
    own = jax.lax.dynamic_slice_in_dim(edges, groups * part(division, "g"), groups + 1, -1)
    local = operands._replace(sizes=jnp.diff(own), first=own[..., 0] if division.parts("g") > 1 else None)
    halves_apart = division.parts("n") > 1 and options.halves == 2
    if division.parts("m" if options.transpose_a else "k") == 1 and not halves_apart:
        return list(run(local, call))
    # The epilogue waits for the other devices, and the result is still rounded once.
    if local.bias is not None:
        local = local._replace(bias=jnp.where(part(division, "k") == 0, local.bias, 0))
    [total] = run(local._replace(arrays=()), replace(call, options=options.bare(jnp.float32)))
    results = dense.activated([paired(total, division) if halves_apart else total], operands.dense, options)
    return [jnp.where(in_groups(jnp.diff(edges), rows), x, 0) for x in results] if options.activation else results
