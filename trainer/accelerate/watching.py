"""Notice Python state on modules that a graph would freeze."""

import contextlib
import operator
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_PLAIN = (bool, int, float, str, np.generic, type(None))


class Watch:
    """The attributes that a function read from `nn.Module`s, and the values they had."""

    def __init__(self) -> None:
        self._found: dict[int, tuple[nn.Module, dict[str, Any]]] = {}
        self._read: set[tuple[int, str]] = set()
        self._holders: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._values: list[Any] = []
        self._tensors: list[Tensor] = []
        self._addresses: list[int] = []
        self.assigned: str | None = None  # an attribute that the function itself replaced

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        thread = threading.get_ident()

        def spy(module: nn.Module, name: str) -> Any:
            if threading.get_ident() == thread:
                if id(module) not in self._found:
                    self._found[id(module)] = module, _attributes(module)
                self._read.add((id(module), name))
            return object.__getattribute__(module, name)

        nn.Module.__getattribute__ = spy  # type: ignore[method-assign,assignment]
        try:
            yield
        finally:
            del nn.Module.__getattribute__
        for module, before in self._found.values():
            self._note(module, before)

    def follow(self, tensors: list[Tensor]) -> None:
        """From now on, notice if these or the modules' tensors move in memory."""
        self._tensors += tensors
        self._addresses = [tensor.data_ptr() for tensor in self._tensors]

    def _note(self, module: nn.Module, before: dict[str, Any]) -> None:
        if "_buffers" not in before:  # built inside the function
            return
        for name, value in _attributes(module).items():
            if not _same(before.get(name, ...), value):
                self.assigned = f"{type(module).__name__}.{name}"
            # Containers reach their layers without naming them.
            if (id(module), name) not in self._read and name not in module._modules:
                continue
            if isinstance(value, Tensor):
                self._tensors.append(value)
            for holder in (vars(module), module._buffers, module._parameters, module._modules):
                if name in holder and isinstance(value, (*_PLAIN, Tensor, nn.Module)):
                    self._holders.append(holder)
                    self._names.append(name)
                    self._values.append(value)

    def change(self) -> str | None:
        """What is no longer as the function found it, if anything. Runs before every replay."""
        if any(map(operator.is_not, map(dict.get, self._holders, self._names), self._values)):
            for holder, name, value in zip(self._holders, self._names, self._values, strict=True):
                if not _same(holder.get(name), value):
                    return f"the attribute '{name}'"
        if list(map(torch.Tensor.data_ptr, self._tensors)) != self._addresses:
            return "the memory of a parameter or buffer"
        return None


def _attributes(module: nn.Module) -> dict[str, Any]:
    own = object.__getattribute__(module, "__dict__")
    return own | own.get("_parameters", {}) | own.get("_buffers", {}) | own.get("_modules", {})


def _same(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, _PLAIN) and type(a) is type(b) and a == b)
