import pytest

from trainer.algorithms.core.algorithm import Algorithm


@pytest.fixture
def built(monkeypatch):
    """The algorithms that runs have built."""
    found, finish = [], Algorithm.__post_init__
    monkeypatch.setattr(Algorithm, "__post_init__", lambda self: finish(self) or found.append(self))
    return found


@pytest.fixture(autouse=True)
def _own_minari_root(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
