"""What only a GPU has the time or the hardware for."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn import flash_attention
from tests.accuracy import assert_accurate
from tests.attention.cases import case, check, references
from tests.attention.families import portable_kernels

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("memory")]


@pytest.fixture(params=["dispatch", "portable"])
def dispatched_and_portable(request):
    with portable_kernels() if request.param == "portable" else contextlib.nullcontext():
        yield


families = pytest.mark.usefixtures("dispatched_and_portable")


def random(seed, *shape):
    return jax.jit(lambda: jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16))()


def run(q, k, v, d_out, **options):
    def step(q, k, v, d_out, options):
        out, pull = jax.vjp(functools.partial(flash_attention, **options), q, k, v)
        return out, pull(d_out)[0]

    return jax.jit(step)(q, k, v, d_out, options)


def check_last_rows(results, q, k, v, d_out, **options):
    tail = {"q": np.asarray(q[:, -64:]), "k": np.asarray(k), "v": np.asarray(v)}
    arrays = tail, np.asarray(d_out[:, -64:]), np.zeros((1, 64, q.shape[2]), np.float32)
    plain, exact, _ = references(case(**options), arrays, "highest")
    for name, got in zip(("out", "q"), results, strict=True):
        assert_accurate(name, got[:, -64:], plain[name], exact[name])


@families
def test_query_offsets_past_32_bits():
    q = jnp.tile(random(0, 1, 1025, 128, 128), (1, 128, 1, 1))
    k, v = random(1, 1, 16, 128, 128), random(2, 1, 16, 128, 128)
    check_last_rows(run(q, k, v, q), q, k, v, q)


@families
def test_mask_offsets_past_32_bits():
    q, k, v, d_out = (random(seed, 1, 46400, 1, 64) for seed in range(4))
    index = jnp.arange(46400)
    mask = jax.jit(lambda i: (i[:, None] * 7 + i) % 5 < 2)(index)
    check_last_rows(run(q, k, v, d_out, mask=mask), q, k, v, d_out, mask=np.asarray(mask[-64:]))


@families
@pytest.mark.parametrize(("batch", "heads"), [(65536, 1), (1, 65536)])
def test_more_programs_than_a_second_grid_axis_holds(batch, heads):
    check(case(batch, 2, heads=(heads, heads), dims=(16, 16)))


def test_deterministic_gradients_are_bit_identical():
    q, k, v = (random(seed, 8, 1024, 16, 64) for seed in range(3))
    gradient = jax.jit(jax.grad(lambda *x: (flash_attention(*x, deterministic_grad=True) * q).sum(), (0, 1, 2)))
    first = gradient(q, k, v)
    for _ in range(19):
        assert all(jnp.array_equal(x, y) for x, y in zip(first, gradient(q, k, v), strict=True))


def test_memory_is_linear():
    def step(q, k, v, d_out):
        out, pull = jax.vjp(functools.partial(flash_attention, causal=True), q, k, v)
        return out, pull(d_out)

    x = jax.ShapeDtypeStruct((1, 131072, 8, 128), jnp.bfloat16)
    memory = jax.jit(step).lower(x, x, x, x).compile().memory_analysis()
    needed = memory.argument_size_in_bytes + memory.output_size_in_bytes
    assert needed + memory.temp_size_in_bytes <= 1.5 * needed
