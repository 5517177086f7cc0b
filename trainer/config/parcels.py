"""Carry an object to another process, with the gin bindings that the user's code reads there."""

import importlib
import io
import pickle
import sys
from typing import Any, NamedTuple

import cloudpickle
import gin

from trainer.config import registry


class Parcel(NamedTuple):
    data: bytes
    needs_main: bool  # it names a configurable of the main script, which must then run there too

    def open(self) -> Any:
        bindings, payload = pickle.loads(self.data)
        for (scope, *selector), values in bindings:
            name = _register(*selector)
            for parameter, value in values.items():
                gin.bind_parameter((scope, name, parameter), value)
        return payload


def pack(payload: Any) -> Parcel:
    """Bindings of networks and of the trainer stay behind, so that no worker imports torch."""
    pickler = _Pickler(file := io.BytesIO())
    wanted = [
        key
        for key in registry.bindings()
        if not registry.is_ours(target := registry.matching(key[1])[0])
        and not registry.is_network(target)
    ]
    for key in wanted:  # the list grows as macros are found
        for item in registry.walk(registry.bindings()[key]):
            if (macro := registry.macro_key(item)) and macro not in wanted:
                wanted.append(macro)
    bindings = [
        (
            (scope, *pickler.address(registry.matching(selector)[0])),
            registry.bindings()[scope, selector],
        )
        for scope, selector in wanted
    ]
    pickler.dump((bindings, payload))
    return Parcel(file.getvalue(), pickler.needs_main)


class _Pickler(cloudpickle.Pickler):
    """Gin's wrappers cannot be pickled, so they travel by name."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.needs_main = False
        self._scoped = registry.scoped_references()

    def address(self, configurable: Any) -> tuple[str, list[str]]:
        """Its name, and the modules of which one registers it."""
        module = configurable.wrapped.__module__
        self.needs_main |= module == "__main__"
        return configurable.selector.removeprefix("__main__."), [
            module,
            *registry.imported_modules(),
        ]

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, registry.BoundReference):
            return _reference, (obj.scopes, self.address(obj.configurable), obj.evaluate)
        if reference := self._scoped.get(id(obj)):
            return _wrapper, (reference.scopes, self.address(reference.configurable))
        if callable(obj) and (found := registry.configurable_of(obj)) and found.wrapper is obj:
            return _wrapper, ([], self.address(found))
        return super().reducer_override(obj)


def _register(selector: str, modules: list[str]) -> str:
    for module in modules:
        if not registry.matching(selector) and module not in sys.modules:
            importlib.import_module(module)
    return selector


def _reference(scopes: list[str], address: tuple[str, list[str]], evaluate: bool) -> Any:
    return registry.BoundReference("/".join([*scopes, _register(*address)]), evaluate)


def _wrapper(scopes: list[str], address: tuple[str, list[str]]) -> Any:
    return _reference(scopes, address, False).scoped_configurable_fn
