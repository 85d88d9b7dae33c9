"""`paged_attention` and `sparse_attention` against the oracle."""

import jax
import pytest

from tests.serving.cases import CASES


@pytest.mark.parametrize("name", CASES)
def test_plain_jax_matches_the_oracle(name):
    batch = CASES[name]()
    run, arguments = batch.call(implementation="xla")
    batch.check(jax.jit(run)(*arguments))
