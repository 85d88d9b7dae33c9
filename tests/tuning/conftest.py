import pytest


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The user's tables."""
    monkeypatch.setenv("JAXATTN_CONFIG_DIR", str(tmp_path / "tables"))
    (tmp_path / "tables").mkdir()
    return tmp_path / "tables"
