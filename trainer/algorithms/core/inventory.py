"""Everything that a learner holds, found by following attributes and containers."""

import collections
import contextlib
import enum
import functools
import inspect
import io
import logging
import os
import random
import re
import sys
import threading
import types
import weakref
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn, optim

from trainer.envs.spaces import Leaf
from trainer.envs.spec import EnvSpec
from trainer.experience.ring import Experience
from trainer.experience.samplers import Uniform
from trainer.networks.base_optimizer import BaseOptimizer

PLAIN = (type(None), bool, int, float, str, bytes, np.number, np.bool_)
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
SEQUENCES = (list, collections.deque)
LONGEST_SEARCHED = 256  # for networks and optimisers. A longer container is taken for data.

# These hold nothing that a checkpoint should: they never change, or the run saves them itself.
_STATELESS = (
    *(type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType),
    *(functools.partial, weakref.ref, enum.Enum, os.PathLike, re.Pattern, np.ufunc),
    *(frozenset, range, slice, complex, np.dtype, torch.dtype, torch.device),
    *(logging.Logger, io.IOBase, type(threading.Lock()), type(threading.RLock())),
    *(gymnasium.Space, EnvSpec, Leaf, Experience, torch.utils.hooks.RemovableHandle),
)
_RECORDS = (nn.Module, optim.Optimizer, optim.lr_scheduler.LRScheduler, Namespace)
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}


class Kind(enum.Enum):
    """How a value is saved."""

    CONSTANT = "a number, text, a tuple, a function or the like, which cannot change in place"
    ARRAY = "a tensor or a NumPy array"
    GENERATOR = "a source of random numbers"
    SELF_SAVING = "an object with its own `state_dict`"
    CONTAINER = "a list, deque, dict or set"
    OBJECT = "a module, an optimiser or a helper, whose state is its attributes"
    UNKNOWN = "something that may have state out of our reach"


class Inventory:
    """The objects that can be reached from the learner `root`, each under one path to it.

    A parameter's path is the one that torch gives it, and not one through its optimiser. The
    contents of a container with more than `longest` items are left out.
    """

    def __init__(self, root: Any, longest: int) -> None:
        self.objects: dict[str, Any] = {}
        self.kinds: dict[str, Kind] = {}
        self.paths: dict[int, str] = {}  # by `id`
        self._own_packages = {_package(cls) for cls in type(root).__mro__} - {"torch", "builtins"}
        self._longest = longest
        self._root = root
        # Three queues of (path, value). Each waits until those before it are empty.
        self._registered = collections.deque([("", root)])
        self._others: collections.deque[tuple[str, Any]] = collections.deque()
        self._last: collections.deque[tuple[str, Any]] = collections.deque()
        while queue := self._registered or self._others or self._last:
            self._visit(*queue.popleft())

    def _visit(self, path: str, value: Any) -> None:
        if id(value) in self.paths:
            return
        kind = self.kind_of(value)
        if kind is not Kind.CONSTANT:
            while path in self.objects:
                path += "+"
            self.objects[path] = value
            self.kinds[path] = kind
            self.paths[id(value)] = path
        if kind is Kind.OBJECT:
            for name, held in attributes(value).items():
                if not isinstance(held, PLAIN):
                    self._queue_for(value, name).append((f"{path}.{name}".lstrip("."), held))
        elif (kind is Kind.CONTAINER or isinstance(value, tuple)) and len(value) <= self._longest:
            self._others.extend(_items_with_paths(path, value))

    def _queue_for(self, holder: Any, name: str) -> collections.deque[tuple[str, Any]]:
        if isinstance(holder, nn.Module) and name not in vars(holder):
            return self._registered
        is_setting = holder is self._root and name in holder.__dataclass_fields__
        if is_setting or isinstance(holder, BaseOptimizer | optim.Optimizer):
            return self._last
        return self._others

    def kind_of(self, value: Any) -> Kind:
        if isinstance(value, (*PLAIN, tuple, *_STATELESS)):
            return Kind.CONSTANT
        if isinstance(value, Tensor | np.ndarray):
            return Kind.ARRAY
        if isinstance(value, GENERATORS):
            return Kind.GENERATOR
        if isinstance(value, _RECORDS):
            return Kind.OBJECT
        if _saves_itself(value):
            return Kind.SELF_SAVING
        if isinstance(value, (*SEQUENCES, dict, set)):
            return Kind.CONTAINER
        if isinstance(value, Iterator):
            return Kind.UNKNOWN
        if isinstance(value, types.SimpleNamespace) or self._is_own(type(value)):
            return Kind.OBJECT
        # Another library's object is left alone, unless it is plainly only data.
        held = attributes(value).values()
        is_data = held and all(isinstance(x, (*PLAIN, Tensor, np.ndarray)) for x in held)
        return Kind.OBJECT if is_data else Kind.UNKNOWN

    def _is_own(self, cls: type) -> bool:
        """Whether the class is the user's or ours."""
        if _package(cls) in self._own_packages:
            return True
        file = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
        is_installed = "site-packages" in file or "dist-packages" in file
        return not is_installed and _package(cls) not in sys.stdlib_module_names


def attributes(holder: Any) -> dict[str, Any]:
    """An object's attributes, without torch's bookkeeping and those in its class's `not_saved`."""
    found = dict(getattr(holder, "__dict__", {}))
    slots, left_out = _slots_and_not_saved(type(holder))  # type: ignore[arg-type]
    for name in slots:
        with contextlib.suppress(AttributeError):
            found[name] = getattr(holder, name)
    if isinstance(holder, nn.Module):
        registered = {**holder._modules, **holder._parameters, **holder._buffers}
        found = registered | found
        left_out = left_out | _MODULE_INTERNALS | holder._non_persistent_buffers_set
    elif isinstance(holder, optim.Optimizer):  # A scheduler wraps `step`.
        left_out = left_out | {"step", *(name for name in found if name.endswith("_hooks"))}
    return {name: value for name, value in found.items() if name not in left_out}


def items(container: Any) -> dict[Any, Any]:
    """A container's contents, by key or by index. A set's members are keys."""
    if isinstance(container, dict):
        return dict(container)
    if isinstance(container, set):
        return dict.fromkeys(container)
    return dict(enumerate(container))


def _items_with_paths(path: str, container: Any) -> Iterator[tuple[str, Any]]:
    for position, (key, value) in enumerate(items(container).items()):
        if not isinstance(value, PLAIN):
            label = repr(key) if isinstance(key, PLAIN) else f"#{position}"
            yield f"{path}[{label}]", value


@functools.cache
def _slots_and_not_saved(cls: type) -> tuple[list[str], frozenset[str]]:
    members = [member for base in cls.__mro__ for member in vars(base).items()]
    slots = [name for name, value in members if inspect.ismemberdescriptor(value)]
    not_saved: set[str] = set()
    for name, value in members:
        if name == "not_saved":
            not_saved.update([value] if isinstance(value, str) else value)
    return [name for name in slots if not name.startswith("__")], frozenset(not_saved)


def _saves_itself(value: Any) -> bool:
    """A sampler that inherits the empty `state_dict` of `Uniform` does not."""
    saves = getattr(type(value), "state_dict", Uniform.state_dict)
    return saves is not Uniform.state_dict and hasattr(type(value), "load_state_dict")


def _package(cls: type) -> str:
    return cls.__module__.partition(".")[0]
