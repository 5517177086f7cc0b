"""The Python values that a function can get at: guards on them, and actions for its changes."""

import collections
import copy
import dataclasses
import types
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor

from trainer.accelerate.observer import Observer, user_line
from trainer.accelerate.python_state import kinds
from trainer.accelerate.python_state.places import Place, container_base
from trainer.accelerate.python_state.script import Script
from trainer.accelerate.python_state.symbols import (
    Symbol,
    is_number,
    taking_symbols,
    value_of,
    variable_of,
)
from trainer.accelerate.python_state.values import ABSENT, is_plain, same

# Each is compared before every replay, so more would cost what the replay saves.
MAX_ITEMS = 5_000
MAX_ARRAY_BYTES = 262_144


@dataclasses.dataclass
class _Container:
    """A container whose items are all watched."""

    items: Any
    path: str
    variable: str | None  # that holds it in the script, if another may take its place
    line: str
    copy: Any  # shallow, as the function found it


class PythonState:
    """What one run of a function has read and changed, in places that are older than the run.

    A place is watched from before the function first reads it, and with it whatever can be read
    from there unseen: all of a container, but of an object only the attributes that are asked for.
    Objects are known by their identity.

    With `changing`, the numbers at those paths are shown to the function as symbols, and the
    containers of plain values there are known by their structure, so that others may replace them.
    """

    def __init__(self, observer: Observer, changing: Collection[str] | None) -> None:
        self.script = Script()
        self.data: dict[str, Any] = {}  # numbers and containers of plain values, as found, by path
        self.assigned: set[str] = set()  # the paths of numbers that it changed
        self.objects: dict[int, tuple[Any, str]] = {}  # each with its path, by id
        self.object_at: dict[str, Any] = {}  # by the subject of the guard on its place
        self.on_object: Callable[[Any, str], None] = lambda value, path: None
        self.shows_symbols = changing is not None
        self._observer = observer
        self._changing = changing or ()
        self._places: dict[tuple[int, Any], Place] = {}
        self._history: list[Place] = []
        self._containers: dict[int, _Container] = {}
        self._arrays: list[tuple[np.ndarray, bytes, str, str]] = []
        self._late: set[int] = set()  # the ids of dicts that a call in the script changes
        self._written: set[int] = set()
        self._size = 0

    @property
    def arrays(self) -> list[np.ndarray]:
        """The NumPy arrays that the function can get at."""
        return [array for array, *_ in self._arrays]

    def is_watched(self, holder: Any, key: Any) -> bool:
        """Whether there is a place for this key of this holder."""
        return (id(holder), key) in self._places

    def watch(self, place: Place, is_read: bool = False) -> Place:
        """Guard a place and all that it leads to. One that `is_read` already gets no stand-in."""
        if known := self._places.get((id(place.holder), place.key)):
            if known.variable and not place.variable:
                self.script.require_same(known.variable, known.holder, _subject(place))
            return known
        self._places[id(place.holder), place.key] = self.remember(place)
        place.line = place.line or user_line()
        if id(place.holder) in self._late and holds_numbers(place.value):
            self._read_late(place)
        else:
            self._guard(place, is_read)
        self.show(place, place.stand_in)
        return place

    def remember(self, place: Place) -> Place:
        """Note a place's value for `undo`, with no guard."""
        place.found = place.value = place.stand_in = place.get()
        self._history.append(place)
        return place

    def show(self, place: Place, stand_in: Any) -> None:
        """Let the function find this in a watched place, until it ends."""
        place.stand_in = stand_in
        if stand_in is not place.value:
            place.set(stand_in)

    def reach(self, value: Any, path: str) -> None:
        """Watch what can be read from an object that the function will always find."""
        if id(value) in self.objects or kinds.is_constant(value):
            return
        kind = type(value)
        if container_base(value) or issubclass(kind, set | frozenset):
            self._watch_container(value, path)
            return
        self.objects[id(value)] = value, path
        if issubclass(kind, np.ndarray):
            self._watch_array(value, path)
        elif kind is types.SimpleNamespace:
            self.watch_attributes(vars(value), path)
        elif parts := kinds.wrapped_by(value):
            for suffix, part in parts.items():
                self.reach(part, "self" if (path, suffix) == ("", ".__self__") else path + suffix)
        elif issubclass(kind, Tensor) or kinds.has_attributes_only(value):
            self.on_object(value, path)
        else:
            self._observer.refuse(kinds.why_unwatchable(value, path))

    def watch_attributes(self, attributes: dict[str, Any], path: str) -> None:
        """Watch all of the dict that holds an object's attributes."""
        self._watch_container(attributes, path, are_attributes=True)

    def settle(self) -> None:
        """Add actions for what the function has changed so far, or refuse what none can repeat."""
        for container in self._containers.values():
            self._check_structure(container)
        for array, content, path, line in self._arrays:
            if array.tobytes() != content:
                advice = "keep it in a buffer, and change that in place"
                self._observer.refuse(f"it changes the array `{path}` ({advice})", line)
        for place in self._places.values():
            now = place.get()
            if not same(now, place.stand_in):
                self._repeat_assignment(place, now)

    def finish(self) -> None:
        """Take the stand-ins away, and guard against aliases of what the script writes to."""
        for place in self._places.values():
            if place.stand_in is not place.value and place.get() is place.stand_in:
                place.set(place.value)
        for written in filter(None, map(self._containers.get, self._written)):
            for other in self._containers.values():
                is_alike = type(other.items) is type(written.items)
                if is_alike and other is not written and (other.variable or written.variable):
                    names = [x.variable or self.script.constant(x.items) for x in (written, other)]
                    self.script.require(" is not ".join(names), f"`{other.path}`")

    @contextmanager
    def true_values(self, changed: Collection[dict[str, Any]] = ()) -> Iterator[None]:
        """A block for code that must meet no stand-in. It may change the numbers in `changed`."""
        self.settle()
        shown = [place for place in self._places.values() if place.stand_in is not place.value]
        for place in shown:
            place.set(place.value)
        yield
        self._late.update(map(id, changed))
        late = {id(holder) for holder in changed}
        for place in list(self._places.values()):
            if id(place.holder) in late and holds_numbers(place.get()):
                place.value = place.stand_in = place.get()
                self._read_late(place)
            elif place is self._places[id(place.holder), place.key]:
                self._refuse_if_changed(place)
        for place in self._places.values():
            self.show(place, place.stand_in)

    def undo(self) -> None:
        """Put every place and every container back as the function found it."""
        for container in self._containers.values():
            if _keys(container.items) != _keys(container.copy):
                _refill(container.items, container.copy)
        for place in reversed(self._history):
            if place.get() is not place.found:
                place.set(place.found)

    def outcome(self) -> dict[str, Any]:
        """The plain values that the function left where it found others, by path."""
        changed = (place for place in self._places.values() if not same(place.found, place.value))
        return {place.path: repr(place.value) for place in changed if is_plain(place.value)}

    def _guard(self, place: Place, is_read: bool) -> None:
        """Sets the place's stand-in, if it is to have one."""
        script, value, subject = self.script, place.value, _subject(place)
        is_data = is_number(value) or _is_plain_container(value)
        if is_data:
            self.data.setdefault(place.path, value)
        is_variable = is_data and not is_read and place.path in self._changing
        if is_variable and id(value) not in self._containers:
            variable, kind = script.new_variable(), script.constant(type(value))
            condition = f"type({variable} := {place.reading(script)}) is {kind}"
            script.require(condition, f"the type of {subject}")
            if is_number(value):
                place.stand_in = Symbol(value, variable, place.path, False, script, self._observer)
            else:
                place.stand_in = self._watch_container(value, place.path, variable)
            return
        if is_variable and (known := self._containers[id(value)]).variable:
            script.require(f"{place.reading(script)} is {known.variable}", subject)
            return
        place.require_same(script, subject)
        if value is not ABSENT:
            self.reach(value, place.path)
        if id(value) in self.objects:
            self.object_at[subject] = value
        elif self.shows_symbols and not is_read and kinds.is_math_function(value):
            place.stand_in = taking_symbols(value)

    def _watch_container(
        self, items: Any, path: str, variable: str | None = None, are_attributes: bool = False
    ) -> Any:
        """Returns its stand-in. With a `variable`, it is whichever the script has found."""
        base = container_base(items)
        if known := self._containers.get(id(items)):
            if known.variable:
                self.script.require_same(known.variable, items, f"`{path}`")
            return items
        keys = _keys(items)
        self._size += len(keys)
        if self._size > MAX_ITEMS:
            self._observer.refuse(
                f"with `{path}` it can read over {MAX_ITEMS:,} items of containers, too many to "
                "compare before each call (keep them in a tensor, or pass what is needed)"
            )
            return items
        self._guard_structure(items, variable, keys, f"the content of `{path}`")
        if base is not tuple:
            found = _shallow_copy(items)
            self._containers[id(items)] = _Container(items, path, variable, user_line(), found)
        self._watch_subclass(items, path)

        stand_ins = []
        for position, key in enumerate(keys):
            if base not in (list, tuple, collections.deque):
                self.reach(key, f"a key of {path}")
            label = repr(key) if is_plain(key) else position
            item_path = f"{path}.{key}" if are_attributes else f"{path}[{label}]"
            item = Place(items, key, item_path, variable)
            if base is tuple:
                stand_ins.append(self._watch_tuple_item(item))
            elif base is not None:  # a set has only keys
                self.watch(item)
        return _with_items(items, stand_ins) if base is tuple else items

    def _watch_tuple_item(self, item: Place) -> Any:
        """Returns its stand-in. It needs a guard only if the tuple may be replaced."""
        item.value = item.stand_in = item.get()
        if item.variable:
            self._guard(item, is_read=False)
        elif is_number(item.value):
            self.data.setdefault(item.path, item.value)
        else:
            self.reach(item.value, item.path)
        return item.stand_in

    def _guard_structure(
        self, items: Any, variable: str | None, keys: list[Any], subject: str
    ) -> None:
        script, base = self.script, container_base(items)
        name = variable or script.constant(items)
        if base is None and variable:  # The text also holds the members' types and their order.
            script.require(f"repr({name}) == {script.constant(repr(items))}", subject)
        elif base is None:
            script.require(f"{name} == {script.constant(frozenset(keys))}", subject)
        elif variable is None and isinstance(items, dict | list):
            script.identities.require_size(items, len(keys), subject)
        elif variable or base is not tuple:
            script.require(f"len({name}) == {len(keys)}", subject)
        if not isinstance(items, dict) or len(keys) < 2:
            return
        if variable or base is collections.OrderedDict:
            script.require(f"[*{name}] == {script.constant(keys)}", subject)
        else:
            script.identities.require_order(items, subject)

    def _watch_subclass(self, items: Any, path: str) -> None:
        """A container may have code and attributes of its own."""
        if isinstance(items, collections.defaultdict):
            self.reach(items.default_factory, f"{path}.default_factory")
        if kinds.is_python_class(type(items)):
            self.reach(type(items), type(items).__name__)
            if type(items).__dictoffset__ and id(items) not in self.objects:
                self.objects[id(items)] = items, path
                self.on_object(items, path)

    def _watch_array(self, array: np.ndarray, path: str) -> None:
        if array.dtype.hasobject or array.nbytes > MAX_ARRAY_BYTES:
            self._observer.refuse(
                f"it can read the array `{path}`, which holds objects or is over "
                f"{MAX_ARRAY_BYTES:,} bytes, too much to compare before each call (keep it in a "
                "tensor)"
            )
            return
        content, name = array.tobytes(), self.script.constant(array)
        found = self.script.constant((array.shape, array.dtype, content))
        condition = f"({name}.shape, {name}.dtype, {name}.tobytes()) == {found}"
        self.script.require(condition, f"the array `{path}` (a buffer may change freely)")
        self._arrays.append((array, content, path, user_line()))
        if type(array).__dictoffset__:
            self.watch_attributes(vars(array), path)

    def _read_late(self, place: Place) -> None:
        """Have the script read a number, or a list of them, at this point among its actions."""
        if not self.shows_symbols:
            return
        script, value = self.script, place.value
        variable = script.new_variable()
        script.act(f"{variable} = {place.reading(script)}")
        if is_number(value):
            place.stand_in = Symbol(value, variable, place.path, True, script, self._observer)
            return
        items = [Place(value, n, f"{place.path}[{n}]", variable) for n in range(len(value))]
        for item in items:
            item.value = item.stand_in = item.get()
            self._read_late(item)
        if type(value) is tuple:
            place.stand_in = tuple(item.stand_in for item in items)
            return
        self._containers[id(value)] = _Container(value, place.path, variable, "", list(value))
        for item in items:
            item.found = item.value
            self._history.append(item)
            self._places[id(value), item.key] = item
            self.show(item, item.stand_in)

    def _refuse_if_changed(self, place: Place) -> None:
        now = place.get()
        if now is not place.stand_in and not same(now, place.value):
            self._observer.refuse(f"a scheduler or optimiser changes {_subject(place)}")

    def _check_structure(self, container: _Container) -> None:
        before, now = _keys(container.copy), _keys(container.items)
        is_set = container_base(container.items) is None
        if set(before) == set(now) if is_set else _are_same(before, now):
            return
        advice = "return what is to be kept, and store it after the call"
        text = f"it adds to or removes from `{container.path}` ({advice})"
        if isinstance(container.items, dict) and _are_same(before, now[: len(before)]):
            self._observer.note_setup(text, container.line)
        else:
            self._observer.refuse(text, container.line)

    def _repeat_assignment(self, place: Place, now: Any) -> None:
        value = value_of(now)
        is_known = id(value) in self.objects or (now is not ABSENT and kinds.is_constant(value))
        if is_known:
            source = variable_of(now) or self.script.constant(value)
            self.script.act(place.writing(self.script, source))
            self._written.add(id(place.holder))
            if is_number(value) and is_number(place.found):
                self.assigned.add(place.path)
        else:
            advice = "register a buffer, and change it in place with .copy_()"
            if not isinstance(value, Tensor):
                advice = "make it once, and change it in place"
            text = f"it assigns a new {type(value).__name__} to `{place.path}` ({advice})"
            text = f"it deletes `{place.path}`" if now is ABSENT else text
            was_empty = place.value is ABSENT or place.value is None
            report = self._observer.note_setup if was_empty else self._observer.refuse_replacement
            report(text, place.line)
        place.value, place.stand_in = value, now


def _subject(place: Place) -> str:
    return f"`{place.path}`"


def holds_numbers(value: Any) -> bool:
    """Whether it is a number, or a list or tuple of numbers."""
    return is_number(value) or (type(value) in (list, tuple) and all(map(is_number, value)))


def _is_plain_container(value: Any, depth: int = 3) -> bool:
    """Whether it is a dict, list, tuple or set that holds plain values, or more of its kind."""
    kind = type(value)
    if kind is set:
        return len(value) <= MAX_ITEMS and all(map(is_plain, value))
    is_tuple = issubclass(kind, tuple) and not kind.__dictoffset__ and not kinds.is_constant(value)
    if not depth or not (kind in (dict, list) or is_tuple) or not 0 < len(value) <= MAX_ITEMS:
        return False
    items = [*value, *value.values()] if kind is dict else value
    return all(is_plain(value_of(x)) or _is_plain_container(x, depth - 1) for x in items)


def _keys(items: Any) -> list[Any]:
    """A dict's keys, a sequence's indices or a set's members."""
    base: Any = container_base(items)
    if base is None:
        return list(items)
    return list(base.__iter__(items) if issubclass(base, dict) else range(base.__len__(items)))


def _are_same(keys: list[Any], others: list[Any]) -> bool:
    return len(keys) == len(others) and all(map(same, keys, others))


def _shallow_copy(items: Any) -> Any:
    base: Any = container_base(items)
    if base is None:
        return copy.copy(items)
    return dict(base.items(items)) if issubclass(base, dict) else list(base.__iter__(items))


def _refill(items: Any, content: Any) -> None:
    base: Any = container_base(items) or set
    base.clear(items)
    (base.update if hasattr(base, "update") else base.extend)(items, content)


def _with_items(original: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    """A tuple of the same type with these items, or the original if it has them."""
    if all(a is b for a, b in zip(tuple.__iter__(original), items, strict=True)):
        return original
    return tuple.__new__(type(original), items)
