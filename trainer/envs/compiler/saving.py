"""The state of a compiled environment as plain data, for a checkpoint.

Values are saved as Python has them, so a checkpoint does not depend on the compiled code. Reading
one runs no code and imports nothing.
"""

import collections
import enum
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from trainer.envs.compiler.constants import MISSING, address_of, is_atom, own_attributes, root_of
from trainer.envs.compiler.facts import check_plain_class
from trainer.envs.compiler.memory import generator_with, set_attribute, view_into
from trainer.envs.compiler.program import Program
from trainer.envs.compiler.types import Heap, Layout, Type, Union

_PLAIN = (type(None), bool, int, float, str, bytes)


class NotFound(Exception):
    """A checkpoint names an object, a class or a function that the environment no longer has."""


def saved(program: Program, env: int) -> list[Any]:
    """The fields of an environment whose Python objects are up to date."""
    saver = _Saver(program, env)
    names = program.module.found.constants.names
    return [
        [names[owner], name, saver.data(value)]
        for (owner, name), value in program.python_state(env).items()
    ]


def restore(program: Program, env: int, fields: list[Any]) -> list[str]:
    """Set an environment's Python objects. Returns what could not be found."""
    loader = _Loader(program, env)
    missing = []
    for owner, name, data in fields:
        try:
            value = loader.value(data)
            set_attribute(loader.constant(owner), name, value)
        except NotFound:
            missing.append(name)
    return missing


def _name_of(thing: Any) -> str:
    return f"{thing.__module__}:{thing.__qualname__}"


class _Saver:
    def __init__(self, program: Program, env: int) -> None:
        self._names = program.module.found.constants.names
        self._twins = program.twins[env]
        self._seen: dict[int, int] = {}

    def data(self, value: Any) -> Any:
        """A plain value as it is, and any other as a list that starts with its kind."""
        kind = type(value)
        if kind in _PLAIN:
            return value
        if value is MISSING:
            return ["missing"]
        if isinstance(value, np.generic):
            return ["scalar", value.dtype.str, value.item()]
        if isinstance(value, np.dtype):
            return ["dtype", value.str]
        if isinstance(value, enum.Enum):
            return ["member", _name_of(kind), value.name]
        if kind in (slice, range):
            return [kind.__name__, *map(self.data, (value.start, value.stop, value.step))]
        if isinstance(value, tuple):
            return ["tuple", _name_of(kind), *map(self.data, value)]
        if kind is types.MethodType:
            return ["method", self.data(value.__func__), self.data(value.__self__)]
        if isinstance(value, np.ndarray):
            root = root_of(value)
            layout = value.dtype.str, list(value.shape), list(value.strides)
            return ["array", self._shared(root), *layout, address_of(value) - address_of(root)]
        return self._shared(value)

    def _shared(self, value: Any) -> list[Any]:
        if (constant := self._twins.prototype(value)) is not None:
            return ["constant", self._names[id(constant)]]
        if is_atom(value) or isinstance(value, types.FunctionType):
            return ["named", _name_of(value)]
        if id(value) in self._seen:
            return ["again", self._seen[id(value)]]
        number = self._seen[id(value)] = len(self._seen)
        if isinstance(value, np.ndarray):
            low, high = byte_bounds(value)
            memory = view_into(value, np.dtype(np.uint8), (high - low,), (1,), 0)
            return ["memory", number, memory.tobytes()]
        if isinstance(value, np.random.Generator):
            return ["generator", number, value.bit_generator.state]
        if isinstance(value, dict):
            extra, items = getattr(value, "default_factory", None), list(value.items())
        elif isinstance(value, list | set | frozenset | collections.deque):
            extra, items = getattr(value, "maxlen", None), list(value)
        else:
            extra, items = None, list(own_attributes(value).items())
        return ["object", number, _name_of(type(value)), self.data(extra), *map(self.data, items)]


class _Loader:
    def __init__(self, program: Program, env: int) -> None:
        constants = program.module.found.constants
        self._constants = {
            name: constants.twins.own_by_id(key) for key, name in constants.names.items()
        }
        self._twins = program.twins[env]
        self._state = program.module.facts.state
        self._made: dict[int, Any] = {}

    def constant(self, name: str) -> Any:
        if name not in self._constants:
            raise NotFound
        return self._twins.own(self._constants[name])

    def _named(self, name: str) -> Any:
        module, _, path = name.partition(":")
        found: Any = sys.modules.get(module)
        for part in path.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        if found is not None:
            return found
        for thing in _named_in(self._state, set()):  # such as a class that a function defines
            if hasattr(thing, "__qualname__") and _name_of(thing) == name:
                return thing
        raise NotFound

    def value(self, data: Any) -> Any:
        if type(data) in _PLAIN:
            return data
        match list(data):
            case ["missing"]:
                return MISSING
            case ["scalar", dtype, number]:
                return np.dtype(dtype).type(number)
            case ["dtype", dtype]:
                return np.dtype(dtype)
            case ["member", kind, name] if name in self._named(kind).__members__:
                return self._named(kind)[name]
            case ["slice" | "range" as kind, *parts]:
                return (slice if kind == "slice" else range)(*map(self.value, parts))
            case ["tuple", kind, *items]:
                return tuple.__new__(self._named(kind), map(self.value, items))
            case ["method", function, owner]:
                return types.MethodType(self.value(function), self.value(owner))
            case ["array", root, dtype, shape, strides, offset] if not np.dtype(dtype).hasobject:
                layout = np.dtype(dtype), tuple(shape), tuple(strides)
                return view_into(self.value(root), *layout, offset)
            case ["constant", name]:
                return self.constant(name)
            case ["named", name]:
                return self._named(name)
            case ["again", number] if number in self._made:
                return self._made[number]
            case ["memory", number, content]:
                return self._made.setdefault(number, np.frombuffer(content, np.uint8).copy())
            case ["generator", number, state]:
                return self._made.setdefault(number, generator_with(state))
            case ["object", number, kind, extra, *items]:
                return self._object(number, self._named(kind), self.value(extra), items)
        raise NotFound

    def _object(self, number: int, kind: Any, extra: Any, items: list[Any]) -> Any:
        if kind in (set, frozenset):
            return self._made.setdefault(number, kind(map(self.value, items)))
        if kind in (list, collections.deque):
            made = self._made[number] = [] if kind is list else kind([], extra)
            made.extend(map(self.value, items))
        elif kind in (dict, collections.OrderedDict, collections.defaultdict):
            made = self._made[number] = kind() if extra is None else kind(extra)
            made.update(map(self.value, items))
        else:
            check_plain_class(kind)
            made = self._made[number] = kind.__new__(kind)
            for name, value in map(self.value, items):
                set_attribute(made, name, value)
        return made


def _named_in(layout: Layout, seen: set[Layout]) -> Iterator[Any]:
    """The classes and functions in the types of a layout."""
    seen.add(layout)
    waiting: list[Type] = list(layout.fields.values())
    for type_ in waiting:
        waiting += type_.options if isinstance(type_, Union) else getattr(type_, "items", ())
        value = getattr(type_, "value", None)
        yield from (value, type(value), getattr(type_, "kind", None))
        if isinstance(type_, Heap) and type_.layout not in seen:
            yield from _named_in(type_.layout, seen)
