"""`quantize`, `Quantized` and `fp8_dtype`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn import QuantizeConfig, Quantized, explain, fp8_dtype, quantize
from jaxattn.lowering.runtime import target
from tests.rope import oracle
from tests.rope.oracle import E4M3, E8M0, FNUZ, f64

IMPLEMENTATIONS = pytest.mark.parametrize("implementation", ["xla", "triton"])
FLAVOURS = pytest.mark.parametrize("dtype", [E4M3, FNUZ])


def wide(shape, dtype=jnp.bfloat16):
    """Sizes that differ a lot, so that a wrong scale shows and some values are subnormal in FP8."""
    rng = np.random.default_rng(0)
    return (rng.normal(size=shape) * np.exp2(rng.uniform(-10, 8, shape))).astype(dtype)


def jitted(x, block, scales=None, **options):
    return jax.jit(lambda x, scales: quantize(x, block, scales=scales, **options))(x, scales)


@IMPLEMENTATIONS
@pytest.mark.parametrize(
    ("shape", "block", "x_dtype", "dtype", "scale_dtype"),
    [
        ((3, 5, 80), (None,), jnp.bfloat16, E4M3, np.float32),
        ((37, 300), (128,), np.float16, FNUZ, E8M0),
        ((1000,), (24,), np.float32, FNUZ, np.float32),
        ((2, 130, 200), (128, 128), jnp.bfloat16, E4M3, E8M0),
        ((2, 50, 33), (None, 1), jnp.bfloat16, FNUZ, np.float32),
        ((9, 20), (4, 100), np.float32, E4M3, np.float32),
        ((200, 300), (None, None), jnp.bfloat16, E4M3, np.float32),
        ((3, 5, 4, 40), (2, None, 1, 16), np.float16, FNUZ, E8M0),
    ],
)
def test_blocks(shape, block, x_dtype, dtype, scale_dtype, implementation):
    x = wide(shape, x_dtype)
    got = jitted(x, block, dtype=dtype, scale_dtype=scale_dtype, implementation=implementation)
    oracle.assert_quantised(got, x, block, dtype, scale_dtype)
    exact = f64(got.values) * oracle.spread(got.scales, shape, block)
    np.testing.assert_array_equal(jax.jit(Quantized.dequantize)(got), exact.astype(np.float32))


@IMPLEMENTATIONS
@FLAVOURS
def test_a_round_trip_in_one_program_keeps_its_rounding(dtype, implementation):
    x, how = wide((4, 64)), {"dtype": dtype, "scale_dtype": E8M0, "implementation": implementation}
    got = jax.jit(lambda x: quantize(x, (32,), **how).dequantize())(x)
    np.testing.assert_array_equal(got, jitted(x, (32,), **how).dequantize())


@IMPLEMENTATIONS
@FLAVOURS
@pytest.mark.parametrize("scale_dtype", [np.float32, E8M0])
def test_extreme_values_stay_finite(dtype, scale_dtype, implementation):
    rows = [[-0.0, -0.0], [-1e-30, -1e-30], [0, 0], [3e38, -3e38], [-3e38, -1e-30], [1, -0.0], [1, -1e-30]]
    x = np.tile(np.float32(rows), 8)
    got = jitted(x, (None,), dtype=dtype, scale_dtype=scale_dtype, implementation=implementation)
    oracle.assert_quantised(got, x, (None,), dtype, scale_dtype)
    assert np.isfinite(f64(got.values)).all() and np.isfinite(got.dequantize()).all() and (f64(got.scales) > 0).all()


@IMPLEMENTATIONS
@FLAVOURS
def test_every_rounding_boundary_is_exact_and_large_values_saturate(dtype, implementation):
    every = np.arange(2**16, dtype=np.uint16).view(jnp.bfloat16).astype(np.float32)
    near = every[(np.abs(every) > 2.0**-13) & (np.abs(every) < 1024)]
    x = np.concatenate([near, np.nextafter(near, 0), np.nextafter(near, 2 * near), np.float32([3e38, -3e38, np.nan])])
    got = jitted(x, (None,), np.ones(1, np.float32), dtype=dtype, implementation=implementation)
    np.testing.assert_array_equal(oracle.steps(f64(got.values), dtype), oracle.steps(f64(x), dtype))


@IMPLEMENTATIONS
@FLAVOURS
def test_e8m0_scales_round_up_from_the_smallest_excess(dtype, implementation):
    fits = np.float32(jnp.finfo(dtype).max) * np.exp2(np.arange(-40, 119, dtype=np.float32))
    x = np.stack([np.nextafter(fits, 0), fits, np.nextafter(fits, np.inf)], 1)
    got = jitted(x, (1,), dtype=dtype, scale_dtype=E8M0, implementation=implementation)
    np.testing.assert_array_equal(np.log2(f64(got.scales)), np.arange(-40, 119)[:, None] + [0, 0, 1])


@IMPLEMENTATIONS
@pytest.mark.parametrize("scale_dtype", [np.float32, E8M0])
def test_nan_and_infinity_spoil_only_their_own_block(scale_dtype, implementation):
    x = np.float32([[1, np.nan, 2, 3], [4, 5, -np.inf, 6]])
    got = jitted(x, (2,), scale_dtype=scale_dtype, implementation=implementation).dequantize()
    np.testing.assert_array_equal(np.isnan(got), [[True, True, False, False], [False, False, True, True]])


@IMPLEMENTATIONS
@FLAVOURS
def test_given_scales_make_nan_of_an_infinity_and_of_a_scale_of_zero(dtype, implementation):
    x, scales = np.float32([[np.inf, -np.inf, 1e9, 1], [1, 0, -1, 2]]), np.float32([[0.5], [0]])
    got = jitted(x, (None,), scales, dtype=dtype, implementation=implementation).dequantize()
    np.testing.assert_array_equal(got, [[np.nan, np.nan, float(jnp.finfo(dtype).max) / 2, 1], [np.nan] * 4])


@IMPLEMENTATIONS
@pytest.mark.parametrize(("given", "kept"), [(jnp.bfloat16, np.float32), (E8M0, E8M0)])
def test_given_scales(given, kept, implementation):
    x, scales = wide((2, 6, 70)), np.random.default_rng(1).uniform(0.01, 2, (2, 2, 3)).astype(given)
    got = jitted(x, (4, 32), scales, dtype=FNUZ, implementation=implementation)
    oracle.assert_quantised(got, x, (4, 32), FNUZ, kept, given=scales)


@pytest.mark.parametrize("implementation", ["triton", None])
def test_vmap(implementation):
    x, scales = wide((5, 3, 32)), np.float32([0.3, 2, 7]).reshape(3, 1, 1)
    one = functools.partial(quantize, block=(None, None), dtype=E4M3, implementation=implementation)
    oracle.assert_quantised(jax.vmap(one, 1)(x), x.swapaxes(0, 1), (None, None), E4M3)
    shared = jax.vmap(lambda scales: one(x[0], scales=scales))(scales)
    oracle.assert_quantised(shared, np.stack([x[0]] * 3), (None, None), E4M3, given=scales)


def test_shard_map_and_a_forced_config():
    x, mesh = wide((4, 256)), jax.sharding.Mesh(np.array(jax.devices()[:2]), ("rows",))
    local = functools.partial(quantize, block=(32,), dtype=E4M3, config=QuantizeConfig(128, 2))
    specs = Quantized(jax.P("rows"), jax.P("rows"), (32,))
    got = jax.jit(jax.shard_map(local, mesh=mesh, in_specs=jax.P("rows"), out_specs=specs))(x)
    oracle.assert_quantised(got, x, (32,), E4M3)


@IMPLEMENTATIONS
@pytest.mark.parametrize(
    ("shape", "block", "scales"), [((0, 8), (4,), (0, 2)), ((3, 0), (None,), (3, 1)), ((0, 8), (None, 4), (1, 2))]
)
def test_empty_arrays(shape, block, scales, implementation):
    got = jitted(np.zeros(shape, np.float32), block, implementation=implementation)
    assert (got.dequantize().shape, got.scales.shape) == (shape, scales)


@pytest.mark.parametrize("implementation", ["xla", None])
def test_there_is_no_derivative(implementation):
    def round_trip(x):
        return quantize(x, (None,), scale_dtype=E8M0, implementation=implementation).dequantize().sum()

    x = wide((2, 8), np.float32)
    for derivative in (jax.grad(round_trip), jax.jacfwd(round_trip), jax.vmap(jax.grad(round_trip))):
        with pytest.raises(TypeError, match="a Quantized result has no derivative"):
            jax.jit(derivative)(x)
    straight_through = jax.grad(lambda x: x.sum() + jax.lax.stop_gradient(round_trip(x) - x.sum()))
    np.testing.assert_array_equal(jax.jit(straight_through)(x), np.ones_like(x))


@pytest.mark.parametrize(("arch", "dtype"), [("gfx942", FNUZ), ("gfx950", E4M3), ("gfx90a", E4M3), ("sm90", E4M3)])
def test_the_architecture_sets_only_the_default_flavour(arch, dtype):
    x = jax.ShapeDtypeStruct((4, 128), jnp.bfloat16)
    with target.assume(arch):
        assert fp8_dtype() == dtype
        for asked in (None, E4M3, FNUZ):
            assert jax.eval_shape(functools.partial(quantize, block=(None,), dtype=asked), x).dtype == (asked or dtype)
    assert [record.kernel for record in explain(lambda x: quantize(x, (32,)), x, arch=arch)] == ["quantize_blocks"]


@FLAVOURS
def test_a_chip_with_its_own_cast_writes_both_flavours(dtype):
    x = wide((8, 64))
    with target.assume("gfx942"):
        oracle.assert_quantised(jitted(x, (32,), dtype=dtype, implementation="triton"), x, (32,), dtype)


def test_quantized_is_a_pytree_with_a_static_block():
    array = Quantized(np.full((2, 3, 4), 2, E4M3), np.full((2, 3, 1), 0.25), [None])
    assert (array.shape, array.ndim, array.dtype, array.block) == ((2, 3, 4), 3, E4M3, (None,))
    assert [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(array)] == [".values", ".scales"]
    numbers = jax.vmap(lambda x: x.dequantize(jnp.bfloat16), [Quantized(1, 1, (None,))])(array)
    assert numbers.dtype == jnp.bfloat16
    np.testing.assert_array_equal(numbers, np.full((3, 2, 4), 0.5))


@pytest.mark.parametrize("scale_dtype", [np.float32, E8M0])
def test_scales_need_not_fit_the_dequantised_type(scale_dtype):
    array = Quantized(np.array([2.0**-9, 0, 256], E4M3), np.array([2.0**24, 2.0**100, 2.0**-30], scale_dtype), (1,))
    np.testing.assert_array_equal(array.dequantize(np.float16), np.float16([2.0**15, 0, 2.0**-22]), strict=True)


X, VALUES, SCALES = np.ones((4, 8), np.float32), np.ones((4, 8), E4M3), np.ones((4, 1), np.float32)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (TypeError, "block must be a tuple", lambda: quantize(X, 4)),
        (TypeError, "block must be a tuple", lambda: quantize(X, (4.0,))),
        (ValueError, "each positive or None", lambda: quantize(X, (0,))),
        (ValueError, "at least one size", lambda: quantize(X, ())),
        (ValueError, "at most one size for each axis", lambda: quantize(X, (1, 1, 1))),
        (TypeError, "dtype must be float8_e4m3fn or .*, got int16", lambda: quantize(X, (4,), dtype="i2")),
        (TypeError, "dtype must be .* got 'fp8'", lambda: quantize(X, (4,), dtype="fp8")),
        (TypeError, "x is a bare", lambda: quantize(VALUES, (4,))),
        (ValueError, r"scales must have shape \(4, 2\).*got \(4, 1\)", lambda: quantize(X, (4,), scales=SCALES)),
        (TypeError, "must be of scale_dtype", lambda: quantize(X, (8,), scales=SCALES, scale_dtype=E8M0)),
        (ValueError, r"elements must be one of \(128,", lambda: quantize(X, (4, 8), config=QuantizeConfig(16, 2))),
        (TypeError, "values must be an array of float8_e4m3fn", lambda: Quantized(X, SCALES, (None,))),
        (TypeError, "scales must be an array of float32", lambda: Quantized(VALUES, 1.0, (None, None))),
        (ValueError, r"scales must have shape \(1, 1\)", lambda: Quantized(VALUES, SCALES, (None, None))),
        (TypeError, "dtype must be a floating", lambda: Quantized(VALUES, SCALES, (8,)).dequantize(jnp.int32)),
    ],
)
def test_bad_arguments(error, message, call):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.gpu
@pytest.mark.parametrize("block", [(128,), (128, 128), (None, None)])
@pytest.mark.xdist_group("memory")
def test_offsets_past_32_bits(block):
    tail = wide((128, 4096))

    @jax.jit
    def last(tail):
        got = quantize(jnp.zeros((2**19 + 128, 4096), tail.dtype).at[-128:].set(tail), block, dtype=E4M3)
        return Quantized(got.values[-128:], got.scales[-128 if len(block) == 1 else -1 :], block)

    oracle.assert_quantised(last(tail), tail, block, E4M3)
