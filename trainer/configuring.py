"""From gin statements to `Settings`."""

import contextlib
import functools
import gc
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import gin

import trainer
from trainer.config.applied_config import AppliedConfig
from trainer.config.imports import extend_import_path
from trainer.config.setting_types import checked
from trainer.config.statements import Statements
from trainer.errors import ConfigError

if TYPE_CHECKING:
    from trainer.loop.settings import Settings


@functools.cache
def load_public_names() -> None:
    """All of them, so that a misspelt name can be matched against them.

    What the imports make lives as long as the command, so the garbage collector is kept off it.
    Otherwise it walks torch's objects again and again, now and at the exit.
    """
    gc.disable()
    try:
        for name in trainer.__all__:
            getattr(trainer, name)
        gc.freeze()
    finally:
        gc.enable()


@contextlib.contextmanager
def applied(
    statements: Statements, find_modules: bool = True
) -> Iterator[tuple["Settings", AppliedConfig]]:
    """Inside it, an error about a setting gains the file and line that bound it."""
    load_public_names()
    from trainer.loop.settings import Settings

    stored = [b.value for b in statements.bindings if b[1:3] == ("train_rl", "import_paths")]
    folders = [*statements.folders, Path.cwd()]
    folders += [
        Path(p) for paths in stored[-1:] if isinstance(paths, list) for p in paths if type(p) is str
    ]
    extend_import_path(folders)
    known = set(sys.modules)
    config = AppliedConfig(statements)
    try:
        settings = checked(Settings, "train_rl")(**gin.get_bindings(trainer.train_rl))
        if find_modules:
            _remember_folders(settings, folders, known)
        yield settings, config
    except ConfigError as error:
        raise ConfigError(config.locate(error)) from None


def unused_bindings(config: AppliedConfig, settings: "Settings") -> list[str]:
    """Known once the run is built."""
    from trainer.loop.environments import overridden_bindings

    return config.without_effect() + overridden_bindings(settings)


def _remember_folders(settings: "Settings", folders: list[Path], known: set[str]) -> None:
    """config.gin lies in the run's folder, so it has to say where the user's modules were found."""
    from trainer.loop.environments import evaluation_factory, training_factory

    training_factory(settings), evaluation_factory(settings, 0)  # these import what they name
    paths = list(settings.import_paths)
    for name in sorted({name.partition(".")[0] for name in set(sys.modules) - known} - {"trainer"}):
        paths += [str(f) for f in folders if (f / f"{name}.py").is_file() or (f / name).is_dir()][
            :1
        ]
    settings.import_paths = tuple(dict.fromkeys(paths))
