"""From gin statements to `Settings`."""

import contextlib
import dataclasses
import functools
import gc
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gin
from absl import logging

import trainer
from trainer.config.applied_config import AppliedConfig
from trainer.config.imports import extend_import_path
from trainer.config.setting_types import checked
from trainer.config.statements import Statements
from trainer.config.unread_settings import unread_settings
from trainer.errors import ConfigError
from trainer.storage.folder import CONFIG_FILE, written_settings
from trainer.system.garbage import collection_paused

if TYPE_CHECKING:
    from trainer.run.settings import Settings


# What an evaluation cannot do without.
ENVIRONMENT_SETTINGS = r"train_rl\.(eval_)?(env_\w+|wrappers|fixed_agents)"


def config_of_run(output_dir: str | os.PathLike) -> Path:
    """The path of a stored run's config.gin."""
    path = Path(output_dir).expanduser() / CONFIG_FILE
    if not path.is_file():
        raise ConfigError(f"--output_dir: {output_dir} holds no run (it has no {CONFIG_FILE}).")
    return path


def statements_of_run(config: Path) -> Statements:
    """What a stored run's config.gin says, corrected where the run was trained otherwise."""
    statements = Statements()
    statements.add_file(str(config))
    for name, value in unread_settings(written_settings(config.parent)).items():
        logging.warning(
            "The release that trained this run did not send %s to its workers. They used %s, and "
            "so does this command.",
            name,
            value,
        )
        statements.add_text(f"{name} = {value}", str(config))
    return statements


def require_written(statements: Statements, needs: str, advice: str) -> None:
    """Refuse a config.gin that could not hold a setting which the pattern `needs` matches."""
    unwritten = statements.unwritten.items()
    if lost := [f"{name} = {text}" for name, text in unwritten if re.fullmatch(needs, name)]:
        raise ConfigError(
            "This run was started from Python with objects that its config.gin cannot hold:\n  "
            + "\n  ".join(lost)
            + f"\n{advice}"
        )


@functools.cache
def load_public_names() -> None:
    """Import every public name, quickly, in a process that exists for one command.

    What the imports make lives as long as the command, so the garbage collector is kept off it.
    Otherwise it walks torch's objects again and again, now and at the exit.
    """
    with collection_paused():
        _import_public_names()
        gc.freeze()


def _import_public_names() -> None:
    for name in dir(trainer):
        getattr(trainer, name)


@contextlib.contextmanager
def applied(
    statements: Statements, find_modules: bool = True, arguments: Mapping[str, Any] | None = None
) -> Iterator[tuple["Settings", AppliedConfig]]:
    """Bind the statements in gin, and give the run's settings. `arguments` win over them.

    Inside the block, an error about a setting gains the file and line that bound it.
    """
    _import_public_names()  # so that a misspelt one can be matched against them
    from trainer.run.process_modes import TrainersSide
    from trainer.run.settings import Settings

    folders = [*statements.folders, Path.cwd(), *_import_paths(statements)]
    extend_import_path(folders)
    known = set(sys.modules)
    with TrainersSide() as side:
        config = AppliedConfig(statements)
        try:
            with side.users:  # Gin calls what is written as @name().
                values = gin.get_bindings(trainer.train_rl) | dict(arguments or {})
            settings = checked(Settings, "train_rl")(**values)
            if find_modules:
                settings = _with_module_folders(settings, folders, known)
            yield settings, config
        except ConfigError as error:
            raise ConfigError(config.locate(error)) from None


def unused_bindings(config: AppliedConfig, settings: "Settings") -> list[str]:
    """The bindings that have no effect, which are known once the run is built."""
    from trainer.run.environments import configurables_in_use, overridden_bindings

    return config.without_effect(configurables_in_use(settings)) + overridden_bindings(settings)


def _import_paths(statements: Statements) -> list[Path]:
    """The value of `train_rl.import_paths`, which is needed before any statement is applied."""
    paths = []
    for binding in statements.bindings:
        if (binding.selector, binding.parameter) == ("train_rl", "import_paths"):
            paths = binding.value if isinstance(binding.value, list) else []
    return [Path(path) for path in paths if isinstance(path, str)]


def _with_module_folders(settings: "Settings", folders: list[Path], known: set[str]) -> "Settings":
    """The settings, with `import_paths` saying where the user's modules were found.

    config.gin lies in the run's folder, and could not find them otherwise. `known` holds the
    modules that were imported before the config was read.
    """
    from trainer.run.environments import evaluation_factory, training_factory
    from trainer.run.games.fixed_agents import fixed_agents_as_stored

    training_factory(settings)  # These import what they name.
    evaluation_factory(settings, 0)
    fixed_agents_as_stored(settings)
    imported = {name.partition(".")[0] for name in set(sys.modules) - known} - {"trainer"}
    paths = list(settings.import_paths)
    for name in sorted(imported):
        for folder in folders:
            if (folder / f"{name}.py").is_file() or (folder / name).is_dir():
                paths.append(str(folder))
                break
    return dataclasses.replace(settings, import_paths=tuple(dict.fromkeys(paths)))
