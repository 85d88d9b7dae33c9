"""`paged_attention` and `sparse_attention` against the oracle."""

import jax
import pytest

from tests.serving.cases import CASES


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("implementation", ["xla", "triton"])
def test_paged_attention_matches_the_oracle(name, implementation):
    batch = CASES[name]()
    run, arguments = batch.call(implementation=implementation)
    batch.check(jax.jit(run)(*arguments))
