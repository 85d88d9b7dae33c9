"""`write_pages` and `page_slots`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from tests.serving.cases import E4M3, E8M0, FNUZ, chip, quantised
from tests.sharding import meshes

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
def test_operands_may_be_slices_of_larger_arrays(implementation):
    def second_layer(pages, x):
        return jaxattn.write_pages(pages[1], x[1], SLOTS, implementation=implementation), pages

    layers = np.stack([-PAGES, PAGES])
    with chip("sm90"):
        got, kept = jax.jit(second_layer)(layers, np.stack([-X, X]))
    np.testing.assert_array_equal(got, written(PAGES, X))
    np.testing.assert_array_equal(kept, layers)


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


@both
@pytest.mark.parametrize("block", [(None,), (None, None, 1, None)], ids=["token", "fixed"])
@pytest.mark.parametrize("dtype", [E4M3, FNUZ])
def test_an_infinity_is_not_stored_as_a_number(dtype, block, implementation):
    x = X.copy()
    x[0, 0, 0, 3], x[0, 2, 1, 5] = np.inf, -np.inf
    got = np.asarray(write(quantised(PAGES, block, dtype)[0], x, implementation).dequantize())
    bad = written(np.zeros(PAGES.shape, bool), np.isinf(x))
    np.testing.assert_array_equal(
        np.isnan(got), bad if len(block) > 1 else np.broadcast_to(bad.any(-1)[..., None], bad.shape)
    )


@pytest.mark.parametrize("implementation", ["xla", "triton", None])
@pytest.mark.parametrize("block", [None, (None,), (None, None, 1, None)])
def test_empty_axes_leave_the_pages_as_they_are(block, implementation):
    cases = [(PAGES, X[:0]), (PAGES, X[:, :0]), (PAGES[:0], X), (PAGES[:, :0], X)]
    cases += [(PAGES[:, :, :0], X[:, :, :0]), (PAGES[..., :0], X[..., :0])]

    @jax.jit
    def before_and_after():
        caches = [jaxattn.quantize(pages, block) if block else pages for pages, _ in cases]
        write = functools.partial(jaxattn.write_pages, implementation=implementation)
        return caches, [write(c, x, np.zeros(x.shape[:2], int)) for c, (_, x) in zip(caches, cases, strict=True)]

    jax.tree.map(lambda a, b: np.testing.assert_array_equal(np.float32(a), np.float32(b)), *before_and_after())


def test_plain_jax_differentiates_plain_pages_and_refuses_quantised_ones():
    def total(x, pages):
        pages = jaxattn.write_pages(pages, x, SLOTS, implementation="xla")
        return (pages.dequantize() if isinstance(pages, jaxattn.Quantized) else pages).sum()

    gradient = jax.jit(jax.grad(total))
    np.testing.assert_array_equal(gradient(X, PAGES), np.broadcast_to(KEPT[..., None, None], X.shape))
    with pytest.raises(TypeError, match="a Quantized result has no derivative"):
        gradient(X, quantised(PAGES, (None,))[0])


TABLE = np.int32([[4, 0, 2], [3, -1, 2**30], [5, 1, -(2**31)]])


def slots_by_hand(sequences, positions):
    def slot(sequence, position):
        page = int(TABLE[sequence, position // 3]) if sequence >= 0 and 0 <= position < 9 else -1
        return page * 3 + position % 3 if 0 <= page < 5 else -1

    return np.vectorize(slot)(sequences, positions)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_slots_are_inside_the_cache_or_minus_one(dtype):
    limits = np.iinfo(dtype)
    positions = np.tile(np.array([*range(-4, 11), limits.min, limits.max, limits.max // 2 + 2], dtype), (3, 1))
    expected = slots_by_hand(np.arange(3)[:, None], positions)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        got = jaxattn.page_slots(TABLE.astype(dtype), positions, PAGES)
    assert got.dtype == np.int32
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(jax.jit(jaxattn.page_slots)(TABLE, positions[:, 5], PAGES), expected[:, 5])


@pytest.mark.parametrize(
    ("bounds", "sequences"), [([1, 3, 3, 5], [-1, 0, 0, 2, 2, -1]), ([0, 2, 4, 0], [0, 0, 1, 1, -1, -1])]
)
def test_slots_of_packed_tokens(bounds, sequences):
    positions = np.int32([0, 1, 2, 2, 4, 0])
    got = jax.jit(jaxattn.page_slots)(TABLE, positions, PAGES, cu_seqlens=np.int32(bounds))
    np.testing.assert_array_equal(got, slots_by_hand(sequences, positions))


@pytest.mark.parametrize("kind", meshes.TYPES)
@pytest.mark.parametrize("specs", [("x", "x"), (None, "x"), ("x", None)])
def test_slots_on_a_mesh(kind, specs):
    positions = np.int32([[1, 8], [2, 3], [4, -1]])
    arrays = meshes.put((TABLE, positions), tuple(map(jax.P, specs)), meshes.mesh(kind, (3, 1)))
    for find in (jaxattn.page_slots, jax.jit(jaxattn.page_slots)):
        np.testing.assert_array_equal(find(*arrays, PAGES), slots_by_hand(np.arange(3)[:, None], positions))


@pytest.mark.parametrize(("table", "positions"), [((3, 0), (3, 2)), ((0, 3), (0,)), ((3, 3), (3, 0))])
def test_slots_of_empty_axes(table, positions):
    got = jaxattn.page_slots(np.zeros(table, int), np.zeros(positions, int), PAGES)
    np.testing.assert_array_equal(got, np.full(positions, -1, np.int32), strict=True)


@pytest.mark.parametrize(
    ("error", "message", "change"),
    [
        (ValueError, r"block_table must have shape \[B, max_pages\]", {"block_table": TABLE[0]}),
        (ValueError, r"positions must have shape \[3\] or \[3, S\]", {"positions": np.arange(2)}),
        (TypeError, "positions must be of integer type", {"positions": np.ones(3)}),
        (TypeError, "pages must be the cache", {"pages": 16}),
        (ValueError, r"cu_seqlens must have shape \(4,\)", {"cu_seqlens": np.arange(3)}),
        (ValueError, r"positions must have shape \[T\]", {"cu_seqlens": np.arange(4), "positions": TABLE}),
    ],
)
def test_bad_arguments_for_slots(error, message, change):
    with pytest.raises(error, match=message):
        jaxattn.page_slots(**{"block_table": TABLE, "positions": np.arange(3), "pages": PAGES} | change)


@both
def test_a_sequence_past_its_table_or_on_no_page_overwrites_nothing(implementation):
    pages, table = RANDOM.normal(size=(8, 16, 2, 40)).astype(X.dtype), np.int32([[5, 0, 2], [7, 1, -1]])

    @jax.jit
    def step(pages, lengths):
        slots = jaxattn.page_slots(table, lengths, pages)
        return jaxattn.write_pages(pages, X[:, 0], slots, implementation=implementation)

    np.testing.assert_array_equal(step(pages, np.int32([48, 32])), pages)
    expected = pages.copy()
    expected[[2, 1], 15] = X[:, 0]
    np.testing.assert_array_equal(step(pages, np.int32([47, 31])), expected)


def decode_loop(pages, x, table):
    def step(pages, position):
        pages = jaxattn.write_pages(pages, x, jaxattn.page_slots(table, jnp.full(len(x), position), pages))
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
