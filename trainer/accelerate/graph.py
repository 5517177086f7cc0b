"""An ONNX graph under construction, written with ordinary arithmetic on `Value`s."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

Shape = tuple[int, ...]
BOOL, INT64 = np.dtype(bool), np.dtype(np.int64)
_FOLDED: dict[str, Any] = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}


class UnsupportedError(Exception):
    """The recording holds something that cannot be written as a graph."""


@dataclasses.dataclass(eq=False)
class Value:
    """A node's output. Shapes are static."""

    graph: Graph
    name: str
    op: str
    inputs: tuple[Value, ...]
    attributes: dict[str, Any]
    shape: Shape
    dtype: np.dtype
    data: np.ndarray | None = None  # of a constant

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def apply(self, op: str, *others: Any, dtype: np.dtype | None = None, **attrs: Any) -> Value:
        """An elementwise operator. Numbers become constants of this value's type."""
        operands = [self, *(self.graph.value(other, self.dtype) for other in others)]
        return self.graph.elementwise(op, operands, dtype or self.dtype, **attrs)

    def cast(self, dtype: Any) -> Value:
        dtype = np.dtype(dtype)
        if dtype == self.dtype:
            return self
        if self.data is not None:
            return self.graph.constant(self.data.astype(dtype))
        return self.apply("Cast", dtype=dtype, to=dtype)

    def reshape(self, shape: Sequence[int]) -> Value:
        source, shape = self.inputs[0] if self.op == "Reshape" else self, tuple(shape)
        if math.prod(shape) != self.size:
            raise UnsupportedError(f"a reshape of {self.shape} to {shape}")
        if source.shape == shape:
            return source
        if source.data is not None:
            return self.graph.constant(source.data.reshape(shape))
        if source.op == "Expand" and source.inputs[0].size == 1:
            return source.inputs[0].reshape(()).expand(shape)
        if source.op.startswith("Reduce") and "keepdims" not in source.attributes:
            axes = source.inputs[1].data.tolist()  # type: ignore[union-attr]
            if shape == tuple(n for axis, n in enumerate(source.shape) if axis not in axes):
                return self.graph.node(source.op, *source.inputs, shape=shape, keepdims=0)
        return self.graph.node("Reshape", source, self.graph.ints(shape), shape=shape, allowzero=1)

    def expand(self, shape: Sequence[int]) -> Value:
        shape = tuple(shape)
        if math.prod(shape) == self.size:
            return self.reshape(shape)
        return self.graph.node("Expand", self.unexpanded(), self.graph.ints(shape), shape=shape)

    def unexpanded(self) -> Value:
        return self.inputs[0] if self.op == "Expand" else self

    def permute(self, order: Sequence[int]) -> Value:
        shape = tuple(self.shape[axis] for axis in order)
        moved = [axis for axis in order if self.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(shape)
        if self.op == "Transpose":
            return self.inputs[0].permute([self.attributes["perm"][axis] for axis in order])
        return self.graph.node("Transpose", self, shape=shape, perm=tuple(order))

    def slice(self, starts: Sequence[int], sizes: Sequence[int]) -> Value:
        if tuple(sizes) == self.shape:
            return self
        ends = [start + size for start, size in zip(starts, sizes, strict=True)]
        bounds = self.graph.ints(starts), self.graph.ints(ends)
        return self.graph.node("Slice", self, *bounds, shape=tuple(sizes))

    def reduce(self, op: str, axes: Sequence[int]) -> Value:
        """Reduce over `axes`, which stay with size 1."""
        axes = sorted({axis % len(self.shape) for axis in axes}) if self.shape else []
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(self.shape))
        if shape == self.shape:
            return self
        return self.graph.node(op, self, self.graph.ints(axes), shape=shape)

    def where(self, if_true: Any, if_false: Any) -> Value:
        dtype = (if_true if isinstance(if_true, Value) else if_false).dtype
        if dtype == BOOL:  # which the runtime's Where does not take
            return self.apply("And", if_true).apply("Or", (~self).apply("And", if_false))
        branches = [self.graph.value(branch, dtype) for branch in (if_true, if_false)]
        return self.graph.elementwise("Where", [self, *branches], dtype)

    def equals(self, other: Any) -> Value:
        return self.apply("Equal", other, dtype=BOOL)

    def _number(self) -> Any:
        """The one value of a constant that has it everywhere, or None."""
        data = self.unexpanded().data
        return data.item() if data is not None and data.size == 1 else None

    def __mul__(self, other: Any) -> Value:
        other = self.graph.value(other, self.dtype)
        shape = np.broadcast_shapes(self.shape, other.shape)
        for constant, rest in ((other, self), (self, other)):
            if (factor := constant._number()) is not None:
                rest = rest.unexpanded()
                if rest.op == "Mul" and (earlier := rest.inputs[1]._number()) is not None:
                    rest, factor = rest.inputs[0], factor * earlier
                return (rest if factor == 1 else rest.apply("Mul", factor)).expand(shape)
        return self.apply("Mul", other)

    def _negated(self) -> Value | None:
        return self.inputs[0] if self.op == "Mul" and self.inputs[1]._number() == -1 else None

    def __add__(self, other: Any) -> Value:
        other = self.graph.value(other, self.dtype)
        for term, rest in ((other, self), (self, other)):
            if positive := term._negated():
                return rest - positive
        return self.apply("Add", other)

    def __sub__(self, other: Any) -> Value:
        return self.apply("Sub", other)

    def __rsub__(self, other: Any) -> Value:
        return self.graph.value(other, self.dtype) - self

    def __truediv__(self, other: Any) -> Value:
        return self.apply("Div", other)

    def __rtruediv__(self, other: Any) -> Value:
        return self.graph.value(other, self.dtype) / self

    def __neg__(self) -> Value:
        return self * -1

    def __invert__(self) -> Value:
        return self.apply("Not")

    def __gt__(self, other: Any) -> Value:
        return self.apply("Greater", other, dtype=BOOL)

    def __lt__(self, other: Any) -> Value:
        return self.apply("Less", other, dtype=BOOL)

    __rmul__ = __mul__
    __radd__ = __add__


class Graph:
    """Makes values. Equal nodes are made once, and nodes that no output needs are dropped."""

    def __init__(self) -> None:
        self._values: dict[Any, Value] = {}
        self._outputs: set[Value] = set()

    def input(self, shape: Shape, dtype: np.dtype) -> Value:
        return self._intern(object(), "input", (), {}, shape, dtype)

    def constant(self, data: np.ndarray) -> Value:
        key = (data.shape, data.dtype, data.tobytes())
        return self._intern(key, "constant", (), {}, data.shape, data.dtype, data)

    def ints(self, numbers: Any) -> Value:
        return self.constant(np.array(numbers, np.int64))

    def value(self, operand: Any, dtype: np.dtype) -> Value:
        if isinstance(operand, Value):
            return operand.cast(dtype)
        return self.constant(np.array(operand).astype(dtype))

    def node(
        self, op: str, *inputs: Value, shape: Shape, dtype: np.dtype | None = None, **attrs: Any
    ) -> Value:
        key = (op, inputs, tuple(attrs.items()))
        return self._intern(key, op, inputs, attrs, shape, dtype or inputs[0].dtype)

    def elementwise(self, op: str, operands: list[Value], dtype: np.dtype, **attrs: Any) -> Value:
        """Operators broadcast by themselves, so any expansion moves after the node. So does a
        reshape that all operands share, where it often cancels another.
        """
        arrays = [x for x in operands if x.shape]
        if arrays and all(x.op == "Reshape" for x in arrays):
            first = arrays[0]
            if all(
                (x.shape, x.inputs[0].shape) == (first.shape, first.inputs[0].shape) for x in arrays
            ):
                inner = [x.inputs[0] if x.shape else x for x in operands]
                return self.elementwise(op, inner, dtype, **attrs).reshape(first.shape)
        small = [operand.unexpanded() for operand in operands]
        if op in _FOLDED and dtype.kind == "f" and all(x.data is not None for x in small):
            with np.errstate(all="ignore"):
                folded = self.constant(np.asarray(_FOLDED[op](*(x.data for x in small))))
            return folded.expand(np.broadcast_shapes(*(operand.shape for operand in operands)))
        shape = np.broadcast_shapes(*(operand.shape for operand in small))
        small = [self._spread(operand, shape) for operand in small]
        result = self.node(op, *small, shape=shape, dtype=dtype, **attrs)
        return result.expand(np.broadcast_shapes(*(operand.shape for operand in operands)))

    def _spread(self, x: Value, shape: Shape) -> Value:
        """The runtime broadcasts row by row, so over many short rows a copy made first is faster.

        A Spread is an Expand that `unexpanded` leaves in place.
        """
        size = math.prod(shape)
        if x.size in (1, size) or shape[-1] > 64 or size < 64 * shape[-1] or x.dtype != np.float32:
            return x
        if x.shape == (*shape[:-1], 1):
            ones = self.constant(np.ones((1, shape[-1]), x.dtype))
            return self.node("MatMul", x, ones, shape=shape)
        return self.node("Spread", x, self.ints(shape), shape=shape) if x.shape[-1] > 1 else x

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        if len(parts) == 1:
            return parts[0]
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return self.node("Concat", *parts, shape=tuple(shape), axis=axis)

    def output(self, value: Value) -> Value:
        """A node for `value` that no other output has, so that it can be bound to a buffer."""
        if value.inputs and value not in self._outputs:
            self._outputs.add(value)
            return value
        return self._intern(object(), "Identity", (value,), {}, value.shape, value.dtype)

    def needed(self, outputs: Sequence[Value]) -> list[Value]:
        """What `outputs` depend on, each value after its inputs."""
        live = set(outputs)
        for value in reversed(self._values.values()):
            if value in live:
                live.update(value.inputs)
        return [value for value in self._values.values() if value in live]

    def _intern(self, key: Any, *fields: Any) -> Value:
        if key not in self._values:
            self._values[key] = Value(self, f"v{len(self._values)}", *fields)
        return self._values[key]
