"""RoPE and quantisation in float64 NumPy. It shares no code with the package."""

import ml_dtypes
import numpy as np

E4M3, FNUZ, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e8m0fnu


def f64(x):
    return np.asarray(x).astype(np.float64)


def rotate(x, cos, sin, positions=None, interleaved=False, rotate="first"):
    x, cos, sin = f64(x), f64(cos), f64(sin)
    positions = np.broadcast_to(np.arange(x.shape[-3]) if positions is None else positions, x.shape[:-2])
    half = cos.shape[1]
    start = 0 if rotate == "first" else x.shape[-1] - 2 * half
    first = start + (2 if interleaved else 1) * np.arange(half)
    second = first + (1 if interleaved else half)
    y = x.copy()
    for token, position in np.ndenumerate(positions):
        if position >= 0:
            c, s = (cos[position], sin[position]) if position < len(cos) else (np.nan, np.nan)
            a, b = x[token][:, first], x[token][:, second]
            y[token][:, first], y[token][:, second] = a * c - b * s, a * s + b * c
    return y


def fused(x, weight, cos, sin, norm=True, eps=1e-6, **turning):
    x = f64(x)
    if norm:
        x = x / np.sqrt((x**2).mean(-1, keepdims=True) + eps)
    return rotate(x if weight is None else x * f64(weight), cos, sin, **turning)


def fused_gradients(cotangent, x, weight, cos, sin, norm=True, eps=1e-6, **turning):
    x, grad = f64(x), rotate(cotangent, cos, -f64(sin), **turning)
    rms = np.sqrt((x**2).mean(-1, keepdims=True) + eps) if norm else 1.0
    weight_grad = (grad * x / rms).reshape(-1, x.shape[-1]).sum(0)
    grad = grad if weight is None else grad * f64(weight)
    return grad / rms - norm * x * (grad * x).mean(-1, keepdims=True) / rms**3, weight_grad


def _sizes(shape, block):
    return [size or n for size, n in zip((1,) * (len(shape) - len(block)) + tuple(block), shape, strict=True)]


def spread(scales, shape, block):
    return f64(scales)[np.ix_(*(np.arange(n) // size for n, size in zip(shape, _sizes(shape, block), strict=True)))]


def scales(x, block, dtype, scale_dtype=np.float32):
    amax = np.abs(f64(x))
    for axis, size in enumerate(_sizes(amax.shape, block)):
        amax = np.maximum.reduceat(amax, np.arange(0, amax.shape[axis], size), axis)
    exact = np.maximum(amax, 1e-12) / float(ml_dtypes.finfo(dtype).max)
    return 2.0 ** np.ceil(np.log2(exact)) if scale_dtype == E8M0 else exact


def steps(values, dtype):
    """Signed counts of FP8 steps from zero: to nearest even, saturating."""
    grid = f64(np.arange(128, dtype=np.uint8).view(dtype))
    grid = grid[np.isfinite(grid)]
    return np.sign(values) * np.rint(np.interp(np.abs(values), grid, np.arange(len(grid))))


def assert_quantised(got, exact, block, dtype, scale_dtype=np.float32, given=None):
    """Every value is within one FP8 step of the oracle's, and at least 99% are the same."""
    assert (got.block, got.dtype, got.scales.dtype, got.shape) == (block, dtype, scale_dtype, exact.shape)
    expected = scales(exact, block, dtype, scale_dtype) if given is None else f64(given)
    assert got.scales.shape == expected.shape
    if scale_dtype == E8M0 or given is not None:
        np.testing.assert_array_equal(f64(got.scales), expected)
    else:  # A sum, a root, and four products and sums in fp32.
        np.testing.assert_allclose(f64(got.scales), expected, rtol=8 * np.finfo(np.float32).eps)
    scaled = f64(exact) / spread(expected, exact.shape, block)
    if given is None and scale_dtype == E8M0:
        assert not (np.abs(scaled) > float(ml_dtypes.finfo(dtype).max)).any()
    values = f64(got.values)
    np.testing.assert_array_equal(np.isnan(values), np.isnan(scaled))
    distance = np.abs(steps(values, dtype) - steps(scaled, dtype))[~np.isnan(scaled)]
    assert distance.max() <= 1
    assert (distance == 0).mean() >= 0.99, f"only {(distance == 0).mean():.2%} of the values are exact"
