"""What each storage holds at a point in the graph, and reads and writes through views."""

import contextlib
import functools
import math

import numpy as np
import torch

from trainer.accelerate.graph import FLOAT32, Graph, UnsupportedError, Value
from trainer.accelerate.recording import Recording, View
from trainer.accelerate.strides import memory_order


@functools.cache
def numpy_type(dtype: torch.dtype) -> np.dtype:
    """The type in which a graph holds a tensor. A bfloat16 is a float32 that has been rounded."""
    if dtype == torch.bfloat16:
        return FLOAT32
    with contextlib.suppress(TypeError):
        if not dtype.is_complex:
            return torch.empty(0, dtype=dtype).numpy().dtype
    raise UnsupportedError(f"tensors of type {dtype}")


class Storages:
    def __init__(self, graph: Graph, recording: Recording) -> None:
        self._graph = graph
        self._memory = recording.memory
        self._outside = recording.inputs
        self._contents: dict[int, Value] = {}  # in memory order, in any shape
        for number, data in recording.constants.items():
            if self._memory[number].dtype == torch.bfloat16:
                raise UnsupportedError("a bfloat16 tensor made from Python data")
            dtype = numpy_type(self._memory[number].dtype)
            self._contents[number] = graph.constant(np.frombuffer(data, dtype))

    def changed_outside(self) -> dict[int, Value]:
        """The new contents of the storages that outlive the function."""
        return {n: value for n, value in self._contents.items() if n in self._outside}

    def read(self, view: View) -> Value:
        self._check_type(view)
        if 0 in view.shape:
            return self._graph.constant(np.zeros(view.shape, numpy_type(view.dtype)))
        axes, whole = _moving_axes(view), self._whole(view.storage)
        if not _is_dense(view, axes):
            return whole.reshape([whole.size]).dense().view(view.shape, view.stride, view.offset)
        sizes = [view.shape[axis] for axis in axes]
        if math.prod(sizes) < whole.size:
            whole = whole.reshape([whole.size]).slice([view.offset], [math.prod(sizes)])
        block = whole.reshape(sizes).permute([axes.index(axis) for axis in sorted(axes)])
        unexpanded = [size if axis in axes else 1 for axis, size in enumerate(view.shape)]
        return block.reshape(unexpanded).expand(view.shape)

    def write(self, view: View, value: Value) -> None:
        self._check_type(view)
        if 0 in view.shape:
            return
        axes, total = _moving_axes(view), len(self._memory[view.storage])
        order = axes + [axis for axis in range(len(view.shape)) if axis not in axes]
        value = value.cast(numpy_type(view.dtype))
        if view.dtype == torch.bfloat16:
            value = value.apply("RoundToBfloat16")
        block = value.expand(view.shape).permute(order)
        if block.size < total or not _is_dense(view, axes):
            old, flat = self._whole(view.storage).reshape([total]), block.reshape([block.size])
            if _is_dense(view, axes):
                end = view.offset + block.size
                parts = [old.slice([0], [view.offset]), flat, old.slice([end], [total - end])]
                block = self._graph.concat([part for part in parts if part.size], 0)
            else:
                places = self._graph.ints(_places(view, axes).ravel())
                block = self._graph.node(
                    "Call",
                    old,
                    places,
                    flat,
                    shape=old.shape,
                    call=_Put(),
                    index=0,
                )
        self._contents[view.storage] = block

    def _whole(self, number: int) -> Value:
        memory = self._memory[number]
        if number in self._contents:
            return self._contents[number]
        if number in self._outside:
            return self._graph.input(memory.numpy())
        return self._graph.value(0, numpy_type(memory.dtype)).expand(memory.shape)  # not yet filled

    def _check_type(self, view: View) -> None:
        if view.dtype != self._memory[view.storage].dtype:
            raise UnsupportedError("a view of a tensor as another type")
        if view.dtype == torch.bfloat16 and view.storage in self._outside:
            raise UnsupportedError("bfloat16 tensors that outlive the function")


def _moving_axes(view: View) -> list[int]:
    """Those that move through memory, outermost first."""
    return [a for a in memory_order(view.stride) if view.shape[a] > 1 and view.stride[a]]


def _is_dense(view: View, axes: list[int]) -> bool:
    expected = 1
    for axis in reversed(axes):
        if view.stride[axis] != expected:
            return False
        expected *= view.shape[axis]
    return True


def _places(view: View, axes: list[int]) -> np.ndarray:
    steps = np.ix_(*(np.arange(view.shape[axis]) * view.stride[axis] for axis in axes))
    return np.asarray(view.offset + sum(steps))


class _Put:
    name = "aten.index_put.default"

    def bind(self, operands, outputs):
        x, at, new = operands
        return lambda: outputs[0].copy_(x).index_put_((at,), new)
