"""The body of a C function that computes a graph's values, one nest of loops for each."""

import collections
import contextlib
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from trainer.accelerate.c_source.expressions import (
    ELEMENTWISE,
    c_type,
    expression,
    identity,
    literal,
)
from trainer.accelerate.graph import UnsupportedError, Value
from trainer.accelerate.strides import dense_strides

Index = Sequence[str]  # for each axis, its loop's variable, or "" where it has one element


class Writer:
    """Turns values into statements. An elementwise value that one loop reads is computed there.

    Args:
        values: What has to be computed, each after its inputs. None is a view.
        arguments: The name of the C array that holds each of the graph's inputs.
        known: The data of all else that `values` read.
        prefix: What the names of constant arrays begin with.
    """

    def __init__(
        self,
        values: Sequence[Value],
        arguments: Mapping[Value, str],
        known: Mapping[Value, np.ndarray],
        prefix: str,
    ) -> None:
        self.constants: list[str] = []  # definitions, for outside the function
        self.constant_bytes = 0
        self.temporaries: dict[str, tuple[np.dtype, int]] = {}  # the arrays that it must declare
        self.lines: list[str] = []
        self._names = dict(arguments)
        self._known = known
        self._prefix = prefix
        self._depth = 0
        self._locals = 0
        self._free: list[str] = []
        self._reads_left = collections.Counter(x.base for value in values for x in value.inputs)
        self._inlined = {
            x
            for value in values
            if value.op in ELEMENTWISE or value.op in ("Reduce", "Concat")
            for x in value.inputs
            if x.op in ELEMENTWISE and self._reads_left[x] == 1 and x not in known
        }
        for value in values:
            if value not in self._inlined:
                self._compute(value)

    def copy_out(self, value: Value, name: str) -> None:
        """Write one of the values that nothing reads into an array of the caller's."""
        with self._loops(value.shape) as index:
            self._add(f"{name}[{_place(index, value.strides)}] = {self._element(value, index)};")

    def _compute(self, value: Value) -> None:
        if value.op == "Call":
            raise UnsupportedError(value.attributes["call"].name)
        self._names[value] = self._take_array(value)
        if value.op in ELEMENTWISE:
            with self._loops(value.shape) as index:
                self._add(f"{self._stored(value, index)} = {self._formula(value, index)};")
        elif method := getattr(self, f"_{value.op.lower()}", None):
            method(value)
        else:
            raise UnsupportedError(value.op)
        self._release_inputs_of(value)

    # The operations that are not elementwise

    def _reduce(self, value: Value) -> None:
        (x,), op = value.inputs, value.attributes["by"]
        reduced = [
            size if kept == 1 else 1 for size, kept in zip(x.shape, value.shape, strict=True)
        ]
        with self._loops(value.shape) as outer:
            total = self._local(identity(op, value.dtype), value.dtype)
            with self._loops(reduced) as inner:
                index = [one or other for one, other in zip(outer, inner, strict=True)]
                self._add(f"{total} = {expression(op, [total, self._element(x, index)], x.dtype)};")
            self._add(f"{self._stored(value, outer)} = {total};")

    def _matmul(self, value: Value) -> None:
        """The rows of the left factor, and its columns, may each run over several axes."""
        a, b = value.inputs
        stack, (depth, width) = len(b.shape) - 2, b.shape[-2:]
        split = next(n for n in range(stack, len(a.shape) + 1) if math.prod(a.shape[n:]) == depth)
        with self._loops(a.shape[:split]) as row:
            first = _place(row, [width * step for step in dense_strides(a.shape[:split])])
            with self._loops([width]) as (j,):
                self._add(f"{self._names[value]}[{first} + {j or 0}] = 0;")
            with self._loops(a.shape[split:]) as column, self._loops([width]) as (j,):
                k = f"({_place(column, dense_strides(a.shape[split:]))})"
                product = self._element(a, [*row, *column]), self._element(b, [*row[:stack], k, j])
                self._add(f"{self._names[value]}[{first} + {j or 0}] += {' * '.join(product)};")

    def _concat(self, value: Value) -> None:
        axis, start = value.attributes["axis"], 0
        for part in value.inputs:
            with self._loops(part.shape) as index:
                place = _place(index, value.strides, start * math.prod(value.shape[axis + 1 :]))
                self._add(f"{self._names[value]}[{place}] = {self._element(part, index)};")
            start += part.shape[axis]

    def _check(self, value: Value) -> None:
        """C has nobody to tell of an index that is out of range, so it takes the nearest."""
        size = value.attributes["size"]
        with self._loops(value.shape) as index:
            x = self._element(value.inputs[0], index)
            if value.attributes["wraps"]:
                x = self._local(f"{x} < 0 ? {x} + {size} : {x}", value.dtype)
            self._add(
                f"{self._stored(value, index)} = {x} < 0 ? 0 : {x} < {size} ? {x} : {size - 1};"
            )

    def _gather(self, value: Value) -> None:
        source, offsets = value.inputs
        with self._loops(value.shape) as index:
            place = _place(index, value.attributes["strides"], source.offset)
            found = f"{self._array(source.base)}[{place} + {self._element(offsets, index)}]"
            self._add(f"{self._stored(value, index)} = {found};")

    def _scatter(self, value: Value) -> None:
        old, new, *offsets = value.inputs
        self.copy_out(old, self._names[value])
        op = value.attributes["by"]
        with self._loops(new.shape) as index:
            place = _place(index, value.attributes["strides"], value.attributes["start"])
            moves = [self._element(x.expand(new.shape), index) for x in offsets]
            target, x = (
                f"{self._names[value]}[{' + '.join([place, *moves])}]",
                self._element(new, index),
            )
            self._add(f"{target} = {x if op == 'Set' else expression(op, [target, x], new.dtype)};")

    def _scan(self, value: Value) -> None:
        (outer, length, inner), op = value.shape, value.attributes["by"]
        with self._loops([outer, inner]) as (i, k):
            total = self._local(identity(op, value.dtype), value.dtype)
            with self._loops([length]) as (j,):
                x = self._element(value.inputs[0], [i, j, k])
                self._add(f"{total} = {expression(op, [total, x], value.dtype)};")
                self._add(f"{self._stored(value, [i, j, k])} = {total};")

    # Elements and arrays

    def _formula(self, value: Value, index: Index) -> str:
        return expression(value.op, [self._element(x, index) for x in value.inputs], value.dtype)

    def _element(self, value: Value, index: Index) -> str:
        """A name, a number or an array's element, which costs nothing to write twice."""
        if value in self._inlined:
            return self._local(self._formula(value, index), value.dtype)
        if value.base in self._known and not any(value.strides):
            number = literal(self._known[value.base].flat[value.offset], value.dtype)
            if value.dtype.kind != "f":  # Compilers warn of some comparisons with such a literal.
                return self._local(number, value.dtype)
            return f"({number})" if number.startswith("-") else number
        return self._stored(value, index)

    def _stored(self, value: Value, index: Index) -> str:
        return f"{self._array(value.base)}[{_place(index, value.strides, value.offset)}]"

    def _array(self, value: Value) -> str:
        if value not in self._names:
            data = self._known[value]
            self._names[value] = name = f"{self._prefix}{len(self.constants)}"
            numbers = [literal(number, data.dtype) for number in data.ravel().tolist()]
            rows = (", ".join(numbers[n : n + 6]) for n in range(0, len(numbers), 6))
            body = textwrap.indent(",\n".join(rows), "    ")
            self.constants.append(
                f"static const {c_type(data.dtype)} {name}[{data.size}] = {{\n{body}\n}};"
            )
            self.constant_bytes += data.nbytes
        return self._names[value]

    def _take_array(self, value: Value) -> str:
        """A temporary array that is free, made large enough, or else a new one."""
        free = [name for name in self._free if self.temporaries[name][0] == value.dtype]
        if free:
            name = min(free, key=lambda name: abs(self.temporaries[name][1] - value.size))
            self._free.remove(name)
        else:
            name = f"t{len(self.temporaries)}"
        _, size = self.temporaries.get(name, (None, 0))
        self.temporaries[name] = value.dtype, max(size, value.size)
        return name

    def _release_inputs_of(self, value: Value) -> None:
        for x in value.inputs:
            if x in self._inlined:
                self._release_inputs_of(x)
                continue
            self._reads_left[x.base] -= 1
            if not self._reads_left[x.base] and self._names.get(x.base) in self.temporaries:
                self._free.append(self._names[x.base])

    def _local(self, text: str, dtype: np.dtype) -> str:
        self._locals += 1
        self._add(f"{c_type(dtype)} x{self._locals} = {text};")
        return f"x{self._locals}"

    @contextlib.contextmanager
    def _loops(self, shape: Sequence[int]) -> Iterator[Index]:
        depth, index = self._depth, []
        for size in shape:
            index.append(i := f"i{self._depth}" if size > 1 else "")
            if size > 1:
                self._add(f"for (int32_t {i} = 0; {i} < {size}; {i}++) {{")
                self._depth += 1
        yield index
        while self._depth > depth:
            self._depth -= 1
            self._add("}")

    def _add(self, line: str) -> None:
        self.lines.append("    " * self._depth + line)


def _place(index: Index, strides: Sequence[int], offset: int = 0) -> str:
    pairs = zip(index, strides, strict=True)
    terms = [i if stride == 1 else f"{stride} * {i}" for i, stride in pairs if i and stride]
    return " + ".join([*terms, str(offset)] if offset or not terms else terms)
