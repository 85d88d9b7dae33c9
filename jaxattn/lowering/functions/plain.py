"""A `Function` in plain JAX."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.lowering.functions.elementwise import BASIC
from jaxattn.lowering.functions.records import Function, Step


def evaluate(function: Function, inputs: Sequence[jax.Array], arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """The outputs for each element of `inputs`, which have one rank and broadcast together.

    The `arrays` may have batch axes in front, which are then the first axes of the inputs too.
    """
    results: list[jax.Array] = []
    for step in function.steps:
        results.append(step_result(step, [results[number] for number in step.operands], inputs, arrays))
    batches = [x.shape[: x.ndim - len(own)] for x, own in zip(arrays, function.shapes, strict=True)]
    shape = jnp.broadcast_shapes(*(x.shape for x in inputs), *(_padded(batch, inputs) for batch in batches))
    return [jnp.broadcast_to(results[number], shape) for number in function.outputs]


def _padded(batch: tuple[int, ...], inputs: Sequence[jax.Array]) -> tuple[int, ...]:
    return batch + (1,) * (inputs[0].ndim - len(batch))


def step_result(
    step: Step, operands: Sequence[jax.Array], inputs: Sequence[jax.Array], arrays: Sequence[jax.Array]
) -> jax.Array:
    operands = jnp.broadcast_arrays(*operands)
    match step:
        case Step("input", detail=int(number)):
            return inputs[number]
        case Step("constant", detail=str(text)):
            return jnp.asarray(np.asarray((float if "float" in step.dtype else int)(text), step.dtype))
        case Step("load", detail=int(number)):
            batch = arrays[number].shape[: arrays[number].ndim - len(operands)]
            examples = jnp.indices(_padded(batch, inputs), np.int32, sparse=True)
            return arrays[number][(*examples[: len(batch)], *operands)]
        case Step("convert"):
            return operands[0].astype(step.dtype)
        case Step("bitcast"):
            return jax.lax.bitcast_convert_type(operands[0], step.dtype)
        case Step("select"):
            return jax.lax.select(*operands)
    return BASIC[step.op](*operands)
