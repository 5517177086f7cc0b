"""From flags and gin files to `Settings`."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from absl import logging
from absl.flags import FlagValues

from trainer.commands.flag_table import FLAGS
from trainer.config.applied_config import AppliedConfig
from trainer.config.statements import Binding, GinReference, Statements
from trainer.configuring import applied, unused_bindings
from trainer.errors import ConfigError
from trainer.storage.folder import CONFIG_FILE, holds_a_run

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
    path = Path(flags.output_dir).expanduser() / CONFIG_FILE
    if not path.is_file():
        raise ConfigError(
            f"--output_dir: {flags.output_dir} holds no run (it has no {CONFIG_FILE})."
        )
    return path


@contextlib.contextmanager
def configured(
    flags: FlagValues, first: Path | None = None, needs: str = ".*"
) -> Iterator[tuple["Settings", AppliedConfig]]:
    """Inside it, an error about a setting gains the file and line that bound it.

    `needs` matches the settings that the command cannot do without.
    """
    statements = read_flags(flags, first)  # before the slow imports, to tell of a slip at once
    if lost := [f"{k} = {v}" for k, v in statements.unwritten.items() if re.fullmatch(needs, k)]:
        raise ConfigError(
            "This run was started from Python with objects that its config.gin cannot hold:\n  "
            + "\n  ".join(lost)
            + "\nBind each with --config, or use trainer.train_rl and trainer.load_policy."
        )
    with applied(statements, find_modules=bool(needs)) as found:
        yield found


def warn_of_unused(config: AppliedConfig, settings: "Settings") -> None:
    if unused := unused_bindings(config, settings):
        logging.warning("These bindings have no effect on this run: %s.", ", ".join(unused))


def read_flags(flags: FlagValues, first: Path | None = None) -> Statements:
    """The gin statements of `first`, the files, the bindings and the flags. Later ones win."""
    statements = Statements()
    if first:
        statements.add_file(str(first))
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
