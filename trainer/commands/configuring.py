"""From flags and gin files to `Settings`."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import logging

from trainer.config.applied_config import AppliedConfig
from trainer.config.statements import Binding, GinReference, Statements
from trainer.configuring import applied, unused_bindings
from trainer.errors import ConfigError
from trainer.storage.folder import CONFIG_FILE, holds_a_run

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
    "async_mode": "async_mode",
    "init_from": "init_from",
    "trajectory_dump_dir": "trajectory_dump_dir",
    "episodes": "eval_episodes",
}


def experiment_folder(flags: Any) -> Path:
    """For a command that puts many runs under one folder."""
    if not flags.output_dir:
        raise ConfigError("Give the folder for the runs as --output_dir.")
    folder = Path(flags.output_dir).expanduser()
    if holds_a_run(folder, for_many=True):
        raise ConfigError(f"--output_dir: {folder} is the folder of a single run. Choose another.")
    return folder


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


def read_flags(flags: Any, first: Path | None = None) -> Statements:
    statements = Statements()
    for name in [*filter(None, [first]), *flags.config_file]:
        statements.add_file(str(name))
    for text in flags.config:
        statements.add_text(text, "--config")
    for flag, parameter in _PARAMETER_OF.items():
        if (value := flags[flag].value) is not None:
            value = (
                GinReference(value.lstrip("@"), called=False) if flag == "vec_env_class" else value
            )
            statements.bindings.append(Binding("", "train_rl", parameter, value, f"--{flag}"))
    if (address := flags.ray_address) is not None:
        statements.bindings.append(Binding("", "RayVecEnv", "address", address, "--ray_address"))
    return statements
