"""Attributes and global names: which are constants, and which are fields of the state.

An object that is there before the first step, such as the environment, a wrapper or a config, is
known while compiling. Those of its attributes that ever change are fields of the row.
"""

import builtins
import enum
import functools
import types
from typing import Any

import numpy as np

from trainer.envs.compiler import rows
from trainer.envs.compiler.constants import MISSING, Getter, class_attribute, is_atom, own_attribute
from trainer.envs.compiler.facts import FieldKey
from trainer.envs.compiler.library import tables
from trainer.envs.compiler.obstacles import USE_PLAIN_CODE, Obstacle, unsupported
from trainer.envs.compiler.registry import rule_for
from trainer.envs.compiler.source import is_foreign, is_foreign_module, is_ours
from trainer.envs.compiler.translator import calls, containers
from trainer.envs.compiler.translator.context import Context
from trainer.envs.compiler.types import (
    ABSENT,
    TEXT,
    Group,
    Heap,
    Known,
    Value,
    class_of,
    known,
    members,
)

_METHODS = (types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_OF_ARRAYS = ("shape", "ndim", "size", "dtype")


class Super:
    """The kind of group that `super()` gives: a class, and the object."""

    stands_for = super


def is_object(value: Value) -> bool:
    """Whether a value is an instance of a class whose source can be compiled."""
    return isinstance(value.type, Known | Heap) and not is_foreign(class_of(value))


# Constants


def read(ctx: Context, owner: Any, getter: Getter, key: Any) -> Value:
    """Take something that is no attribute of the environment's own to be constant."""
    found = ctx.constants.look(owner, getter, key, ctx.location)
    for part in found.objects:
        if id(part) in ctx.facts.changing:
            raise _shared(key, ctx.facts.changing[id(part)])
    ctx.constants.record(found)
    return calls.constant(ctx, found.value)


def _shared(name: str, location: Any = None) -> Obstacle:
    return Obstacle(
        f"this changes `{name}`, which is not the environment's own",
        "Keep it in an attribute that __init__ sets, as a copy if it starts from a shared value.",
        location,
    )


def _global(namespace: dict[str, Any], name: str) -> Any:
    return namespace.get(name, getattr(builtins, name, MISSING))


def _cell(function: types.FunctionType, name: str) -> Any:
    assert function.__closure__
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def outer_name(ctx: Context, function: types.FunctionType, name: str) -> Value:
    """A variable of a function's closure, its module or the built-ins. It may be ABSENT."""
    if name in function.__code__.co_freevars:
        return read(ctx, function, _cell, name)
    if is_ours(function):
        return calls.constant(ctx, _global(function.__globals__, name))
    return read(ctx, function.__globals__, _global, name)


def _attribute_or_missing(owner: Any, name: str) -> Any:
    return getattr(owner, name, MISSING)


# Reading


def get(ctx: Context, value: Value, name: str) -> Value:
    def run(owner: Value) -> Value:
        message = f"'{class_of(owner).__name__}' object has no attribute '{name}'"
        return ctx.if_present(look_up(ctx, owner, name), lambda: ctx.throw(AttributeError, message))

    return ctx.split([value], run)


def look_up(ctx: Context, value: Value, name: str) -> Value:
    """An attribute of a value that is not a union. It may be ABSENT."""
    kind, type_ = class_of(value), value.type
    if name == "__class__":
        return known(kind)
    if kind is super:
        start, owner = members(value)
        return _inherited(ctx, start, owner, name)
    if isinstance(type_, Known) and isinstance(type_.value, types.ModuleType | type):
        return _of_namespace(ctx, type_.value, name)
    if isinstance(type_, Group) and name in getattr(kind, "_fields", ()):
        return members(value)[kind._fields.index(name)]
    if isinstance(type_, Heap) and issubclass(type_.kind, tables.Table):
        if name in type_.layout.fields:
            return containers.get_field(ctx, value, name)
        if (method := class_attribute(type_.kind, name)) is not MISSING:
            return calls.bound(method, value)
    if issubclass(kind, enum.Enum) and name in ("name", "value"):
        name = f"_{name}_"
    if is_foreign(kind):
        return _of_library_value(ctx, value, name)
    return _of_object(ctx, value, name)


def _of_namespace(ctx: Context, owner: Any, name: str) -> Value:
    """An attribute of a module or of a class."""
    if owner is dict and name == "fromkeys":
        return known(vars(dict)[name])
    if is_foreign(owner) if isinstance(owner, type) else is_foreign_module(owner.__name__):
        return calls.constant(ctx, getattr(owner, name, MISSING))
    if owner.__name__.startswith("trainer.envs.compiler"):
        return calls.constant(ctx, getattr(owner, name))
    return read(ctx, owner, _attribute_or_missing, name)


def _of_library_value(ctx: Context, value: Value, name: str) -> Value:
    """An attribute of a number, a container, an array or an object of some library."""
    kind, is_known = class_of(value), isinstance(value.type, Known) and value != TEXT
    found = class_attribute(kind, name)
    if kind.__module__ == "collections" and issubclass(kind, dict):
        found = vars(dict).get(name, found)
    if isinstance(found, _METHODS) or (callable(found) and not isinstance(found, type)):
        return calls.bound(found, value)
    if is_known:
        owner = value.type.value
        if is_atom(owner) or (isinstance(owner, np.ndarray) and name in _OF_ARRAYS):
            return calls.constant(ctx, getattr(owner, name, MISSING))
    if rule_for(found):
        return calls.call(ctx, known(found), [value])
    if kind is types.SimpleNamespace or (is_known and name in getattr(owner, "__dict__", ())):
        return _own(ctx, value, name)
    if is_known and name == "shape":
        return read(ctx, owner, _attribute_or_missing, name)
    if found is MISSING and not hasattr(kind, "__getattr__"):
        return ABSENT
    if kind.__module__ in ("builtins", "numpy"):
        raise Obstacle(f"`.{name}` of a {kind.__name__} is not compiled", USE_PLAIN_CODE)
    raise unsupported(kind)


def _of_object(ctx: Context, value: Value, name: str) -> Value:
    kind = class_of(value)
    found = class_attribute(kind, name)
    if isinstance(found, property):
        return calls.call(ctx, known(found.fget), [value])
    if isinstance(class_attribute(kind, "__getattribute__"), types.FunctionType):
        raise Obstacle(f"{kind.__name__} defines __getattribute__", "Use plain attributes.")

    def from_class() -> Value:
        if found is not MISSING and not isinstance(found, types.MemberDescriptorType):
            return _bind(ctx, kind, name, value)
        fallback = class_attribute(kind, "__getattr__")
        if fallback is MISSING:
            return ABSENT
        return ctx.catching(
            AttributeError,
            lambda: calls.call(ctx, known(fallback), [value, known(name)]),
            lambda: ABSENT,
        )

    own = ABSENT if isinstance(value.type, Group) else _own(ctx, value, name)
    return ctx.if_present(own, from_class)


def _bind(ctx: Context, kind: type, name: str, owner: Value) -> Value:
    """An attribute that a class defines, as its instance sees it."""
    found = class_attribute(kind, name)
    if isinstance(found, _METHODS) or hasattr(type(found), "cache_info"):
        return calls.bound(found, owner)
    if isinstance(found, staticmethod):
        return known(found.__func__)
    if isinstance(found, classmethod):
        return calls.bound(found.__func__, known(class_of(owner)))
    if isinstance(found, property):
        return calls.call(ctx, known(found.fget), [owner])
    if isinstance(found, functools.cached_property):
        result = calls.call(ctx, known(found.func), [owner])
        _store(ctx, owner, name, result)
        return result
    if hasattr(type(found), "__get__"):
        raise Obstacle(f"`{name}` is a {type(found).__name__}", "Make it a property.")
    return read(ctx, kind, class_attribute, name)


def _inherited(ctx: Context, start: Value, owner: Value, name: str) -> Value:
    def run(owner: Value) -> Value:
        order = class_of(owner).__mro__
        for base in order[order.index(start.type.value) + 1 :]:
            if name in vars(base):
                return _bind(ctx, base, name, owner)
        return ABSENT

    return ctx.split([owner], run)


def _own(ctx: Context, value: Value, name: str) -> Value:
    """An attribute that is in the object itself, or ABSENT."""
    if isinstance(value.type, Heap):
        return containers.get_field(ctx, value, name)
    facts, owner = ctx.facts, value.type.value
    is_lasting = type(owner) not in facts.heap_classes and not ctx.constants.is_shared(owner)
    if not is_lasting:
        return read(ctx, owner, own_attribute, name)
    if (id(owner), name) not in facts.fields and (type(owner), name) not in facts.varying:
        found = ctx.constants.look(owner, own_attribute, name, ctx.location)
        if not any(id(part) in facts.changing for part in found.objects):
            ctx.constants.record(found)
            return calls.constant(ctx, found.value)
    key = _field(ctx, owner, name)
    return ctx.fetch(facts.state.fields[key], "%row", rows.FIELDS + facts.state.offset(key))


def _field(ctx: Context, owner: Any, name: str) -> FieldKey:
    key = ctx.facts.add_field(owner, name, ctx.location)
    if key not in ctx.facts.state.fields:
        ctx.facts.observe(ctx.constants.twins, [key])
    return key


# Writing


def set_(ctx: Context, target: Value, name: str, value: Value) -> Value:
    """Assign an attribute, or with ABSENT, delete it."""

    def run(owner: Value) -> Any:
        kind = class_of(owner)
        found = class_attribute(kind, name)
        if isinstance(found, property) and not is_foreign(kind):
            if found.fset is None or value == ABSENT:
                ctx.throw(AttributeError, f"the property '{name}' cannot be set")
            return calls.call(ctx, known(found.fset), [owner, value])
        if calls.is_generated(kind, "__setattr__") or not isinstance(owner.type, Known | Heap):
            ctx.stop(f"'{name}' of a {kind.__name__} is assigned, which is not compiled")
        if isinstance(class_attribute(kind, "__setattr__"), types.FunctionType):
            raise Obstacle(f"{kind.__name__} defines __setattr__", "Use plain attributes.")
        if isinstance(owner.type, Known) and owner.type.value is None:
            ctx.throw(AttributeError, f"'NoneType' object has no attribute '{name}'")
        is_namespace = issubclass(kind, types.SimpleNamespace | types.ModuleType | type)
        if is_foreign(kind) and not is_namespace:
            raise unsupported(kind)
        return _store(ctx, owner, name, value)

    return ctx.split([target], run)


def _store(ctx: Context, owner: Value, name: str, value: Value) -> None:
    if isinstance(owner.type, Heap) or class_of(owner) in ctx.facts.heap_classes:
        return containers.set_field(ctx, owner, name, value)
    if ctx.constants.is_shared(owner.type.value):
        raise _shared(name)
    key = _field(ctx, owner.type.value, name)
    held = ctx.hold(ctx.facts.state, key, value)
    return ctx.code.store(held, "%row", rows.FIELDS + ctx.facts.state.offset(key))
