"""Find modules, classes and functions by name."""

import importlib
import pkgutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trainer.config import registry
from trainer.errors import ConfigError, nearest, suggestion


def extend_import_path(folders: Iterable[str | Path]) -> None:
    """Modules are looked for in `folders` after PYTHONPATH and the installed packages."""
    for folder in map(str, folders):
        if folder not in sys.path:
            sys.path.append(folder)


def import_module(name: str, setting: str | None = None) -> Any:
    """A missing module is a mistake in the config. A failure inside one keeps its traceback."""
    try:
        if all(part.isidentifier() for part in name.split(".")):
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
    modules = (module.name for module in pkgutil.iter_modules())
    near = nearest(Path(name).name.removesuffix(".py"), modules, cutoff=0.75)
    raise ConfigError(
        f"There is no module '{name}' on PYTHONPATH, beside the gin file or in the working folder."
        + (f" Did you mean '{near}'?" if near else ""),
        setting,
    )


def load(name: str, setting: str) -> Any:
    """What 'module:Name' or a configurable's name stands for."""
    if ":" not in name:
        getattr(sys.modules["trainer"], name, None)  # ours register when first used
        if matches := registry.matching(name) if name.isidentifier() else []:
            return matches[0].wrapper
        hint = suggestion(name, registry.names())
        raise ConfigError(
            f"{setting}: nothing is called '{name}'.{hint} (Or write 'module:Name'.)", setting
        )
    module, _, path = name.partition(":")
    target = import_module(module, setting)
    for part in path.split("."):
        if not hasattr(target, part):
            public = [item for item in dir(target) if not item.startswith("_")]
            raise ConfigError(f"{module} has no '{part}'.{suggestion(part, public)}", setting)
        target = getattr(target, part)
    return target
