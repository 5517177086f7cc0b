"""Put arrays and modules on a device."""

import itertools
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

_Module = TypeVar("_Module", bound=nn.Module)


def to_device(data: np.ndarray | Tensor, device: str | torch.device) -> Tensor:
    """The data as a tensor there, which on the CPU shares its memory.

    Float64 becomes float32 on a device such as Apple's MPS, which has no float64.
    """
    tensor = torch.from_numpy(data) if isinstance(data, np.ndarray) else data
    if tensor.dtype == torch.float64 and torch.device(device).type not in ("cpu", "cuda"):
        tensor = tensor.float()
    return tensor.to(device)


def on_default_device(module: _Module) -> _Module:
    """Move a user's module to the device on which networks are being built.

    `with torch.device` misses what comes from `from_numpy` or `torch.load`, or was made earlier.
    """
    device = torch.get_default_device()
    if device.type == "cpu":
        return module
    for part in module.modules():
        for name, value in list(vars(part).items()):
            if isinstance(value, Tensor):
                setattr(part, name, to_device(value, device))
    if any(x.is_cpu for x in itertools.chain(module.parameters(), module.buffers())):
        module.float().to(device)
    return module


def staging_array(shape: tuple[int, ...], dtype: np.dtype, device: str) -> np.ndarray:
    """Zeros on the host. For CUDA they are pinned, so that a copy need not wait for the GPU."""
    zeros = np.zeros(shape, dtype)
    return torch.from_numpy(zeros).pin_memory().numpy() if device.startswith("cuda") else zeros
