"""Python's operators on values of any type, and their truth."""

import collections
import dataclasses
import operator
import types
from typing import Any

import numpy as np

from trainer.envs.compiler.code import Bit
from trainer.envs.compiler.constants import class_attribute
from trainer.envs.compiler.library import elementwise, lists, mappings, reductions
from trainer.envs.compiler.obstacles import Obstacle, unsupported
from trainer.envs.compiler.source import is_foreign
from trainer.envs.compiler.translator import (
    arrays,
    attributes,
    builtin_rules,
    calls,
    containers,
    numbers,
    sequences,
)
from trainer.envs.compiler.translator.context import Context
from trainer.envs.compiler.types import (
    NONE,
    POISON,
    TEXT,
    Array,
    Group,
    Heap,
    Known,
    Union,
    Value,
    class_of,
    group,
    known,
    members,
)

_EQUALITIES = (operator.eq, operator.ne)
_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}
_ORDERS = (operator.lt, operator.le, operator.gt, operator.ge)
_SEQUENCES = (list, tuple, collections.deque)
_SIZED = (*_SEQUENCES, dict, set, frozenset, range)
_FAMILIAR = ("builtins", "numpy", "collections", "types")


def truth(ctx: Context, value: Value) -> Bit:
    """`bool(value)`."""
    if isinstance(value.type, Union):
        value = ctx.split([value], lambda x: numbers.boolean(ctx, truth(ctx, x)))
    kind = class_of(value)
    if value == POISON:
        return "undef"
    if value == TEXT:
        raise calls.text_obstacle()
    if issubclass(kind, np.ndarray):
        return truth(ctx, calls.call(ctx, known(elementwise.only_element), [value]))
    for name in ("__bool__", "__len__"):
        if _method(value, name):
            return truth(ctx, calls.call_method(ctx, value, name))
    if isinstance(value.type, Known):
        _check_familiar(value)
        return bool(value.type.value)
    if number := numbers.as_number(ctx, value):
        return numbers.is_nonzero(ctx, number)
    return truth(ctx, builtin_rules.length(ctx, value)) if issubclass(kind, _SIZED) else True


def _method(value: Value, name: str) -> bool:
    """Whether the value's class defines this method in Python that can be compiled."""
    found = class_attribute(class_of(value), name)
    return isinstance(found, types.FunctionType) and not is_foreign(found)


def _check_familiar(value: Value) -> None:
    kind = class_of(value)
    if is_foreign(kind) and not kind.__module__.startswith(_FAMILIAR):
        raise unsupported(kind)


def identical(ctx: Context, a: Value, b: Value) -> Value:
    """`a is b`."""

    def run(a: Value, b: Value) -> Value:
        if class_of(a) is not class_of(b):
            return known(False)
        if class_of(a) in (bool, np.bool_):
            return numbers.boolean(ctx, truth(ctx, binary(ctx, operator.eq, a, b)))
        if isinstance(a.type, Known) and isinstance(b.type, Known):
            return known(a.type == b.type)
        if isinstance(a.type, Heap) and isinstance(b.type, Heap):
            return numbers.boolean(ctx, ctx.code.get(f"icmp eq ptr {a.words[0]}, {b.words[0]}"))
        raise Obstacle(f"`is` between two of {class_of(a).__name__} is not compiled", "Use ==.")

    return ctx.split([a, b], run)


def unary(ctx: Context, op: Any, value: Value) -> Value:
    def run(value: Value) -> Value:
        name = f"__{op.__name__}__"
        if _method(value, name):
            return calls.call_method(ctx, value, name)
        if found := calls.fold(ctx, op, [value], {}):
            return found
        if number := numbers.as_number(ctx, value):
            return numbers.operate(ctx, op, number)
        if arrays.is_array(value):
            return arrays.operate(ctx, op, value)
        _check_familiar(value)
        ctx.throw(TypeError, f"a {class_of(value).__name__} has no {name}")

    return ctx.split([value], run)


def binary(ctx: Context, op: Any, a: Value, b: Value) -> Value:
    return ctx.split([a, b], lambda x, y: _binary(ctx, op, x, y))


def in_place(ctx: Context, op: Any, a: Value, b: Value) -> Value:
    """`a += b` and its kin, which change an array, a list or a set itself."""

    def run(a: Value, b: Value) -> Value:
        kind, name = class_of(a), f"__i{op.__name__.rstrip('_')}__"
        if _method(a, name):
            return calls.call_method(ctx, a, name, b)
        if kind in containers.LISTS and op is operator.add:
            calls.call_method(ctx, a, "extend", b)
            return a
        result = _binary(ctx, op, a, b)
        if arrays.is_array(a):
            return calls.call(ctx, known(elementwise.written_to), [a, result])
        if issubclass(kind, list | set | dict | collections.deque):
            return calls.call(ctx, known(mappings.refilled), [a, result])
        return result

    return ctx.split([a, b], run)


def _binary(ctx: Context, op: Any, a: Value, b: Value) -> Value:
    x, y = class_of(a), class_of(b)
    if not (is_foreign(x) and is_foreign(y)) and (found := _by_method(ctx, op, a, b)):
        return found
    if found := calls.fold(ctx, op, [a, b], {}):
        return found
    first, second = numbers.as_number(ctx, a), numbers.as_number(ctx, b)
    if first and second and op is not operator.matmul:
        return numbers.operate(ctx, op, first, second)
    is_numpy = issubclass(x, np.ndarray | np.number) or issubclass(y, np.ndarray | np.number)
    is_repeat = op is operator.mul and not (arrays.is_array(a) or arrays.is_array(b))
    if is_numpy and not is_repeat and (first or arrays.is_array_like(a)):
        if op is operator.matmul:
            return calls.call(ctx, known(reductions.matmul), [a, b])
        if second or arrays.is_array_like(b):
            return arrays.operate(ctx, op, a, b)
    if issubclass(x, str) or issubclass(y, str):
        if op in (operator.add, operator.mod, operator.mul):
            return TEXT
        if TEXT in (a, b) and NONE not in (a, b):
            raise calls.text_obstacle()
    if found := _of_containers(ctx, op, a, b):
        return found
    if arrays.is_array(a) or arrays.is_array(b):
        if op in _EQUALITIES:
            raise Obstacle("an array is compared with what is not a number", "For None, use `is`.")
    elif op in _EQUALITIES:
        _check_familiar(a)
        _check_familiar(b)
        is_same = truth(ctx, identical(ctx, a, b))
        return numbers.boolean(ctx, is_same if op is operator.eq else ctx.code.negate(is_same))
    _check_familiar(a)
    _check_familiar(b)
    ctx.throw(TypeError, f"{op.__name__} is not defined for {x.__name__} and {y.__name__}")


def _by_method(ctx: Context, op: Any, a: Value, b: Value) -> Value | None:
    """The operator, if a class of the user's defines it."""
    name = op.__name__.rstrip("_")
    if op is operator.ne and not _method(a, "__ne__") and not _method(b, "__ne__"):
        is_equal = _by_method(ctx, operator.eq, a, b)
        return is_equal and numbers.boolean(ctx, ctx.code.negate(truth(ctx, is_equal)))
    for owner, other, method in ((a, b, name), (b, a, _MIRRORED.get(name, f"r{name}"))):
        method = f"__{method}__"
        if calls.is_generated(class_of(owner), method):
            if class_of(a) is class_of(b):
                return binary(ctx, op, _compared_fields(ctx, a), _compared_fields(ctx, b))
        elif _method(owner, method):
            result = calls.call_method(ctx, owner, method, other)
            if result != known(NotImplemented):
                return result
    return None


def _compared_fields(ctx: Context, value: Value) -> Value:
    fields = [field for field in dataclasses.fields(class_of(value)) if field.compare]
    return group(tuple, [attributes.get(ctx, value, field.name) for field in fields])


def _of_containers(ctx: Context, op: Any, a: Value, b: Value) -> Value | None:
    x, y = class_of(a), class_of(b)
    shared = next(
        (kind for kind in _SEQUENCES if issubclass(x, kind) and issubclass(y, kind)), None
    )
    if shared and op is operator.add:
        return _joined(ctx, shared, [a, b]) or calls.call(ctx, known(lists.joined), [a, b])
    if shared and op in (*_EQUALITIES, *_ORDERS):
        function = lists.are_equal if op in _EQUALITIES else lists.are_ordered
        return calls.call(ctx, known(function), [a, b, known(op)])
    if op is operator.mul and (issubclass(x, list | tuple) or issubclass(y, list | tuple)):
        items, times = (a, b) if issubclass(x, list | tuple) else (b, a)
        count = numbers.as_index(ctx, times)
        kind = list if class_of(items) is list else tuple
        if (
            isinstance(count, int)
            and count <= 64
            and (found := _joined(ctx, kind, [items] * count))
        ):
            return found
        return calls.call(ctx, known(lists.repeated), [items, times])
    if issubclass(x, set | frozenset) and issubclass(y, set | frozenset):
        return calls.call(ctx, known(mappings.operate_on_sets), [known(op), a, b])
    if issubclass(x, dict) and issubclass(y, dict) and op in (*_EQUALITIES, operator.or_):
        return calls.call(ctx, known(mappings.operate_on_dicts), [known(op), a, b])
    return None


def _joined(ctx: Context, kind: type, parts: list[Value]) -> Value | None:
    """Lists or tuples end to end, if their lengths are known."""
    if any(isinstance(part.type, Heap | Array) for part in parts) or kind is collections.deque:
        return None
    if any(isinstance(part.type, Known) and len(part.type.value) > 64 for part in parts):
        return None
    items = []
    for part in parts:
        items += members(part) if isinstance(part.type, Group) else sequences.unpack(ctx, part)
    return group(tuple, items) if kind is tuple else containers.make_list(ctx, items)
