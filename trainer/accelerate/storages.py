"""What each storage holds at a point in the graph, and reads and writes through views."""

import math
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from trainer.accelerate.graph import Graph, UnsupportedError, Value
from trainer.accelerate.recording import Recording, View


def numpy_type(dtype: torch.dtype) -> np.dtype:
    try:
        return torch.empty(0, dtype=dtype).numpy().dtype
    except TypeError:
        raise UnsupportedError(f"tensors of type {dtype}") from None


class Storages:
    def __init__(self, graph: Graph, recording: Recording) -> None:
        self.inputs: dict[Value, Tensor] = {}  # graph inputs, and the memory to bind to each
        self.read_from_outside: dict[int, list[Value]] = {}
        self._graph = graph
        self._memory = recording.memory
        self._blocks: dict[tuple[int, int, tuple[int, ...]], Value] = {}
        self._outside = set(recording.before)
        self._contents: dict[int, Value] = {}  # in memory order, in any shape
        for number, data in recording.constants.items():
            dtype = numpy_type(self._memory[number].dtype)
            self._contents[number] = graph.constant(np.frombuffer(data, dtype))

    def changed_outside(self) -> dict[int, Value]:
        """The new contents of the storages that outlive the function."""
        return {n: value for n, value in self._contents.items() if n in self._outside}

    def read(self, view: View) -> Value:
        self._check_type(view)
        if 0 in view.shape:
            return self._graph.constant(np.zeros(view.shape, numpy_type(view.dtype)))
        axes = _memory_order(view)
        block = self._read_block(view, axes)
        block = block.permute([axes.index(axis) for axis in sorted(axes)])
        unexpanded = [size if axis in axes else 1 for axis, size in enumerate(view.shape)]
        return block.reshape(unexpanded).expand(view.shape)

    def write(self, view: View, value: Value) -> None:
        self._check_type(view)
        if 0 in view.shape:
            return
        axes, total = _memory_order(view), len(self._memory[view.storage])
        order = axes + [axis for axis in range(len(view.shape)) if axis not in axes]
        block = value.cast(numpy_type(view.dtype)).expand(view.shape).permute(order)
        if block.size < total or not _is_dense(view, axes):
            old, flat = self._whole(view.storage), block.reshape([block.size])
            if _is_dense(view, axes):
                end = view.offset + block.size
                parts = [old.slice([0], [view.offset]), flat, old.slice([end], [total - end])]
                block = self._graph.concat([part for part in parts if part.size], 0)
            else:
                places = self._graph.ints(_places(view, axes).ravel())
                block = self._graph.node("ScatterElements", old, places, flat, shape=old.shape)
        self._contents[view.storage] = block

    def _read_block(self, view: View, axes: list[int]) -> Value:
        """The view's distinct elements, with their axes in memory order."""
        sizes = tuple(view.shape[axis] for axis in axes)
        if _is_dense(view, axes):
            if view.storage not in self._contents:
                # Parameters are slices of one vector. An input for each saves copying them out.
                return self._input(view.storage, view.offset, sizes)
            return self._whole(view.storage).slice([view.offset], [math.prod(sizes)]).reshape(sizes)
        whole = self._whole(view.storage)
        strides = [whole.size, *(view.stride[axis] for axis in axes), 1]
        if all(outer % inner == 0 for outer, inner in pairwise(strides)):
            grid = [outer // inner for outer, inner in pairwise(strides)]
            starts = [int(start) for start in np.unravel_index(view.offset, grid)]
            if all(a + n <= size for a, n, size in zip(starts, (*sizes, 1), grid, strict=True)):
                if grid[-1] == 1:  # the runtime copies a slice in runs of its last axis
                    return whole.reshape(grid[:-1]).slice(starts[:-1], sizes)
                return whole.reshape(grid).slice(starts, (*sizes, 1)).reshape(sizes)
        return self._graph.node("Gather", whole, self._graph.ints(_places(view, axes)), shape=sizes)

    def _whole(self, number: int) -> Value:
        size = len(self._memory[number])
        if number in self._contents:
            return self._contents[number].reshape([size])
        return self._input(number, 0, (size,))

    def _input(self, number: int, offset: int, shape: tuple[int, ...]) -> Value:
        memory = self._memory[number][offset : offset + math.prod(shape)].view(shape)
        dtype = numpy_type(memory.dtype)
        if number not in self._outside:  # allocated and not yet filled
            return self._graph.value(0, dtype).expand(shape)
        if (number, offset, shape) not in self._blocks:
            value = self._blocks[number, offset, shape] = self._graph.input(shape, dtype)
            self.inputs[value] = memory
            self.read_from_outside.setdefault(number, []).append(value)
        return self._blocks[number, offset, shape]

    def _check_type(self, view: View) -> None:
        if view.dtype != self._memory[view.storage].dtype:
            raise UnsupportedError("a view of a tensor as another type")


def _memory_order(view: View) -> list[int]:
    """The axes that move through memory, outermost first."""
    axes = [axis for axis, size in enumerate(view.shape) if size > 1 and view.stride[axis]]
    return sorted(axes, key=lambda axis: -view.stride[axis])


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
