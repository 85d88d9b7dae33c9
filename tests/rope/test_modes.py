"""The RoPE, quantising and page-writing ops under JAX's strict and debugging modes, and exported."""

import functools
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from tests.rope.oracle import E4M3, E8M0, FNUZ
from tests.rope.test_cases import normal, tables

TABLES, WEIGHT, PAGES = tables(8), normal(1, (16,), np.float16), normal(2, (8, 3, 2, 16))


def inputs(batch):
    return normal(0, (batch, 3, 2, 16)), np.arange(-1, 3 * batch - 1, dtype=np.int16).reshape(batch, 3)


def turned(x, positions, **how):
    def both(x, weight):
        q, k = jaxattn.qk_norm_rope_quant(x, x, *TABLES, positions=positions, q_weight=weight, **how)
        return q, jaxattn.rope(k, *TABLES, interleaved=True, **how)

    results, pull = jax.vjp(both, x, WEIGHT)
    return results, pull(results)


def quantised(x, positions, **how):
    options = {"q_dtype": E4M3, "k_dtype": FNUZ, "group_size": 8, "scale_dtype": E8M0}
    found = jaxattn.quantize(x, (2, None, 1, 8), **how)
    given = jaxattn.quantize(x, found.block, scales=found.scales, **how)
    return jaxattn.qk_norm_rope_quant(x, x, *TABLES, positions=positions, **options, **how), given.dequantize(x.dtype)


def written(x, positions, **how):
    slots = jaxattn.page_slots(positions[:, 1:2] // 3, positions % 3, PAGES)
    caches = PAGES, *(jaxattn.quantize(PAGES, block, **how) for block in ((8,), (None,) * 4))
    return [jaxattn.write_pages(pages, x, slots, **how) for pages in caches]


FUNCTIONS = pytest.mark.parametrize("function", [turned, quantised, written])


def assert_equal(got, expected):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(np.float32(a), np.float32(b)), got, expected)


@FUNCTIONS
@pytest.mark.parametrize("implementation", [pytest.param("xla", marks=pytest.mark.slow), "triton", None])
def test_strict_promotion_and_debug_checks_change_nothing(function, implementation):
    """Eagerly, since under `jit` only the results are checked."""
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.debug_infs(True),
        jax.debug_nans(True),
    ):
        got = function(*inputs(2), implementation=implementation)
    assert_equal(got, function(*inputs(2), implementation=implementation))


@pytest.mark.parametrize("function", [quantised, written])
def test_plain_jax_exports_with_a_symbolic_batch(function):
    jitted = jax.jit(functools.partial(function, implementation="xla"))
    exported = jax.export.export(jitted)(*jax.export.symbolic_args_specs(inputs(1), "b, ..."))
    assert_equal(exported.call(*inputs(5)), jitted(*inputs(5)))


RUN_EXPORTED = """
import pickle, sys, jax, jaxattn
program, arguments = pickle.load(sys.stdin.buffer)
pickle.dump(jax.device_get(jax.export.deserialize(program).call(*arguments)), sys.stdout.buffer)
"""


def test_quantized_arguments_and_results_serialise_and_run_in_another_process():
    pytest.importorskip("flatbuffers")
    pages = jaxattn.quantize(PAGES, (1, None), dtype=FNUZ, scale_dtype=E8M0)
    arguments = jax.device_get((pages, inputs(2)[0], jnp.arange(6).reshape(2, 3)))
    write = jax.jit(functools.partial(jaxattn.write_pages, implementation="xla"))
    given = pickle.dumps((jax.export.export(write)(*arguments).serialize(), arguments))
    got = pickle.loads(subprocess.check_output([sys.executable, "-c", RUN_EXPORTED], input=given))
    assert (got.block, got.dtype, got.scales.dtype) == ((1, None), FNUZ, E8M0)
    assert_equal(got, write(*arguments))
