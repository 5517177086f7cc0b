"""Lengths, positions and iteration, for everything that can be looped over."""

import collections
import types
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from trainer.envs.compiler.code import Int
from trainer.envs.compiler.facts import MAX_GROUP, MAX_OPTIONS, MAX_RECORD
from trainer.envs.compiler.library import tables
from trainer.envs.compiler.obstacles import Obstacle, Reported, unsupported
from trainer.envs.compiler.source import is_foreign
from trainer.envs.compiler.translator import (
    arrays,
    attributes,
    calls,
    comprehensions,
    containers,
    numbers,
)
from trainer.envs.compiler.translator.context import Context, DeadEnd, Loop
from trainer.envs.compiler.types import (
    NONE,
    POISON,
    TEXT,
    Group,
    Heap,
    Known,
    Number,
    Union,
    Value,
    class_of,
    group,
    known,
    known_values,
    members,
)

MAX_COPIES = 16  # of code, by unrolling loops that could stay loops


class Keys:
    """The kind of group that is a dict's keys."""

    stands_for = type({}.keys())  # type: ignore[var-annotated]


class Values:
    stands_for = type({}.values())  # type: ignore[var-annotated]


class Items:
    stands_for = type({}.items())  # type: ignore[var-annotated]


class Generator:
    """The kind of group that is a generator expression: its code, and what it first loops over."""

    stands_for = types.GeneratorType


VIEWS = (Keys, Values, Items)
ITERATORS = (enumerate, zip, reversed, np.ndindex, Generator)


class Sequence(NamedTuple):
    """Something with items. Its length is asked anew in each round, as Python asks a list's."""

    length: Callable[[], Int]
    item: Callable[[Int], Value]  # at a position that is in range
    is_mixed: bool = False  # whether its items are more than numbers, so that unrolling tells more


def index_of(ctx: Context, value: Value) -> Int:
    """A whole number of any type."""
    if isinstance(value.type, Union):
        value = ctx.split([value], lambda x: numbers.integer(index_of(ctx, x)))
    if value == POISON:
        raise Reported
    if arrays.is_array(value):
        value = arrays.get_item(ctx, value, group(tuple, []))
    return numbers.as_index(ctx, value)


def position(ctx: Context, index: Int, size: Int) -> Int:
    """An index, which may count from the end, checked against a length."""
    code = ctx.code
    found = code.select(code.compare("slt", index, 0), code.add(index, size), index)
    if isinstance(found, int) and isinstance(size, int):
        is_inside: Any = 0 <= found < size
    else:
        is_inside = code.get(f"icmp ult i64 {found}, {size}")
    ctx.require(is_inside, IndexError, "index {} is out of range for a length of {}", index, size)
    return found


def _parts(value: Value) -> list[Value]:
    """The start, stop and step of a slice or a range."""
    if isinstance(value.type, Known):
        return [known(getattr(value.type.value, name)) for name in ("start", "stop", "step")]
    return members(value)


def slice_indices(ctx: Context, value: Value, size: Int) -> tuple[Int, Int, Int]:
    """The first position of a slice, its number of items, and its step."""
    code = ctx.code
    start, stop, step_value = _parts(value)
    step = 1 if step_value == NONE else index_of(ctx, step_value)
    ctx.require(code.compare("ne", step, 0), ValueError, "slice step cannot be zero")
    goes_back = code.compare("slt", step, 0)
    low, high = code.select(goes_back, -1, 0), code.select(goes_back, code.add(size, -1), size)

    def bound(value: Value, default: Int) -> Int:
        def clamped(given: Value) -> Value:
            if given == NONE:
                return numbers.integer(default)
            index = index_of(ctx, given)
            index = code.select(code.compare("slt", index, 0), code.add(index, size), index)
            return numbers.integer(code.smaller(code.larger(index, low), high))

        return index_of(ctx, ctx.split([value], clamped))

    first = bound(start, code.select(goes_back, high, low))
    last = bound(stop, code.select(goes_back, low, high))
    return first, _count(ctx, first, last, step), step


def _count(ctx: Context, start: Int, stop: Int, step: Int) -> Int:
    """The length of a range."""
    code = ctx.code
    goes_back = code.compare("slt", step, 0)
    span = code.select(goes_back, code.subtract(start, stop), code.subtract(stop, start))
    stride = code.select(goes_back, code.subtract(0, step), step)
    return code.divide(code.add(code.larger(span, 0), code.add(stride, -1)), stride)


def sequence_of(ctx: Context, value: Value) -> Sequence:
    """What iterating over a value gives. The value is not a union."""
    kind, type_ = class_of(value), value.type
    if value == POISON:
        raise Reported
    if kind is range:
        start, stop, step = (index_of(ctx, part) for part in _parts(value))
        count, code = _count(ctx, start, stop, step), ctx.code
        return Sequence(
            lambda: count, lambda i: numbers.integer(code.add(start, code.multiply(i, step)))
        )
    if isinstance(type_, Known):
        return _constant_sequence(ctx, value)
    if kind is np.ndarray:
        view = arrays.view_of(ctx, value)
        if not view.shape:
            ctx.throw(TypeError, "an array without dimensions has no items")
        return Sequence(lambda: view.shape[0], partial(arrays.row_at, ctx, view))
    if isinstance(type_, Number):
        ctx.throw(TypeError, f"a {kind.__name__} has no items")
    if isinstance(type_, Heap):
        return _heap_sequence(ctx, value)
    if kind is list or issubclass(kind, tuple):
        return _listed(ctx, members(value))
    if is_generator(value):
        return sequence_of(ctx, calls.call(ctx, known(list), [value]))
    return _iterator(ctx, type_.kind, members(value))


def _listed(ctx: Context, items: list[Value]) -> Sequence:
    def item(index: Int) -> Value:
        if isinstance(index, int):
            return items[index]
        if not items:
            ctx.stop("an empty sequence has no items")
        return ctx.merge(ctx.switch(index, [partial(lambda x: x, value) for value in items]))

    found = [ctx.facts.general(value.type) for value in items[:MAX_OPTIONS] if not value.words]
    is_mixed = any(map(known_values, found)) or len({x.type for x in items if x.words}) > 1
    return Sequence(lambda: len(items), item, is_mixed)


def _constant_sequence(ctx: Context, value: Value) -> Sequence:
    constant = value.type.value
    if value == TEXT:
        raise calls.text_obstacle()
    if constant is None or isinstance(constant, int | float | np.number | np.bool_):
        ctx.throw(TypeError, f"a {type(constant).__name__} has no items")
    if isinstance(constant, np.ndarray) and constant.dtype.kind in "biuf":
        whole = sequence_of(ctx, ctx.materialize(value))
        return whole._replace(
            item=lambda i: known(constant[i]) if isinstance(i, int) else whole.item(i)
        )
    plain = list | tuple | collections.deque | dict | set | frozenset | str | bytes | np.ndarray
    if not isinstance(constant, plain | type):
        return _object_sequence(ctx, value)
    items = list(constant)  # type: ignore[arg-type]
    if len(items) <= MAX_COPIES:
        return _listed(ctx, [calls.constant(ctx, item) for item in items])

    def item(index: Int) -> Value:
        if isinstance(index, int):
            return calls.constant(ctx, items[index])
        table = value if type(constant) is list else known(ctx.facts.as_list(constant, items))
        return sequence_of(ctx, ctx.materialize(table)).item(index)

    return Sequence(lambda: len(items), item)


def _heap_sequence(ctx: Context, value: Value) -> Sequence:
    kind = value.type.kind
    if kind in (list, tuple, collections.deque):
        length = partial(containers.length_of, ctx, value)
        return Sequence(length, partial(containers.item_at, ctx, value))
    if kind is dict:
        return _listed(ctx, list(map(known, containers.keys_of_record(ctx, value))))
    if issubclass(kind, tables.Set):
        raise Obstacle("the order of a set's items is not compiled", "Write sorted(...) around it.")
    if issubclass(kind, tables.Table):
        return sequence_of(ctx, attributes.get(ctx, value, "entries"))
    return _object_sequence(ctx, value)


def _object_sequence(ctx: Context, value: Value) -> Sequence:
    kind = class_of(value)
    if is_foreign(kind):
        raise unsupported(kind)
    raise Obstacle(f"a loop over a {kind.__name__} is not compiled", "Loop over a list inside it.")


def _iterator(ctx: Context, kind: Any, parts: list[Value]) -> Sequence:
    code = ctx.code
    if kind is np.ndindex:
        shape = [index_of(ctx, part) for part in parts]
        count = code.product(shape)
        return Sequence(lambda: count, lambda i: arrays.tuple_of(_unravel(ctx, i, shape)))
    if kind not in (*ITERATORS, *VIEWS):
        ctx.throw(TypeError, f"a {kind.__name__} has no items")
    if kind is zip:
        zipped = [sequence_of(ctx, part) for part in parts]

        def shortest() -> Int:
            found = zipped[0].length()
            for other in zipped[1:]:
                found = code.smaller(found, other.length())
            return found

        is_mixed = any(each.is_mixed for each in zipped)
        return Sequence(shortest, lambda i: group(tuple, [x.item(i) for x in zipped]), is_mixed)
    inner = sequence_of(ctx, parts[0])
    if kind is enumerate:
        start = index_of(ctx, parts[1])
        return inner._replace(
            item=lambda i: group(tuple, [numbers.integer(code.add(start, i)), inner.item(i)])
        )
    if kind is reversed:
        count = inner.length()

        def from_the_end(index: Int) -> Value:
            found = code.subtract(code.add(count, -1), index)
            ctx.require(code.compare("slt", found, inner.length()), None, "a reversed list shrank")
            return inner.item(found)

        return Sequence(lambda: count, from_the_end, inner.is_mixed)
    if kind is Keys:
        return inner

    def entry(index: Int) -> Value:
        key = inner.item(index)
        value = containers.get_item(ctx, parts[0], key)
        return value if kind is Values else group(tuple, [key, value])

    return inner._replace(item=entry)


def _unravel(ctx: Context, index: Int, shape: list[Int]) -> list[Int]:
    found: list[Int] = []
    for size in reversed(shape[1:]):
        rest = ctx.code.divide(index, size)
        found.insert(0, ctx.code.subtract(index, ctx.code.multiply(rest, size)))
        index = rest
    return [index, *found] if shape else []


def split_iterable(ctx: Context, value: Value, run: Callable[[Value], Any]) -> Value:
    """As `Context.split`, also on the unions inside an iterator."""

    def deeper(found: Value) -> Any:
        if is_generator(found) or not _iterated_parts(found):
            return run(found)
        return ctx.split(members(found), lambda *parts: run(group(found.type.kind, parts)))

    return ctx.split([value], deeper)


def unpack(ctx: Context, value: Value, count: int | None = None) -> list[Value]:
    """All of a value's items. There must be `count`, or else a number known while compiling."""
    if isinstance(value.type, Union):
        joined = ctx.split([value], lambda x: group(tuple, unpack(ctx, x, count)))
        if isinstance(joined.type, Group):
            return members(joined)
        raise Reported() if joined == POISON else _length_obstacle()
    sequence = sequence_of(ctx, value)
    length = sequence.length()
    if count is not None:
        message = "{} values cannot be unpacked into {}"
        ctx.require(ctx.code.compare("eq", length, count), ValueError, message, length, count)
        length = count
    if not isinstance(length, int) or length > 1024:
        raise _length_obstacle()
    return [sequence.item(i) for i in range(length)]


def _length_obstacle() -> Obstacle:
    return Obstacle(
        "the number of these items is known only while running, and must be known before",
        "Write the items out, as in (x[0], x[1]), or use a list or an array in place of a tuple.",
    )


def static_length(ctx: Context, value: Value) -> int | None:
    """The number of a value's items, if that is known while compiling."""
    if isinstance(value.type, Union) or is_generator(value):
        return None
    if any(isinstance(part.type, Union) for part in _iterated_parts(value)):
        return None
    length = sequence_of(ctx, value).length()
    return length if isinstance(length, int) else None


def _iterated_parts(value: Value) -> list[Value]:
    is_iterator = isinstance(value.type, Group) and value.type.kind in (*ITERATORS, *VIEWS)
    return members(value) if is_iterator else []


def is_short(ctx: Context, value: Value) -> bool:
    """Whether a value's items can be taken one by one while compiling."""
    length = static_length(ctx, value)
    return length is not None and length <= (MAX_RECORD if _is_listed(value) else MAX_GROUP)


def is_generator(value: Value) -> bool:
    return isinstance(value.type, Group) and value.type.kind is Generator


def iterate(
    ctx: Context,
    value: Value,
    names: Iterable[str],
    body: Callable[[Value], Any],
) -> Loop:
    """Write `for item in value: body(item)`, where the body assigns these names.

    A short loop is unrolled if its items are listed. Returns the open paths that leave it.
    """
    whole = Loop()

    def run(iterable: Value) -> None:
        if is_generator(iterable):
            inner = comprehensions.iterate(ctx, iterable, names, body)
            whole.ends += inner.ends
            whole.breaks += inner.breaks
            raise DeadEnd
        sequence = sequence_of(ctx, iterable)
        count = sequence.length()
        limit = max(MAX_COPIES // ctx.copies if _is_listed(iterable) else 1, 1)
        if sequence.is_mixed or (ctx.frame.is_ours and isinstance(iterable.type, Group)):
            limit = max(limit, 4 * MAX_COPIES if _is_listed(iterable) else 0)
        if isinstance(count, int) and count <= limit:
            _unrolled(ctx, sequence, count, body, whole)
        else:
            _rolled(ctx, sequence, names, body, whole)
        raise DeadEnd

    try:
        split_iterable(ctx, value, run)
    except DeadEnd:
        return whole
    _rolled(ctx, Sequence(lambda: "%poison", lambda i: POISON), names, body, whole)
    return whole


def _is_listed(value: Value) -> bool:
    """Whether each item is there to be seen while compiling."""
    type_ = value.type
    if isinstance(type_, Group) and type_.kind in (*ITERATORS, *VIEWS):
        return type_.kind is not np.ndindex and any(map(_is_listed, members(value)[:1]))
    is_record = isinstance(type_, Heap) and type_.kind is dict
    return is_record or (
        isinstance(type_, Group | Known) and class_of(value) not in (range, np.ndarray)
    )


def _unrolled(
    ctx: Context, sequence: Sequence, count: int, body: Callable[[Value], Any], whole: Loop
) -> None:
    copies = ctx.copies
    ctx.copies *= max(count, 1)
    going = [ctx.edge()]
    try:
        for index in range(count):
            with ctx.looping(loop := Loop(breaks=whole.breaks)):
                going = ctx.resume(going, partial(lambda i: body(sequence.item(i)), index))
            going += loop.continues
    finally:
        ctx.copies = copies
    whole.ends += going


def _rolled(
    ctx: Context,
    sequence: Sequence,
    names: Iterable[str],
    body: Callable[[Value], Any],
    whole: Loop,
) -> None:
    frame = ctx.frame
    counter = f"position {len(frame.loops)}"
    frame.variables[counter] = known(0)

    def one_round(loop: Loop) -> None:
        index = frame.variables[counter].words[0]
        inside, outside = ctx.fork(ctx.code.compare("slt", index, sequence.length()))
        loop.ends += outside
        ctx.merge(inside)
        frame.variables[counter] = numbers.integer(ctx.code.add(index, 1))
        with ctx.looping(loop):
            body(sequence.item(index))

    loop = ctx.loop([counter, *names], one_round)
    for edge in loop.ends + loop.breaks:
        edge.variables.pop(counter, None)
    whole.ends += loop.ends
    whole.breaks += loop.breaks
