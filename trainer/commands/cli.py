"""Parse flags, pick the command, and turn its outcome into an exit status."""

import contextlib
import importlib
import logging as python_logging
import os
import re
import signal
import sys
from typing import NoReturn

from absl import app, flags, logging

from trainer.commands.flag_table import COMMANDS, FLAGS
from trainer.errors import ConfigError, RunError, suggestion
from trainer.system.progress import PlainLines
from trainer.system.shortages import explaining_shortages
from trainer.system.stdout import reserved_stdout

_USING_ENVS = ("train", "check", "evaluate")  # the commands that start environments themselves
_WITHOUT_WORKERS = ("DummyVecEnv", "ThreadedVecEnv", "RayVecEnv")


def run(heading: str) -> NoReturn:
    """Run the command that `sys.argv` names. `heading` is the top of `--help`."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # the user's modules may import it before we do
    if {"-h", "-help", "--help", "--helpshort"} & set(sys.argv[1:]) or sys.argv[1:] == ["help"]:
        print(_help(heading))
        sys.exit(0)
    app.run(lambda argv: _main(argv[1:]), flags_parser=_parse)
    sys.exit(0)


def _parse(argv: list[str]) -> list[str]:
    try:
        return flags.FLAGS(argv)
    except flags.UnrecognizedFlagError as error:
        names = [f"--{name}" for name in flags.FLAGS if len(name) > 1]
        _refuse(f"There is no flag --{error.flagname}.{suggestion(f'--{error.flagname}', names)}")
    except flags.Error as error:
        _refuse(re.sub(r"invalid literal for int\(\).*", "a whole number is needed.", str(error)))


def _main(words: list[str]) -> int:
    command, *stray = words or ["train"]
    _check_words(command, stray)
    _check_flags(command)
    _set_up_logging()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        # Before the fork server starts, because its workers print wherever it does.
        with reserved_stdout() if command == "evaluate" else contextlib.nullcontext():
            _perform(command, stray)
    except ConfigError as error:
        _refuse(error.message)
    except RunError as error:
        print(f"error: {error.message.rstrip()}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


@explaining_shortages()
def _perform(command: str, words: list[str]) -> None:
    if command in _USING_ENVS and flags.FLAGS.vec_env_class not in _WITHOUT_WORKERS:
        from trainer.envs.vector.processes import warm_up

        warm_up()
    importlib.import_module(f"trainer.commands.{command}").main(flags.FLAGS, *words)


def _check_words(command: str, stray: list[str]) -> None:
    """Refuse an unknown command, and words after any command but `report`."""
    if command == "report" or (command in COMMANDS and not stray):
        return
    word = stray[0] if command in COMMANDS else command
    hint = f" Write --config_file={word}" if word.endswith(".gin") else suggestion(word, COMMANDS)
    _refuse(f"'{word}' is neither a command nor a flag.{hint}")


def _check_flags(command: str) -> None:
    """Refuse the flags of other commands."""
    for flag in FLAGS:
        if flags.FLAGS[flag.name].present and command not in flag.commands:
            _refuse(f"--{flag.name} is a flag of {' and '.join(flag.commands)}, not of {command}.")


def _refuse(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


def _set_up_logging() -> None:
    """Log plain lines to stderr, or with --log_dir to absl's own files."""
    if not flags.FLAGS["verbosity"].present:
        logging.set_verbosity(logging.INFO)
        # Libraries' own notes, such as the exporter's, are not ours to show.
        python_logging.root.setLevel(python_logging.WARNING)
        logging.get_absl_logger().setLevel(python_logging.INFO)
    if flags.FLAGS.log_dir:
        os.makedirs(flags.FLAGS.log_dir, exist_ok=True)
        logging.get_absl_handler().use_absl_log_file()
    else:
        logging.get_absl_handler().setFormatter(PlainLines())


def _help(heading: str) -> str:
    lines = [heading, "flags:"]
    for flag in FLAGS:
        aliases = ", ".join(f"--{alias}" for alias in flag.aliases)
        also = f" (also {aliases})" if aliases else ""
        lines.append(f"  --{flag.name:<20} {flag.help}{also}")
    lines += ["", "A flag that is given wins over gin. --helpfull adds absl's own flags."]
    return "\n".join(lines)
