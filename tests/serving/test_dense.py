"""`flash_attention` with few queries against a long cache, and on `Quantized` operands."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn import DecodeAttention, HopperAttention
from tests.attention import oracle
from tests.attention.cases import CASES, KEY, attend, case, check, documents, dropout_mask, ints
from tests.attention.families import sm90_kernels
from tests.serving.cases import E8M0, FNUZ, check_dense, chip, quantised

RANDOM = np.random.default_rng(1)
EVERYTHING = case(
    2,
    3,
    280,
    heads=(4, 2),
    dims=(32, 48),
    causal=True,
    scale=np.array(0.15, np.float32),
    window=(200, None),
    q_lengths=ints(3, 2),
    kv_lengths=ints(270, 140),
    segment_ids=(np.ones((2, 3), np.int32), documents(100, 180).repeat(2, 0)),
    mask=RANDOM.random((1, 4, 3, 280)) < 0.9,
    bias=RANDOM.normal(size=(2, 1, 3, 280)).astype(np.float32),
    alibi_slopes=np.float32([0.02, 0.01, 0, 0.03]),
    softcap=5.0,
    sinks=np.float32([1, 0, -1, 2]),
    dropout_rate=0.1,
    dropout_key=KEY,
    lse_gradient=True,
)


def kernels(*shapes, arch="sm90", **options):
    q, kv = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes)
    return jaxattn.explain(lambda *x: jaxattn.flash_attention(*x, causal=True, **options), q, kv, kv, arch=arch)


@pytest.mark.parametrize("arch", ["sm90", "gfx942"])
def test_few_queries_go_to_the_decode_kernel_and_fill_the_chip(arch):
    walk, merge = kernels((1, 4, 32, 128), (1, 32768, 8, 128), arch=arch)
    assert (walk.kernel, merge.kernel) == ("attention_decode", "attention_decode_merge")
    assert walk.programs >= {"sm90": 132, "gfx942": 304}[arch] // 8 * 8  # Each KV head has as many.
    assert "decode" not in kernels((1, 17, 32, 128), (1, 32768, 8, 128), arch=arch)[0].kernel


def test_equal_sequences_that_fill_the_chip_need_no_merge():
    assert [record.kernel for record in kernels((32, 1, 32, 128), (32, 8192, 8, 128))] == ["attention_decode"]


def test_every_option_and_its_gradients_with_the_decode_kernel():
    with chip("gfx942"):
        check(EVERYTHING, config=DecodeAttention(16, 32, 4, 1, shares=4))


@pytest.mark.parametrize(
    "decoding",
    [
        case(2, 2, 300, heads=(2, 1), dims=(16, 16), window=(90, 40), q_offset=ints(100, -50), dtype=jnp.float16),
        case(1, 5, 400, dims=(16, 16), cu_seqlens=(ints(0, 1, 1, 4), ints(0, 140, 200, 390)), causal=True),
    ],
    ids=["window", "packed"],
)
def test_decode_by_the_rule(decoding):
    inputs = decoding.arrays()[0]
    with chip("gfx942"):
        got = jax.jit(lambda x: attend(x, decoding.options, implementation="triton"))(inputs)
    check_dense(got, *(x.astype(np.float64) for x in inputs.values()), decoding.options, decoding.dtype)


@pytest.mark.parametrize(
    "how", [{"kv_lengths": ints(70)}, {"mask": np.arange(2**14)[None] < 70}], ids=["lengths", "mask"]
)
def test_the_work_follows_the_keys_in_use(how, monkeypatch):
    if jax.default_backend() != "cpu":
        pytest.skip("counts the interpreter's products")
    from jaxattn.lowering.runtime import interpreter

    products, matmul = [], np.matmul
    monkeypatch.setattr(interpreter.np, "matmul", lambda *x: products.append(1) or matmul(*x))
    q, k = np.ones((1, 1, 2, 16), np.float16), np.ones((1, 2**14, 1, 16), np.float16)
    jaxattn.flash_attention(q, k, k, **how, config=DecodeAttention(block_k=64, shares=8)).block_until_ready()
    assert len(products) == 4  # Two for each of two blocks


ROWS = ((None,),)
PREFILL = case(1, 70, 100, heads=(2, 1), dims=(32, 32), causal=True)


@pytest.mark.parametrize(
    ("problem", "schemes", "where", "how"),
    [
        (CASES["everything-64"], (ROWS, ROWS, ROWS), "sm90", {"implementation": "triton"}),
        (PREFILL, (((32, 1, None), FNUZ, E8M0), ((None,) * 4, FNUZ), None), "gfx942", {"implementation": "triton"}),
        (PREFILL, (None, ((16,),), ((None, None, None),)), "sm90", {}),
        (CASES["everything-64"], (ROWS, ROWS, None), None, {}),
        (PREFILL, (((16,),), ROWS, ROWS), None, {"config": HopperAttention()}),
        (EVERYTHING, (ROWS, ROWS, ((64, None, 16), FNUZ)), "sm90", {"config": DecodeAttention(stages=1, shares=2)}),
    ],
    ids=["fp8-products", "coarse-scales", "plain", "sm90-fp8-products", "sm90-widened", "decode"],
)
def test_quantized_operands(problem, schemes, where, how):
    pairs = [
        quantised(x, *scheme) if scheme else (x, x.astype(np.float64))
        for x, scheme in zip(problem.arrays()[0].values(), schemes, strict=True)
    ]
    inputs, numbers = zip(*pairs, strict=True)
    with chip(where) if where else sm90_kernels():
        got = jax.jit(lambda x: attend(x, problem.options, **how))(dict(zip("qkv", inputs, strict=True)))
    keep = dropout_mask(problem, problem.kv_size) if "dropout_rate" in problem.options else None
    check_dense(got, *numbers, problem.options, jnp.bfloat16, keep)


def test_fp8_scales_may_be_zero_or_negative():
    """The sm90 kernel folds a query's scale into the softmax, where a positive factor is usual."""
    problem = case(1, 130, 500, heads=(2, 1), causal=True)
    inputs, numbers = {}, []
    for name, x in problem.arrays()[0].items():
        plain, exact = quantised(x, (None,))
        signs = np.random.default_rng(0).choice(np.float32([1, -1, 0]), plain.scales.shape)
        inputs[name] = jaxattn.Quantized(plain.values, plain.scales * signs, plain.block)
        numbers.append(exact * signs)
    with sm90_kernels():
        got = jax.jit(lambda x: attend(x, problem.options, config=HopperAttention(lazy_softmax=True)))(inputs)
    check_dense(got, *numbers, problem.options, jnp.bfloat16)


HEADS = (None, 1, None)


@pytest.mark.parametrize(
    ("problem", "block"),
    [
        (case(2, 130, 300, heads=(2, 1), dims=(64, 48), causal=True, kv_lengths=ints(300, 140), q_gain=2), HEADS),
        *(
            pytest.param(problem, block, marks=pytest.mark.gpu)
            for problem, block in [
                (case(1, 700, heads=(4, 2), dims=(128, 128), causal=True, q_gain=4), (None,)),
                (case(1, 300, heads=(4, 2), dims=(96, 96), sinks=np.float32([0, 1, 2, 3]), softcap=9.0), (None,) * 4),
                (case(1, 200, 400, dims=(128, 128), alibi_slopes=np.float32([0.1, 0]), window=(90, 9)), (64, 1, None)),
                (case(1, 128, 2**17, heads=(1, 1), dims=(128, 128)), HEADS),
            ]
        ),
    ],
)
def test_values_with_a_scale_for_each_head_are_multiplied_in_fp8(problem, block):
    """Their mean is not 0, so that sums which lose their small terms show."""
    q, k, v = problem.arrays()[0].values()
    inputs, numbers = zip(quantised(q, block), quantised(k, block), quantised(v + 0.25, HEADS), strict=True)
    config = HopperAttention()
    with sm90_kernels():
        run = jax.jit(lambda *x: attend(dict(zip("qkv", x, strict=True)), problem.options, config=config))
        out, lse = run(*inputs)
    assert jaxattn.explain(run, *inputs, arch="sm90")[0].kernel == "attention_transpose_values"
    zeros = np.zeros(out.shape)
    exact, _ = oracle.exact(dict(zip("qkv", numbers, strict=True)), problem.options, zeros, zeros[..., 0])
    # Rounding to e4m3 errs by 2.7% of a weight, in the root mean square. A long row averages that out.
    limit = 0.027 if k.shape[1] < 2**17 else 0.005
    assert np.linalg.norm(np.float64(out) - exact["out"]) < limit * np.linalg.norm(exact["out"])
    np.testing.assert_allclose(lse, exact["lse"], atol=0.01)


def test_a_sink_does_not_round_the_other_blocks_fp8_weights_away():
    q, k, v = (np.ones((1, size, 1, 32)) for size in (128, 512, 512))
    k[:, 1:], v[:, :128] = 0, 0
    inputs = [quantised(x, HEADS)[0] for x in (q, k, v)]
    with sm90_kernels():
        out = jax.jit(lambda *x: jaxattn.flash_attention(*x, scale=0.5, config=HopperAttention()))(*inputs)
    np.testing.assert_allclose(np.float64(out), 384 / (np.exp(16) + 511), rtol=2**-7)


def test_it_takes_what_qk_norm_rope_quant_returns():
    def layer(q, k, v, table):
        dtype = jaxattn.fp8_dtype()
        q, k = jaxattn.qk_norm_rope_quant(q, k, table, table, q_dtype=dtype, k_dtype=dtype)
        return jaxattn.flash_attention(q, k, v, causal=True)

    x, table = jax.ShapeDtypeStruct((1, 4096, 8, 128), jnp.float16), jax.ShapeDtypeStruct((4096, 64), jnp.float32)
    assert jax.eval_shape(layer, x, x, x, table).dtype == jnp.float16
    for arch, native in (("sm90", True), ("gfx942", True), ("sm80", False)):
        assert ("q·k in FP8" in jaxattn.explain(layer, x, x, x, table, arch=arch)[-1].reason) == native
