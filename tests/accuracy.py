"""The error rule: at most twice the error of plain JAX in the same dtype, plus one rounding step."""

import jax.numpy as jnp
import numpy as np


def assert_accurate(name, got, plain, exact, *, cancelled=0.0):
    """`cancelled` is the size of the fp32 terms that cancel in `exact`, where that is far above the result's own."""
    step = float(jnp.finfo(got.dtype).eps)
    got, plain, exact = (np.asarray(x, np.float64) for x in (got, plain, exact))
    assert got.shape == exact.shape, f"{name} has shape {got.shape}, expected {exact.shape}"
    finite = np.isfinite(exact)
    np.testing.assert_array_equal(got[~finite], exact[~finite], err_msg=name)
    got, plain, exact = got[finite], plain[finite], exact[finite]
    error, plain_error = (np.abs(x - exact).max(initial=0) for x in (got, plain))
    rounding = max(step * np.abs(exact).max(initial=0), np.finfo(np.float32).eps * cancelled)
    limit = 2 * plain_error + rounding
    assert error <= limit, f"{name}: error {error:.3g} is over {limit:.3g}; plain JAX has {plain_error:.3g}"
