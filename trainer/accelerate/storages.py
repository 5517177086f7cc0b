"""What each storage holds at a point in the graph, and reads and writes through views."""

import collections
import contextlib
import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from trainer.accelerate.graph import FLOAT32, Graph, UnsupportedError, Value
from trainer.accelerate.nests import leaves
from trainer.accelerate.recording import Recording, View
from trainer.accelerate.strides import memory_order

_ANYWHERE = np.zeros(1, np.uint8)
_REMEMBERED_PATCHES = 4  # of each storage
_LARGE = 4096  # elements of an array that is not worth copying whole


class _Patch(NamedTuple):
    """A write to a part of a storage."""

    view: View
    value: Value
    before: Value  # the storage's contents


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
    """The contents of each of a recording's storages, as its calls are lowered one by one."""

    def __init__(self, graph: Graph, recording: Recording) -> None:
        self._graph = graph
        self._memory = recording.memory
        self._outside = recording.inputs
        self._contents: dict[int, Value] = {}  # in memory order, in any shape
        self._patches: dict[int, list[_Patch]] = collections.defaultdict(list)
        self._grown: dict[int, int] = {}  # the lengths of storages that an `out=` made longer
        for view in leaves([call.result for call in recording.calls]):
            if isinstance(view, View) and _end(view) > self._length(view.storage):
                if view.storage in self._outside or view.storage in recording.constants:
                    raise UnsupportedError("resizing a tensor that holds data")
                self._grown[view.storage] = _end(view)
        for number, data in recording.constants.items():
            if self._memory[number].dtype == torch.bfloat16:
                raise UnsupportedError("a bfloat16 tensor made from Python data")
            dtype = numpy_type(self._memory[number].dtype)
            self._contents[number] = graph.constant(np.frombuffer(data, dtype))

    def changed_outside(self) -> dict[int, Value]:
        """The new contents of the storages that outlive the function."""
        return {n: value for n, value in self._contents.items() if n in self._outside}

    def is_window(self, view: View, value: object) -> bool:
        """Whether `value` lies in its base as `view` does in its storage, which that base holds."""
        whole = self._whole(view.storage)
        if not isinstance(value, Value) or not whole.is_whole or value.base is not whole.base:
            return False
        window = whole.view(view.shape, view.stride, view.offset)
        return (value.shape, value.strides, value.offset) == (
            view.shape,
            window.strides,
            view.offset,
        )

    def read(self, view: View) -> Value:
        self._check(view)
        if 0 in view.shape:
            return self._graph.constant(np.zeros(view.shape, numpy_type(view.dtype)))
        whole = self._whole(view.storage)
        if view.storage not in self._outside:
            # A part that was written by itself, as a recurrent cell's gates are, is read without
            # assembling the storage, so that its loop can fuse with the next.
            patches = self._patches[view.storage]
            for patch in reversed(patches[-_REMEMBERED_PATCHES:]):
                if patch.view == view:
                    return patch.value
                if _overlap(patch.view, view):
                    break
                if patch is patches[0]:
                    whole = patch.before
        return _window(whole, view)

    def write(self, view: View, value: Value) -> None:
        self._check(view)
        if 0 in view.shape:
            return
        value = value.cast(numpy_type(view.dtype))
        if view.dtype == torch.bfloat16:
            value = value.apply("RoundToBfloat16")
        value = value.expand(view.shape)
        axes, total = _moving_axes(view), self._length(view.storage)
        order = axes + [axis for axis in range(len(view.shape)) if axis not in axes]
        block = value.permute(order)
        if block.size == total and _is_dense(view, axes):
            self.replace(view.storage, _unpinned(block))
        else:
            old = self._whole(view.storage)
            strides = tuple(view.stride[axis] for axis in order)
            self._patches[view.storage].append(_Patch(view, value, old))
            self._contents[view.storage] = old.scatter(block, view.offset, strides)

    def replace(self, number: int, contents: Value) -> None:
        """Give a storage new contents, which are in memory order."""
        self._contents[number] = contents
        self._patches[number].clear()

    def _whole(self, number: int) -> Value:
        memory = self._memory[number]
        if number in self._contents:
            return self._contents[number]
        if number in self._outside:
            return self._graph.input(memory.numpy())
        unfilled = self._graph.value(0, numpy_type(memory.dtype))
        return unfilled.expand([self._length(number)])

    def _length(self, number: int) -> int:
        return self._grown.get(number, len(self._memory[number]))

    def _check(self, view: View) -> None:
        if view.dtype != self._memory[view.storage].dtype:
            raise UnsupportedError("a view of a tensor as another type")
        if _end(view) > self._length(view.storage):
            raise UnsupportedError("resizing a tensor")
        if view.dtype == torch.bfloat16 and view.storage in self._outside:
            raise UnsupportedError("bfloat16 tensors that outlive the function")


def _window(whole: Value, view: View) -> Value:
    """What `view` shows of a storage's contents, without a copy if that can be done."""
    axes = _moving_axes(view)
    if not _is_dense(view, axes):
        return whole.reshape([whole.size]).dense().view(view.shape, view.stride, view.offset)
    sizes = [view.shape[axis] for axis in axes]
    if math.prod(sizes) < whole.size:
        whole = whole.reshape([whole.size]).slice([view.offset], [math.prod(sizes)])
    block = whole.reshape(sizes).permute([axes.index(axis) for axis in sorted(axes)])
    unexpanded = [size if axis in axes else 1 for axis, size in enumerate(view.shape)]
    return block.reshape(unexpanded).expand(view.shape)


def _unpinned(value: Value) -> Value:
    """`value`, copied if it is a small part of a large buffer.

    As a view, it would keep all of the buffer's old contents alive past a write to it.
    """
    base = value.base
    is_small_part = base.size > max(_LARGE, 4 * value.size)
    return value.copy() if is_small_part and base.op in ("input", "Scatter") else value


def _end(view: View) -> int:
    """The length of the shortest storage that holds it."""
    if 0 in view.shape:
        return 0
    return (
        view.offset
        + 1
        + sum((n - 1) * step for n, step in zip(view.shape, view.stride, strict=True))
    )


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


def _overlap(a: View, b: View) -> bool:
    """Whether two views of one storage share an element."""
    first, second = (
        as_strided(_ANYWHERE, (2, *view.shape), (view.offset, *view.stride))[1, ...]
        for view in (a, b)
    )  # NumPy compares their addresses, and reads nothing
    effort: Any = 1000  # after which it answers that they may
    return np.may_share_memory(first, second, max_work=effort)
