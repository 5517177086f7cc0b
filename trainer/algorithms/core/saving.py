"""How a learner differs from the one that was built, as data. `state.py` describes the format."""

import collections
import functools
import random
import types
import weakref
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn, optim

from trainer.algorithms.core.inventory import PLAIN, Inventory, Kind, attributes, items
from trainer.storage.archives import check_storable

LONGEST_CONTAINER = 50_000  # A longer one is saved only if it holds no arrays or objects.

# What a resumed run can make, if `build` did not. Nothing else, so that a checkpoint runs no code.
MAKEABLE: dict[str, Any] = {
    cls.__name__: cls
    for cls in (
        *(list, dict, set, int, float, types.SimpleNamespace, Namespace),
        *(collections.deque, collections.OrderedDict, collections.Counter, collections.defaultdict),
    )
}


class AsBuilt:
    """A learner's objects when it was new, and the entries that each had."""

    def __init__(self, inventory: Inventory) -> None:
        self.objects = inventory.objects
        self.kinds = inventory.kinds
        self.names = inventory.paths
        self.entries = {name: entries_of(x, self.kinds[name]) for name, x in self.objects.items()}
        weights = _memory_of_weights(inventory, buffers=True)
        self.views_of_weights = {
            name
            for name, x in self.objects.items()
            if isinstance(x, Tensor) and _memory(x) in weights
        }


def entries_of(holder: Any, kind: Kind) -> dict[Any, Any]:
    """What can be assigned in an object: its items or its attributes."""
    if kind is Kind.CONTAINER:
        return items(holder)
    if kind is Kind.OBJECT:
        return attributes(holder)
    if isinstance(holder, Tensor) and holder.is_leaf:
        return {"requires_grad": holder.requires_grad, "grad": holder.grad}
    return {}


class _UnsavableError(Exception):
    """Its argument is the value."""


class Saving:
    """One pass over a learner, which fills `attributes`, `changes` and `lost`."""

    def __init__(
        self, learner: nn.Module, built: AsBuilt, registered: Sequence[Any], settings: Sequence[Any]
    ) -> None:
        """Tensors in `registered` are saved elsewhere, and arrays in `settings` are no state."""
        self.attributes: dict[str, Any] = {}
        self.changes: dict[str, dict[str, Any]] = {}
        self.lost: dict[str, str] = {}  # the type of what cannot be saved, by its path
        self._built = built
        self._now = Inventory(learner, LONGEST_CONTAINER)
        self._settings = {id(value) for value in settings}
        self._registered = {_memory(x) for x in registered if isinstance(x, Tensor)}
        self._parameters = _memory_of_weights(self._now, buffers=False)
        self._names = {id(x): self._name(path, x) for path, x in self._now.objects.items()}
        self._done: set[str] = set()
        self._waiting = collections.deque(
            x for x in self._now.objects.values() if id(x) in built.names
        )
        while self._waiting:  # which gains the new objects that entries refer to
            self._save(self._waiting.popleft())

    def _name(self, path: str, value: Any) -> str:
        """An object that has replaced one of its type takes its name, and is loaded into it."""
        built = self._built
        if id(value) in built.names:
            return built.names[id(value)]
        old = built.objects.get(path)
        replaces_it = type(old) is type(value) and id(old) not in self._now.paths
        return path if replaces_it else f"{path} (new)"

    def _save(self, value: Any) -> None:
        name, path = self._names[id(value)], self._now.paths[id(value)]
        if name in self._done:
            return
        self._done.add(name)
        kind = self._now.kinds[path]
        record: dict[str, Any] = {}
        if kind is Kind.UNKNOWN:
            self._lose(path, value)
        elif kind is Kind.GENERATOR:
            self.attributes[name] = _generator_state(value)
        elif kind is Kind.SELF_SAVING:
            self.attributes[name] = value.state_dict()
        elif kind is Kind.ARRAY and self._needs_saving(value):
            if not _is_storable(value):
                self._lose(path, value)
                return
            self.attributes[name] = value
            if id(value) not in self._built.names and not is_weight(value):
                record["is_new"] = True
                record["on_cpu"] = isinstance(value, Tensor) and value.is_cpu
        if name not in self._built.objects:
            record |= _constructor_arguments(value)

        record |= self._changed_entries(path, value, kind, self._built.entries.get(name, {}))
        if record or isinstance(value, optim.Optimizer) or name not in self._built.objects:
            self.changes[name] = record | {"type": type(value).__name__}

    def _needs_saving(self, array: Tensor | np.ndarray) -> bool:
        """Not if it is a setting, or if its memory is saved as a parameter or a buffer."""
        if id(array) in self._settings:
            return False
        if (
            isinstance(array, np.ndarray)
            or self._names[id(array)] not in self._built.views_of_weights
        ):
            return True
        if _memory(array) in self._registered:
            return False
        return isinstance(array, nn.Parameter) or _memory(array) not in self._parameters

    def _changed_entries(
        self, path: str, holder: Any, kind: Kind, before: dict[Any, Any]
    ) -> dict[str, Any]:
        now = entries_of(holder, kind)
        change: dict[str, Any] = {}
        kept = [key for key in before if key in now]
        is_ordered = kind is Kind.CONTAINER and not isinstance(holder, set)
        if is_ordered and not all(map(_is_same, now, kept)):  # in another order
            change["cleared"] = True
            before = {}
        elif len(kept) < len(before):
            try:
                change["removed"] = [self._encode_built(key) for key in before if key not in now]
            except _UnsavableError as error:
                self._lose(path, error.args[0])
        if isinstance(holder, Tensor) and not before:
            before = {"requires_grad": False, "grad": None} if not is_weight(holder) else {}

        assigned = []
        for key, value in now.items():
            if key in before and _is_same(value, before[key]):
                continue
            try:
                assigned.append((self._encode(key), self._encode(value)))
            except _UnsavableError as error:
                is_item = kind is Kind.CONTAINER
                self._lose(path if is_item else f"{path}.{key}".lstrip("."), error.args[0])
        if assigned:
            change["assigned"] = assigned
        return change

    def _encode(self, value: Any) -> Any:
        if isinstance(value, PLAIN) and _is_storable(value):
            return value
        if type(value) in (tuple, torch.Size):
            return tuple(self._encode(item) for item in value)
        if isinstance(value, Tensor) and id(value) not in self._names:  # a gradient
            return {"tensor": value}
        name = self._names.get(id(value))
        if name is None or not (name in self._built.objects or _is_makeable(value)):
            raise _UnsavableError(value)
        self._waiting.append(value)
        return {"object": name}

    def _encode_built(self, key: Any) -> Any:
        """A key that was there when the learner was built, and that it may no longer hold."""
        name = self._built.names.get(id(key))
        return self._encode(key) if name is None else {"object": name}

    def _lose(self, path: str, value: Any) -> None:
        self.lost[path] = type(value).__name__


def _is_same(value: Any, before: Any) -> bool:
    if value is before:
        return True
    if type(value) is not type(before):
        return False
    if isinstance(value, PLAIN):
        return bool(value == before)
    if isinstance(value, tuple):
        return len(value) == len(before) and all(map(_is_same, value, before))
    if isinstance(value, types.MethodType):
        return value.__func__ is before.__func__
    if isinstance(value, types.FunctionType):  # such as the lambda of a scheduler made anew
        return value.__code__ is before.__code__ and _is_same(_bound(value), _bound(before))
    if isinstance(value, functools.partial):
        return _is_same(*((x.func, x.args, *x.keywords.items()) for x in (value, before)))
    return isinstance(value, weakref.ref)


def _bound(function: types.FunctionType) -> tuple[Any, ...]:
    return function.__defaults__, *(cell.cell_contents for cell in function.__closure__ or ())


def _is_makeable(value: Any) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return not is_weight(value) and _is_storable(value)
    if isinstance(value, collections.defaultdict):
        factory = value.default_factory
        if factory is not None and factory not in MAKEABLE.values():
            return False
    return type(value) in MAKEABLE.values()


def _constructor_arguments(value: Any) -> dict[str, Any]:
    if isinstance(value, collections.deque):
        return {"maxlen": value.maxlen}
    if isinstance(value, collections.defaultdict) and value.default_factory:
        return {"factory": value.default_factory.__name__}
    return {}


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state()


def _is_storable(value: Any) -> bool:
    if isinstance(value, Tensor):
        if value.layout is not torch.strided:
            return False
        value = torch.empty(0, dtype=value.dtype)  # so that nothing is copied from a GPU
    try:
        check_storable(value)
    except TypeError:
        return False
    return True


def is_weight(value: Any) -> bool:
    """Whether it is a parameter, or a plain tensor that is trained like one."""
    return isinstance(value, Tensor) and (
        isinstance(value, nn.Parameter) or (value.requires_grad and value.is_leaf)
    )


def _memory(tensor: Tensor) -> int:
    if nn.parameter.is_lazy(tensor) or tensor.layout is not torch.strided:
        return id(tensor)
    return tensor.untyped_storage().data_ptr()


def _memory_of_weights(inventory: Inventory, buffers: bool) -> set[int]:
    found = set()
    for value in inventory.objects.values():
        if isinstance(value, nn.Parameter):
            found.add(_memory(value))
        elif buffers and isinstance(value, nn.Module):
            found.update(map(_memory, value.buffers(recurse=False)))
    return found
