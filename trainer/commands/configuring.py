"""From flags and gin files to `Settings`."""

import contextlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gin
from absl import logging

import trainer
from trainer.run.config.binding import AppliedConfig
from trainer.run.config.reading import Binding, Reference, Statements
from trainer.run.errors import ConfigError
from trainer.run.folder import CONFIG_FILE
from trainer.run.references import extend_import_path
from trainer.run.settings import checked

if TYPE_CHECKING:
    from trainer.loop.settings import Settings

_PARAMETER_OF = {
    "output_dir": "output_dir",
    "train_batch_size": "n_envs",
    "eval_batch_size": "n_eval_envs",
    "vec_env_class": "vec_env_class",
    "seed": "seed",
    "device": "device",
    "num_threads": "num_threads",
    "init_from": "init_from",
    "episodes": "eval_episodes",
}


def stored_config(flags: Any) -> Path:
    if not flags.output_dir:
        raise ConfigError("Give the run's folder as --output_dir.")
    path = Path(flags.output_dir).expanduser() / CONFIG_FILE
    if not path.is_file():
        raise ConfigError(
            f"--output_dir: {flags.output_dir} holds no run (it has no {CONFIG_FILE})."
        )
    return path


@contextlib.contextmanager
def configured(
    flags: Any, first: Path | None = None, needs: str = ".*"
) -> Iterator[tuple["Settings", AppliedConfig]]:
    """Inside it, an error about a setting gains the file and line that bound it.

    `needs` matches the settings that the command cannot do without.
    """
    statements = _read(flags, first)  # before the slow imports, so that a slip is told at once
    if lost := [f"{k} = {v}" for k, v in statements.unwritten.items() if re.fullmatch(needs, k)]:
        raise ConfigError(
            "This run was started from Python with objects that its config.gin cannot hold:\n  "
            + "\n  ".join(lost)
            + "\nBind each with --config, or use trainer.train_rl and trainer.load_policy."
        )
    for name in trainer.__all__:  # all, so that a misspelt name can be matched against them
        getattr(trainer, name)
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
        if needs:
            _remember_folders(settings, folders, known)
        yield settings, config
    except ConfigError as error:
        raise ConfigError(config.locate(error)) from None


def warn_of_unused(config: AppliedConfig, settings: "Settings") -> None:
    from trainer.loop.environments import overridden_bindings

    if unused := config.without_effect() + overridden_bindings(settings):
        logging.warning("These bindings have no effect on this run: %s.", ", ".join(unused))


def _read(flags: Any, first: Path | None) -> Statements:
    statements = Statements()
    for name in [*filter(None, [first]), *flags.config_file]:
        statements.add_file(str(name))
    for text in flags.config:
        statements.add_text(text, "--config")
    for flag, parameter in _PARAMETER_OF.items():
        if (value := flags[flag].value) is not None:
            value = Reference(value.lstrip("@"), called=False) if flag == "vec_env_class" else value
            statements.bindings.append(Binding("", "train_rl", parameter, value, f"--{flag}"))
    return statements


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
