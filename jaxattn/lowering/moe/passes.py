"""The forward and backward passes, for one example on one device.

Products pick their rows from the tokens as they load them, unless a copy in the experts' order costs less.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.configs.gemm.hopper import HopperGemm
from jaxattn.configs.ragged import FEW_SLOTS, FEW_TOKENS, copies_rows
from jaxattn.lowering.functions.tracing import Traced
from jaxattn.lowering.moe.operands import Forward, GradOperands, Kept, MoeOperands, down_sizes, merged
from jaxattn.lowering.moe.plain import Routing, by_slot
from jaxattn.lowering.moe.steps import Steps
from jaxattn.lowering.ragged.derivatives import ONES
from jaxattn.lowering.ragged.operands import RaggedOperands, RaggedOptions

type Product = tuple[RaggedOperands, RaggedOptions]


def routed(operands: MoeOperands, steps: Steps) -> Routing:
    return steps.route(operands.experts, operands.weights, operands.down.shape[0])


def _by_expert(x: jax.Array, operands: MoeOperands, routing: Routing, steps: Steps) -> tuple[jax.Array, Any]:
    """An operand with a row for each token, and the rows to pick from it; or those rows, and None."""
    options, rows = steps.options, len(routing.tokens)
    columns = down_sizes(operands.down, options.transposed)[0] * options.halves
    if options.fp8 is None and copies_rows(rows, len(routing.sizes), columns, steps.call.target.likeliest):
        return jnp.take(x, routing.tokens, 0, mode="clip"), None
    return x, routing.tokens


def up_product(operands: MoeOperands, routing: Routing, steps: Steps) -> Product:
    operands = merged(operands, steps.options.transposed)
    x, picks = _by_expert(operands.x, operands, routing, steps)
    fields = {"a_rows": picks, "bias": operands.up_bias, "arrays": operands.arrays}
    return steps.product(x, operands.up, routing.sizes, False, fields, activation=steps.options.activation)


def few_up_product(operands: MoeOperands, steps: Steps) -> Product:
    operands = merged(operands, steps.options.transposed)
    fields = {"chosen": operands.experts, "bias": operands.up_bias, "arrays": operands.arrays}
    return steps.product(operands.x[None], operands.up, None, False, fields, activation=steps.options.activation)


def _forward_of_few(operands: MoeOperands, steps: Steps) -> Forward:
    [hidden] = steps.multiply(*few_up_product(operands, steps))
    fields = {"chosen": operands.experts, "bias": operands.down_bias}
    [results] = steps.multiply(*steps.product(hidden, operands.down, None, False, fields))
    return Forward(steps.combine(results, operands.experts, operands.weights))


def has_few_tokens(operands: MoeOperands, steps: Steps) -> bool:
    """Whether to save the launches that sort them. The products wait for the weights, whatever rows they multiply."""
    if steps.options.kept_dtypes(operands.x.dtype) or steps.options.fp8 is not None:
        return False
    if isinstance(steps.call.config, HopperGemm):  # That kernel takes only sorted rows.
        return False
    return len(operands.x) <= FEW_TOKENS and operands.experts.size <= FEW_SLOTS


def forward(operands: MoeOperands, steps: Steps) -> Forward:
    if steps.config is not None and has_few_tokens(operands, steps):
        return _forward_of_few(operands, steps)
    routing = routed(operands, steps)
    product, options = up_product(operands, routing, steps)
    # What is kept leaves the primitive, so none of it may be whatever the memory held.
    outputs = steps.multiply(product, replace(options, clear=len(options.dtypes) > 1))
    [results] = steps.multiply(
        *steps.product(outputs[0], operands.down, routing.sizes, False, {"bias": operands.down_bias})
    )
    y = steps.combine(results, routing.rows, operands.weights)
    kept = tuple(x.reshape(*operands.experts.shape, x.shape[1]) for x in outputs[not steps.options.keeps_value :])
    return Forward(y, Kept(kept, jnp.int32(1)) if kept else None)


def hidden_product(operands: GradOperands, routing: Routing, steps: Steps) -> Product:
    """Gives the gradient of the up product, the hidden array times the weights, and the weights' gradient."""
    primals, options = operands.primals, steps.options
    sources = tuple(jax.lax.collapse(x, 0, 2) for x in operands.kept.arrays)
    dy, picks = _by_expert(operands.cotangent, primals, routing, steps)
    fields = {"a_rows": picks, "weights": routing.weights, "sources": sources, "arrays": primals.arrays}
    epilogue = {"activation": options.backward, "sources": len(sources), "joined": options.halves == 2}
    return steps.product(dy, primals.down, routing.sizes, True, fields, **epilogue)


def _refreshed(operands: GradOperands, routing: Routing, steps: Steps) -> Kept:
    """Unless it is stale, the product has no rows to work on, and leaves what was kept as it is."""
    kept, function = operands.kept, steps.options.activation.function
    product, options = up_product(operands.primals, routing, steps)
    into = tuple(jax.lax.collapse(x, 0, 2) for x in kept.arrays)
    activation = Traced(function.giving(function.outputs[-len(into) :]))
    arrays = steps.multiply(
        product._replace(sizes=jnp.where(kept.parts == 1, 0, routing.sizes), into=into),
        replace(options, activation=activation, out_dtype=into[0].dtype),
    )
    return Kept(tuple(x.reshape(like.shape) for x, like in zip(arrays, kept.arrays, strict=True)), jnp.int32(1))


def backward(operands: GradOperands, steps: Steps) -> MoeOperands:
    primals, dy, options = operands.primals, operands.cotangent, steps.options
    x, up, dtype = primals.x, merged(primals, options.transposed).up, primals.x.dtype
    routing = routed(primals, steps)
    if options.checked:
        operands = operands._replace(kept=_refreshed(operands, routing, steps))
    # Only if the forward pass ran on several devices, and what it kept was then moved to one.
    spoilt = jnp.where(operands.kept.parts == 1, 0, jnp.nan).astype(jnp.float32)
    weighted = routing._replace(weights=routing.weights + spoilt)
    dz, hidden, dots = steps.multiply(*hidden_product(operands, weighted, steps))

    def of_matrices(tokens: jax.Array, rows: jax.Array, tokens_first: bool) -> jax.Array:
        tokens, picks = _by_expert(tokens, primals, routing, steps)
        if tokens_first != options.transposed:
            return steps.summed(tokens, rows, routing.sizes, dtype, a_rows=picks)
        return steps.summed(rows, tokens, routing.sizes, dtype, b_rows=picks)

    def of_up() -> jax.Array:
        # Or XLA would keep any copy of `x` that the forward pass made.
        tokens, rows = jax.lax.optimization_barrier((x, dz))
        return of_matrices(tokens, rows, True).reshape(primals.up.shape)

    def of_x() -> jax.Array:
        return steps.combine(steps.multiply(*steps.product(dz, up, routing.sizes, True, {}))[0], routing.rows, None)

    def of_up_bias() -> jax.Array:
        sums = steps.summed(jnp.ones((len(dz), ONES), dtype), dz, routing.sizes, primals.up_bias.dtype)
        return sums[:, 0].reshape(primals.up_bias.shape)

    gradients = {
        "x": of_x,
        "up": of_up,
        "down": lambda: of_matrices(dy, hidden, False),
        "weights": lambda: by_slot(dots, routing.rows) + _through_down_bias(primals, dy) + spoilt,
        "up_bias": of_up_bias,
        "down_bias": lambda: _of_down_bias(primals, dy),
    }
    return MoeOperands._make(gradients[name]() if name in options.wanted else None for name in MoeOperands._fields)


def _chosen(operands: MoeOperands) -> jax.Array:
    """`[T, top, E]`."""
    return operands.experts[..., None] == jnp.arange(operands.down.shape[0])


def _fp32_dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.dot(a, b, precision="highest", preferred_element_type=jnp.float32)


def _through_down_bias(operands: MoeOperands, dy: jax.Array) -> Any:
    if operands.down_bias is None:
        return 0
    return jnp.where(_chosen(operands), _fp32_dot(dy, operands.down_bias.T)[:, None], 0).sum(2)


def _of_down_bias(operands: MoeOperands, dy: jax.Array) -> jax.Array:
    chosen = _chosen(operands)
    shares = jnp.where(chosen, operands.weights[..., None], 0).sum(1)
    return _fp32_dot(shares.T, jnp.where(chosen.any((1, 2))[:, None], dy, 0)).astype(operands.down_bias.dtype)
