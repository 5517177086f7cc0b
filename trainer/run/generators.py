"""The process-wide random generators.

Acting and updates use torch's. Environments and callbacks sometimes use NumPy's and Python's.
Environments in this process draw from a second state of torch's, and cannot move the first.
"""

import contextlib
import random
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from trainer.system.seeds import GLOBALS, derive_seed

_waiting = [torch.Generator().get_state()]  # the environments', or while they run the trainer's
_waiting_on_devices: dict[str, torch.Tensor] = {}  # the same, for each GPU that has been in use


def exchange_with_environments() -> None:
    """Switch torch's generators from the trainer's states to the environments', or back."""
    entering = _waiting[0]
    _waiting[0] = torch.default_generator.get_state()
    torch.default_generator.set_state(entering)
    for device, generator in _generators_on_devices().items():
        state = _waiting_on_devices.get(device)
        _waiting_on_devices[device] = generator.get_state()
        if state is None:
            generator.manual_seed(torch.initial_seed())
        else:
            generator.set_state(state)


def _generators_on_devices() -> dict[str, Any]:
    """By device. CUDA has none before it is first used."""
    found: dict[str, Any] = {f"cuda:{n}": x for n, x in enumerate(torch.cuda.default_generators)}
    if _has_mps():
        found["mps"] = types.SimpleNamespace(
            get_state=torch.mps.get_rng_state,
            set_state=torch.mps.set_rng_state,
            manual_seed=torch.mps.manual_seed,
        )
    return found


def state_dict() -> dict[str, Any]:
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    numpy = np.random.get_state(legacy=False)
    return {
        "torch": torch.get_rng_state(),
        "torch_of_environments": _waiting[0],
        "devices_of_environments": dict(_waiting_on_devices),
        "cuda": cuda,
        "mps": torch.mps.get_rng_state() if _has_mps() else None,
        "numpy": numpy,
        "python": random.getstate(),
    }


def load_state_dict(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    _waiting[0] = state.get("torch_of_environments", _waiting[0])
    _waiting_on_devices.clear()
    _waiting_on_devices.update(state.get("devices_of_environments", {}))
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
    _waiting_on_devices.clear()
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
