"""The error rule: at most twice the error of plain JAX in the same dtype, plus one rounding step."""

import jax
import jax.numpy as jnp
import numpy as np


def assert_accurate(name, got, plain, exact, *, dtype=None, terms=0.0, cancelled=0.0):
    """The step is that of `dtype`, by default the result's, at the size of the largest exact value.

    Two kinds of result are much smaller than what was rounded to make them. For a sum of many rounded terms, give
    their root sum of squares as `terms`. Where fp32 terms cancel exactly, give their size as `cancelled`.
    """
    step = float(jnp.finfo(dtype or got.dtype).eps)
    got, plain, exact = (np.asarray(x, np.float64) for x in (got, plain, exact))
    assert got.shape == exact.shape, f"{name} has shape {got.shape}, expected {exact.shape}"
    finite = np.isfinite(exact)
    np.testing.assert_array_equal(got[~finite], exact[~finite], err_msg=name)
    got, plain, exact = got[finite], plain[finite], exact[finite]
    error, plain_error = (np.abs(x - exact).max(initial=0) for x in (got, plain))
    rounding = max(step * np.abs(exact).max(initial=terms), np.finfo(np.float32).eps * cancelled)
    limit = 2 * plain_error + rounding
    assert np.isfinite(limit), f"{name}: plain JAX is not finite, so it sets no limit"
    assert error <= limit, f"{name}: error {error:.3g} is over {limit:.3g}; plain JAX has {plain_error:.3g}"


def assert_same(got, expected):
    """The two differ only in the order of their fp32 sums."""
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert x.shape == y.shape
        x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
        size = np.abs(y[np.isfinite(y)]).max(initial=0)
        np.testing.assert_allclose(x, y, rtol=0, atol=32 * np.finfo(np.float32).eps * size, equal_nan=False)
