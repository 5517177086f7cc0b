"""The process-wide random generators.

Acting and updates use torch's. Environments and callbacks sometimes use NumPy's and Python's.
Environments in this process draw from a second state of torch's, and cannot move the first.
"""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from trainer.system.seeds import GLOBALS, derive_seed

_waiting = [torch.Generator().get_state()]  # the environments', or while they run the trainer's


def exchange_with_environments() -> None:
    """Switch torch's generator from the trainer's state to the environments', or back."""
    entering = _waiting[0]
    _waiting[0] = torch.default_generator.get_state()
    torch.default_generator.set_state(entering)


def state_dict() -> dict[str, Any]:
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    numpy = np.random.get_state(legacy=False)
    return {
        "torch": torch.get_rng_state(),
        "torch_of_environments": _waiting[0],
        "cuda": cuda,
        "mps": torch.mps.get_rng_state() if _has_mps() else None,
        "numpy": numpy,
        "python": random.getstate(),
    }


def load_state_dict(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    _waiting[0] = state.get("torch_of_environments", _waiting[0])
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])
    if torch.cuda.is_initialized():
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
    if state.get("mps") is not None and _has_mps():
        torch.mps.set_rng_state(state["mps"])


def _has_mps() -> bool:
    return torch.backends.mps.is_available()


def seed(value: int) -> None:
    if torch.cuda.is_available() or _has_mps():
        torch.manual_seed(value)
    else:  # That would format a stack trace for each kind of device, at every epoch.
        torch.default_generator.manual_seed(value)
    _waiting[0] = torch.Generator().manual_seed(derive_seed(value, GLOBALS)).get_state()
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
