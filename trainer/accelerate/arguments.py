"""The arguments of a captured function: the data that a replay takes, and what selects a replay."""

import collections
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.accelerate.compiler.splitting import Rows
from trainer.accelerate.devices import to_device
from trainer.accelerate.nests import leaves, map_nest

_SEQUENCES = (tuple, list)


def split(items: Iterable[Any], data: list[Any]) -> tuple[Any, ...]:
    """Move the arrays, tensors and floats of some nests into `data`, and describe the rest.

    The description is hashable. This runs before every replay, so the usual kinds come first.
    """
    key: list[Any] = []
    for item in items:
        if isinstance(item, np.ndarray):
            data.append(item)
            key.append((item.shape, item.dtype))
        elif item is None:
            key.append(None)
        elif isinstance(item, dict):
            key.append((dict, tuple(item), split(item.values(), data) if item else ()))
        elif isinstance(item, _SEQUENCES):
            key.append((type(item), split(item, data)))
        elif isinstance(item, float):
            data.append(item)
            key.append(float)
        elif isinstance(item, int) or not isinstance(item, Tensor):  # The second test is slow.
            key.append((type(item), id(item) if type(item).__hash__ is None else item))
        else:
            array = item.detach().numpy() if item.is_cpu else item.detach()
            data.append(array)
            key.append((array.shape, array.dtype))
    return tuple(key)


def as_tensors(nest: Any, device: str) -> Any:
    """The nest with new tensors in place of its arrays, tensors and floats."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, float):
            return torch.tensor(leaf, dtype=torch.float32, device=device)
        if isinstance(leaf, np.ndarray):
            return to_device(np.array(leaf, order="C"), device)
        if isinstance(leaf, Tensor):
            return leaf.detach().to(device, copy=True).contiguous()
        return leaf

    return map_nest(convert, nest)


def buffers_of(nest: Any) -> list[Any]:
    """For each tensor of a nest, something that `buffer[...] = data` fills it through."""
    tensors = (leaf for leaf in leaves(nest) if isinstance(leaf, Tensor))
    return [tensor.numpy() if tensor.is_cpu else _OnDevice(tensor) for tensor in tensors]


def rows_of(nest: Any) -> Rows | None:
    """The batch among a nest's tensors: those with the commonest first axis."""
    arrays = [x.numpy() for x in leaves(nest) if isinstance(x, Tensor) and x.ndim and x.numel()]
    for count, _ in collections.Counter(map(len, arrays)).most_common(1):
        return Rows(count, [array for array in arrays if len(array) == count])
    return None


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
