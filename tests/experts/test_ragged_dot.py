"""`ragged_dot` and its gradients. Without a GPU, the sm90 kernel runs in the simulator."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn import HopperGemm, PortableGemm, ragged_dot
from jaxattn.ops.activations import is_gated
from tests.accuracy import assert_accurate
from tests.experts import oracle
from tests.gemm.oracle import operand
from tests.gemm.test_cases import able_to_run

P, H = PortableGemm, HopperGemm
TALL = H(192, 256, stages=3)
HUGE = 2**31 - 1


class Case(NamedTuple):
    sizes: tuple[int, ...]
    shape: tuple[int, int, int]
    """M, K and N."""
    configs: tuple[Any, ...]
    gpu_configs: tuple[Any, ...] = ()
    activation: Any = None
    transpose_b: bool = False
    bias: bool = False
    dtype: str = "bfloat16"

    def arguments(self):
        """Rows past the last group hold NaN, and so do the weights of an empty group."""
        (m, k, n), groups, sizes = self.shape, len(self.sizes), np.int32(self.sizes)
        a, cotangent = operand(0, (m, k), self.dtype), operand(1, (m, n // (1 + is_gated(self.activation))), self.dtype)
        b = operand(2, (groups, n, k) if self.transpose_b else (groups, k, n), self.dtype, size=k**-0.5)
        a, b, cotangent, end = *map(np.array, (a, b, cotangent)), sum(max(size, 0) for size in self.sizes)
        a[end:] = cotangent[end:] = b[sizes <= 0] = np.nan
        bias = {"bias": operand(3, (groups, n), "float32")} if self.bias else {}
        return {"a": a, "b": b, "group_sizes": sizes, **bias}, cotangent

    @property
    def options(self):
        return {"activation": self.activation, "transpose_b": self.transpose_b}


CASES = {
    "too few rows": Case((130, 0, -3, 70), (340, 72, 144), (H(),), (P(), H(64, 128), H(16, 64)), "swiglu", bias=True),
    "too many rows": Case((9, HUGE, HUGE, 5), (70, 24, 72), (P(),), (H(16, 32), H(128, 192)), transpose_b=True),
    "tall tiles": Case((140, 260, 3), (600, 72, 264), (TALL,), bias=True),
    "tall, transposed": Case((700, 0, 64), (800, 392, 264), (), (TALL,), transpose_b=True),
    "many groups": Case((0, 1) * 140 + (30,), (170, 8, 8), (), (P(16, 16, 32, slices=4), H(64, 32))),
    "one group": Case((0, 7000, 0), (7000, 136, 520), (), (P(), H()), "relu", dtype="float16"),
    "no rows": Case((0, 0), (200, 64, 64), (), (P(), H()), "silu", bias=True),
    "many tiles": Case(tuple(range(0, 640, 20)), (10000, 520, 1040), (), (None, P(128, 128, 64, 8))),
    "fp32": Case((3, 11), (15, 17, 33), (), (None,), dtype="float32", bias=True),
}


@functools.cache
def expected(name):
    case = CASES[name]
    plain = jax.jit(functools.partial(oracle.step, ragged_dot, implementation="xla", **case.options))
    return plain(*case.arguments()), oracle.ragged_dot(*case.arguments(), **case.options)


@oracle.every_config(CASES)
@pytest.mark.shares_references
def test_kernels(name, config):
    case = CASES[name]
    run = functools.partial(oracle.step, ragged_dot, implementation="triton", config=config, **case.options)
    with able_to_run(config), jax.default_matmul_precision("highest"):
        got, (plain, exact) = jax.jit(run)(*case.arguments()), expected(name)
    for key, x in got.items():
        assert x.dtype == plain[key].dtype
        assert_accurate(key, x, plain[key], exact[key], dtype=case.dtype)
        limit = max(2 * jnp.finfo(case.dtype).eps, 1e-6) * np.linalg.vector_norm(exact[key])
        assert np.linalg.vector_norm(np.float64(plain[key]) - exact[key]) <= limit
