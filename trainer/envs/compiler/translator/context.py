"""The state of one pass, and its control flow: branches, unions, loops and exceptions."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple, NoReturn

from trainer.envs.compiler import rows
from trainer.envs.compiler.code import Bit, Block, Code, Int, float_literal
from trainer.envs.compiler.constants import Constants
from trainer.envs.compiler.facts import Facts
from trainer.envs.compiler.obstacles import Location, Obstacle
from trainer.envs.compiler.types import (
    ABSENT,
    CONTENT,
    NEVER,
    NONE,
    POISON,
    TEXT,
    WORD,
    ZERO,
    Array,
    Group,
    Known,
    Layout,
    Marker,
    Number,
    Site,
    Type,
    Union,
    Value,
    family_of,
    group,
    known,
    known_values,
    members,
    option,
    options_of,
    places_of,
    words_of,
)

_MAX_LOOP_TRIALS = 20


class DeadEnd(Exception):
    """The path being written has ended: it returned, raised or left its loop."""


class Failure(NamedTuple):
    """A place at which compiled code can stop. The message has `{}` for each number it gives."""

    error: str
    message: str
    stack: tuple[Location, ...]


@dataclasses.dataclass
class Translation:
    """What a pass finds besides its code."""

    constants: Constants
    declarations: dict[str, str] = dataclasses.field(default_factory=dict)
    addresses: dict[str, int] = dataclasses.field(default_factory=dict)  # of outside functions
    pool: dict[tuple[Known, Type], int] = dataclasses.field(default_factory=dict)  # offsets
    pool_size: int = 0
    failures: dict[Failure, int] = dataclasses.field(default_factory=dict)
    ports: dict[str, int] = dataclasses.field(default_factory=dict)  # places in their table
    obstacles: list[Obstacle] = dataclasses.field(default_factory=list)
    silenced: dict[Location, None] = dataclasses.field(default_factory=dict)  # prints left out
    text_stores: dict[Layout, Location | None] = dataclasses.field(default_factory=dict)


class Edge(NamedTuple):
    """A path that waits to be joined with others: its open block, its variables and its value."""

    block: Block
    variables: dict[str, Value]
    value: Value


@dataclasses.dataclass(eq=False)
class Frame:
    """One inlined call, or one comprehension."""

    function: FunctionType  # whose file, globals and closure it uses
    names: Sequence[str]  # its local variables
    parent: "Frame | None"  # the enclosing scope, if that is being compiled too
    is_ours: bool  # whether it is of our library, which the user's messages leave out
    node: Any = None  # what is being translated
    signature: Any = None  # its definition and its arguments' types, by which recursion shows
    is_in_try: bool = False
    variables: dict[str, Value] = dataclasses.field(default_factory=dict)
    returns: list[Edge] = dataclasses.field(default_factory=list)
    loops: list["Loop"] = dataclasses.field(default_factory=list)
    closures: dict[Any, "Closure"] = dataclasses.field(default_factory=dict)


class Closure(Marker):
    """A function or a lambda that is defined while compiled code runs."""

    def __init__(self, node: Any, frame: Frame, defaults: dict[str, Value]) -> None:
        super().__init__("a nested function")
        self.node = node
        self.frame = frame
        self.defaults = defaults


def holds_closure(type_: Type) -> bool:
    return any(isinstance(value, Closure) for value in known_values(type_))


def holds_text(type_: Type) -> bool:
    return any(value is TEXT.type.value for value in known_values(type_))


@dataclasses.dataclass
class Loop:
    """The paths that leave a loop's body."""

    continues: list[Edge] = dataclasses.field(default_factory=list)
    breaks: list[Edge] = dataclasses.field(default_factory=list)
    ends: list[Edge] = dataclasses.field(default_factory=list)  # it ran out


class Handler(NamedTuple):
    """An `except` clause, and the paths that lead to it."""

    catches: Any
    frame: Frame
    edges: list[Edge]


class Context:
    """The function being written, and where in the user's code the pass is."""

    def __init__(self, facts: Facts, found: Translation) -> None:
        self.facts = facts
        self.found = found
        self.constants = found.constants
        self.code = Code(found.declarations)
        self.frames: list[Frame] = []
        self.handlers: list[Handler] = []
        self.copies = 1  # how often unrolled loops repeat the code being written
        self.unfinished: list[Value] = []  # objects whose __init__ is running
        self._top = self.code.scratch(WORD)
        self.code.write("ptr", self.code.read("ptr", "%row", rows.TOP), self._top)
        self._limit = self.code.read("ptr", "%row", rows.LIMIT)

    @property
    def frame(self) -> Frame:
        return self.frames[-1]

    @property
    def stack(self) -> tuple[Location, ...]:
        """The lines of the user's code that are running, outermost first."""
        found = (
            Location(frame.function.__code__.co_filename, frame.node.lineno)
            for frame in self.frames
            if not frame.is_ours and frame.node is not None
        )
        return tuple(dict.fromkeys(found))

    @property
    def location(self) -> Location | None:
        return next(reversed(self.stack), None)

    @contextlib.contextmanager
    def inside(self, frame: Frame) -> Iterator[None]:
        self.frames.append(frame)
        try:
            yield
        finally:
            self.frames.pop()

    @contextlib.contextmanager
    def looping(self, loop: Loop) -> Iterator[None]:
        """A block whose `break` and `continue` belong to this loop."""
        self.frame.loops.append(loop)
        try:
            yield
        finally:
            self.frame.loops.pop()

    def site(self, *more: Any) -> Site:
        """The expression being translated, as reached by these calls."""
        return "code", *(id(frame.node) for frame in self.frames), *more

    def report(self, obstacle: Obstacle) -> Value:
        """Note an obstacle in the user's code and go on. In our library, pass it to the caller."""
        if self.frame.is_ours and len(self.frames) > 1:
            raise obstacle
        obstacle.location = obstacle.location or self.location
        self.found.obstacles.append(obstacle)
        return POISON

    def finish(self, result: Int) -> None:
        self.code.write("ptr", self.code.read("ptr", self._top), "%row", rows.TOP)
        self.code.do(f"ret i64 {result}")

    # Paths

    def edge(self, value: Value = NONE) -> Edge:
        return Edge(self.code.block, dict(self.frame.variables), value)

    def leave(self, edges: list[Edge], value: Value = NONE) -> NoReturn:
        edges.append(self.edge(value))
        raise DeadEnd

    def follow(
        self, block: Block, variables: dict[str, Value], run: Callable[[], Any]
    ) -> list[Edge]:
        """Write one path, and return its end unless it has none."""
        self.code.block = block
        self.frame.variables = dict(variables)
        try:
            return [self.edge(run() or NONE)]
        except DeadEnd:
            return []

    def resume(self, edges: list[Edge], run: Callable[[], Any]) -> list[Edge]:
        """Join these paths, and write what follows them."""
        try:
            self.merge(edges)
        except DeadEnd:
            return []
        return self.follow(self.code.block, self.frame.variables, run)

    def merge(self, edges: list[Edge]) -> Value:
        """Join paths into one, go on from there, and return its value."""
        edges = [edge for edge in edges if not edge.block.is_discarded]
        if not edges:
            raise DeadEnd
        if len(edges) == 1:
            self.code.block = edges[0].block
            self.frame.variables = dict(edges[0].variables)
            return edges[0].value
        joined = self.code.new_block()
        names = dict.fromkeys(name for edge in edges for name in edge.variables)
        self.frame.variables = {
            name: self._phi(joined, edges, [edge.variables.get(name, ABSENT) for edge in edges])
            for name in names
        }
        value = self._phi(joined, edges, [edge.value for edge in edges])
        for edge in edges:
            edge.block.lines.append(f"br label %{joined.label}")
        self.code.block = joined
        return value

    def _phi(self, joined: Block, edges: list[Edge], values: list[Value]) -> Value:
        if values.count(values[0]) == len(values):
            return values[0]
        type_ = NEVER
        for value in values:
            type_ = self.facts.join(type_, value.type)
        result = Value(type_, tuple(self.code.name() for _ in words_of(type_)))
        self._write_phis(joined, result, [edge.block for edge in edges], values)
        return result

    def _write_phis(
        self, joined: Block, result: Value, blocks: list[Block], values: list[Value]
    ) -> None:
        coerced = []
        for block, value in zip(blocks, values, strict=True):
            self.code.block = block
            coerced.append(self.coerce(value, result.type).words)
        for i, word in enumerate(words_of(result.type)):
            pairs = zip(coerced, blocks, strict=True)
            incoming = ", ".join(f"[{words[i]}, %{block.label}]" for words, block in pairs)
            joined.lines.insert(0, f"{result.words[i]} = phi {word} {incoming}")

    def fork(self, condition: Bit) -> tuple[list[Edge], list[Edge]]:
        """The paths on which a condition is true, and those on which it is false."""
        if isinstance(condition, bool):
            return ([self.edge()], []) if condition else ([], [self.edge()])
        variables = dict(self.frame.variables)
        yes, no = self.code.fork(condition)
        return [Edge(yes, variables, NONE)], [Edge(no, variables, NONE)]

    def branch(self, condition: Bit, then: Callable[[], Any], other: Callable[[], Any]) -> Value:
        if isinstance(condition, bool):
            return (then() if condition else other()) or NONE
        yes, no = self.fork(condition)
        return self.merge(self.resume(yes, then) + self.resume(no, other))

    def switch(self, index: Int, cases: Sequence[Callable[[], Any]]) -> list[Edge]:
        """The ends of one path for each value of an index, which is known to be in range."""
        blocks = [self.code.new_block() for _ in cases]
        labels = " ".join(f"i64 {i}, label %{block.label}" for i, block in enumerate(blocks[:-1]))
        self.code.do(f"switch i64 {index}, label %{blocks[-1].label} [{labels}]")
        variables = self.frame.variables
        paths = zip(blocks, cases, strict=True)
        return [edge for block, case in paths for edge in self.follow(block, variables, case)]

    def split(self, values: Sequence[Value], run: Callable[..., Any]) -> Value:
        """Call `run(*values)` for each way of replacing the unions by one of their options."""
        for place, value in enumerate(values):
            if value.type == POISON.type:
                return POISON
            if isinstance(value.type, Union):
                before, after = values[:place], values[place + 1 :]
                cases = [
                    partial(self.split, [*before, option(value, tag), *after], run)
                    for tag in range(len(value.type.options))
                ]
                return self.merge(self.switch(value.words[0], cases))
        return run(*values) or NONE

    def has_type(self, value: Value, type_: Type) -> Bit:
        """Whether a value is this option of its union."""
        if not isinstance(value.type, Union):
            return value.type == type_
        if type_ not in value.type.options:
            return False
        return self.code.compare("eq", value.words[0], value.type.options.index(type_))

    def if_present(self, value: Value, otherwise: Callable[[], Any]) -> Value:
        """The value, or where it is ABSENT, the result of `otherwise`."""
        others = tuple(type_ for type_ in options_of(value.type) if type_ != ABSENT.type)
        narrowed = others[0] if len(others) == 1 else Union(others)
        is_absent = self.has_type(value, ABSENT.type)
        return self.branch(is_absent, otherwise, lambda: self.coerce(value, narrowed))

    def loop(self, names: Iterable[str], body: Callable[[Loop], None]) -> Loop:
        """Write a loop, whose body assigns these variables, until their types have settled."""
        before = self.edge()
        entering = {name: before.variables.get(name, ABSENT) for name in names}
        key = self.site(*(self._widened(value.type) for value in entering.values()))
        types = self.facts.loops.get(key, {})
        types = {
            name: self.facts.join(types.get(name, NEVER), self._widened(value.type))
            for name, value in entering.items()
        }
        mark, obstacles = self.code.mark(), len(self.found.obstacles)
        for _ in range(_MAX_LOOP_TRIALS):
            header, loop = self.code.new_block(), Loop()
            carried = {
                name: Value(type_, tuple(self.code.name() for _ in words_of(type_)))
                for name, type_ in types.items()
            }
            again = self.follow(header, before.variables | carried, partial(body, loop))
            again = [edge for edge in again + loop.continues if not edge.block.is_discarded]
            wider = dict(types)
            for edge in again:
                for name in types:
                    wider[name] = self.facts.join(
                        wider[name], edge.variables.get(name, ABSENT).type
                    )
            if wider == types:
                break
            types = wider
            self.code.discard_since(mark)
            del self.found.obstacles[obstacles:]
        else:
            raise Obstacle(
                "a variable takes a new type in each round of this loop",
                "Use a list for what grows.",
            )
        self.facts.loops[key] = {name: x for name, x in types.items() if not holds_closure(x)}
        edges = [before, *again]
        for name, result in carried.items():
            values = [edge.variables.get(name, ABSENT) for edge in edges]
            self._write_phis(header, result, [edge.block for edge in edges], values)
        for edge in edges:
            edge.block.lines.append(f"br label %{header.label}")
        return loop

    def _widened(self, type_: Type) -> Type:
        """A type without known numbers, which in a loop would only cost a trial."""
        is_number = isinstance(type_, Known) and type(type_.value) in (int, float)
        return self.facts.general(type_) if is_number else type_

    # Exceptions

    @contextlib.contextmanager
    def handling(self, handlers: list[Handler]) -> Iterator[None]:
        """A block whose exceptions go to the first of these that catches them."""
        outer, self.handlers = self.handlers, self.handlers + handlers[::-1]
        try:
            yield
        finally:
            self.handlers = outer

    def catching(self, error: type, run: Callable[[], Any], otherwise: Callable[[], Any]) -> Value:
        handler = Handler(error, self.frame, [])
        with self.handling([handler]):
            ends = self.resume([self.edge()], run)
        return self.merge(ends + self.resume(handler.edges, otherwise))

    def throw(self, error: type[BaseException], message: str, *numbers: Int) -> NoReturn:
        """Raise what Python would. It goes to an `except` clause, or else it ends the run."""
        for handler in reversed(self.handlers):
            if issubclass(error, handler.catches):
                handler.edges.append(Edge(self.code.block, dict(handler.frame.variables), NONE))
                raise DeadEnd
        self._fail(Failure(error.__name__, message, self.stack), numbers)

    def stop(self, message: str, *numbers: Int) -> NoReturn:
        """End the run, where going on could differ from Python."""
        self._fail(Failure("", message, self.stack), numbers)

    def _fail(self, failure: Failure, numbers: Sequence[Int]) -> NoReturn:
        index = self.found.failures.setdefault(failure, len(self.found.failures))
        a, b = [*numbers, 0, 0][:2]
        self.code.call("void", "own.fail", "ptr %row", f"i64 {index}", f"i64 {a}", f"i64 {b}")
        self.code.do("ret i64 -1")
        raise DeadEnd

    def require(
        self, condition: Bit, error: type[BaseException] | None, message: str, *numbers: Int
    ) -> None:
        """Go on only if the condition holds. Otherwise throw the error, or without one, stop."""
        if condition is True:
            return
        after = None
        if isinstance(condition, str):
            after, self.code.block = self.code.fork(condition)
        try:
            self.throw(error, message, *numbers) if error else self.stop(message, *numbers)
        except DeadEnd:
            if after is None:
                raise
            self.code.block = after

    # Values

    def hold(self, layout: Layout, key: Any, value: Value) -> Value:
        """A value as a field of this layout stores it. The field widens if it has to."""
        if holds_closure(value.type):
            raise Obstacle("a function that is defined here is stored", "Make it a method.")
        if holds_text(value.type):
            self.found.text_stores.setdefault(layout, self.location)
        return self.coerce(value, self.facts.widen(layout, key, value.type))

    def fetch(self, type_: Type, pointer: str, offset: Int) -> Value:
        """Load a field. If nothing is ever stored there, nothing can get here either."""
        if type_ == NEVER:
            self.stop("a value is read before any is stored")
        return self.code.load(type_, pointer, offset)

    def allocate(self, size: Int) -> str:
        """A block on the environment's heap, with room for `size` bytes from CONTENT on."""
        code = self.code
        total = code.multiply(code.divide(code.add(size, CONTENT + WORD - 1), WORD), WORD)
        block = code.read("ptr", self._top)
        fits = code.get(f"icmp ule i64 {total}, {code.distance(block, self._limit)}")
        self.require(fits, None, rows.OUT_OF_MEMORY)
        code.write("ptr", code.at(block, total), self._top)
        code.write("i64", total, block)
        return block

    def materialize(self, value: Value) -> Value:
        """A known number or container as words. A container is read from the constant pool."""
        if not isinstance(value.type, Known):
            return value
        constant, type_ = value.type.value, self.facts.general(value.type)
        if isinstance(type_, Known):
            return Value(type_)
        if isinstance(type_, Number):
            if type_.is_float:
                return Value(type_, (float_literal(constant),))
            if not -(2**63) <= int(constant) < 2**63:
                raise Obstacle("a whole number here needs over 64 bits", "Use a smaller one.")
            return Value(type_, (str(int(constant)),))
        if isinstance(constant, range | slice):
            parts = constant.start, constant.stop, constant.step
            return group(type_.kind, [self.materialize(known(part)) for part in parts])
        if isinstance(type_, Group) and isinstance(constant, tuple):
            return group(type_.kind, [self.materialize(known(item)) for item in constant])
        found = self.found
        if (value.type, type_) not in found.pool:
            found.pool[value.type, type_] = found.pool_size
            found.pool_size += WORD * len(words_of(type_))
        return self.code.load(type_, "%pool", found.pool[value.type, type_])

    def coerce(self, value: Value, type_: Type) -> Value:
        """A value as a type that holds it. Options that the type lacks must be impossible here."""
        if value.type == type_:
            return value
        value = self.materialize(value)
        kinds = words_of(type_)
        words = [ZERO[word] for word in kinds]
        if value.type == type_:
            return value
        if isinstance(value.type, Union):
            families = set(map(family_of, options_of(type_)))
            tags = [i for i, x in enumerate(value.type.options) if family_of(x) in families]
            for tag in tags:
                found = self.coerce(option(value, tag), type_).words
                holds = tag == tags[0] or self.code.compare("eq", value.words[0], tag)
                choices = zip(found, words, kinds, strict=True)
                words = [str(self.code.select(holds, *choice)) for choice in choices]
        elif isinstance(type_, Union):
            for tag, wanted in enumerate(type_.options):
                if family_of(wanted) == family_of(value.type):
                    words[0] = str(tag)
                    found = self.coerce(value, wanted).words
                    for place, word in zip(places_of(type_, tag), found, strict=True):
                        words[place] = word
        elif isinstance(type_, Array) and family_of(type_) == family_of(value.type):
            given = iter(value.words[2:])
            sizes = [next(given) if n is None else n for n in value.type.shape + value.type.strides]
            pairs = zip(sizes, type_.shape + type_.strides, strict=True)
            words = [*value.words[:2], *(str(n) for n, fixed in pairs if fixed is None)]
        elif _are_like_groups(value.type, type_):
            items = map(self.coerce, members(value), type_.items)
            words = [word for item in items for word in item.words]
        elif not (self.facts.is_void or self.facts.has_widened or self.found.obstacles):
            raise AssertionError(f"{value.type} does not fit {type_}")
        return Value(type_, tuple(words))


def _are_like_groups(one: Type, other: Type) -> bool:
    are_groups = isinstance(one, Group) and isinstance(other, Group)
    return are_groups and len(one.items) == len(other.items)
