"""Parse flags, pick the command, and turn its outcome into an exit status."""

import importlib
import logging as python_logging
import os
import re
import signal
import sys
from types import ModuleType
from typing import NoReturn

from absl import app, flags, logging

from trainer.errors import ConfigError, RunError, suggestion
from trainer.system.progress import PlainLines

_MACHINE = ("device", "num_threads", "vec_env_class", "ray_address")
_CONFIG = ("config_file", "config", "output_dir", "seed", *_MACHINE)
_RUN = (*_CONFIG, "train_batch_size", "eval_batch_size", "init_from", "async_mode")
_TRAINING = (*_RUN, "trajectory_dump_dir")
_EVALUATION = ("eval_batch_size", "checkpoint", "episodes", "video", "trajectory_dump_dir")
_MANY_RUNS = (*_RUN, "jobs")
_FLAGS_OF = {
    "train": _TRAINING,
    "check": _TRAINING,
    "evaluate": (*_CONFIG, *_EVALUATION),
    "export": ("output_dir", "checkpoint", "to"),
    "sweep": (*_MANY_RUNS, "seeds", "grid", "index"),
    "tune": (*_MANY_RUNS, "trials"),
    "report": ("output_dir", "to", "metric"),
}


def run(entry: ModuleType) -> NoReturn:
    """`entry` defines the flags, and its docstring is the top of `--help`."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # the user's modules may import it before we do
    ours = {flag.name: flag for flag in flags.FLAGS.get_flags_for_module(entry)}
    if {"-h", "-help", "--help", "--helpshort"} & set(sys.argv[1:]) or sys.argv[1:] == ["help"]:
        print(_help(entry.__doc__ or "", ours))
        sys.exit(0)
    app.run(lambda argv: _main(argv[1:], ours), flags_parser=_parse)
    sys.exit(0)


def _parse(argv: list[str]) -> list[str]:
    try:
        return flags.FLAGS(argv)
    except flags.UnrecognizedFlagError as error:
        names = [f"--{name}" for name in flags.FLAGS if len(name) > 1]
        _refuse(f"There is no flag --{error.flagname}.{suggestion(f'--{error.flagname}', names)}")
    except flags.Error as error:
        _refuse(re.sub(r"invalid literal for int\(\).*", "a whole number is needed.", str(error)))


def _main(words: list[str], ours: dict[str, flags.Flag]) -> int:
    command, *stray = words or ["train"]
    if command not in _FLAGS_OF or (stray and command != "report"):
        word = stray[0] if command in _FLAGS_OF else command
        hint = (
            f" Write --config_file={word}" if word.endswith(".gin") else suggestion(word, _FLAGS_OF)
        )
        _refuse(f"'{word}' is neither a command nor a flag.{hint}")
    for name, flag in ours.items():
        if flag.present and not _alias_target(flag) and name not in _FLAGS_OF[command]:
            users = " and ".join(other for other, names in _FLAGS_OF.items() if name in names)
            _refuse(f"--{name} is a flag of {users}, not of {command}.")
    _set_up_logging()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        has_workers = flags.FLAGS.vec_env_class not in (
            "DummyVecEnv",
            "ThreadedVecEnv",
            "RayVecEnv",
        )
        if command in ("train", "check", "evaluate") and has_workers:
            from trainer.envs.vector.processes import warm_up

            warm_up()
        importlib.import_module(f"trainer.commands.{command}").main(flags.FLAGS, *stray)
    except ConfigError as error:
        _refuse(error.message)
    except RunError as error:
        print(f"error: {error.message.rstrip()}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _refuse(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


def _set_up_logging() -> None:
    """Plain lines on stderr; with --log_dir, absl's own files and format."""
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


def _alias_target(flag: flags.Flag) -> str | None:
    match = re.fullmatch(r"Alias for --(\w+)\.", flag.help)
    return match[1] if match else None


def _help(heading: str, ours: dict[str, flags.Flag]) -> str:
    lines = [heading, "flags:"]
    for name, flag in ours.items():
        if not _alias_target(flag):
            aliases = [
                f"--{other}" for other, alias in ours.items() if _alias_target(alias) == name
            ]
            also = f" (also {', '.join(aliases)})" if aliases else ""
            lines.append(f"  --{name:<20} {flag.help.splitlines()[0].rstrip(';')}{also}")
    return "\n".join(
        [*lines, "", "A flag that is given wins over gin. --helpfull adds absl's own flags."]
    )
