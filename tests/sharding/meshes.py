"""Runs a function on a mesh, and compares it with the same function on one device."""

import contextlib
import functools
import math
import re
from collections import Counter

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

from tests.accuracy import assert_same

TYPES = {
    "auto": (AxisType.Auto, AxisType.Auto),
    "explicit": (AxisType.Explicit, AxisType.Explicit),
    "mixed": (AxisType.Explicit, AxisType.Auto),
}
RANDOM = np.random.default_rng(0)


def normal(*shape, random=RANDOM):
    return random.standard_normal(shape).astype(np.float32)


def mesh(kind, shape):
    """With the axes "x" and "y"."""
    if len(jax.devices()) < math.prod(shape):
        pytest.skip(f"needs {math.prod(shape)} devices")
    return jax.make_mesh(shape, ("x", "y"), TYPES[kind], devices=jax.devices()[: math.prod(shape)])


def put(arrays, specs, on):
    return jax.device_put(arrays, jax.tree.map(lambda spec: jax.NamedSharding(on, spec), specs))


def with_gradients(function):
    def run(*arrays):
        results, pull = jax.vjp(function, *arrays)
        return results, pull(jax.tree.map(jax.numpy.abs, results))

    return run


def collectives(compiled):
    return Counter(re.findall(r" (all-\w+(?:-all)?|collective-\w+|reduce-scatter)(?:-start)?\(", compiled.as_text()))


@functools.cache
def _on_one_device(case):
    return jax.jit(functools.partial(case.function, implementation="xla"))(*case.arrays)


class Case:
    """`function` takes the arrays and `implementation`. Each further argument is an array and how it is sharded."""

    def __init__(self, function, *arguments, gradients=True):
        self.arrays, self.specs = zip(*arguments, strict=True)
        self.forward = function
        self.gradients = gradients

    def function(self, *arrays, implementation, wrap=lambda function: function):
        function = wrap(functools.partial(self.forward, implementation=implementation))
        return (with_gradients(function) if self.gradients else function)(*arrays)

    def check(self, on, implementation, *, ambient=True, **how):
        """Returns the results, and how often each collective occurs."""
        with jax.default_matmul_precision("highest"):
            expected = _on_one_device(self)
            with jax.set_mesh(on) if ambient else contextlib.nullcontext():
                arrays = put(self.arrays, self.specs, on)
                function = functools.partial(self.function, implementation=implementation, **how)
                compiled = jax.jit(function).lower(*arrays).compile()
                got = compiled(*arrays)
        assert_same(got, expected)
        return got, collectives(compiled)
