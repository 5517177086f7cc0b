"""A recorded function, run again without its Python: compiled on the CPU, or as a CUDA graph."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.accelerate.compiler.program import Program
from trainer.accelerate.generators import DRAWING
from trainer.accelerate.graph import UnsupportedError, Value
from trainer.accelerate.lowering import Lowered
from trainer.accelerate.nests import leaves, map_nest
from trainer.accelerate.recording import Recording, unvalidated_distributions


class Replay:
    """Calling it has the effect of the recorded function, on the same tensors.

    `draws` use torch's generator, and then `run` sees to it that the arrays of `result` are filled.
    """

    def __init__(
        self, draws: Sequence[Callable[[], Any]], run: Callable[[], Any], result: Any
    ) -> None:
        self._draws, self.run, self._result = draws, run, result
        self._is_flat_dict = type(result) is dict and all(
            type(leaf) is np.ndarray for leaf in result.values()
        )

    def __call__(self) -> Any:
        if self._draws:
            with DRAWING:
                for draw in self._draws:
                    draw()
        self.run()
        if self._is_flat_dict:  # the usual metrics, without the cost of a general walk
            return {name: x.copy() if x.ndim else x.item() for name, x in self._result.items()}
        return None if self._result is None else map_nest(_handed_out, self._result)


def compiled_replay(recording: Recording, max_threads: int) -> Replay:
    lowered = Lowered(recording)
    outputs: dict[Value, np.ndarray] = {}

    def output(value: Value, memory: np.ndarray) -> np.ndarray:
        if value.size:
            outputs[lowered.graph.own_copy(value)] = memory
        return memory

    for number, value in lowered.storages.changed_outside().items():
        output(value, recording.memory[number].numpy())
    result = map_nest(
        lambda v: output(v, np.empty(v.shape, v.dtype)) if isinstance(v, Value) else v,
        lowered.result,
    )
    if not outputs:
        raise UnsupportedError("a function with no result and no effect")
    return Replay(lowered.draws, Program(lowered.graph, outputs, max_threads), result)


def cuda_replay(recording: Recording) -> Replay:
    """The graph ends by copying its results to pinned memory, so one wait at its end gets them all.

    Leaves the recording's tensors in an undefined state.
    """
    host = map_nest(
        lambda x: torch.empty(x.shape, dtype=x.dtype).pin_memory() if isinstance(x, Tensor) else x,
        recording.returned,
    )
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(recording.device), unvalidated_distributions():
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):  # libraries set up their workspaces on first use
            recording.fn()
        torch.cuda.synchronize()
        capturing = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
        with torch.cuda.stream(stream), capturing:  # which, if it fails, leaves its stream in use
            for pinned, result in zip(leaves(host), leaves(recording.fn()), strict=True):
                if isinstance(result, Tensor):
                    pinned.copy_(result.detach(), non_blocking=True)

    def wait() -> None:
        if host is not None:
            torch.cuda.current_stream(recording.device).synchronize()

    return Replay(
        [graph.replay], wait, map_nest(lambda x: x.numpy() if isinstance(x, Tensor) else x, host)
    )


def _handed_out(leaf: Any) -> Any:
    if type(leaf) is np.ndarray:
        return leaf.copy() if leaf.ndim else leaf.item()
    return leaf
