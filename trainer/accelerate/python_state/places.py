"""Places in which Python keeps a value, and how a script reads and writes each."""

import collections
import dataclasses
import gc
from typing import Any

from trainer.accelerate.python_state.script import Script
from trainer.accelerate.python_state.values import ABSENT

_BASES = (collections.OrderedDict, dict, list, tuple, collections.deque)


def container_base(value: Any) -> type | None:
    """The built-in type whose methods reach a container's items, with no code of a subclass."""
    kind = type(value)
    if kind in _BASES:
        return kind
    if not issubclass(kind, _BASES):
        return None
    return next(base for base in _BASES if issubclass(kind, base))


@dataclasses.dataclass(eq=False)
class Place:
    """An item of a container, or an entry of the dict that holds an object's attributes."""

    holder: Any
    key: Any
    path: str  # as the user would write it
    variable: str | None = None  # that holds the container in the script, if it can be replaced
    line: str = ""  # where the function first read it, or last assigned to it
    found: Any = ABSENT  # the value that it had when the function came to it
    value: Any = ABSENT  # the one that it would have now, by the script so far
    stand_in: Any = ABSENT  # what the function is shown: the value, or a symbol for it

    def get(self) -> Any:
        """What it holds now."""
        if issubclass(type(self.holder), dict):
            return dict.get(self.holder, self.key, ABSENT)
        base: Any = container_base(self.holder)
        is_there = self.key < base.__len__(self.holder)
        return base.__getitem__(self.holder, self.key) if is_there else ABSENT

    def set(self, value: Any) -> None:
        """Make it hold a value, or nothing."""
        base: Any = container_base(self.holder)
        if value is ABSENT:
            base.__delitem__(self.holder, self.key)
        else:
            base.__setitem__(self.holder, self.key, value)

    def require_same(self, script: Script, subject: str) -> None:
        """Add a guard that it has its value."""
        if self.variable is None and isinstance(self.holder, dict | list):
            script.identities.require_item(self.holder, self.key, self.value, subject)
        else:
            script.require_same(self.reading(script), self.value, subject)

    def reading(self, script: Script) -> str:
        """An expression for its value."""
        base, key = container_base(self.holder), script.constant(self.key)
        holder = self.variable or script.constant(self.holder)
        if type(self.holder) is base:
            return f"{holder}[{key}]"
        if issubclass(type(self.holder), dict):  # a subclass may make up missing entries
            return f"dict.get({holder}, {key})"
        return f"{script.constant(base)}.__getitem__({holder}, {key})"

    def writing(self, script: Script, expression: str) -> str:
        """A statement that gives it a value."""
        base, key = container_base(self.holder), script.constant(self.key)
        holder = self.variable or script.constant(self.holder)
        if type(self.holder) is base:
            return f"{holder}[{key}] = {expression}"
        return f"{script.constant(base)}.__setitem__({holder}, {key}, {expression})"


class ClassAttribute(Place):
    """An attribute of one class, not counting those that it inherits."""

    def get(self) -> Any:
        return vars(self.holder).get(self.key, ABSENT)

    def set(self, value: Any) -> None:
        if value is ABSENT:
            type.__delattr__(self.holder, self.key)
        else:
            type.__setattr__(self.holder, self.key, value)

    def require_same(self, script: Script, subject: str) -> None:
        script.identities.require_item(class_dict(self.holder), self.key, self.value, subject)

    def reading(self, script: Script) -> str:
        return f"{script.constant(class_dict(self.holder))}[{self.key!r}]"

    def writing(self, script: Script, expression: str) -> str:
        return f"type.__setattr__({script.constant(self.holder)}, {self.key!r}, {expression})"


class Field(Place):
    """An attribute that lies in no dict: a slot, a closure's cell, or a tensor's flag.

    Its key is the descriptor of the holder's class.
    """

    def get(self) -> Any:
        return _field(self.key, self.holder)

    def set(self, value: Any) -> None:
        if value is ABSENT:
            self.key.__delete__(self.holder)
        else:
            self.key.__set__(self.holder, value)

    def require_same(self, script: Script, subject: str) -> None:
        script.require_same(self.reading(script), self.value, subject)

    def reading(self, script: Script) -> str:
        holder, descriptor = script.constant(self.holder), script.constant(self.key)
        if self.value is ABSENT:
            return f"{script.constant(_field)}({descriptor}, {holder})"
        if type(self.holder).__getattribute__ is object.__getattribute__:
            return f"{holder}.{self.key.__name__}"
        return f"{descriptor}.__get__({holder})"

    def writing(self, script: Script, expression: str) -> str:
        return f"{script.constant(self.key)}.__set__({script.constant(self.holder)}, {expression})"


def class_dict(cls: type) -> dict[str, Any]:
    """The dict behind the read-only view that `vars` gives of a class."""
    return gc.get_referents(vars(cls))[0]


def _field(descriptor: Any, holder: Any) -> Any:
    try:
        return descriptor.__get__(holder)
    except (AttributeError, ValueError):  # an empty slot; an empty cell
        return ABSENT
