"""Find modules, classes and functions by name."""

import contextlib
import importlib
import os
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from trainer.config import registry
from trainer.errors import ConfigError, nearest, suggestion

Surrounding = Callable[[str], contextlib.AbstractContextManager[Any]]  # takes a module's name
_surroundings: list[Surrounding] = [contextlib.nullcontext]
_loaded: dict[str, Any] = {}  # what each 'module:name' has stood for


@contextlib.contextmanager
def surrounded_by(surrounding: Surrounding) -> Iterator[None]:
    """Inside the block, `import_module` imports within this context."""
    _surroundings.append(surrounding)
    try:
        yield
    finally:
        _surroundings.pop()


def extend_import_path(folders: Iterable[str | Path]) -> None:
    """Have modules looked for in `folders`, after PYTHONPATH and the installed packages."""
    for folder in map(os.path.abspath, folders):
        if folder not in sys.path:
            sys.path.append(folder)


def import_module(name: str, setting: str | None = None) -> ModuleType:
    """Import a module that the config names.

    A missing module is a ConfigError. A failure inside one keeps its traceback.
    """
    try:
        if all(part.isidentifier() for part in name.split(".")):
            with _surroundings[-1](name):
                return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
    modules = (module.name for module in pkgutil.iter_modules())
    near = nearest(Path(name).name.removesuffix(".py"), modules, cutoff=0.75)
    message = (
        f"There is no module '{name}' on PYTHONPATH, beside the gin file or in the working folder."
    )
    if near:
        message += f" Did you mean '{near}'?"
    raise ConfigError(message, setting)


def load(name: str, setting: str) -> Any:
    """The class or function that 'module:Name', or a configurable's name, stands for."""
    if ":" not in name:
        return _configurable(name, setting)
    module, _, path = name.partition(":")
    import_module(module, setting)  # first, so that the errors below are never the module's own
    try:
        _loaded[name] = pkgutil.resolve_name(name)
    except ValueError:
        raise ConfigError(f"{setting}: write 'module:Name', not '{name}'.", setting) from None
    except AttributeError as error:
        missing = error.name or path
        public = [item for item in dir(error.obj) if not item.startswith("_")]
        message = f"{module} has no '{missing}'.{suggestion(missing, public)}"
        raise ConfigError(message, setting) from None
    return _loaded[name]


def name_that_loaded(value: Any) -> str | None:
    """The 'module:name' by which a config has named this object, if one has."""
    return next((name for name, loaded in _loaded.items() if loaded is value), None)


def _configurable(name: str, setting: str) -> Any:
    getattr(sys.modules["trainer"], name, None)  # ours register when first used
    matches = registry.matching(name) if name.isidentifier() else []
    if not matches:
        hint = suggestion(name, registry.names())
        raise ConfigError(
            f"{setting}: nothing is called '{name}'.{hint} (Or write 'module:Name'.)", setting
        )
    return matches[0].wrapper
