"""`moe` and its gradients. Without a GPU, the sm90 kernel runs in the simulator."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn import HopperGemm, PortableGemm, moe
from jaxattn.ops.activations import is_gated
from tests.accuracy import assert_accurate
from tests.experts import oracle
from tests.gemm.oracle import CLAMPED, operand
from tests.gemm.test_cases import able_to_run

P, H = PortableGemm, HopperGemm


class Case(NamedTuple):
    sizes: tuple[Any, int, int, int, int]
    """The tokens' shape, D, F, the experts and top."""
    configs: tuple[Any, ...] = ()
    gpu_configs: tuple[Any, ...] = ()
    activation: Any = "swiglu"
    transpose_weights: bool = False
    bias: bool = False
    split: bool = False
    """Whether gate and up have an axis of their own."""
    dtype: str = "bfloat16"

    def arguments(self, poisoned=True):
        """Some experts are out of range, and some come twice. What no token needs is NaN, if it is `poisoned`."""
        tokens, d, f, count, top = self.sizes
        hidden = (2, f) if self.split else (f * (1 + is_gated(self.activation)),)
        up, down = ((*hidden, d), (d, f)) if self.transpose_weights else ((d, *hidden), (f, d))
        experts = np.random.default_rng(0).integers(-1, count + 1, (*tokens, top), np.int32)
        experts[experts == 1], experts[..., 1:2, :] = 0, -(2**31)
        given = {
            "x": operand(0, (*tokens, d), self.dtype),
            "up": operand(1, (count, *up), self.dtype, size=d**-0.5),
            "down": operand(2, (count, *down), self.dtype, size=f**-0.5),
            "weights": operand(3, experts.shape, "float32"),
            "cotangent": operand(4, (*tokens, d), self.dtype),
        }
        if self.bias:
            given |= {
                "up_bias": operand(5, (count, *hidden), "float32"),
                "down_bias": operand(6, (count, d), self.dtype),
            }
        given = {name: np.array(x) for name, x in given.items()}
        stray = (experts < 0) | (experts >= count)
        for name, x in given.items() if poisoned else ():
            x[stray if name == "weights" else stray.all(-1) if name in ("x", "cotangent") else 1] = np.nan
        cotangent = given.pop("cotangent")
        return given | {"experts": experts}, cotangent

    @property
    def options(self):
        return {"activation": self.activation, "transpose_weights": self.transpose_weights}


CASES = {
    "biases": Case(((2, 100), 72, 72, 3, 2), (P(), H()), (H(64, 128), H(128, 192), H(16, 64)), bias=True),
    "clamped": Case(((70,), 24, 64, 3, 3), (), (P(), H()), CLAMPED, transpose_weights=True, split=True),
    "not gated": Case(((50,), 40, 200, 5, 1), (), (None, P()), "gelu", dtype="float16"),
    "many tiles": Case(((3000,), 520, 392, 12, 4), (), (None, P(128, 128, 64, 8))),
    "wide": Case(((200,), 24, 2048, 3, 2), (), (None,)),
    "fp32": Case(((20,), 17, 33, 4, 2), (), (None,), dtype="float32", bias=True),
}


@functools.cache
def expected(name):
    case = CASES[name]
    plain = jax.jit(functools.partial(oracle.step, moe, implementation="xla", **case.options))
    return plain(*case.arguments(poisoned=False)), oracle.moe(*case.arguments(), **case.options)


def check(got, plain, exact, dtype):
    for key, x in got.items():
        assert x.dtype == plain[key].dtype
        assert_accurate(key, x, plain[key], exact[key], dtype=dtype)
        limit = max(2 * jnp.finfo(dtype).eps, 1e-6) * np.linalg.vector_norm(exact[key])
        assert np.linalg.vector_norm(np.float64(plain[key]) - exact[key]) <= limit


@oracle.every_config(CASES)
@pytest.mark.shares_references
def test_kernels(name, config):
    case = CASES[name]
    run = functools.partial(oracle.step, moe, implementation="triton", config=config, **case.options)
    with able_to_run(config), jax.default_matmul_precision("highest"):
        check(jax.jit(run)(*case.arguments()), *expected(name), case.dtype)
