"""Sees which attributes of which objects a function reads and assigns."""

import sys
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from trainer.accelerate.libraries import is_trusted
from trainer.accelerate.observer import Observer, user_line
from trainer.accelerate.python_state.places import ClassAttribute, Field, Place
from trainer.accelerate.python_state.state import PythonState
from trainer.accelerate.python_state.values import ABSENT

SPIED_METHODS = ("__getattribute__", "__setattr__", "__delattr__")
_MEMBER_TABLES = ("_parameters", "_buffers", "_modules")
_TORCH_MODULE = nn.Module.__module__
# These use an object's `__dict__` only for the attribute that they were asked for.
_LOOK_UP_ONE_NAME = (_TORCH_MODULE, "functools")
# `copy` and `pickle` call these, which read all attributes in C.
_READ_ALL = ("__dict__", "__reduce_ex__", "__reduce__", "__getstate__")


class _SpiedModule(types.ModuleType):
    """The class that a Python module has while it is spied on, since its own cannot be changed."""


class AttributeSpy:
    """Replaces the attribute methods of the classes of watched objects, until it is closed.

    So it sees an access by any route, `getattr` and C code included.
    """

    def __init__(self, state: PythonState, observer: Observer) -> None:
        # For instances of these classes, `substitute` may give something else for an attribute.
        self.substituted: tuple[type, ...] = ()
        self.substitute: Callable[[Any, str], Any] = lambda instance, name: None
        self._state = state
        self._observer = observer
        self._found: dict[int, tuple[Any, str, dict[str, Any]]] = {}  # instance, path, attributes
        self._dicts: dict[int, dict[str, Any]] = {}  # of which `_found` has copies
        self._replaced: dict[type, dict[str, Any]] = {}
        self._is_bypassed = False
        self._owners: dict[tuple[type, str], type | None] = {}  # the bases that define names
        self._seen: set[tuple[int, str]] = set()

    def add(self, instance: Any, path: str) -> None:
        """Spy on this object from now on."""
        if type(instance) is types.ModuleType:
            instance.__class__ = _SpiedModule
        elif not is_trusted(type(instance).__module__):
            name = self._state.script.constant(instance)
            kind = self._state.script.constant(type(instance))
            self._state.script.require(f"type({name}) is {kind}", f"the class of `{path}`")
            self._state.reach(type(instance), type(instance).__name__)
            if type(instance).__dictoffset__:  # pydantic gives it a new dict at each assignment
                reading = f"{self._state.script.constant(_attributes)}({name})"
                self._state.script.require_same(reading, _attributes(instance), f"`{path}`")
        self._found[id(instance)] = instance, path, dict(_attributes(instance))
        self._dicts[id(instance)] = _attributes(instance)
        if type(instance) not in self._replaced:
            self._replace_methods(type(instance))
        if self._is_bypassed:
            self._watch_all(instance)

    def watch_everything(self) -> None:
        """Watch all attributes of all objects, for code that reads them past the spy."""
        self._is_bypassed = True
        for instance, _, _ in list(self._found.values()):
            self._watch_all(instance)

    def forgive(self, instance: Any) -> None:
        """Accept what has changed in an object, because a call in the script changes it too."""
        if id(instance) in self._found:
            path = self._found[id(instance)][1]
            self._found[id(instance)] = instance, path, dict(_attributes(instance))

    def close(self) -> None:
        """Give classes their own methods back."""
        for cls, own in self._replaced.items():
            for name in SPIED_METHODS:
                if name in own:
                    type.__setattr__(cls, name, own[name])
                else:
                    type.__delattr__(cls, name)
        for instance, _, _ in self._found.values():
            if type(instance) is _SpiedModule:
                instance.__class__ = types.ModuleType  # type: ignore[assignment]

    def refuse_unseen_changes(self) -> None:
        """Those made past the spy, as by `object.__setattr__`."""
        for instance, path, before in self._found.values():
            now = _attributes(instance)
            if now and now is not self._dicts[id(instance)]:
                self._observer.refuse(f"it replaces all the attributes of `{path}`", "")
            for name in before.keys() | now.keys():
                is_same = before.get(name, ABSENT) is now.get(name, ABSENT)
                if not is_same and not self._state.is_watched(now, name):
                    is_new = name not in before
                    report = self._observer.note_setup if is_new else self._observer.refuse
                    report(f"it changes `{path}.{name}` by a route that cannot be followed", "")

    def _watch_all(self, instance: Any) -> None:
        if type(instance).__dictoffset__:
            self._state.watch_attributes(_attributes(instance), self._found[id(instance)][1])

    def _replace_methods(self, cls: type) -> None:
        own = {name: vars(cls)[name] for name in SPIED_METHODS if name in vars(cls)}
        self._replaced[cls] = own

        seen, found, observer = self._seen, self._found, self._observer

        def original(method: str) -> Callable[..., Any]:
            """What the class's own instances would run, with no spy."""
            owners = (self._replaced.get(base, vars(base)) for base in cls.__mro__)
            return next(methods[method] for methods in owners if method in methods)

        def spying(method: str) -> Callable[..., Any]:
            is_write, go_on = method != "__getattribute__", original(method)
            has_substitutes = not is_write and issubclass(cls, self.substituted)

            def spy(instance: Any, name: str, *value: Any) -> Any:
                if type(instance) is not cls:  # A subclass may have other bases after this one.
                    if method not in own:
                        return getattr(super(cls, instance), method)(name, *value)
                elif (is_write or (id(instance), name) not in seen) and id(instance) in found:
                    reader = sys._getframe(1).f_globals.get("__name__", "")
                    if (name != "__dict__" or reader not in _LOOK_UP_ONE_NAME) and observer.is_on:
                        with observer.taking_notes():
                            self._note(instance, name, reader, is_write)
                if has_substitutes and id(instance) in found and observer.is_on:
                    return self.substitute(instance, name) or go_on(instance, name)
                return go_on(instance, name, *value)

            return spy

        for method in SPIED_METHODS:
            type.__setattr__(cls, method, spying(method))

    def _note(self, instance: Any, name: str, reader: str, is_write: bool) -> None:
        if name in _READ_ALL:
            self._watch_all(instance)
        if name == "__dict__":
            return
        is_module = issubclass(type(instance), types.ModuleType)
        if is_module and (is_trusted(reader) or name.startswith("__")):
            return
        self._seen.add((id(instance), name))
        place = self._watch(instance, name, reader)
        if place and is_write:
            place.line = user_line()

    def _watch(self, instance: Any, name: str, reader: str) -> Place | None:
        """Watch where Python's rules look for an attribute. Returns where it would be stored."""
        state, cls = self._state, type(instance)
        owner_path = self._found[id(instance)][1]
        path = f"{owner_path}.{name}"
        attributes = _attributes(instance)
        if (cls, name) not in self._owners:
            self._owners[cls, name] = next((x for x in cls.__mro__ if name in vars(x)), None)
        owner = self._owners[cls, name]
        inherited = vars(owner).get(name) if owner else ABSENT

        if type(inherited) is types.MemberDescriptorType:
            return state.watch(Field(instance, inherited, path))
        is_property = hasattr(type(inherited), "__set__")
        if owner and (is_property or name not in attributes) and name not in SPIED_METHODS:
            if owner is nn.Module and reader == _TORCH_MODULE:
                return None  # its own plumbing, which every module would have to guard
            if owner is not object and name != "_validate_args":  # which a recording sets itself
                state.watch(ClassAttribute(owner, name, f"{owner.__name__}.{name}"))
        if is_property or not cls.__dictoffset__:
            return None

        place = Place(attributes, name, path)
        if issubclass(cls, nn.Module) and name in _MEMBER_TABLES and name in attributes:
            state.watch_attributes(attributes[name], owner_path)
        elif issubclass(cls, nn.Module) and place.get() is ABSENT and not owner:
            return self._watch_member(attributes, name, path) or state.watch(place)
        return state.watch(place)

    def _watch_member(self, attributes: dict[str, Any], name: str, path: str) -> Place | None:
        """A module's parameter, buffer or layer. If it has none of this name, it may gain one."""
        tables = [table for table in _MEMBER_TABLES if table in attributes]
        found = [table for table in tables if name in attributes[table]]
        identities = self._state.script.identities
        for table in found or tables:
            identities.require_item(attributes, table, attributes[table], f"`{path}`")
            place = self._state.watch(Place(attributes[table], name, path))
        return place if found else None


def _attributes(instance: Any) -> dict[str, Any]:
    """The dict that holds them, or an empty one for an object that has only slots."""
    if issubclass(type(instance), types.ModuleType):
        return types.ModuleType.__getattribute__(instance, "__dict__")
    return object.__getattribute__(instance, "__dict__") if type(instance).__dictoffset__ else {}
