"""Every implementation against the oracle."""

import jax
import pytest

from jaxattn import PortableAttention, PortableAttentionGrad
from tests import simulator
from tests.attention.cases import CASES, check

cpu_only = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU runs the real kernels")
every_case = pytest.mark.parametrize("name", CASES)


@every_case
def test_xla(name):
    check(CASES[name], implementation="xla")


@every_case
def test_kernels(name):
    """On CPU, the portable kernels under the interpreter. On a GPU, whichever dispatch chooses."""
    check(CASES[name], implementation="triton")


@cpu_only
@every_case
def test_simulated_sm90(name):
    with simulator.hopper():
        check(CASES[name], implementation="triton")
