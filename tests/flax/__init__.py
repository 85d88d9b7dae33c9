import pytest

pytest.importorskip("flax")  # The environments of `make lowering` have none.
