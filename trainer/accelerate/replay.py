"""Run a lowered recording in ONNX Runtime, straight on torch's memory."""

import math
import os
from typing import Any

import numpy as np
import torch

from trainer.accelerate.encoding import encode_model
from trainer.accelerate.graph import UnsupportedError, Value
from trainer.accelerate.lowering import Lowered
from trainer.accelerate.nests import map_nest
from trainer.accelerate.recording import Recording

# Below this many multiply-adds, waking a second thread costs more than it saves.
_WORK_FOR_THREADS = 8_000_000


def import_runtime() -> Any:
    """The `onnxruntime` module, with its telemetry off. It reads the switch on import."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    return onnxruntime


class Replay:
    """Calling it has the effect of the recorded function, on the same tensors."""

    def __init__(self, recording: Recording, max_threads: int) -> None:
        runtime = import_runtime()
        lowered = Lowered(recording)
        graph, storages = lowered.graph, lowered.storages
        outputs: dict[Value, np.ndarray] = {}

        def output(value: Value, buffer: np.ndarray) -> np.ndarray:
            source = value.inputs[0] if value.op == "Reshape" else value
            outputs[graph.output(source)] = buffer
            return buffer

        self._result = map_nest(
            lambda v: output(v, np.empty(v.shape, v.dtype)) if isinstance(v, Value) else v,
            lowered.result,
        )
        self._is_flat_dict = type(self._result) is dict and all(
            type(leaf) is np.ndarray for leaf in self._result.values()
        )
        changed = storages.changed_outside()
        read = set(graph.needed([*outputs, *changed.values()]))
        self._copy_back: list[tuple[np.ndarray, np.ndarray]] = []
        for number, value in changed.items():
            memory = recording.memory[number].numpy()
            if read.isdisjoint(storages.read_from_outside.get(number, ())):
                output(value, memory)
            else:  # Bound as both input and output, it could be overwritten before its last use.
                self._copy_back.append((memory, output(value, np.empty_like(memory))))
        if not outputs:
            raise UnsupportedError("a function with no result and no effect")

        values = graph.needed(list(outputs))
        threads = max_threads if sum(map(_work, values)) >= _WORK_FOR_THREADS else 1
        self._session = _session(runtime, encode_model(graph, list(outputs)), threads)
        self._binding = self._session.io_binding()
        inputs = {v: storages.inputs[v].numpy() for v in values if v.op == "input"}
        for bind, buffers in (
            (self._binding.bind_input, inputs),
            (self._binding.bind_output, outputs),
        ):
            for value, buffer in buffers.items():
                bind(value.name, "cpu", 0, value.dtype, value.shape, buffer.ctypes.data)
        self._bound = inputs, outputs  # the runtime holds only their addresses
        self._draws = lowered.draws

    def __call__(self) -> Any:
        for draw in self._draws:
            draw()
        # Adam's moments for dead units decay through the denormal range, where arithmetic is many
        # times slower. The mode is per thread, and environments in this thread must not see it.
        torch.set_flush_denormal(True)
        try:
            self._session.run_with_iobinding(self._binding)
        finally:
            torch.set_flush_denormal(False)
        for memory, new in self._copy_back:
            memory[:] = new
        if self._is_flat_dict:  # the usual metrics, without the cost of a general walk
            return {name: x.copy() if x.ndim else x.item() for name, x in self._result.items()}
        return None if self._result is None else map_nest(_handed_out, self._result)


def _handed_out(leaf: Any) -> Any:
    if type(leaf) is np.ndarray:
        return leaf.copy() if leaf.ndim else leaf.item()
    return leaf


def _work(value: Value) -> int:
    """The multiply-adds of a matrix product or convolution."""
    if value.op in ("Gemm", "FusedMatMul"):
        return value.size * value.inputs[0].size // math.prod(value.shape[:-1])
    return value.size * math.prod(value.inputs[1].shape[1:]) if value.op == "Conv" else 0


def _session(runtime: Any, model: bytes, threads: int) -> Any:
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # failures reach us as exceptions
    # Long enough to stay awake from one update to the next, and then to leave the cores to workers.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "400")
    options.add_session_config_entry("session.set_denormal_as_zero", "1")  # for its own threads
    try:
        return runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    finally:
        torch.set_flush_denormal(False)  # it sets this thread's mode too
