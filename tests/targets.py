"""For tests that lower for a chip that is not here."""

import pytest

from jaxattn.configs.architectures import ARCHITECTURES
from jaxattn.lowering.runtime import target


def on(*names):
    return [pytest.param(name, marks=pytest.mark.lowering(ARCHITECTURES[name].platform)) for name in names]


def lowered_for(arch, jitted, arguments, monkeypatch):
    """The program as a machine with no GPU makes it under JAXATTN_ARCH."""
    monkeypatch.setenv("JAXATTN_ARCH", arch)
    monkeypatch.setattr(target, "local_gpu", lambda: None)
    return jitted.trace(*arguments).lower(lowering_platforms=(ARCHITECTURES[arch].platform,))
