"""Put arrays and modules on a device."""

import itertools
from typing import TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

_Movable = TypeVar("_Movable", bound=nn.Module | Tensor)


def to_device(data: np.ndarray | Tensor, device: str | torch.device) -> Tensor:
    """The data as a tensor there, which on the CPU shares its memory.

    Float64 becomes float32 on a device such as Apple's MPS, which has no float64.
    """
    tensor = torch.from_numpy(data) if isinstance(data, np.ndarray) else data
    if tensor.dtype == torch.float64 and not _has_float64(device):
        tensor = tensor.float()
    return tensor.to(device)


def default_device() -> torch.device:
    """The device on which networks are being built."""
    return torch.empty(0).device


def on_default_device(value: _Movable) -> _Movable:
    """A user's module or tensor, on the device on which networks are being built.

    `with torch.device` misses what comes from `from_numpy` or `torch.load`, or was made earlier.
    """
    device = default_device()
    if device.type == "cpu":
        return value
    if isinstance(value, Tensor):
        if not value.is_cpu:
            return value
        moved = to_device(value.detach(), device).requires_grad_(value.requires_grad)
        if isinstance(value, nn.Parameter):
            moved = nn.Parameter(moved, value.requires_grad)
        return cast(_Movable, moved)
    for part in value.modules():
        for name, held in list(vars(part).items()):
            if isinstance(held, Tensor):
                setattr(part, name, on_default_device(held))
    if any(x.is_cpu for x in itertools.chain(value.parameters(), value.buffers())):
        (value if _has_float64(device) else value.float()).to(device)
    return value


def _has_float64(device: str | torch.device) -> bool:
    return torch.device(device).type in ("cpu", "cuda")


def staging_array(shape: tuple[int, ...], dtype: np.dtype, device: str) -> np.ndarray:
    """Zeros on the host. For CUDA they are pinned, so that a copy need not wait for the GPU."""
    zeros = np.zeros(shape, dtype)
    return torch.from_numpy(zeros).pin_memory().numpy() if device.startswith("cuda") else zeros
