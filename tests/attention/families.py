"""Context managers inside which dispatch chooses from one family of kernels."""

import contextlib
from unittest import mock

import jax
import pytest

from jaxattn.configs.architectures import architecture
from jaxattn.lowering import primitive
from jaxattn.lowering.runtime import target
from tests import simulator

ON_GPU = jax.default_backend() == "gpu"
ON_SM90 = ON_GPU and target.local_gpu().name == "sm90"


@contextlib.contextmanager
def portable_kernels():
    choose = primitive.Op.choose
    with mock.patch.object(primitive.Op, "choose", lambda *args, interpreted=False: choose(*args, interpreted=True)):
        yield


def sm90_kernels():
    """On three units, so that each program works through several tiles."""
    if not ON_GPU:
        return simulator.hopper(units=3)
    if not ON_SM90:
        pytest.skip("needs an sm90 GPU, or a CPU to simulate one")
    return mock.patch.object(target, "current", lambda: target.Target((architecture("sm90", 3),)))


KERNELS = {"portable": portable_kernels, "sm90": sm90_kernels}
