"""What makes two functions the same, and which are refused."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn.lowering.functions import plain
from jaxattn.lowering.functions.tracing import trace

SCALAR = jax.ShapeDtypeStruct((), jnp.float32)


def steps_of(function):
    return trace("f", function, [SCALAR])[0]


def test_equal_jaxprs_give_equal_functions_whatever_their_arrays_hold():
    def reading(table):
        return steps_of(lambda x: jnp.where(x > 0, table[x.astype(int)], jnp.nan))

    one, other = reading(jnp.ones(4)), reading(jnp.zeros(4))
    assert one == other == pickle.loads(pickle.dumps(one))
    assert (hash(one), repr(one)) == (hash(other), repr(other))


def test_different_functions_have_different_names():
    tables = jnp.ones(4), jnp.ones(5), jnp.ones(4, jnp.bfloat16)
    functions = [lambda x, c=c: jnp.maximum(x, c) for c in (0.0, -0.0, 1.0, float(np.nextafter(np.float32(1), 2)))]
    functions += [lambda x, t=t: t[x.astype(int)] for t in tables]
    assert len({repr(steps_of(function)) for function in functions}) == len(functions)


def test_a_changed_closure_is_traced_again():
    def scaled(x):
        return x * factor

    factor = 2.0
    first = steps_of(scaled)
    factor = 3.0
    assert steps_of(scaled) != first
    assert first((), jnp.float32(5)) == [10]


def test_the_name_is_the_same_in_another_process_and_needs_no_triton():
    program = (
        "import sys, jax; from jaxattn.lowering.functions.tracing import trace;"
        "print(trace('f', jax.nn.mish, [jax.ShapeDtypeStruct((), 'float32')])[0], 'triton' in sys.modules)"
    )
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert printed == f"{steps_of(jax.nn.mish)} False\n"


def test_a_long_function_does_not_recurse():
    def long(x):
        for _ in range(2000):
            x = jax.lax.neg(x)
        return x

    assert len(steps_of(long).function.steps) == 2001


def test_slopes_follow_custom_derivatives():
    straight_through = jax.custom_jvp(lambda x: jnp.round(x))
    straight_through.defjvps(lambda tangent, *_: tangent)
    both, _ = trace("f", lambda x, y: straight_through(x) * y, [SCALAR] * 2)[0].with_slopes(jnp.float32, (), 0)
    assert plain.evaluate(both.function, (jnp.float32(1.8), jnp.float32(5)), ()) == [10, 5, 2]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (jax.lax.lgamma, "f uses lgamma, which no kernel has"),
        (jax.jit(lambda x: jnp.sort(jnp.array([x, 1.0]))[0]), "f uses sort"),
        (lambda x: x * jnp.ones(3).sum(), "f uses reduce_sum"),
        (lambda x: jax.lax.while_loop(lambda x: x < 9, jnp.exp, x), "f uses while"),
        (lambda x: x.astype(jnp.float8_e4m3fn).astype(x.dtype), "f uses the dtype float8_e4m3fn"),
        (lambda x: x * jnp.ones(3), r"f is called on scalars and must return one scalar, got float32\[3\]"),
        (lambda x: (x, x), "must return one scalar"),
    ],
)
def test_refusals_name_their_cause(function, message):
    with pytest.raises(TypeError, match=message):
        steps_of(function)
