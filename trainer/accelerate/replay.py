"""Run a lowered recording as compiled code, straight on torch's memory."""

from typing import Any

import numpy as np

from trainer.accelerate.compiler.program import Program
from trainer.accelerate.graph import UnsupportedError, Value
from trainer.accelerate.lowering import Lowered
from trainer.accelerate.nests import map_nest
from trainer.accelerate.recording import Recording


class Replay:
    """Calling it has the effect of the recorded function, on the same tensors."""

    def __init__(self, recording: Recording, max_threads: int) -> None:
        lowered = Lowered(recording)
        outputs: dict[Value, np.ndarray] = {}

        def output(value: Value, memory: np.ndarray) -> np.ndarray:
            if value.size:
                outputs[lowered.graph.own_copy(value)] = memory
            return memory

        for number, value in lowered.storages.changed_outside().items():
            output(value, recording.memory[number].numpy())
        self._result = map_nest(
            lambda v: output(v, np.empty(v.shape, v.dtype)) if isinstance(v, Value) else v,
            lowered.result,
        )
        self._is_flat_dict = type(self._result) is dict and all(
            type(leaf) is np.ndarray for leaf in self._result.values()
        )
        if not outputs:
            raise UnsupportedError("a function with no result and no effect")
        self._calls: list[Any] = [*lowered.draws, Program(lowered.graph, outputs, max_threads)]

    def __call__(self) -> Any:
        for call in self._calls:
            call()
        if self._is_flat_dict:  # the usual metrics, without the cost of a general walk
            return {name: x.copy() if x.ndim else x.item() for name, x in self._result.items()}
        return None if self._result is None else map_nest(_handed_out, self._result)


def _handed_out(leaf: Any) -> Any:
    if type(leaf) is np.ndarray:
        return leaf.copy() if leaf.ndim else leaf.item()
    return leaf
