"""The Python values that compiled code takes to be constant, and the test that they still are.

Code is compiled for one environment, the prototype. It serves another, or the prototype at a later
time, if every read that compiling made gives the same there.
"""

import enum
import functools
import marshal
import types
from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from trainer.envs.compiler.obstacles import Location
from trainer.envs.compiler.types import ABSENT, Marker

MISSING = ABSENT.type.value
_ATOMS = (
    *(type(None), int, float, complex, str, bytes, range, slice, types.EllipsisType, Marker),
    *(np.generic, np.dtype, np.ufunc, type, enum.Enum, types.ModuleType, property),
    *(types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, staticmethod, classmethod),
    *(type(np.sum), types.UnionType, np.iinfo, np.finfo, types.NotImplementedType),
)
_BY_TEXT = (float, np.floating, np.iinfo, np.finfo)
_PLAIN = {int, float, bool, str}
Getter = Callable[[Any, Any], Any]


def is_atom(value: Any) -> bool:
    """Whether a value is immutable, or a part of the program: either way, the same everywhere."""
    return isinstance(value, _ATOMS)


def root_of(array: np.ndarray) -> np.ndarray:
    """The array that owns a view's memory."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def address_of(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def class_attribute(kind: type, name: str) -> Any:
    """An attribute as a class or one of its bases defines it."""
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), MISSING)


def own_attribute(owner: Any, name: str) -> Any:
    """An attribute that is in the object itself, and not in its class."""
    slot = class_attribute(type(owner), name)
    if isinstance(slot, types.MemberDescriptorType):
        return getattr(owner, name, MISSING)
    return getattr(owner, "__dict__", {}).get(name, MISSING)


def own_attributes(owner: Any) -> dict[str, Any]:
    found = dict(getattr(owner, "__dict__", {}))
    kind: type = type(owner)
    for name in _slots_of(kind):
        if hasattr(owner, name):
            found[name] = getattr(owner, name)
    return found


@functools.cache
def _slots_of(kind: type) -> list[str]:
    return [
        name
        for base in kind.__mro__
        for name, slot in vars(base).items()
        if isinstance(slot, types.MemberDescriptorType)
    ]


def fingerprint(
    value: Any, objects: list[Any], opened: Collection[type], with_contents: bool = True
) -> Any:
    """Data that is equal for equal values of the same types. Adds what has identity to `objects`.

    An object counts only by its class, because each read of it is recorded by itself. Those of the
    `opened` classes count with their attributes.
    """
    seen: dict[int, int] = {}

    def of(value: Any) -> Any:
        kind = type(value)
        if is_atom(value):
            return kind, repr(value) if isinstance(value, _BY_TEXT) else value
        if isinstance(value, types.MethodType):
            return kind, of(value.__func__), of(value.__self__)
        if isinstance(value, np.ndarray):
            root = root_of(value)
            objects.append(root)
            if not with_contents:
                return kind
            offset = address_of(value) - address_of(root)
            content = of_all(value.ravel()) if value.dtype.hasobject else value.tobytes()
            return kind, value.dtype, value.shape, value.strides, offset, content
        if not isinstance(value, tuple):
            if id(value) in seen:
                return seen[id(value)]
            seen[id(value)] = len(seen)
            objects.append(value)
        if isinstance(value, dict):
            return kind, of_all(value), of_all(value.values())
        if isinstance(value, list | tuple | set | frozenset | deque):
            return kind, of_all(value)
        if isinstance(value, types.FunctionType):
            return value.__code__
        if isinstance(value, functools.partial):
            return kind, of(value.func), of(value.args), of(value.keywords)
        if kind in opened:
            attributes = own_attributes(value)
            return kind, tuple(attributes), of_all(attributes.values())
        return kind

    def of_all(values: Collection[Any]) -> Any:
        kinds = tuple(map(type, values))
        if _PLAIN.issuperset(kinds):
            return marshal.dumps(tuple(values), 2)  # in which a NaN equals itself
        return tuple(map(of, values))

    return of(value)


class Read(NamedTuple):
    """One read of a constant, as `getter(owner, key)`, with what it found."""

    owner: Any
    getter: Getter
    key: Any
    value: Any
    fingerprint: Any
    objects: list[Any]
    location: Location | None


class Twins:
    """For each object of the prototype that compiled code knows, that of one environment."""

    def __init__(self) -> None:
        self._own: dict[int, Any] = {}
        self._prototypes: dict[int, Any] = {}

    def pair(self, prototype: Any, own: Any) -> bool:
        """Returns whether that agrees with the pairs so far."""
        agrees = self._own.setdefault(id(prototype), own) is own
        return agrees and self._prototypes.setdefault(id(own), prototype) is prototype

    def own(self, prototype: Any) -> Any:
        return self._own.get(id(prototype), prototype)

    def own_by_id(self, key: int) -> Any:
        return self._own[key]

    def prototype(self, own: Any) -> Any:
        """The prototype's object, or None if this one is no constant."""
        return self._prototypes.get(id(own))


def _shared_name(owner: Any) -> str:
    """The name of a module's globals, a class or a function."""
    if isinstance(owner, dict):
        return str(owner.get("__name__"))
    return str(getattr(owner, "__qualname__", None) or getattr(owner, "__name__", None) or owner)


class Constants:
    """The reads of one pass over the code, in order. `roots` are the objects that it starts at."""

    def __init__(self, roots: Sequence[Any], opened: Collection[type]) -> None:
        self.roots = roots
        self.reads: dict[tuple[Any, ...], Read] = {}
        self.twins = Twins()  # the prototype's own, each paired with itself
        self.names: dict[int, str] = {}  # by id, the way to each object from a root
        self._opened = opened
        self._shared: set[int] = set()
        for number, root in enumerate(roots):
            self.twins.pair(root, root)
            self.names.setdefault(id(root), str(number))

    def look(self, owner: Any, getter: Getter, key: Any, location: Location | None) -> Read:
        """What a read would record."""
        if (found := self.reads.get((id(owner), getter, key))) is not None:
            return found
        objects: list[Any] = []
        value = getter(owner, key)
        found = fingerprint(value, objects, self._opened)
        return Read(owner, getter, key, value, found, objects, location)

    def record(self, read: Read) -> None:
        if self.reads.setdefault((id(read.owner), read.getter, read.key), read) is not read:
            return
        way = self.names.get(id(read.owner)) or _shared_name(read.owner)
        for number, found in enumerate(read.objects):
            self.twins.pair(found, found)
            self.names.setdefault(id(found), f"{way}.{read.key}#{number}")
            if self.is_shared(read.owner):
                self._shared.add(id(found))

    def has(self, value: Any) -> bool:
        return id(value) in self.names

    def is_shared(self, value: Any) -> bool:
        """Whether an object is a module's or a class's, and so every environment's."""
        return id(value) in self._shared or not self.has(value)

    def match(self, roots: Sequence[Any], is_fresh: bool = False) -> tuple[Twins, list[Read]]:
        """Another environment's twins, and the reads that give something else there.

        With `is_fresh`, the prototype's own objects are known to be as they were read.
        """
        twins = Twins()
        for prototype, own in zip(self.roots, roots, strict=True):
            twins.pair(prototype, own)
        differing = []
        for read in self.reads.values():
            value = read.getter(twins.own(read.owner), read.key)
            objects: list[Any] = []
            if value is read.value and (is_fresh or not read.objects):
                objects = read.objects
            elif fingerprint(value, objects, self._opened) != read.fingerprint:
                differing.append(read)
                continue
            if not all(map(twins.pair, read.objects, objects)):
                differing.append(read)
        return twins, differing
