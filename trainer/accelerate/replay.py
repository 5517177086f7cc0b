"""A recording's tensor work, done again: compiled on the CPU, or as a CUDA graph."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.accelerate.compiler.program import Program
from trainer.accelerate.compiler.splitting import Rows
from trainer.accelerate.generators import DRAWING
from trainer.accelerate.graph import Value
from trainer.accelerate.interpreter import Interpreter
from trainer.accelerate.lowering import Draw, Lowered
from trainer.accelerate.nests import leaves, map_nest
from trainer.accelerate.recording import Recording, View


class Replay:
    """Calling it has the recorded function's effect on the same tensors, and gives its result.

    `draws` use torch's generator, and then `run` sees to it that the arrays of `result` are filled.
    """

    def __init__(
        self,
        draws: Sequence[Callable[[], Any]],
        run: Callable[[], Any],
        result: Any,
        recording: Recording,
        run_draws: bool = False,
    ) -> None:
        self.run = run
        self.draws = [draw for draw in draws if isinstance(draw, Draw)]  # of compiled code
        self.kept = {number: recording.memory[number] for number in recording.kept}
        self._draws = [*draws, run] if run_draws else draws
        self._finish = (lambda: None) if run_draws else run
        self._result = result
        self._is_flat_dict = type(result) is dict and all(
            type(leaf) is _Output for leaf in result.values()
        )

    @property
    def result_arrays(self) -> dict[str, np.ndarray] | None:
        """What `run` fills, if the result is a dict of tensors or nothing."""
        if self._is_flat_dict:
            return {name: output.array for name, output in self._result.items()}
        return {} if self._result is None else None

    def release_memory(self) -> None:
        """Give back the memory of its temporary values until the next call, for an eager run."""
        if isinstance(self.run, Program):
            self.run.release_memory()

    def __call__(self) -> Any:
        if self._draws:
            with DRAWING:
                for draw in self._draws:
                    draw()
        self._finish()
        if self._is_flat_dict:  # the usual metrics, without the cost of a general walk
            return {name: output.get() for name, output in self._result.items()}
        return None if self._result is None else map_nest(_handed_out, self._result)


class _Output:
    """The array that a replay fills for one tensor of the result."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.get = array.copy if array.ndim else array.item


def compiled_replay(recording: Recording, max_threads: int, rows: Rows | None = None) -> Replay:
    """The recording as machine code. Rows that stand alone also have the draws, after their own."""
    lowered = Lowered(recording)
    if rows and rows.stand_alone:
        noise = [draw.dense.numpy() for draw in lowered.draws]
        is_by_row = all(array.shape[:1] == (rows.size,) for array in noise)
        rows = rows._replace(arrays=[*rows.arrays, *noise]) if is_by_row else None
    outputs: dict[Value, np.ndarray] = {}

    def output(value: Value, memory: np.ndarray) -> np.ndarray:
        if value.size:
            outputs[lowered.graph.own_copy(value)] = memory
        return memory

    for number, value in lowered.storages.changed_outside().items():
        output(value, recording.memory[number].numpy())
    for number in sorted(recording.kept):
        memory = recording.memory[number]
        whole = View(number, 0, (len(memory),), (1,), memory.dtype)
        output(lowered.storages.read(whole), memory.numpy())
    result = map_nest(
        lambda v: _Output(output(v, np.empty(v.shape, v.dtype))) if isinstance(v, Value) else v,
        lowered.result,
    )
    if not outputs:
        return Replay(lowered.draws, lambda: None, result, recording)
    program = Program(lowered.graph, outputs, max_threads, rows)
    random = (
        call.op for call in recording.calls if torch.Tag.nondeterministic_seeded in call.op.tags
    )
    draws_too = any(str(op) in program.torch_calls for op in random)
    return Replay(lowered.draws, program, result, recording, draws_too)


def cuda_replay(recording: Recording) -> Replay:
    """The graph ends by copying its results to pinned memory, so one wait at its end gets them all.

    Making it leaves the recording's tensors and the generator as they are.
    """
    device, interpreter = recording.device, Interpreter(recording)
    host = map_nest(
        lambda x: torch.empty(x.shape, dtype=x.dtype).pin_memory() if isinstance(x, Tensor) else x,
        recording.returned,
    )
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), recording.preserved():
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):  # libraries set up their workspaces on first use
            interpreter()
        torch.cuda.synchronize()
        capturing = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
        with torch.cuda.stream(stream), capturing:  # which, if it fails, leaves its stream in use
            for pinned, result in zip(leaves(host), leaves(interpreter()), strict=True):
                if isinstance(result, Tensor):
                    pinned.copy_(result, non_blocking=True)
    interpreter.release_inputs()

    def wait(constants: Interpreter = interpreter) -> None:
        """Holds the interpreter, whose constants the graph reads."""
        if host is not None:
            torch.cuda.current_stream(device).synchronize()

    result = map_nest(lambda x: _Output(x.numpy()) if isinstance(x, Tensor) else x, host)
    return Replay([graph.replay], wait, result, recording)


def _handed_out(leaf: Any) -> Any:
    if type(leaf) is _Output:
        return leaf.get()
    return leaf.copy() if type(leaf) is np.ndarray else leaf
