import pytest

from trainer.envs.compiler import machine_code


@pytest.fixture
def unoptimized(monkeypatch):
    """LLVM takes the code as it is written, which halves the time of a test."""
    monkeypatch.setattr(machine_code, "OPTIMIZATION", 0)
