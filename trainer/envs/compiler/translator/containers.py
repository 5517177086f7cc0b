"""Lists, deques, dicts and sets: making them, and reading and writing their items.

A list that nothing changes is a group of values. A dict whose keys are constant texts is a record
with a field for each. A pass that finds either assumption wrong says so, and is repeated.
"""

import collections
import enum
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from trainer.envs.compiler.code import Int
from trainer.envs.compiler.facts import MAX_GROUP, MAX_RECORD
from trainer.envs.compiler.library import lists, mappings, tables
from trainer.envs.compiler.obstacles import Obstacle, Reported
from trainer.envs.compiler.registry import primitive
from trainer.envs.compiler.translator import (
    arrays,
    attributes,
    calls,
    numbers,
    operators,
    sequences,
)
from trainer.envs.compiler.translator.context import Context
from trainer.envs.compiler.types import (
    ABSENT,
    CAPACITY,
    CONTENT,
    ITEM,
    ITEMS,
    LENGTH,
    MAXLEN,
    NEVER,
    NONE,
    POISON,
    TEXT,
    WORD,
    Group,
    Heap,
    Known,
    Layout,
    Value,
    class_of,
    group,
    is_constant,
    known,
    members,
    options_of,
    python_value,
)

_MAX_SEARCHED = 8  # a constant dict with more keys becomes a hash table
LISTS = (list, collections.deque)

# Lists and deques


def make_list(ctx: Context, items: Sequence[Value], *place: Any) -> Value:
    """A new list. `place` tells it from others that the same expression makes."""
    site = ctx.site(*place)
    if len(items) <= MAX_GROUP and site not in ctx.facts.heap_lists:
        return group(list, items, frozenset([site]))
    return heap_list(ctx, items, list, *place)


def heap_list(ctx: Context, items: Sequence[Value], kind: type = list, *place: Any) -> Value:
    code, type_ = ctx.code, ctx.facts.heap(kind, ctx.site(*place))
    for item in items:
        ctx.hold(type_.layout, ITEM, item)
    block = ctx.allocate(ITEMS + WORD - CONTENT)
    for offset, number in ((LENGTH, len(items)), (CAPACITY, len(items)), (MAXLEN, -1)):
        code.write("i64", number, block, offset)
    code.write("ptr", ctx.allocate(type_.layout.size * len(items)), block, ITEMS)
    result = Value(type_, (block,))
    for index, item in enumerate(items):
        _put(ctx, result, index, item)
    return result


@primitive()
def new_deque(ctx: Context, maxlen: Value) -> Value:
    result = heap_list(ctx, [], collections.deque)
    if maxlen != NONE:
        ctx.code.write("i64", numbers.as_index(ctx, maxlen), result.words[0], MAXLEN)
    return result


@primitive(collections.deque.maxlen)
def maxlen_of(ctx: Context, items: Value) -> Value:
    maxlen = ctx.code.read("i64", ctx.materialize(items).words[0], MAXLEN)
    is_bounded = ctx.code.compare("sge", maxlen, 0)
    return ctx.branch(is_bounded, lambda: numbers.integer(maxlen), lambda: NONE)


def length_of(ctx: Context, items: Value) -> Int:
    return ctx.code.read("i64", items.words[0], LENGTH)


def _place(ctx: Context, items: Value, index: Int) -> tuple[str, Int]:
    offset = ctx.code.add(CONTENT, ctx.code.multiply(index, items.type.layout.size))
    return ctx.code.read("ptr", items.words[0], ITEMS), offset


def item_at(ctx: Context, items: Value, index: Int) -> Value:
    return ctx.fetch(items.type.layout.fields.get(ITEM, NEVER), *_place(ctx, items, index))


def _put(ctx: Context, items: Value, index: Int, item: Value) -> None:
    ctx.code.store(ctx.hold(items.type.layout, ITEM, item), *_place(ctx, items, index))


def changed(ctx: Context, value: Value) -> Value:
    """A container or an object that is about to be written to, on the heap."""
    value = ctx.materialize(value)
    type_ = value.type
    if isinstance(type_, Heap):
        if value not in ctx.unfinished:
            ctx.facts.will_change(type_.layout.sites, ctx.location)
        return value
    if isinstance(type_, Group) and type_.kind is list:
        ctx.facts.will_change(type_.sites, ctx.location)
        ctx.facts.decide(ctx.facts.heap_lists, *type_.sites)
    elif value != POISON:
        ctx.throw(TypeError, f"a {class_of(value).__name__} cannot be changed")
    raise Reported


@primitive()
def on_heap(ctx: Context, container: Value) -> Value:
    return changed(ctx, container)


@primitive()
def splice(ctx: Context, items: Value, start: Value, removed: Value, added: Value) -> None:
    """Replace some items of a list, from a position on, by room for others."""
    code, items = ctx.code, changed(ctx, items)
    first, fewer, more = (numbers.as_index(ctx, x) for x in (start, removed, added))
    header, size = items.words[0], items.type.layout.size
    length = length_of(ctx, items)
    wanted = code.add(length, code.subtract(more, fewer))
    if more != 0:
        with code.when(str(code.compare("sgt", wanted, code.read("i64", header, CAPACITY)))):
            capacity = code.larger(code.multiply(wanted, 2), 4)
            block = ctx.allocate(code.multiply(capacity, size))
            old = code.at(*_place(ctx, items, 0))
            code.copy_bytes(code.at(block, CONTENT), old, code.multiply(length, size))
            code.write("ptr", block, header, ITEMS)
            code.write("i64", capacity, header, CAPACITY)
    behind = code.subtract(length, code.add(first, fewer))
    with code.when(str(code.compare("sgt", behind, 0))):
        target, source = (code.at(*_place(ctx, items, code.add(first, n))) for n in (more, fewer))
        code.copy_bytes(target, source, code.multiply(behind, size))
    code.write("i64", wanted, header, LENGTH)


@primitive(list.append, splits=False)
def append(ctx: Context, items: Value, item: Value) -> Value:
    def run(items: Value) -> None:
        items = changed(ctx, items)
        ctx.hold(items.type.layout, ITEM, item)
        length = length_of(ctx, items)
        splice(ctx, items, numbers.integer(length), known(0), known(1))
        _put(ctx, items, length, item)

    return ctx.split([items], run)


# Dicts, sets and the fields of objects


def make_record(ctx: Context, type_: Heap, fields: dict[Any, Value]) -> Value:
    """A dict or an object with these fields, and with any others absent."""
    ctx.facts.widen_all(type_.layout, {key: value.type for key, value in fields.items()})
    record = Value(type_, (ctx.allocate(type_.layout.size),))
    for key in list(type_.layout.fields):
        _write_field(ctx, record, key, fields.get(key, ABSENT))
    return record


def _write_field(ctx: Context, record: Value, key: Any, value: Value) -> None:
    held = ctx.hold(record.type.layout, key, value)
    ctx.code.store(held, record.words[0], CONTENT + record.type.layout.offset(key))


def set_field(ctx: Context, record: Value, key: Any, value: Value) -> None:
    _write_field(ctx, changed(ctx, record), key, value)


def get_field(ctx: Context, record: Value, key: Any) -> Value:
    """A field, which may be ABSENT."""
    layout: Layout = record.type.layout
    if key not in layout.fields:
        return ABSENT
    return ctx.fetch(layout.fields[key], record.words[0], CONTENT + layout.offset(key))


def make_dict(ctx: Context, pairs: Sequence[tuple[Value, Value]], *place: Any) -> Value:
    site = ctx.site(*place)
    keys = [python_value(key.type) if is_constant(key.type) else None for key, _ in pairs]
    if ctx.facts.is_record(keys, site):
        fields = {key: value for key, (_, value) in zip(keys, pairs, strict=True)}
        return make_record(ctx, ctx.facts.heap(dict, site), fields)
    table = make_table(ctx, tables.Dict, *place)
    for key, value in pairs:
        set_item(ctx, table, key, value)
    return table


def make_table(ctx: Context, kind: type, *place: Any, **fields: Value) -> Value:
    for name in vars(kind()):
        fields[name] = heap_list(ctx, [], list, *place, name)
    return make_record(ctx, ctx.facts.heap(kind, ctx.site(*place)), fields)


@primitive()
def new_default_dict(ctx: Context, factory: Value) -> Value:
    return make_table(ctx, tables.DefaultDict, default_factory=factory)


@primitive()
def new_table(ctx: Context, kind: Value) -> Value:
    return make_table(ctx, kind.type.value)


def is_record(value: Value) -> bool:
    return isinstance(value.type, Heap) and value.type.kind is dict


def keys_of_record(ctx: Context, record: Value) -> tuple[Any, ...]:
    if not record.type.layout.has_fixed_keys:
        raise _needs_hashing(ctx, record)
    return next(iter(record.type.layout.key_orders))


def fixed_entries(ctx: Context, mapping: Value) -> list[tuple[Value, Value]] | None:
    """A dict's keys and values, if the keys are few and are known while compiling."""
    if isinstance(mapping.type, Known) and isinstance(mapping.type.value, dict):
        entries = mapping.type.value.items()
        pairs = [(calls.constant(ctx, key), calls.constant(ctx, value)) for key, value in entries]
        return pairs if len(pairs) <= MAX_RECORD else None
    if is_record(mapping) and mapping.type.layout.has_fixed_keys:
        return [(known(key), get_field(ctx, mapping, key)) for key in keys_of_record(ctx, mapping)]
    return None


def count_entries(ctx: Context, record: Value) -> Value:
    count: Int = 0
    for key in record.type.layout.fields:
        is_absent = ctx.has_type(get_field(ctx, record, key), ABSENT.type)
        count = ctx.code.add(count, ctx.code.select(is_absent, 0, 1))
    return numbers.integer(count)


def _needs_hashing(ctx: Context, record: Value) -> Obstacle:
    ctx.facts.decide(ctx.facts.hashed_dicts, *record.type.layout.sites)
    return Reported()


@primitive(splits=False)
def each_entry(ctx: Context, mapping: Value, function: Value) -> Value:
    """Call `function(key, value)` for each entry of a dict, in any order."""
    return for_entries(ctx, mapping, lambda key, value: calls.call(ctx, function, [key, value]))


def for_entries(ctx: Context, mapping: Value, run: Callable[[Value, Value], Any]) -> Value:
    def entry(key: Any, value: Value) -> None:
        if value != ABSENT:
            run(known(key), value)

    def of(mapping: Value) -> None:
        if is_record(mapping):
            for key in list(mapping.type.layout.fields):
                ctx.split([get_field(ctx, mapping, key)], partial(entry, key))
        else:
            items = group(sequences.Items, [mapping])
            loop = sequences.iterate(ctx, items, [], lambda pair: run(*members(pair)))
            ctx.merge(loop.ends)

    return ctx.split([mapping], of)


@primitive()
def copy_entries(ctx: Context, target: Value, source: Value) -> None:
    """`target.update(source)`, for two dicts."""
    if is_record(target):  # which loses its order here, so that the source's does not matter
        for_entries(ctx, source, lambda key, value: set_item(ctx, target, key, value))
    else:
        calls.call(ctx, known(mappings.add_pairs), [target, group(sequences.Items, [source])])


def _is_text(key: Value) -> bool:
    return isinstance(key.type, Known) and isinstance(key.type.value, str)


@primitive(splits=False)
def look_up(ctx: Context, mapping: Value, key: Value) -> Value:
    """The value under a key of a record or of a constant dict, which may be ABSENT."""
    if is_record(mapping):
        return ctx.split(
            [key], lambda x: get_field(ctx, mapping, x.type.value) if _is_text(x) else ABSENT
        )
    constant = mapping.type.value

    def search(key: Value, pairs: list[tuple[Any, Any]]) -> Value:
        if is_constant(key.type):
            found = python_value(key.type)
            return calls.constant(ctx, constant[found]) if found in constant else ABSENT
        if issubclass(class_of(key), list | np.ndarray):
            ctx.throw(TypeError, "a list or an array cannot be a key")
        if not pairs:
            return ABSENT
        is_equal = operators.binary(ctx, operator.eq, key, calls.constant(ctx, pairs[0][0]))
        return ctx.branch(
            operators.truth(ctx, is_equal),
            lambda: calls.constant(ctx, pairs[0][1]),
            lambda: search(key, pairs[1:]),
        )

    return ctx.split([key], lambda x: search(x, list(constant.items())))


def _is_searched(mapping: Value, key: Value) -> bool:
    """Whether `look_up` serves a dict."""
    if not isinstance(mapping.type, Known):
        return is_record(mapping)
    constant = mapping.type.value
    if type(constant) not in (dict, collections.OrderedDict):
        return False
    return len(constant) <= _MAX_SEARCHED or all(map(is_constant, options_of(key.type)))


def _refuse_text(*values: Value) -> None:
    if any(TEXT.type in options_of(value.type) for value in values):
        raise calls.text_obstacle()


# Subscripts

_SELECTIONS = (np.ndarray, list, tuple, range, slice, type(...), type(None))


def get_item(ctx: Context, container: Value, key: Value) -> Value:
    return ctx.split([container], lambda found: _get_item(ctx, found, key))


def _get_item(ctx: Context, container: Value, key: Value) -> Value:
    kind = class_of(container)
    _refuse_text(container, key)
    if issubclass(kind, dict):
        if _is_searched(container, key):
            missing = partial(ctx.throw, KeyError, "the key is not in the dict")
            return ctx.if_present(look_up(ctx, container, key), missing)
        return calls.call_method(ctx, ctx.materialize(container), "__getitem__", key)
    if issubclass(kind, enum.EnumType):
        return get_item(ctx, known(container.type.value._member_map_), key)
    if not issubclass(kind, list | tuple | collections.deque | range | str | bytes | np.ndarray):
        return calls.call_method(ctx, container, "__getitem__", key)
    return ctx.split([key], lambda index: _get_position(ctx, container, index))


def _get_position(ctx: Context, container: Value, key: Value) -> Value:
    kind = class_of(container)
    is_known = isinstance(container.type, Known)
    if is_known and (found := calls.fold(ctx, operator.getitem, [container, key], {})):
        return found
    if issubclass(kind, np.ndarray):
        if is_table_of_objects(container):
            return _get_nested(ctx, container, key)
        return arrays.get_item(ctx, container, key)
    sequence = sequences.sequence_of(ctx, container)
    if class_of(key) is not slice:
        index = sequences.index_of(ctx, key)
        return sequence.item(sequences.position(ctx, index, sequence.length()))
    if kind is collections.deque:
        ctx.throw(TypeError, "a deque cannot be sliced")
    start, count, step = sequences.slice_indices(ctx, key, sequence.length())
    if kind in (str, bytes):
        return TEXT
    if isinstance(count, int) and count <= MAX_GROUP:
        code = ctx.code
        items = [sequence.item(code.add(start, code.multiply(step, i))) for i in range(count)]
        return make_list(ctx, items) if kind is list else group(tuple, items)
    parts = map(numbers.integer, (start, count, step))
    found = calls.call(ctx, known(lists.sliced), [container, *parts])
    return found if kind is list else calls.call(ctx, known(tuple), [found])


def is_table_of_objects(value: Value) -> bool:
    """Whether it is a constant array of text or objects, such as a map of letters."""
    constant = value.type.value if isinstance(value.type, Known) else None
    return isinstance(constant, np.ndarray) and constant.dtype.kind not in "biuf"


def _get_nested(ctx: Context, array: Value, key: Value) -> Value:
    """One element of such a table. A row would be a list, which compares unlike an array."""
    constant = array.type.value
    indices = sequences.unpack(ctx, key) if class_of(key) is tuple else [key]
    kinds = [class_of(Value(x)) for index in indices for x in options_of(index.type)]
    if len(indices) != constant.ndim or any(issubclass(kind, _SELECTIONS) for kind in kinds):
        raise Obstacle(
            "several elements are taken from an array of text or objects",
            "Stand for them by numbers, or take them one at a time.",
        )
    found = known(ctx.facts.as_list(constant, _nested_list(constant)))
    for index in indices:
        found = get_item(ctx, found, numbers.integer(sequences.index_of(ctx, index)))
    return found


def _nested_list(array: np.ndarray) -> list[Any]:
    return [_nested_list(row) for row in array] if array.ndim > 1 else list(array)


def set_item(ctx: Context, container: Value, key: Value, value: Value) -> Value:
    return ctx.split([container], lambda found: _set_item(ctx, found, key, value))


def _set_item(ctx: Context, container: Value, key: Value, value: Value) -> Any:
    kind = class_of(container)
    _refuse_text(key)
    if issubclass(kind, np.ndarray):
        return ctx.split([key], lambda index: arrays.set_item(ctx, container, index, value))
    if kind not in LISTS and not issubclass(kind, dict):
        return calls.call_method(ctx, container, "__setitem__", key, value)
    container = changed(ctx, container)
    if kind in LISTS:
        if any(class_of(Value(x)) is slice for x in options_of(key.type)):
            return calls.call(ctx, known(lists.set_slice), [container, key, value])
        index = sequences.position(ctx, sequences.index_of(ctx, key), length_of(ctx, container))
        return _put(ctx, container, index, value)
    if not is_record(container):
        return calls.call_method(ctx, container, "__setitem__", key, value)
    if not all(_is_text(Value(x)) for x in options_of(key.type)):
        raise _needs_hashing(ctx, container)
    return ctx.split([key], lambda text: set_field(ctx, container, text.type.value, value))


def delete_item(ctx: Context, container: Value, key: Value) -> Value:
    def run(container: Value, key: Value) -> Any:
        if class_of(container) in LISTS:
            return calls.call(ctx, known(lists.delete), [container, key])
        if issubclass(class_of(container), dict) and is_record(
            container := changed(ctx, container)
        ):
            get_item(ctx, container, key)
            return set_field(ctx, container, key.type.value, ABSENT)
        return calls.call_method(ctx, container, "__delitem__", key)

    return ctx.split([container, key], run)


def contains(ctx: Context, container: Value, item: Value) -> Value:
    return ctx.split([container], lambda found: _contains(ctx, found, item))


def _contains(ctx: Context, container: Value, item: Value) -> Value:
    kind = class_of(container)
    _refuse_text(container, item)
    if isinstance(container.type, Group) and container.type.kind is sequences.Keys:
        return contains(ctx, members(container)[0], item)
    if issubclass(kind, dict) and _is_searched(container, item):
        is_absent = ctx.has_type(look_up(ctx, container, item), ABSENT.type)
        return numbers.boolean(ctx, ctx.code.negate(is_absent))
    is_known = isinstance(container.type, Known)
    if is_known and all(map(is_constant, options_of(item.type))) and calls.is_plain(container):
        fold = partial(calls.fold, ctx, operator.contains, keywords={})
        return ctx.split([item], lambda x: fold([container, x]) or _search(ctx, container, x))
    is_short = is_known and kind in (set, frozenset) and len(container.type.value) <= _MAX_SEARCHED
    if issubclass(kind, dict | set | frozenset) and not is_short:
        return calls.call_method(ctx, ctx.materialize(container), "__contains__", item)
    if attributes.is_object(container):
        return calls.call_method(ctx, container, "__contains__", item)
    return _search(ctx, container, item)


def _search(ctx: Context, container: Value, item: Value) -> Value:
    return calls.call(ctx, known(lists.contains), [container, item])
