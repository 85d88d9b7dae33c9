"""Arrays of more than 2³¹ elements, and results that must repeat."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn import moe, ragged_dot
from jaxattn.tools.workloads.moe import Moe

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("memory")]
both_families = pytest.mark.parametrize("implementation", ["triton", "portable"])


def marked(*shape):
    """Each row or matrix is filled with a number from 1 to 7."""
    return (jax.lax.broadcasted_iota(jnp.int32, shape, 0) % 7 + 1).astype(jnp.bfloat16)


@both_families
@pytest.mark.parametrize(("groups", "m", "k", "n"), [(2, 2**21 + 512, 1024, 1024), (130, 130 * 200, 4096, 4096)])
def test_ragged_dot(groups, m, k, n, implementation):
    """Only the last 8 rows have a cotangent, so that every sum is exact."""
    product = functools.partial(ragged_dot, group_sizes=np.full(groups, m // groups), implementation=implementation)

    @jax.jit
    def ends():
        out, pull = jax.vjp(product, marked(m, k), marked(groups, k, n))
        da, db = pull((jax.lax.broadcasted_iota(jnp.int32, (m, n), 0) >= m - 8).astype(jnp.bfloat16))
        return out[-8:], da[-8:], db[-1, -8:]

    rows, weight = np.arange(m - 8, m)[:, None] % 7 + 1, (groups - 1) % 7 + 1
    for got, expected in zip(ends(), (rows * weight * k, weight * n, rows.sum()), strict=True):
        np.testing.assert_array_equal(np.float32(got), np.broadcast_to(expected, got.shape))


@both_families
def test_moe(implementation):
    """The last tokens go to the last expert, and must get what they get alone."""
    tokens, d = 2**18 + 64, 4096

    @functools.partial(jax.jit, static_argnums=0)
    def ends(first):
        x, experts = marked(tokens, d)[first:], (jnp.arange(first, tokens)[:, None] >= tokens - 64) * jnp.int32([1, 1])
        run = functools.partial(moe, experts=experts, implementation=implementation)
        y, pull = jax.vjp(
            lambda x, up, down: run(x, up, down, weights=jnp.ones(experts.shape)),
            x,
            marked(2, d, 128) / d,
            marked(2, 64, d) / 64,
        )
        dx, d_up, d_down = pull(x)
        return y[-64:], dx[-64:], d_up[1], d_down[1]

    for got, alone in zip(ends(0), ends(tokens - 64), strict=True):
        np.testing.assert_allclose(np.float32(got), np.float32(alone), rtol=2**-7)


def test_moe_repeats_bit_for_bit():
    call = Moe(4096, 512, 256, 16, 4, bias=True, grad=True)
    run, x = jax.jit(call.run), call.sample()
    first = run(x)
    for _ in range(10):
        jax.tree.map(np.testing.assert_array_equal, run(x), first)
