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
    """A pickled object, with the bindings that an environment may read."""

    data: bytes
    needs_main: bool  # it names a configurable of the main script, which must then run there too

    def open(self) -> Any:
        """Make the bindings in this process, and return the object."""
        bindings, payload = pickle.loads(self.data)
        for scope, address, values in bindings:
            name = _register(*address)
            for parameter, value in values.items():
                gin.bind_parameter((scope, name, parameter), value)
        return payload


def pack(payload: Any) -> Parcel:
    """Put an object in a parcel, with the bindings of the user's and of our environments."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    wanted = [(scope, selector) for scope, selector in registry.bindings() if _travels(selector)]
    for key in wanted:  # the list grows as macros are found
        for item in registry.walk(registry.bindings()[key]):
            macro = registry.macro_key(item)
            if macro and macro not in wanted:
                wanted.append(macro)
    bindings = []
    for scope, selector in wanted:
        address = pickler.address(registry.matching(selector)[0])
        bindings.append((scope, address, registry.bindings()[scope, selector]))
    pickler.dump((bindings, payload))
    return Parcel(file.getvalue(), pickler.needs_main)


def _travels(selector: str) -> bool:
    """Bindings of networks and of training stay behind, so that no worker imports torch."""
    configurable = registry.matching(selector)[0]
    if registry.is_ours(configurable):  # Environments and wrappers lie in that package itself.
        return configurable.wrapped.__module__.rpartition(".")[0] == "trainer.envs"
    return not registry.is_network(configurable)


class _Pickler(cloudpickle.Pickler):
    """A pickler that sends gin's wrappers by name, because they cannot be pickled."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.needs_main = False
        self._scoped = registry.scoped_references()

    def address(self, configurable: registry.Configurable) -> tuple[str, list[str]]:
        """Its name, and the modules of which one registers it."""
        module = configurable.wrapped.__module__
        self.needs_main |= module == "__main__"
        name = configurable.selector.removeprefix("__main__.")
        return name, [module, *registry.imported_modules()]

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, registry.BoundReference):
            return _reference, (obj.scopes, self.address(obj.configurable), obj.evaluate)
        if reference := self._scoped.get(id(obj)):
            return _wrapper, (reference.scopes, self.address(reference.configurable))
        found = registry.configurable_of(obj) if callable(obj) else None
        if found and found.wrapper is obj:
            return _wrapper, ([], self.address(found))
        return super().reducer_override(obj)


def _register(selector: str, modules: list[str]) -> str:
    """Import modules until one has registered the configurable, and return its selector."""
    for module in modules:
        if not registry.matching(selector) and module not in sys.modules:
            importlib.import_module(module)
    return selector


def _reference(scopes: list[str], address: tuple[str, list[str]], evaluate: bool) -> Any:
    return registry.BoundReference("/".join([*scopes, _register(*address)]), evaluate)


def _wrapper(scopes: list[str], address: tuple[str, list[str]]) -> Any:
    return _reference(scopes, address, False).scoped_configurable_fn
