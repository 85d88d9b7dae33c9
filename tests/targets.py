"""Parameters for tests that lower for a chip that is not here."""

import pytest

from jaxattn.configs.architectures import ARCHITECTURES


def on(*names):
    return [pytest.param(name, marks=pytest.mark.lowering(ARCHITECTURES[name].platform)) for name in names]
