"""Random functions of a float and two integers, and their derivatives, against JAX."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.functions import kernels
from tests.functions.test_operations import ACTIVATIONS, TABLE

RANDOM = np.random.default_rng(2)
X = RANDOM.normal(0, 2, (64, 8)).astype("f")
ROW, COLUMN = RANDOM.integers(-9, 9, (64, 1), np.int32), np.int32([[-8, -2, -1, 0, 1, 3, 4, 11]])
NOISE = 1 + 1e-5 * RANDOM.uniform(-1, 1, (16, 64)).astype("f")


def named(module, names, result, *operands):
    return {name: (getattr(module, name), result, operands) for name in names.split()}


OPERATIONS = {
    **named(jax.nn, ACTIVATIONS, "float", "float"),
    **named(jnp, "abs negative floor round square sqrt exp expm1 log log1p sin cos arctan", "float", "float"),
    **named(jnp, "add subtract multiply divide maximum minimum remainder logaddexp arctan2", "float", "float", "float"),
    **named(jnp, "where", "float", "bool", "float", "float"),
    **named(jnp, "clip", "float", "float", "float", "float"),
    **named(jnp, "float32", "float", "int"),
    **named(jnp, "floor_divide mod bitwise_xor", "int", "int", "int"),
    **named(jnp, "int32", "int", "float"),
    **named(jnp, "less greater_equal", "bool", "float", "float"),
    **named(jnp, "equal less_equal", "bool", "int", "int"),
    **named(jnp, "logical_and logical_or logical_xor", "bool", "bool", "bool"),
    "table": (lambda i, j: jnp.asarray(TABLE)[i, j], "float", ("int", "int")),
}
LEAVES = {"float": ["x", "x", "x", 0.5, -1.25, 3.0], "int": ["i", "j", 3, -2], "bool": [True, False]}


@st.composite
def expressions(draw, kind, depth):
    """A leaf, or an operation's name and its operands."""
    if not depth:
        return draw(st.sampled_from(LEAVES[kind]))
    shapes = sorted({operands for _, result, operands in OPERATIONS.values() if result == kind})
    shape = draw(st.sampled_from(shapes))
    name = draw(st.sampled_from([name for name, entry in OPERATIONS.items() if entry[1:] == (kind, shape)]))
    return name, *(draw(expressions(operand, depth - 1)) for operand in shape)


def value(expression, inputs, factors):
    """Each float that an operation gives is multiplied by the next of `factors`."""
    if not isinstance(expression, tuple):
        return inputs.get(expression) if isinstance(expression, str) else jnp.array(expression)
    function, kind, _ = OPERATIONS[expression[0]]
    result = function(*(value(operand, inputs, factors) for operand in expression[1:]))
    return result * next(factors) if kind == "float" else result


# Each example is one compilation for each kernel, so it holds several functions.
@settings(max_examples=5, phases=[Phase.generate])
@given(
    st.lists(expressions("float", 3), min_size=6, max_size=6), st.lists(expressions("bool", 3), min_size=2, max_size=2)
)
def test_random_functions_and_their_derivatives(scores, masks):
    def outputs(x, i, j, noise=(1.0,)):
        def values(expressions, x):
            return [value(each, {"x": x, "i": i, "j": j}, itertools.cycle(noise)) for each in expressions]

        results, slopes = jax.jvp(lambda x: values(scores, x), (x,), (1.0,))
        return [*results, *slopes, *values(masks, x)]

    # Where rounding matters, as beside a step, it shows in how far JAX's own result moves when its terms are nudged.
    with jax.default_device(jax.devices("cpu")[0]):
        nudged = jax.jit(jax.vmap(jax.vmap(outputs, (0, 0, 0, None)), (None, None, None, 0)))
        inputs = [each.ravel() for each in np.broadcast_arrays(X, ROW, COLUMN)]
        draws = np.array(jax.device_get(nudged(*inputs, np.concatenate([np.ones((1, 64), "f"), NOISE]))), np.float64)
    expected, every = draws[:, 0], [*scores, *scores, *masks]
    with np.errstate(invalid="ignore"):
        spread = np.ptp(draws, axis=1)
        settled = np.isnan(draws).all(1) | (draws == draws[:, :1]).all(1)
        for backend, results in kernels.run(kernels.translated_from(outputs), X, ROW, COLUMN).items():
            got = np.array(results, np.float64).reshape(expected.shape)
            close = np.abs(got - expected) <= spread + 1e-5 * (1 + np.abs(expected))
            same = (got == expected) | (np.isnan(got) & np.isnan(expected))
            judged = settled | np.isfinite(spread)
            wrong = judged & ~(close | same)
            assert not wrong.any(), (backend, every[wrong.any(1).argmax()], got[wrong][:4], expected[wrong][:4])
