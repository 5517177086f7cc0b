"""Torch's random generators, as a recording sees them."""

import threading

import torch
from torch import Tensor

# A check winds the generators back and forth, so no other thread may draw meanwhile.
DRAWING = threading.RLock()


def get_state(device: str) -> list[Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device != "cpu" else [])]


def set_state(state: list[Tensor], device: str) -> None:
    torch.set_rng_state(state[0])
    if device != "cpu":
        torch.cuda.set_rng_state(state[1], device)
