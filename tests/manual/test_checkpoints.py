"""The manual's loaders, against checkpoints that are packed value by value as their formats define."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from tests.manual.test_pages import ROOT, blocks

pytestmark = pytest.mark.manual

K, N, GROUP = 64, 16, 32
RANDOM = np.random.default_rng(0)
CODES, ZEROS = RANDOM.integers(0, 16, (K, N)), RANDOM.integers(1, 16, (K // GROUP, N))
SCALES = RANDOM.uniform(0.5, 2, ZEROS.shape).astype(np.float16)
GROUPS = np.arange(K) // GROUP


@pytest.fixture(scope="module")
def manual():
    [source] = [x.content for x in blocks(ROOT / "docs/weights.md", "python") if "def from_awq" in x.content]
    exec(source, names := {"jaxattn": jaxattn, "jnp": jnp})
    return names


def packed(codes, order=range(8)):
    words = np.zeros((len(codes), codes.shape[1] // 8), np.uint32)
    for word, (place, column) in itertools.product(range(words.shape[1]), enumerate(order)):
        words[:, word] |= codes[:, 8 * word + column].astype(np.uint32) << 4 * place
    return words.view(np.int32)


def assert_multiplies_as(weights, expected, rows=slice(None)):
    got = jaxattn.gemm(np.eye(K, dtype=np.float16)[:, rows], weights, out_dtype="float32", implementation="triton")
    np.testing.assert_array_equal(got, expected)


def test_awq(manual):
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    assert packed(np.arange(8)[None], order) == 0x75316420
    weights = manual["from_awq"](packed(CODES, order), packed(ZEROS, order), SCALES, GROUP)
    assert_multiplies_as(weights, (CODES - ZEROS[GROUPS]) * np.float64(SCALES[GROUPS]))


@pytest.mark.parametrize("g_idx", [GROUPS, RANDOM.permutation(GROUPS)], ids=["in order", "desc_act"])
def test_gptq(manual, g_idx):
    rows = np.argsort(g_idx, kind="stable")
    weights = manual["from_gptq"](packed(CODES.T).T, packed(ZEROS - 1), SCALES, GROUP, rows)
    assert_multiplies_as(weights, (CODES - ZEROS[g_idx]) * np.float64(SCALES[g_idx]), rows)


def test_mxfp4(manual):
    pairs = (CODES[::2] | CODES[1::2] << 4).T.astype(np.uint8)
    weights = manual["from_mxfp4"](pairs.reshape(N, -1, 16), (120 + ZEROS.T).astype(np.uint8))
    sizes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[CODES % 8]
    assert_multiplies_as(weights, np.where(CODES < 8, sizes, -sizes) * 2.0 ** (ZEROS[GROUPS] - 7))
