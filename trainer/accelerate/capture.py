"""`Captured`: call a torch function through its graph where that is safe, eagerly otherwise."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from absl import logging
from torch import Tensor

from trainer.accelerate.checking import replay_agrees
from trainer.accelerate.generators import DRAWING
from trainer.accelerate.graph import UnsupportedError
from trainer.accelerate.nests import leaves, map_nest
from trainer.accelerate.recording import Recording
from trainer.accelerate.replay import Replay, compiled_replay, cuda_replay
from trainer.accelerate.watching import Watch

_MAX_GRAPHS = 32
_LONGEST_UNCHECKED = 16_384  # calls


@dataclasses.dataclass(frozen=True)
class Accelerator:
    """How functions run. `enabled=False` is eager torch, the reference."""

    enabled: bool = True
    max_threads: int = 1
    device: str = "cpu"


@dataclasses.dataclass
class _Graph:
    run_eagerly: Callable[[], Any]  # the function, on `arguments`
    arguments: list[Any]  # each is filled by `argument[...] = data`
    replay: Replay | None = None
    program: tuple[Any, ...] = ()
    watch: Watch = dataclasses.field(default_factory=Watch)
    calls: int = 0
    next_check: int = 1


class _OnDevice:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __setitem__(self, _: Any, data: Any) -> None:
        source = data if isinstance(data, Tensor) else torch.from_numpy(np.array(data, order="C"))
        self._tensor.copy_(source, non_blocking=True)


class Captured:
    """Wraps a function of tensors that neither reads their values nor branches on them.

    Arguments are nests of arrays, tensors and floats, which reach the function as tensors, and of
    anything else hashable, which selects a graph, as do shapes. Tensors that the function reaches
    by other routes, such as parameters, are read and written where they are. Tensors come back as
    NumPy arrays, or as Python numbers if they have no axes.
    """

    def __init__(self, fn: Callable[..., Any], name: str, accelerator: Accelerator) -> None:
        self.fallback: str | None = None  # why it runs eagerly although acceleration is on
        self._fn, self._name, self._accelerator = fn, name, accelerator
        self._eager = not accelerator.enabled
        self._graphs: dict[Any, _Graph] = {}
        self._graphs_made = 0
        if accelerator.enabled and not accelerator.device.startswith(("cpu", "cuda")):
            self._fall_back(f"replay serves the CPU and CUDA, not {accelerator.device}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._eager:
            return self._call_eagerly(args, kwargs)
        arrays: list[Any] = []
        key = _split((args, kwargs), arrays) if args or kwargs else ()
        graph = self._graphs.get(key)
        if graph is None or (change := graph.watch.change()):
            if self._graphs_made == _MAX_GRAPHS:
                cause = change if graph else "the shape of an argument, or an integer argument,"
                self._fall_back(f"{cause} keeps changing")
                return self._call_eagerly(args, kwargs)
            graph = self._graphs[key] = self._new_graph(args, kwargs)
        for buffer, array in zip(graph.arguments, arrays, strict=True):
            buffer[...] = array
        graph.calls += 1
        if graph.calls == graph.next_check:
            graph.next_check += min(graph.calls, _LONGEST_UNCHECKED)
            with DRAWING:
                recording = Recording(graph.run_eagerly, self._accelerator.device)
                if problem := self._check(graph, recording):
                    self._fall_back(problem)
                    recording.redo()  # the recorded run stands as this call
                    return map_nest(_to_host, recording.returned)
                recording.rewind()  # a check leaves no trace, so its timing changes no result
        assert graph.replay is not None
        return graph.replay()

    def again(self) -> Any:
        """A call without arguments, by one who knows that no module has changed since the last."""
        graph = self._graphs.get(())
        if graph is None or graph.replay is None or graph.calls + 1 == graph.next_check:
            return self()
        graph.calls += 1
        return graph.replay()

    def _call_eagerly(self, args: Any, kwargs: Any) -> Any:
        args, kwargs = map_nest(self._to_tensor, (args, kwargs))
        with DRAWING if self._accelerator.enabled else contextlib.nullcontext():
            return map_nest(_to_host, self._fn(*args, **kwargs))

    def _to_tensor(self, leaf: Any) -> Any:
        if isinstance(leaf, float):
            return torch.tensor(leaf, dtype=torch.float32, device=self._accelerator.device)
        if isinstance(leaf, np.ndarray):
            return torch.from_numpy(np.array(leaf, order="C")).to(self._accelerator.device)
        if isinstance(leaf, Tensor):
            return leaf.detach().to(self._accelerator.device, copy=True).contiguous()
        return leaf

    def _new_graph(self, args: Any, kwargs: Any) -> _Graph:
        self._graphs_made += 1
        tensors = map_nest(self._to_tensor, (args, kwargs))

        def run_eagerly() -> Any:
            args, kwargs = map_nest(lambda leaf: leaf, tensors)  # the function may edit its dicts
            return self._fn(*args, **kwargs)

        given = (x for x in leaves(tensors) if isinstance(x, Tensor))
        return _Graph(run_eagerly, [x.numpy() if x.is_cpu else _OnDevice(x) for x in given])

    def _check(self, graph: _Graph, recording: Recording) -> str | None:
        """Build the graph's replay if it has none. Returns why it cannot be used, if so."""
        if recording.obstacle:
            return recording.obstacle
        if graph.replay is not None and recording.program() != graph.program:
            return (
                f"by call {graph.calls} it depends on a Python value or a tensor that is not the "
                "one first recorded, and calls since the last check may have used the old one "
                "(pass a changing number as a float argument)"
            )
        try:
            if graph.replay is None:
                on_cpu, threads = recording.device == "cpu", self._accelerator.max_threads
                graph.replay = (
                    compiled_replay(recording, threads) if on_cpu else cuda_replay(recording)
                )
                graph.program, graph.watch = recording.program(), recording.watch
            if not replay_agrees(graph.replay, recording):
                return f"its replay differs from eager torch at call {graph.calls}"
        except UnsupportedError as error:
            return f"replay does not support {error}"
        except Exception as error:  # from LLVM, or from any of torch's operators
            return f"its graph could not be run ({type(error).__name__}: {error})"
        return None

    def _fall_back(self, cause: str) -> None:
        logging.warning("%s runs in eager torch, which is slower: %s.", self._name, cause)
        self.fallback, self._eager = cause, True
        self._graphs.clear()


def _split(nest: Any, arrays: list[Any]) -> Any:
    """Move a nest's data into `arrays`, and return a hashable description of the rest."""
    if isinstance(nest, np.ndarray):
        arrays.append(nest)
        return nest.shape, nest.dtype
    if isinstance(nest, tuple | list):
        return type(nest), *[_split(item, arrays) for item in nest]
    if isinstance(nest, dict):
        return *nest, *[_split(item, arrays) for item in nest.values()]
    if isinstance(nest, float):
        arrays.append(nest)
        return float
    if isinstance(nest, Tensor):
        arrays.append(data := nest.detach().numpy() if nest.is_cpu else nest.detach())
        return data.shape, data.dtype
    return nest


def _to_host(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.detach().to("cpu", copy=True).numpy() if leaf.ndim else leaf.item()
    return leaf
