"""`write_pages`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from tests.serving.cases import E4M3, E8M0, FNUZ, chip, quantised

RANDOM = np.random.default_rng(0)
PAGES = RANDOM.normal(size=(5, 3, 2, 40)).astype(jnp.bfloat16)
X = (RANDOM.normal(size=(2, 4, 2, 40)) * 3).astype(jnp.bfloat16)
SLOTS = np.int32([[14, -1, 0, 15], [7, 2**31 - 1, -15, 8]])
KEPT = (SLOTS >= 0) & (SLOTS < 15)

both = pytest.mark.parametrize("implementation", [None, "triton"])


def written(pages, x):
    rows = np.array(pages).reshape(15, *pages.shape[2:])
    rows[SLOTS[KEPT]] = np.asarray(x)[KEPT]
    return rows.reshape(pages.shape)


def write(pages, x, implementation):
    with chip("sm90"):
        return jax.jit(functools.partial(jaxattn.write_pages, implementation=implementation))(pages, x, SLOTS)


@both
def test_rows_are_copied_and_bad_slots_skipped(implementation):
    np.testing.assert_array_equal(write(PAGES, X, implementation), written(PAGES, X))


@both
@pytest.mark.parametrize("scheme", [((None,), E4M3), ((16,), FNUZ, E8M0)], ids=["rows", "groups"])
def test_plain_rows_are_quantised_and_quantised_ones_copied(scheme, implementation):
    (pages, _), (x, _) = quantised(PAGES, *scheme), quantised(X, *scheme)
    copied, made = write(pages, x, implementation), write(pages, X, implementation)
    np.testing.assert_array_equal(np.float32(copied.values), np.float32(written(pages.values, x.values)))
    np.testing.assert_array_equal(np.float32(copied.scales), np.float32(written(pages.scales, x.scales)))
    np.testing.assert_allclose(np.float32(made.scales), np.float32(copied.scales), rtol=2**-22)
    # A quotient on a boundary may round either way, so compare the errors: the oracle's are the least possible.
    got, best = (np.abs(np.float64(each.dequantize()) - np.float64(written(PAGES, X))) for each in (made, copied))
    assert np.all(got <= best + 1e-5)


@both
def test_scales_of_the_whole_cache_stay_and_saturate(implementation):
    pages, _ = quantised(PAGES, (None, None, 1, None))
    got = write(pages, X, implementation)
    expected = np.clip(np.float32(X) / np.asarray(pages.scales), -448, 448).astype(E4M3)
    assert np.abs(np.float32(expected[KEPT])).max() == 448
    np.testing.assert_array_equal(got.scales, pages.scales)
    np.testing.assert_array_equal(np.float32(got.values), np.float32(written(pages.values, expected)))


@both
def test_vmap_writes_each_examples_own_pages(implementation):
    each = functools.partial(jaxattn.write_pages, implementation=implementation)
    got = jax.jit(jax.vmap(each, (0, 0, None)))(np.stack([PAGES, -PAGES]), np.stack([X, 2 * X]), SLOTS)
    np.testing.assert_array_equal(got, [written(PAGES, X), written(-PAGES, 2 * X)])
    with pytest.raises(ValueError, match="pages that the examples of a vmap share"):
        jax.vmap(each, (None, 0, 0))(PAGES, X, SLOTS)


def decode_loop(pages, x, table):
    def step(pages, position):
        pages = jaxattn.write_pages(pages, x, table[:, position // 16] * 16 + position % 16)
        return pages, jaxattn.paged_attention(x[:, None], pages, pages, table, jnp.full(len(x), position + 1))

    return jax.lax.scan(step, pages, jnp.arange(4))


@pytest.mark.parametrize("fp8", [False, True])
def test_no_step_of_a_decode_loop_copies_the_cache(fp8):
    pages, x = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((4096, 16, 2, 64), (3, 2, 64)))
    if fp8:
        pages = jax.eval_shape(lambda x: jaxattn.quantize(x, (None,)), pages)
    compiled = jax.jit(decode_loop, donate_argnums=0).lower(pages, x, np.zeros((3, 2), np.int32)).compile()
    memory, size = compiled.memory_analysis(), sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(pages))
    assert memory.alias_size_in_bytes == size and memory.temp_size_in_bytes < size / 20
    assert not re.search(r"\[4096,16,2,\d+\]\S* copy", compiled.as_text())
