import pytest


@pytest.fixture(autouse=True)
def _own_minari_root(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
