"""Run a recording's aten calls again in torch, with none of the function's own Python."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.accelerate.nests import leaves, map_nest
from trainer.accelerate.recording import Recording, View, storages_in


class Interpreter:
    """Calling it has the recording's effects on tensors, and returns its result.

    It is the reference when a replay is in doubt, and what a CUDA graph is captured from.
    """

    def __init__(self, recording: Recording) -> None:
        self._calls = recording.calls
        self._result = recording.result
        self._device = recording.device
        self._inputs = {n: recording.memory[n].untyped_storage() for n in recording.inputs}
        self._kept = {n: recording.memory[n] for n in recording.kept}
        self._constants = {
            number: torch.from_numpy(np.frombuffer(data, np.uint8).copy()).to(self._device)
            for number, data in recording.constants.items()
        }
        last_use = {n: index for index, call in enumerate(self._calls) for n in storages_in(call)}
        self._freed_after: list[list[int]] = [[] for _ in self._calls]
        for number in last_use.keys() - storages_in(self._result) - recording.kept:
            self._freed_after[last_use[number]].append(number)

    def release_inputs(self) -> None:
        """Hold only the constants from now on. It cannot be called again."""
        self._inputs.clear()

    @torch.no_grad()
    def __call__(self) -> Any:
        storages = dict(self._inputs)
        storages |= {n: data.clone().untyped_storage() for n, data in self._constants.items()}

        def tensor_of(leaf: Any) -> Any:
            if not isinstance(leaf, View):
                return leaf
            tensor = torch.empty(0, dtype=leaf.dtype, device=self._device)
            return tensor.set_(storages[leaf.storage], leaf.offset, leaf.shape, leaf.stride)

        for call, freed in zip(self._calls, self._freed_after, strict=True):
            args, kwargs = map_nest(tensor_of, (call.args, call.kwargs))
            results = leaves(call.op(*args, **kwargs))
            for view, tensor in zip(leaves(call.result), results, strict=True):
                if isinstance(view, View) and isinstance(tensor, Tensor):
                    storages[view.storage] = tensor.untyped_storage()
            for number in freed:
                storages.pop(number, None)
        for number, memory in self._kept.items():
            memory.copy_(tensor_of(View(number, 0, memory.shape, (1,), memory.dtype)))
        return map_nest(tensor_of, self._result)
