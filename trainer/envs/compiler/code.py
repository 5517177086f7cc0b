"""The text of one LLVM function, written a block at a time."""

import contextlib
import struct
from collections.abc import Iterator, Sequence

from trainer.envs.compiler.types import WORD, Type, Value, words_of

Int = int | str  # a whole number that is known, or the operand that holds it
Bit = bool | str  # likewise, of a truth value


class Block:
    """A basic block. It stays open until its successor is known."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.lines: list[str] = []
        self.is_discarded = False


def float_literal(value: float) -> str:
    return f"0x{struct.unpack('<Q', struct.pack('<d', value))[0]:016X}"


class Code:
    """A function's blocks, and the one that instructions now go to."""

    def __init__(self, declarations: dict[str, str]) -> None:
        self.declarations = declarations  # of the outside functions that the module calls
        self._count = 0
        self._blocks: list[Block] = []
        self._entry = self.new_block()
        self.block = self.new_block()

    def text(self, header: str) -> str:
        self._entry.lines.append(f"br label %{self._blocks[1].label}")
        lines = [f"define {header} nounwind {{"]
        for block in self._blocks:
            lines += [f"{block.label}:", *(f"  {line}" for line in block.lines)]
        return "\n".join([*lines, "}"])

    def name(self) -> str:
        self._count += 1
        return f"%v{self._count}"

    def new_block(self) -> Block:
        self._blocks.append(Block(self.name()[1:]))
        return self._blocks[-1]

    def mark(self) -> int:
        return len(self._blocks)

    def discard_since(self, mark: int) -> None:
        for block in self._blocks[mark:]:
            block.is_discarded = True
        del self._blocks[mark:]

    def do(self, instruction: str) -> None:
        self.block.lines.append(instruction)

    def get(self, instruction: str) -> str:
        """Write an instruction, and return its result."""
        name = self.name()
        self.block.lines.append(f"{name} = {instruction}")
        return name

    def jump(self, target: Block) -> None:
        self.do(f"br label %{target.label}")

    def fork(self, condition: str) -> tuple[Block, Block]:
        """End this block with a branch, and return the blocks for true and for false."""
        yes, no = self.new_block(), self.new_block()
        self.do(f"br i1 {condition}, label %{yes.label}, label %{no.label}")
        return yes, no

    @contextlib.contextmanager
    def when(self, condition: str) -> Iterator[None]:
        """A block of code that runs only if the condition holds, and has no result."""
        self.block, after = self.fork(condition)
        yield
        self.jump(after)
        self.block = after

    @contextlib.contextmanager
    def counting(self, count: Int) -> Iterator[Int]:
        """A loop over range(count) that carries nothing but its index."""
        if count == 1:
            yield 0
            return
        before, header = self.block, self.new_block()
        self.jump(header)
        self.block = header
        index = self.name()
        self.block, after = self.fork(self.get(f"icmp slt i64 {index}, {count}"))
        yield index
        following = self.add(index, 1)
        incoming = f"[0, %{before.label}], [{following}, %{self.block.label}]"
        header.lines.insert(0, f"{index} = phi i64 {incoming}")
        self.jump(header)
        self.block = after

    def scratch(self, size: int) -> str:
        """Bytes on the stack."""
        name = self.name()
        self._entry.lines.append(f"{name} = alloca [{size} x i8], align 16")
        return name

    def call(self, result: str, name: str, *arguments: str, attributes: str = "") -> str:
        """Call a function. Each argument is a type and an operand. Ours begin with `own.`."""
        if not name.startswith("own."):
            types = ", ".join(argument.split()[0] for argument in arguments)
            self.declarations[name] = f"declare {result} @{name}({types}) {attributes}"
        instruction = f"call {result} @{name}({', '.join(arguments)})"
        if result != "void":
            return self.get(instruction)
        self.do(instruction)
        return ""

    def copy_bytes(self, target: str, source: str, size: Int) -> None:
        arguments = f"ptr {target}", f"ptr {source}", f"i64 {size}", "i1 false"
        self.call("void", "llvm.memmove.p0.p0.i64", *arguments)

    def clear_bytes(self, target: str, size: Int) -> None:
        self.call("void", "llvm.memset.p0.i64", f"ptr {target}", "i8 0", f"i64 {size}", "i1 false")

    def add(self, a: Int, b: Int) -> Int:
        if isinstance(a, int) and isinstance(b, int):
            return a + b
        return a if b == 0 else b if a == 0 else self.get(f"add i64 {a}, {b}")

    def subtract(self, a: Int, b: Int) -> Int:
        return self.add(a, -b) if isinstance(b, int) else self.get(f"sub i64 {a}, {b}")

    def multiply(self, a: Int, b: Int) -> Int:
        if isinstance(a, int) and isinstance(b, int):
            return a * b
        if 0 in (a, b):
            return 0
        return a if b == 1 else b if a == 1 else self.get(f"mul i64 {a}, {b}")

    def product(self, factors: Sequence[Int]) -> Int:
        result: Int = 1
        for factor in factors:
            result = self.multiply(result, factor)
        return result

    def divide(self, a: Int, b: Int) -> Int:
        """The quotient of a number that is not negative by a positive one."""
        if isinstance(a, int) and isinstance(b, int):
            return a // max(b, 1)
        return a if b == 1 else self.get(f"udiv i64 {a}, {b}")

    def compare(self, relation: str, a: Int, b: Int) -> Bit:
        """`relation` is one of eq, ne, slt, sle, sgt and sge."""
        if a == b:
            return relation in ("eq", "sle", "sge")
        if isinstance(a, int) and isinstance(b, int):
            return relation == "ne" or relation in (("slt", "sle") if a < b else ("sgt", "sge"))
        return self.get(f"icmp {relation} i64 {a}, {b}")

    def select(self, condition: Bit, a: Int, b: Int, word: str = "i64") -> Int:
        if isinstance(condition, bool) or a == b:
            return a if condition else b
        return self.get(f"select i1 {condition}, {word} {a}, {word} {b}")

    def smaller(self, a: Int, b: Int) -> Int:
        return self.select(self.compare("slt", a, b), a, b)

    def larger(self, a: Int, b: Int) -> Int:
        return self.select(self.compare("sgt", a, b), a, b)

    def both(self, a: Bit, b: Bit) -> Bit:
        if isinstance(a, bool) or isinstance(b, bool):
            return False not in (a, b) and (b if a is True else a)
        return self.get(f"and i1 {a}, {b}")

    def either(self, a: Bit, b: Bit) -> Bit:
        return self.negate(self.both(self.negate(a), self.negate(b)))

    def negate(self, a: Bit) -> Bit:
        return not a if isinstance(a, bool) else self.get(f"xor i1 {a}, true")

    def at(self, pointer: str, offset: Int) -> str:
        return self.get(f"getelementptr i8, ptr {pointer}, i64 {offset}") if offset else pointer

    def distance(self, start: str, end: str) -> Int:
        """The bytes from one pointer to another."""
        first, last = (self.get(f"ptrtoint ptr {pointer} to i64") for pointer in (start, end))
        return self.subtract(last, first)

    def read(self, word: str, pointer: str, offset: Int = 0) -> str:
        return self.get(f"load {word}, ptr {self.at(pointer, offset)}")

    def write(self, word: str, operand: Int, pointer: str, offset: Int = 0) -> None:
        self.do(f"store {word} {operand}, ptr {self.at(pointer, offset)}")

    def load(self, type_: Type, pointer: str, offset: Int = 0) -> Value:
        start = self.at(pointer, offset)
        words = enumerate(words_of(type_))
        return Value(type_, tuple(self.read(word, start, WORD * i) for i, word in words))

    def store(self, value: Value, pointer: str, offset: Int = 0) -> None:
        start = self.at(pointer, offset)
        for i, (word, operand) in enumerate(zip(words_of(value.type), value.words, strict=True)):
            self.write(word, operand, start, WORD * i)
