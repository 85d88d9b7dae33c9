"""`batch_invariant`: a row's bits do not depend on the other rows."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxattn
from jaxattn import gemm, mlp, quantize
from tests.gemm import oracle
from tests.gemm.test_cases import able_to_run

WEIGHTS = {
    "bf16": (),
    "int8": ("int8", (None, 1)),
    "uint4": ("uint4", (128, 1)),
    "MXFP4": ("float4_e2m1fn", (32, 1)),
}


@pytest.mark.parametrize("arch", ["sm90", "sm80", "gfx942"])
@pytest.mark.parametrize("name", ["bf16", "uint4"])
def test_no_choice_that_orders_a_sum_depends_on_the_rows(arch, name):
    def orders(m):
        def layer(x, w):
            w = quantize(w, WEIGHTS[name][1], dtype=name, implementation="xla") if WEIGHTS[name] else w
            return gemm(x, w, norm_weight=x[0], batch_invariant=True)

        like = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(m, 576), (576, 2048)])
        norm, product = (record.config for record in jaxattn.explain(layer, *like, arch=arch))
        assert product.splits == 1
        return norm, dataclasses.astuple(product) if product.portable else type(product)

    assert len({orders(m) for m in (1, 40, 4096)}) == 1


def test_plain_jax_cannot_promise_it():
    with pytest.raises(ValueError, match="batch_invariant=True needs the kernels"):
        gemm(np.ones((1, 1), "f"), np.ones((1, 1), "f"), batch_invariant=True, implementation="xla")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "implementation"), [*((name, None) for name in WEIGHTS), ("bf16", "portable"), ("uint4", "portable")]
)
def test_a_row_has_the_same_bits_in_any_batch(name, implementation):
    x, norm_weight = oracle.operand(0, (1500, 1024)), oracle.operand(1, (1024,))
    up, down = (oracle.operand(2, shape, *WEIGHTS[name], size=0.03) for shape in [(1024, 4096), (2048, 1024)])

    @jax.jit
    def layer(x, up, down):
        how = {"batch_invariant": True, "implementation": implementation}
        y = mlp(x, up, down, norm_weight=norm_weight, residual=x, **how)
        return gemm(y, up, out_dtype="float32", **how)

    whole = np.asarray(layer(x, up, down))
    for rows in (slice(777, 778), slice(3, 43)):
        np.testing.assert_array_equal(layer(x[rows], up, down), whole[rows])


def test_k_is_taken_in_one_order_for_few_rows_and_for_many():
    """An fp32 result keeps 4-bit weights on one path for both. Inputs of very different sizes make the order show."""
    w, x = oracle.operand(0, (64, 256), "int4", (128,)), oracle.operand(1, (40, 256))
    x = x * np.exp2(np.random.default_rng(0).integers(-12, 12, x.shape)).astype(x.dtype)
    with able_to_run(jaxattn.HopperServingGemm()):
        few, many = (gemm(y, w, transpose_b=True, out_dtype="float32", batch_invariant=True) for y in (x[:3], x))
    np.testing.assert_array_equal(few, many[:3])
