"""A graph of array operations, built with ordinary arithmetic on `Value`s.

Every operation makes a dense array. Only a View does not: it is a strided window on one.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from trainer.accelerate.strides import (
    Shape,
    dense_strides,
    inverse,
    memory_order,
    reshaped_strides,
    runs,
    window,
)

BOOL, INT64 = np.dtype(bool), np.dtype(np.int64)
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
FLOAT64_FUNCTIONS = ("Exp", "Log", "Log2", "Pow", "Sin", "Cos", "Tanh", "Atan2")
FLOAT32_FUNCTIONS = (*FLOAT64_FUNCTIONS, "Expm1", "Log1p", "Softplus", "Erf")
_MOST_LIBRARY_CALLS = 256  # elements; for more, torch's float64 functions are the faster
_LONGEST_RUNNING_TOTAL = 16_384  # elements
_WORTH_TRANSPOSING = 16_384  # elements of an operand that lies crosswise to the others
_common_shape = functools.cache(np.broadcast_shapes)
_FOLDED: dict[str, Any] = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}


class UnsupportedError(Exception):
    """The recording holds something that cannot be written as a graph."""


@dataclasses.dataclass(eq=False)
class Value:
    """A node's output. Shapes are static, and strides count elements."""

    graph: Graph
    op: str
    inputs: tuple[Value, ...]
    attributes: dict[str, Any]
    shape: Shape
    dtype: np.dtype

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def base(self) -> Value:
        return self.inputs[0] if self.op == "View" else self

    @property
    def offset(self) -> int:
        return self.attributes["offset"] if self.op == "View" else 0

    @property
    def strides(self) -> Shape:
        return self.attributes["strides"] if self.op == "View" else dense_strides(self.shape)

    @property
    def is_dense(self) -> bool:
        return self.strides == dense_strides(self.shape)

    @property
    def is_whole(self) -> bool:
        """Whether it is all of its base, in the same order."""
        return self.op != "View" or (self.is_dense and self.size == self.base.size)

    @property
    def data(self) -> np.ndarray | None:
        """Of a constant."""
        if self.base.op != "constant":
            return None
        return window(self.base.attributes["data"], self.offset, self.shape, self.strides)

    @functools.cached_property
    def number(self) -> Any:
        """The one value of a constant that has it everywhere, or None."""
        data = None if any(self.strides) or not self.size else self.data
        return None if data is None else data.item(0)

    def view(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Value:
        """Another window on the base; `offset` counts from this one's start."""
        base, shape, offset = self.base, tuple(shape), self.offset + offset
        strides = tuple(stride * (size > 1) for size, stride in zip(shape, strides, strict=True))
        if (shape, strides) == (base.shape, base.strides):
            return base
        return self.graph.node("View", base, shape=shape, strides=strides, offset=offset)

    def dense(self) -> Value:
        if self.is_dense:
            return self
        return self.copy()

    def copy(self) -> Value:
        """The same elements, as all of a dense array."""
        turned = self.untransposed()
        return self.graph.node("Copy", self, shape=self.shape) if turned is self else turned

    def untransposed(self) -> Value:
        """A dense copy if it is transposed matrices, which have a fast kernel, or else itself."""
        if not self.size:
            return self
        merged = self.reshape([size for size, _ in runs(self.shape, self.strides)])
        if not merged.is_transposed:
            return self
        return self.graph.node("Transposed", merged, shape=merged.shape).reshape(self.shape)

    @property
    def is_transposed(self) -> bool:
        """Whether it is float32 matrices whose columns, not rows, lie side by side in memory."""
        strides = self.strides
        return self.dtype == FLOAT32 and len(strides) > 1 and strides[-2] == 1 and strides[-1] > 1

    def reshape(self, shape: Sequence[int]) -> Value:
        if math.prod(shape) != self.size:
            raise UnsupportedError(f"a reshape of {self.shape} to {tuple(shape)}")
        strides = reshaped_strides(self.shape, self.strides, tuple(shape))
        return self.dense().reshape(shape) if strides is None else self.view(shape, strides)

    def expand(self, shape: Sequence[int]) -> Value:
        if math.prod(shape) == self.size:
            return self if tuple(shape) == self.shape else self.reshape(shape)
        if np.broadcast_shapes(self.shape, shape) != tuple(shape):
            raise UnsupportedError(f"a broadcast of {self.shape} to {tuple(shape)}")
        return self.view(shape, (0,) * (len(shape) - len(self.shape)) + self.strides)

    def unexpanded(self) -> Value:
        if self.op != "View":
            return self
        shape = [n if step else min(n, 1) for n, step in zip(self.shape, self.strides, strict=True)]
        return self.view(shape, self.strides)

    def permute(self, order: Sequence[int]) -> Value:
        strides = self.strides
        return self.view([self.shape[axis] for axis in order], [strides[axis] for axis in order])

    def transposed(self) -> Value:
        rank = len(self.shape)
        return self.permute([*range(rank - 2), rank - 1, rank - 2])

    def slice(self, starts: Sequence[int], sizes: Sequence[int]) -> Value:
        offset = sum(start * stride for start, stride in zip(starts, self.strides, strict=True))
        return self.view(sizes, self.strides, offset)

    def apply(self, op: str, *others: Any, dtype: np.dtype | None = None, use: str = "") -> Value:
        """An elementwise operator. Numbers become constants of this value's type.

        Equal values are computed once, unless they name different uses: for a cheap one, to
        compute it again in each loop costs less than to store it.
        """
        operands = [self, *(self.graph.value(other, self.dtype) for other in others)]
        return self.graph.elementwise(op, operands, dtype or self.dtype, use)

    def cast(self, dtype: Any) -> Value:
        dtype = np.dtype(dtype)
        if dtype == self.dtype:
            return self
        if (data := self.unexpanded().data) is not None:
            return self.graph.constant(data.astype(dtype)).expand(self.shape)
        return self.apply("Cast", dtype=dtype)

    def reduce(self, op: str, axes: Iterable[int]) -> Value:
        """Combine along `axes` by 'Add', 'Min' or 'Max'. They stay, with size 1."""
        axes = sorted({axis % len(self.shape) for axis in axes}) if self.shape else []
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(self.shape))
        if shape == self.shape:
            return self
        if not self.size:
            return self.graph.value(0, self.dtype).expand(shape)
        order = memory_order(self.strides)
        if order != tuple(range(len(order))):  # walk it as it lies in memory
            moved = [order.index(axis) for axis in axes]
            return self.permute(order).reduce(op, moved).permute(inverse(order))
        walked = [axis for axis, size in enumerate(self.shape) if size > 1]
        count = self.size // math.prod(shape)
        if count > _LONGEST_RUNNING_TOTAL and walked[1:] and {*walked[:2]} <= {*axes}:
            # In two stages, less rounding builds up, and threads can share the first.
            return self.reduce(op, set(axes) - {walked[0]}).reduce(op, [walked[0]])
        return self.graph.node("Reduce", self, shape=shape, by=op)

    def checked(self, size: int, wraps: bool, operator: str) -> Value:
        """These indices into an axis of `size`. One that is out of range stops the program, with
        an error that names `operator`. With `wraps`, a negative one counts from the end.
        """
        distinct = self.unexpanded().cast(INT64)
        known = distinct.data
        if known is not None and ((known >= (-size if wraps else 0)) & (known < size)).all():
            return self.graph.constant(np.where(known < 0, known + size, known)).expand(self.shape)
        attributes: Any = {"size": size, "wraps": wraps, "operator": operator}
        check = self.graph.node("Check", distinct.dense(), shape=distinct.shape, **attributes)
        self.graph.keep(check)
        return check.expand(self.shape)

    def scatter(
        self, new: Value, start: int, strides: Shape, offsets: Value | None = None, by: str = "Set"
    ) -> Value:
        """A dense copy with `new` written into it, or combined `by` an operator with what is there.

        An element goes to `start`, plus its position by `strides`, plus its entry of `offsets`.
        The copy is not made if nothing reads this value afterwards.
        """
        if not new.size:
            return self
        operands = [new] if offsets is None else [new, offsets]
        operands = [x.copy() if x.base is self.base else x for x in operands]
        target = self.graph.own_copy(self)
        attributes: Any = {"start": start, "strides": strides, "by": by}
        return self.graph.node("Scatter", target, *operands, shape=self.shape, **attributes)

    def where(self, if_true: Any, if_false: Any) -> Value:
        dtype = (if_true if isinstance(if_true, Value) else if_false).dtype
        branches = [self.graph.value(branch, dtype) for branch in (if_true, if_false)]
        return self.graph.elementwise("Where", [self, *branches], dtype)

    def clip(self, low: Any, high: Any) -> Value:
        return self.apply("Max", low).apply("Min", high)

    def equals(self, other: Any) -> Value:
        return self.apply("Equal", other, dtype=BOOL)

    def __mul__(self, other: Any) -> Value:
        other = self.graph.value(other, self.dtype)
        for constant, rest in ((other, self), (self, other)):
            if constant.number == 1:
                return rest.expand(np.broadcast_shapes(self.shape, other.shape))
        return self.apply("Mul", other)

    def __add__(self, other: Any) -> Value:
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
        self._kept: set[Value] = set()

    def input(self, memory: np.ndarray) -> Value:
        """Whatever this dense array holds when a replay starts."""
        key = memory.ctypes.data, memory.shape, memory.dtype
        return self._intern(key, "input", (), {"data": memory}, memory.shape, memory.dtype)

    def constant(self, data: np.ndarray) -> Value:
        key, data = (data.shape, data.dtype, data.tobytes()), np.array(data, order="C")
        return self._intern(key, "constant", (), {"data": data}, data.shape, data.dtype)

    def ints(self, numbers: Any) -> Value:
        return self.constant(np.array(numbers, np.int64))

    def value(self, operand: Any, dtype: np.dtype) -> Value:
        if isinstance(operand, Value):
            return operand.cast(dtype)
        return self.constant(np.array(operand).astype(dtype))

    def node(
        self, op: str, *inputs: Value, shape: Shape, dtype: np.dtype | None = None, **attrs: Any
    ) -> Value:
        dtype = dtype or inputs[0].dtype
        if 0 in shape:
            return self.constant(np.zeros(shape, dtype))
        return self._intern(
            (op, inputs, shape, dtype, *attrs.items()), op, inputs, attrs, shape, dtype
        )

    def elementwise(self, op: str, operands: list[Value], dtype: np.dtype, use: str = "") -> Value:
        """Each distinct element is computed once, and in the shape and order in which operands
        were made if they agree on one, which lets their loops fuse.
        """
        full = _common_shape(*(operand.shape for operand in operands))
        small = [operand.unexpanded() for operand in operands]
        shape = _common_shape(*(operand.shape for operand in small))
        if op in FLOAT32_FUNCTIONS and dtype != FLOAT32:
            is_few = math.prod(shape) <= _MOST_LIBRARY_CALLS
            if not (dtype == FLOAT64 and op in FLOAT64_FUNCTIONS and is_few):
                raise UnsupportedError(f"{op} of {dtype}")
        if op in _FOLDED and dtype.kind == "f" and all(x.base.op == "constant" for x in small):
            with np.errstate(all="ignore"):
                return self.constant(np.asarray(_FOLDED[op](*(x.data for x in small)))).expand(full)
        arrays = [x for x in small if x.size > 1]
        if (
            arrays
            and all(x.op == "View" and x.size == x.base.size and not x.offset for x in arrays)
            and len({(x.shape, x.strides, x.base.shape) for x in arrays}) == 1
        ):
            inner = [x.base if x.size > 1 else x.reshape(()) for x in small]
            result = self.elementwise(op, inner, dtype, use)
            return result.view(arrays[0].shape, arrays[0].strides).expand(full)
        expanded = [x.expand(shape) for x in small]
        leading = [x for x in expanded if x.unexpanded().size == math.prod(shape)]
        orders = collections.Counter(memory_order(x.strides) for x in leading)
        is_large = math.prod(shape) >= _WORTH_TRANSPOSING
        if len(orders) == 1 or (orders and is_large):
            [(order, _)] = orders.most_common(1)
            if order != tuple(range(len(shape))):
                result = self.elementwise(op, [x.permute(order) for x in expanded], dtype, use)
                return result.permute(inverse(order)).expand(full)
        if len(orders) > 1 and is_large:
            expanded = [x.untransposed() if x in leading else x for x in expanded]
        return self.node(op, *expanded, shape=shape, dtype=dtype, use=use).expand(full)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        if len(parts) == 1:
            return parts[0]
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        key = ("Concat", *parts, axis := axis % len(shape))
        if key not in self._values:
            copies = tuple(map(self.own_copy, parts))
            self._intern(key, "Concat", copies, {"axis": axis}, tuple(shape), parts[0].dtype)
        return self._values[key]

    def own_copy(self, value: Value) -> Value:
        """A copy that nothing else uses, so that it can be given a place in memory."""
        source = value.untransposed()
        return self._intern(object(), "Copy", (source,), {}, value.shape, value.dtype)

    def keep(self, value: Value) -> None:
        """Have a value computed even if no output needs it, because that has an effect."""
        self._kept.add(value)

    def needed(self, outputs: Sequence[Value], with_effects: bool = True) -> list[Value]:
        """What `outputs`, and `with_effects` the kept values, depend on, each after its inputs."""
        live = {*outputs, *(self._kept if with_effects else ())}
        for value in reversed(self._values.values()):
            if value in live:
                live.update(value.inputs)
        return [value for value in self._values.values() if value in live]

    def _intern(self, key: Any, *fields: Any) -> Value:
        if key not in self._values:
            self._values[key] = Value(self, *fields)
        return self._values[key]
