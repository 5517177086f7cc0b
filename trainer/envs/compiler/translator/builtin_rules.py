"""The built-in functions that look at types, or that make what the translator treats specially."""

import collections
import math
import operator
from typing import Any

import numpy as np

from trainer.envs.compiler.library import lists, mappings, tables
from trainer.envs.compiler.obstacles import Obstacle
from trainer.envs.compiler.registry import primitive
from trainer.envs.compiler.source import is_foreign
from trainer.envs.compiler.translator import (
    arrays,
    attributes,
    calls,
    comprehensions,
    containers,
    numbers,
    operators,
    sequences,
)
from trainer.envs.compiler.translator.context import Closure, Context
from trainer.envs.compiler.types import (
    ABSENT,
    NONE,
    TEXT,
    Group,
    Heap,
    Known,
    Number,
    Value,
    class_of,
    group,
    is_constant,
    known,
)

_EMPTY, _ZERO, _FALSE = group(tuple, []), known(0), known(False)

# Types and attributes


@primitive(isinstance)
def is_instance(ctx: Context, value: Value, kinds: Value) -> Value:
    return known(issubclass(class_of(value), arrays.constant(kinds, "the class")))


@primitive(type)
def type_of(ctx: Context, value: Value) -> Value:
    return known(class_of(value))


@primitive(callable)
def is_callable(ctx: Context, value: Value) -> Value:
    kind = class_of(value)
    return known(kind is Closure or any("__call__" in vars(base) for base in kind.__mro__))


@primitive(getattr)
def get_attribute(ctx: Context, owner: Value, name: Value, default: Value | None = None) -> Value:
    text = arrays.constant(name, "the attribute's name")
    if default is None:
        return attributes.get(ctx, owner, text)
    return ctx.if_present(_optional_attribute(ctx, owner, text), lambda: default)


@primitive(hasattr)
def has_attribute(ctx: Context, owner: Value, name: Value) -> Value:
    text = arrays.constant(name, "the attribute's name")
    if not isinstance(owner.type, Known) and is_foreign(class_of(owner)):
        return known(hasattr(class_of(owner), text))
    is_absent = ctx.has_type(_optional_attribute(ctx, owner, text), ABSENT.type)
    return numbers.boolean(ctx, ctx.code.negate(is_absent))


def _optional_attribute(ctx: Context, owner: Value, name: str) -> Value:
    return ctx.catching(
        AttributeError, lambda: attributes.look_up(ctx, owner, name), lambda: ABSENT
    )


@primitive(setattr)
def set_attribute(ctx: Context, owner: Value, name: Value, value: Value) -> None:
    attributes.set_(ctx, owner, arrays.constant(name, "the attribute's name"), value)


@primitive(super)
def parent(ctx: Context, start: Value, owner: Value) -> Value:
    return group(attributes.Super, [start, owner])


@primitive(object.__init__)
def initialize(ctx: Context, owner: Value) -> None:
    pass


@primitive()
def is_known(ctx: Context, value: Value) -> Value:
    return known(is_constant(value.type))


@primitive(str, repr, format, str.format, str.join)
def text(ctx: Context, *values: Value, **named: Value) -> Value:
    for value in values:
        if isinstance(value.type, Group) and value.type.kind is sequences.Generator:
            to_list(ctx, value)  # for its effects
    return TEXT


@primitive()
def copy_object(ctx: Context, value: Value, copy_field: Value) -> Value:
    """A new object of the same class, with `copy_field` of each attribute."""
    ctx.facts.object_type(class_of(value), ctx.site())
    source = ctx.materialize(value)
    if not isinstance(source.type, Heap):
        return source  # The pass will be repeated, with its class on the heap.

    def copied(field: Value) -> Value:
        return field if field == ABSENT else calls.call(ctx, copy_field, [field])

    fields = {
        name: ctx.split([containers.get_field(ctx, source, name)], copied)
        for name in list(source.type.layout.fields)
    }
    return containers.make_record(ctx, source.type, fields)


# Numbers


def _scalar(ctx: Context, value: Value, method: str) -> Value:
    if arrays.is_array(value) and not arrays.view_of(ctx, value).shape:
        value = arrays.get_item(ctx, value, _EMPTY)
    elif attributes.is_object(value) and not numbers.as_number(ctx, value):
        return calls.call_method(ctx, value, method)
    if class_of(value) is str:
        raise calls.text_obstacle()
    number = numbers.as_number(ctx, value)
    return number or ctx.throw(TypeError, f"a {class_of(value).__name__} is not one number")


@primitive(int, math.trunc)
def to_int(ctx: Context, value: Value) -> Value:
    return numbers.integer(numbers.to_int(ctx, _scalar(ctx, value, "__int__")))


@primitive(float)
def to_float(ctx: Context, value: Value) -> Value:
    return Value(Number(float), (numbers.to_float(ctx, _scalar(ctx, value, "__float__")),))


@primitive(bool, splits=False)
def to_bool(ctx: Context, value: Value) -> Value:
    return numbers.boolean(ctx, operators.truth(ctx, value))


@primitive(operator.index)
def to_index(ctx: Context, value: Value) -> Value:
    return numbers.integer(sequences.index_of(ctx, value))


@primitive()
def cast(ctx: Context, value: Value, dtype: Value) -> Value:
    """A number as a NumPy scalar, as by `astype`."""
    return numbers.cast(ctx, _scalar(ctx, value, "__float__"), numbers.dtype_of(dtype.type.value))


@primitive()
def c_function(ctx: Context, name: Value, *arguments: Value) -> Value:
    """A function of the C library, with the errors of Python's `math`."""
    words = [to_float(ctx, argument).words[0] for argument in arguments]
    function = name.type.value
    if function in ("sqrt", "fabs", "floor", "ceil", "rint", "copysign", "fma"):
        result = numbers.llvm(ctx, function, *words)
    else:
        result = numbers.libm(ctx, function, *words)
    if function in ("sin", "cos", "tan"):
        is_infinite = f"fcmp oeq double {numbers.llvm(ctx, 'fabs', words[0])}, 0x7FF0000000000000"
        ctx.require(ctx.code.negate(ctx.code.get(is_infinite)), ValueError, "math domain error")
    elif function in ("exp", "expm1", "sinh", "cosh"):
        numbers.require_finite(ctx, result, words, OverflowError, "math range error")
    elif function in ("pow", "fmod"):
        numbers.require_finite(ctx, result, words, None, f"math.{function} has no finite result")
    return Value(Number(float), (result,))


def _operator_rule(op: Any) -> None:
    if op in (operator.neg, operator.pos, operator.invert, operator.abs):
        primitive(op)(lambda ctx, a: operators.unary(ctx, op, a))
    else:
        primitive(op)(lambda ctx, a, b: operators.binary(ctx, op, a, b))


for _op in numbers.UFUNCS:
    _operator_rule(_op)


# Containers and iterators


def _length(owner: Any, _: Any) -> int:
    return len(owner)


@primitive(len)
def length(ctx: Context, value: Value) -> Value:
    kind, type_ = class_of(value), value.type
    if isinstance(type_, Heap) and issubclass(type_.kind, tables.Table):
        return length(ctx, attributes.get(ctx, value, "entries"))
    if containers.is_record(value):
        return containers.count_entries(ctx, value)
    if isinstance(type_, Known) and hasattr(kind, "__len__") and value != TEXT:
        if issubclass(kind, list | tuple | dict | set | frozenset | collections.deque | type):
            return known(len(type_.value))
        if is_foreign(kind) and not issubclass(kind, np.ndarray | str):
            return attributes.read(ctx, type_.value, _length, "len")
    if attributes.is_object(value):
        return calls.call_method(ctx, value, "__len__")
    if isinstance(type_, Group) and type_.kind in sequences.ITERATORS:
        ctx.throw(TypeError, "an iterator has no length")
    return numbers.integer(sequences.sequence_of(ctx, value).length())


@primitive(range, splits=False)
def make_range(ctx: Context, *bounds: Value) -> Value:
    parts = [sequences.index_of(ctx, bound) for bound in bounds]
    start, stop, step = [0, *parts, 1] if len(parts) == 1 else [*parts, 1][:3]
    ctx.require(ctx.code.compare("ne", step, 0), ValueError, "range() arg 3 must not be zero")
    return group(range, map(numbers.integer, (start, stop, step)))


@primitive(slice, splits=False)
def make_slice(ctx: Context, *bounds: Value) -> Value:
    return group(slice, [NONE, *bounds, NONE] if len(bounds) == 1 else [*bounds, NONE][:3])


@primitive()
def slice_parts(ctx: Context, key: Value, size: Value) -> Value:
    """The first position of a slice, its number of items, and its step."""
    return arrays.tuple_of(sequences.slice_indices(ctx, key, sequences.index_of(ctx, size)))


def _counted(ctx: Context, value: Value) -> Value:
    """What can be asked for its length: a generator's items are put in a list."""
    return to_list(ctx, value) if sequences.is_generator(value) else value


@primitive(enumerate)
def make_enumerate(ctx: Context, iterable: Value, start: Value = _ZERO) -> Value:
    return group(enumerate, [_counted(ctx, iterable), start])


@primitive(zip)
def make_zip(ctx: Context, *iterables: Value, strict: Value = _FALSE) -> Value:
    parts = [_counted(ctx, iterable) for iterable in iterables]
    if arrays.constant(strict, "strict"):
        first, *others = (sequences.sequence_of(ctx, part).length() for part in parts)
        for other in others:
            message = "zip() is given {} and {} items"
            ctx.require(ctx.code.compare("eq", first, other), ValueError, message, first, other)
    return group(zip, parts) if parts else _EMPTY


@primitive(reversed)
def make_reversed(ctx: Context, items: Value) -> Value:
    return group(reversed, [items])


@primitive(np.ndindex)
def make_ndindex(ctx: Context, *shape: Value) -> Value:
    is_whole = len(shape) == 1 and issubclass(class_of(shape[0]), tuple)
    return group(np.ndindex, sequences.unpack(ctx, shape[0]) if is_whole else shape)


@primitive(dict.keys)
def keys(ctx: Context, mapping: Value) -> Value:
    return group(sequences.Keys, [mapping])


@primitive(dict.values)
def values(ctx: Context, mapping: Value) -> Value:
    return group(sequences.Values, [mapping])


@primitive(dict.items)
def items(ctx: Context, mapping: Value) -> Value:
    return group(sequences.Items, [mapping])


def _few_items(ctx: Context, value: Value) -> list[Value] | None:
    if sequences.is_generator(value):
        return comprehensions.listed(ctx, value)
    return sequences.unpack(ctx, value) if sequences.is_short(ctx, value) else None


def _on_heap(ctx: Context, value: Value, kind: type) -> Value:
    result = containers.heap_list(ctx, [], kind)
    loop = sequences.iterate(ctx, value, [], lambda item: containers.append(ctx, result, item))
    ctx.merge(loop.ends)
    return result


@primitive(list, list.copy)
def to_list(ctx: Context, value: Value = _EMPTY) -> Value:
    found = _few_items(ctx, value)
    return _on_heap(ctx, value, list) if found is None else containers.make_list(ctx, found)


@primitive(tuple)
def to_tuple(ctx: Context, value: Value = _EMPTY) -> Value:
    if class_of(value) is tuple:
        return value
    found = _few_items(ctx, value)
    return _on_heap(ctx, value, tuple) if found is None else group(tuple, found)


@primitive(dict)
def to_dict(ctx: Context, source: Value = _EMPTY, /, **named: Value) -> Value:
    extra = [(known(name), value) for name, value in named.items()]
    if issubclass(class_of(source), dict):
        pairs = containers.fixed_entries(ctx, source)
    elif (found := _few_items(ctx, source)) is not None:
        pairs = [(key, value) for key, value in (sequences.unpack(ctx, x, 2) for x in found)]
    else:
        pairs = None
    if pairs is not None:
        return containers.make_dict(ctx, pairs + extra)
    result = containers.make_dict(ctx, [], "grown")
    calls.call(ctx, known(mappings.update), [result, source], named)
    return result


@primitive(next)
def next_item(ctx: Context, iterator: Value, *default: Value) -> Value:
    if not sequences.is_generator(iterator):
        raise Obstacle(
            "`next` is compiled only around a generator expression",
            "Keep a list and a position in it.",
        )
    return calls.call(ctx, known(lists.first), [iterator, *default])


@primitive(splits=False)
def with_fields(ctx: Context, made: Value, /, **fields: Value) -> Value:
    """An object that has just been made, with other values in these fields."""
    ctx.unfinished.append(made)
    try:
        for name, value in fields.items():
            containers.set_field(ctx, made, name, value)
    finally:
        ctx.unfinished.pop()
    return made
