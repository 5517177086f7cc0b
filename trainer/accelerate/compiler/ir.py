"""Write one function as LLVM text. Every function takes a pointer to its 64-bit arguments."""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

_DENSE_ENOUGH = 4  # the largest stride at which all is loaded, and the rest is shuffled away


def element_type(dtype: np.dtype) -> str:
    """In registers. In memory, a bool takes a byte."""
    if dtype.kind == "f":
        return {2: "half", 4: "float", 8: "double"}[dtype.itemsize]
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


class Vector(NamedTuple):
    """A register or a literal. Formatted, it is an operand with its type."""

    name: str
    dtype: np.dtype
    lanes: int

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {element_type(self.dtype)}>"

    @property
    def suffix(self) -> str:
        """Its type, as the names of intrinsics spell it."""
        bits = 1 if self.dtype.kind == "b" else 8 * self.dtype.itemsize
        return f"v{self.lanes}{'f' if self.dtype.kind == 'f' else 'i'}{bits}"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def literal(number: Any, dtype: Any, lanes: int) -> Vector:
    dtype = np.dtype(dtype)
    if dtype.kind == "f":  # LLVM takes any float as the bits of the equal double
        text = "0x" + struct.pack(">d", float(dtype.type(number))).hex()
    else:
        text = str(int(number))
    return Vector(f"splat ({element_type(dtype)} {text})", dtype, lanes)


class Kernel(NamedTuple):
    body: str
    declarations: frozenset[str]
    pointers: int = 0  # how many of its arguments, which come first, are addresses


class Function:
    def __init__(self) -> None:
        self._lines, self._block, self._count = ["entry:"], "entry", 0
        self._declarations: set[str] = set()
        self._pointers = 0

    def finish(self) -> Kernel:
        body = "\n".join([*self._lines, "ret void"])
        return Kernel(body, frozenset(self._declarations), self._pointers)

    def emit(self, instruction: str) -> str:
        name = self._name()
        self._lines.append(f"{name} = {instruction}")
        return name

    def vector(self, instruction: str, like: Vector, dtype: Any = None) -> Vector:
        return Vector(self.emit(instruction), np.dtype(dtype or like.dtype), like.lanes)

    def intrinsic(self, name: str, result: str, operands: Sequence[Any], flags: str = "") -> str:
        """Operands format as a type, a space and a name."""
        types = (x.type if isinstance(x, Vector) else x.rpartition(" ")[0] for x in operands)
        self._declarations.add(f"declare {result} @llvm.{name}({', '.join(types)})")
        return self.emit(f"call {flags} {result} @llvm.{name}({', '.join(map(str, operands))})")

    def arguments(self, types: Sequence[str]) -> list[str]:
        self._pointers = types.count("ptr")
        places = (self.moved("%arguments", "i64", n) for n in range(len(types)))
        return [self.emit(f"load {t}, ptr {at}") for t, at in zip(types, places, strict=True)]

    def moved(self, pointer: str, element: str, *factors: Any) -> str:
        """`pointer`, on by the product of one or two integers."""
        if 0 in factors:
            return pointer
        count = (
            factors[0]
            if factors[1:] in ((), (1,))
            else self.emit("mul i64 {}, {}".format(*factors))
        )
        return self.emit(f"getelementptr {element}, ptr {pointer}, i64 {count}")

    def load(self, pointer: str, dtype: np.dtype, lanes: int, stride: int = 1) -> Vector:
        stored = Vector("", np.dtype(np.uint8) if dtype.kind == "b" else dtype, lanes)
        if lanes == 1 or stride == 1:
            x = self.vector(f"load {stored.type}, ptr {pointer}, align 1", stored)
        elif stride == 0:
            x = self.shuffle(self.load(pointer, stored.dtype, 1), [0] * lanes)
        elif 1 < stride <= _DENSE_ENOUGH:
            span = self.load(pointer, stored.dtype, (lanes - 1) * stride + 1)
            x = self.shuffle(span, range(0, span.lanes, stride))
        else:
            x, element = stored._replace(name="poison"), element_type(stored.dtype)
            for lane in range(lanes):
                one = self.emit(
                    f"load {element}, ptr {self.moved(pointer, element, lane * stride)}"
                )
                x = self.vector(f"insertelement {x}, {element} {one}, i32 {lane}", x)
        return self.vector(f"icmp ne {x}, zeroinitializer", x, bool) if dtype.kind == "b" else x

    def store(self, x: Vector, pointer: str, stride: int = 1) -> None:
        if x.dtype.kind == "b":
            x = self.vector(f"zext {x} to <{x.lanes} x i8>", x, np.uint8)
        if x.lanes == 1 or stride == 1:
            self._lines.append(f"store {x}, ptr {pointer}, align 1")
            return
        for lane in range(x.lanes):
            place = self.moved(pointer, element_type(x.dtype), lane * stride)
            self.store(self.shuffle(x, [lane]), place)

    def prefetch(self, pointer: str) -> None:
        """Asks for a line of the cache. The address need not be valid."""
        self._declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self._lines.append(f"call void @llvm.prefetch.p0(ptr {pointer}, i32 0, i32 3, i32 1)")

    def shuffle(self, x: Vector, lanes: Sequence[int], second: Vector | None = None) -> Vector:
        """Lanes past those of `x` are those of `second`, and undefined if there is none."""
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        other = second or x._replace(name="poison")
        return Vector(self.emit(f"shufflevector {x}, {other}, {mask}"), x.dtype, len(lanes))

    def loop(
        self,
        count: int | str,
        body: Callable[[Any, list[Vector]], Sequence[Vector] | None],
        carried: Sequence[Vector] = (),
    ) -> list[Vector]:
        """`carried = body(index, carried)`, `count` times, which is at least once."""
        if count == 1:
            return list(body(0, list(carried)) or ())
        before, start, index = self._block, self._name()[1:], self._name()
        self._lines += [f"br label %{start}", f"{start}:", ""]
        self._block, header = start, len(self._lines) - 1
        current = [x._replace(name=self._name()) for x in carried]
        results = list(body(index, current) or ())
        following, last, end = self.emit(f"add i64 {index}, 1"), self._block, self._name()[1:]
        self._lines[header] = "\n".join(
            [f"{index} = phi i64 [0, %{before}], [{following}, %{last}]"]
            + [
                f"{now.name} = phi {now.type} [{first.name}, %{before}], [{new.name}, %{last}]"
                for now, first, new in zip(current, carried, results, strict=True)
            ]
        )
        done = self.emit(f"icmp eq i64 {following}, {count}")
        self._lines += [f"br i1 {done}, label %{end}, label %{start}", f"{end}:"]
        self._block = end
        return results

    def rarely(self, condition: Vector, compute: Callable[[], Vector], usual: Vector) -> Vector:
        """`compute()` in the lanes where `condition` holds, run only if it holds in any."""
        is_any = self.intrinsic(f"vector.reduce.or.{condition.suffix}", "i1", [condition])
        is_any = self.intrinsic("expect.i1", "i1", [f"i1 {is_any}", "i1 false"])
        before, rare, end = self._block, self._name()[1:], self._name()[1:]
        self._lines += [f"br i1 {is_any}, label %{rare}, label %{end}", f"{rare}:"]
        self._block = rare
        mixed = self.emit(f"select {condition}, {compute()}, {usual}")
        self._lines += [f"br label %{end}", f"{end}:"]
        choices = f"[{usual.name}, %{before}], [{mixed}, %{self._block}]"
        self._block = end
        return self.vector(f"phi {usual.type} {choices}", usual)

    def _name(self) -> str:
        self._count += 1
        return f"%r{self._count}"
