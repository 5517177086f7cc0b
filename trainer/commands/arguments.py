"""From flags and gin files to `Settings`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from absl import logging
from absl.flags import FlagValues

from trainer.commands.flag_table import FLAGS
from trainer.config.applied_config import AppliedConfig
from trainer.config.statements import Binding, GinReference, Statements
from trainer.configuring import (
    applied,
    config_of_run,
    load_public_names,
    require_written,
    statements_of_run,
    unused_bindings,
)
from trainer.errors import ConfigError
from trainer.storage.folder import holds_a_run

if TYPE_CHECKING:
    from trainer.run.settings import Settings


def experiment_folder(flags: FlagValues) -> Path:
    """The --output_dir of a command that puts many runs under one folder."""
    if not flags.output_dir:
        raise ConfigError("Give the folder for the runs as --output_dir.")
    folder = Path(flags.output_dir).expanduser()
    if holds_a_run(folder, for_many=True):
        raise ConfigError(f"--output_dir: {folder} is the folder of a single run. Choose another.")
    return folder


def stored_config(flags: FlagValues) -> Path:
    if not flags.output_dir:
        raise ConfigError("Give the run's folder as --output_dir.")
    return config_of_run(flags.output_dir)


@contextlib.contextmanager
def configured(
    flags: FlagValues, first: Path | None = None, needs: str = ".*"
) -> Iterator[tuple["Settings", AppliedConfig]]:
    """Apply the flags and their files, after the file `first`, and give the run's settings.

    Inside the block, an error about a setting gains the file and line that bound it.
    `needs` matches the settings that the command cannot do without.
    """
    statements = read_flags(flags, first)  # before the slow imports, to tell of a slip at once
    require_written(statements, needs, "Bind each with --config, or go on in Python.")
    load_public_names()
    with applied(statements, find_modules=bool(needs)) as found:
        yield found


def warn_of_unused(config: AppliedConfig, settings: "Settings") -> None:
    if unused := unused_bindings(config, settings):
        logging.warning("These bindings have no effect on this run: %s.", ", ".join(unused))


def read_flags(flags: FlagValues, first: Path | None = None) -> Statements:
    """The gin statements of `first`, the files, the bindings and the flags. Later ones win."""
    statements = statements_of_run(first) if first else Statements()
    for name in flags.config_file:
        statements.add_file(name)
    for text in flags.config:
        statements.add_text(text, "--config")
    for flag in FLAGS:
        value = flags[flag.name].value
        if flag.binds and value is not None:
            if flag.name == "vec_env_class":
                value = GinReference(value.lstrip("@"), called=False)
            owner, parameter = flag.binds.split(".")
            statements.bindings.append(Binding("", owner, parameter, value, f"--{flag.name}"))
    return statements
