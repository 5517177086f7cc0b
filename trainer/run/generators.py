"""The process-wide random generators.

Acting and updates use torch's. Environments and callbacks sometimes use NumPy's and Python's.
"""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


def state_dict() -> dict[str, Any]:
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    numpy = np.random.get_state(legacy=False)
    return {
        "torch": torch.get_rng_state(),
        "cuda": cuda,
        "numpy": numpy,
        "python": random.getstate(),
    }


def load_state_dict(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])
    if torch.cuda.is_initialized():
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])


def seed(value: int) -> None:
    torch.manual_seed(value)
    np.random.seed(value)
    random.seed(value)


@contextlib.contextmanager
def seeded(value: int) -> Iterator[None]:
    """A block that starts from a seed, and leaves the generators as they were before it."""
    before = state_dict()
    seed(value)
    try:
        yield
    finally:
        load_state_dict(before)
