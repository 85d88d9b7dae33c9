"""One device's part of a mixture of experts. It routes its own tokens to its own experts' columns."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.lowering.gemm.shards import in_order, paired
from jaxattn.lowering.moe.operands import Forward, GradOperands, Kept, MoeOperands, MoeOptions, down_sizes
from jaxattn.lowering.primitive import Call, Run
from jaxattn.lowering.quantize.operands import Quantized
from jaxattn.lowering.ragged.shards import matrices, part
from jaxattn.lowering.sharding.division import Axes, Division

TOKENS = Axes(("tokens",))
SUMMED_TOKENS = Axes(("tokens",), summed=("experts", "n"))
KEPT = Kept(Axes(("tokens", None, "n")), Axes())


def operand_axes(operands: MoeOperands, options: MoeOptions) -> MoeOperands:
    """`n` is the hidden axis, as GEMM's `paired` knows it. Tokens move rather than weights."""
    order = -1 if options.transposed else 1
    hidden = ("n",) if _joined(operands) else (None, "n")
    up = matrices(operands.up, "experts", *((*hidden, None) if options.transposed else (None, *hidden)))
    down = matrices(operands.down, "experts", *("n", None)[::order])
    grain = max(up.grains.get("n", 1), down.grains.get("n", 1)) * (options.halves if _joined(operands) else 1)
    up = replace(up, grains={"n": grain}, first=("experts", "n"))
    return MoeOperands(TOKENS, up, down, TOKENS, TOKENS, Axes(("experts", *hidden)), Axes(("experts",)), Axes())


def gradient_axes(operands: MoeOperands, options: MoeOptions) -> MoeOperands:
    of_weights = MoeOperands._make(replace(x, summed=("tokens",)) for x in operand_axes(operands, options))
    return of_weights._replace(x=SUMMED_TOKENS, weights=SUMMED_TOKENS)


def _joined(operands: MoeOperands) -> bool:
    return bool(operands.up.ndim == operands.down.ndim)


def _traded(
    operands: MoeOperands, trade: Callable[..., jax.Array], division: Division, options: MoeOptions
) -> MoeOperands:
    """Where gate and up are one sharded axis, a device holds one or the other. It needs a part of each."""

    def columns(x: Any) -> Any:
        axis = -2 if options.transposed else -1
        if not isinstance(x, Quantized):
            return jnp.moveaxis(trade(jnp.moveaxis(x, axis, -1), division), -1, axis)
        return jax.tree.map(lambda y: columns(y.astype(jnp.float32)).astype(y.dtype) if y.shape[axis] > 1 else y, x)

    return operands._replace(
        up=None if operands.up is None else columns(operands.up),
        up_bias=None if operands.up_bias is None else trade(operands.up_bias, division),
    )


def _halves_apart(operands: MoeOperands, division: Division, options: MoeOptions) -> bool:
    return division.parts("n") > 1 and options.halves == 2 and _joined(operands)


def _local(operands: MoeOperands, division: Division, options: MoeOptions) -> MoeOperands:
    if division.parts("experts") > 1:  # Those of other devices fall out of range.
        operands = operands._replace(experts=operands.experts - part(division, "experts") * operands.down.shape[-3])
    if division.parts("n") > 1 and operands.down_bias is not None:
        operands = operands._replace(down_bias=jnp.where(part(division, "n") == 0, operands.down_bias, 0))
    return _traded(operands, paired, division, options) if _halves_apart(operands, division, options) else operands


def _token_parts(division: Division) -> int:
    """As in `Kept`. Devices that differ in their experts would keep different things under one name."""
    return division.parts("tokens") if division.parts("experts") == 1 else 0


def forward(operands: MoeOperands, call: Call, division: Division, run: Run) -> Forward:
    options, local = call.options, _local(operands, division, call.options)
    if _token_parts(division) or not (dtypes := options.kept_dtypes(operands.x.dtype)):
        y, kept = run(local, call)
        return Forward(y, kept and Kept(kept.arrays, kept.parts * _token_parts(division)))
    y = run(local, replace(call, options=options.without_keeping)).y
    shape = (*y.shape[:-1], operands.experts.shape[-1], down_sizes(operands.down, options.transposed)[0])
    return Forward(y, Kept(tuple(jax.lax.empty(shape, dtype) for dtype in dtypes), jnp.zeros(shape[:-3], jnp.int32)))


def backward(operands: GradOperands, call: Call, division: Division, run: Run) -> MoeOperands:
    """XLA's partitioner may divide the two passes differently, which only shows when they run."""
    options, mesh, kept = call.options, division.mesh, operands.kept
    if any(size > 1 for axis, size in mesh.shape.items() if axis not in mesh.manual_axes):
        fits = (kept.parts == _token_parts(division)) & (kept.parts > 0)
        kept, call = kept._replace(parts=fits.astype(jnp.int32)), replace(call, options=replace(options, checked=True))
    gradients = run(GradOperands(_local(operands.primals, division, options), kept, operands.cotangent), call)
    apart = _halves_apart(operands.primals, division, options)
    return _traded(gradients, in_order, division, options) if apart else gradients
