"""The arguments of a captured function: the data that a replay takes, and what selects a replay."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.accelerate.nests import leaves, map_nest


def split(nest: Any, data: list[Any]) -> Any:
    """Move a nest's arrays, tensors and floats into `data`, and describe the rest, hashably."""
    kind = type(nest)
    if kind is np.ndarray or isinstance(nest, np.ndarray):
        data.append(nest)
        return nest.shape, nest.dtype
    if isinstance(nest, tuple | list):
        return kind, *[split(item, data) for item in nest]
    if isinstance(nest, dict):
        return *nest, *[split(item, data) for item in nest.values()]
    if isinstance(nest, float):
        data.append(nest)
        return float
    if isinstance(nest, Tensor):
        data.append(array := nest.detach().numpy() if nest.is_cpu else nest.detach())
        return array.shape, array.dtype
    return kind, id(nest) if kind.__hash__ is None else nest


def as_tensors(nest: Any, device: str) -> Any:
    """The nest with new tensors in place of its arrays, tensors and floats."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, float):
            return torch.tensor(leaf, dtype=torch.float32, device=device)
        if isinstance(leaf, np.ndarray):
            return torch.from_numpy(np.array(leaf, order="C")).to(device)
        if isinstance(leaf, Tensor):
            return leaf.detach().to(device, copy=True).contiguous()
        return leaf

    return map_nest(convert, nest)


def buffers_of(nest: Any) -> list[Any]:
    """For each tensor of a nest, something that `buffer[...] = data` fills it through."""
    tensors = (leaf for leaf in leaves(nest) if isinstance(leaf, Tensor))
    return [tensor.numpy() if tensor.is_cpu else _OnDevice(tensor) for tensor in tensors]


def on_host(nest: Any) -> Any:
    """The nest with arrays in place of its tensors, and numbers for those that have no axes."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().to("cpu", copy=True).numpy() if leaf.ndim else leaf.item()
        return leaf

    return map_nest(convert, nest)


class _OnDevice:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __setitem__(self, _: Any, data: Any) -> None:
        source = data if isinstance(data, Tensor) else torch.from_numpy(np.array(data, order="C"))
        self._tensor.copy_(source, non_blocking=True)
