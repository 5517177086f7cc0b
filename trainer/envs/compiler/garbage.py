"""The garbage collector of one compiled environment, written from the types of its state.

It runs between steps, when only the fields lead into the heap. What they reach is copied beyond
the heap's top, with its pointers already right for the heap's start, and then moved there.
"""

from trainer.envs.compiler import rows
from trainer.envs.compiler.code import Code
from trainer.envs.compiler.types import (
    CONTENT,
    ITEM,
    ITEMS,
    LENGTH,
    POINTER,
    WORD,
    Array,
    Group,
    Heap,
    Layout,
    Type,
    Union,
    places_of,
    words_of,
)

SLACK = 2048  # bytes of garbage that may gather, beyond as much as is alive
# The words of a collection: the heap's start and top, the bytes copied, and the latest copy.
_START, _TOP, _USED, _COPY = (WORD * i for i in range(4))


class Collector:
    def __init__(self, state: Layout, declarations: dict[str, str]) -> None:
        self._declarations = declarations
        self._names: dict[Layout, str] = {}
        self.functions = [self._move_block()]
        self.functions.append(self._collect(state))

    def _collect(self, state: Layout) -> str:
        """Returns whether what is alive takes over a quarter of the heap."""
        code = Code(self._declarations)
        start, top = (code.read("ptr", "%row", offset) for offset in (rows.HEAP, rows.TOP))
        work = code.scratch(4 * WORD)
        code.write("ptr", start, work, _START)
        code.write("ptr", top, work, _TOP)
        code.write("i64", 0, work, _USED)
        self._follow_fields(code, work, state, code.at("%row", rows.FIELDS))
        used = code.read("i64", work, _USED)
        code.copy_bytes(start, top, used)
        code.write("ptr", code.at(start, used), "%row", rows.TOP)
        code.write(
            "ptr", code.at(start, code.add(code.multiply(used, 2), SLACK)), "%row", rows.COLLECT_AT
        )
        room = code.distance(start, code.read("ptr", "%row", rows.LIMIT))
        code.do(f"ret i64 {code.select(code.compare('sgt', code.multiply(used, 4), room), 1, 0)}")
        return code.text("internal i64 @own.collect(ptr %row)")

    def _move_block(self) -> str:
        """A block's new address. If this call copied it, the copy is left in the collection."""
        code = Code(self._declarations)
        start, top = (code.read("ptr", "%work", offset) for offset in (_START, _TOP))
        code.write("ptr", "null", "%work", _COPY)
        place, span = code.distance(start, "%block"), code.distance(start, top)
        with code.when(code.get(f"icmp uge i64 {place}, {span}")):  # a constant
            code.do("ret ptr %block")
            code.block = code.new_block()
        size = code.read("i64", "%block")
        with code.when(str(code.compare("sle", size, 0))):  # copied already, to minus this offset
            code.do(f"ret ptr {code.at(start, code.subtract(0, size))}")
            code.block = code.new_block()
        used = code.read("i64", "%work", _USED)
        code.copy_bytes(code.at(top, used), "%block", size)
        code.write("ptr", code.at(top, used), "%work", _COPY)
        code.write("i64", code.add(used, size), "%work", _USED)
        code.write("i64", code.subtract(0, used), "%block")
        code.do(f"ret ptr {code.at(start, used)}")
        return code.text("internal ptr @own.move(ptr %work, ptr %block)")

    def _mover(self, layout: Layout) -> str:
        """The name of the function that moves a list, a dict or an object, with its contents."""
        if layout in self._names:
            return self._names[layout]
        name = self._names[layout] = f"own.move{len(self._names)}"
        code = Code(self._declarations)
        moved = code.call("ptr", "own.move", "ptr %work", "ptr %block")
        copy = code.read("ptr", "%work", _COPY)
        with code.when(code.get(f"icmp ne ptr {copy}, null")):
            if layout.is_sequence:
                self._follow_items(code, layout, copy)
            else:
                self._follow_fields(code, "%work", layout, code.at(copy, CONTENT))
        code.do(f"ret ptr {moved}")
        self.functions.append(code.text(f"internal ptr @{name}(ptr %work, ptr %block)"))
        return name

    def _follow_items(self, code: Code, layout: Layout, header: str) -> None:
        block = code.read("ptr", header, ITEMS)
        code.write("ptr", code.call("ptr", "own.move", "ptr %work", f"ptr {block}"), header, ITEMS)
        if ITEM in layout.fields and POINTER in words_of(layout.fields[ITEM]):
            items = code.at(code.read("ptr", "%work", _COPY), CONTENT)
            with code.counting(code.read("i64", header, LENGTH)) as index:
                item = code.at(items, code.multiply(index, layout.size))
                self._follow_fields(code, "%work", layout, item)

    def _follow_fields(self, code: Code, work: str, layout: Layout, start: str) -> None:
        for key, type_ in layout.fields.items():
            offsets = [layout.offset(key) + WORD * i for i in range(len(words_of(type_)))]
            self._follow(code, work, type_, start, offsets)

    def _follow(self, code: Code, work: str, type_: Type, start: str, offsets: list[int]) -> None:
        """Move what one value points to. Its words lie at these offsets from `start`."""
        if POINTER not in words_of(type_):
            return
        if isinstance(type_, Union):
            tag = code.read("i64", start, offsets[0])
            for number, option in enumerate(type_.options):
                with code.when(str(code.compare("eq", tag, number))):
                    own = [offsets[place] for place in places_of(type_, number)]
                    self._follow(code, work, option, start, own)
        elif isinstance(type_, Group):
            for item in type_.items:
                count = len(words_of(item))
                self._follow(code, work, item, start, offsets[:count])
                offsets = offsets[count:]
        else:
            mover = self._mover(type_.layout) if isinstance(type_, Heap) else "own.move"
            block = code.read("ptr", start, offsets[0])
            moved = code.call("ptr", mover, f"ptr {work}", f"ptr {block}")
            code.write("ptr", moved, start, offsets[0])
            if isinstance(type_, Array):
                inside = code.distance(block, code.read("ptr", start, offsets[1]))
                code.write("ptr", code.at(moved, inside), start, offsets[1])
