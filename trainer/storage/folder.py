"""Choose a run's folder, and hold it against other trainers."""

import contextlib
import itertools
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from trainer.config.statements import FROM_PYTHON
from trainer.errors import ConfigError

CONFIG_FILE = "config.gin"
CONFIG_HEADER = "# Every setting of this run, written by rl-trainer.\n"
METRICS_FILE = "metrics.jsonl"
PLANS_FOLDER = ".plans"  # of a sweep
_LOCK_FILE = ".lock"
_EXPERIMENT_FILES = (PLANS_FOLDER, "*seed=*/train.log", "trials/trial=*")
_OUR_FILES = (CONFIG_FILE, METRICS_FILE, "checkpoints", "events.out.tfevents.*")
_locked_here: set[Path] = set()  # by this process


def new_folder_name(label: str) -> Path:
    stem = f"{re.sub(r'[^A-Za-z0-9.-]+', '_', label)}_{time.strftime('%Y%m%d_%H%M%S')}"
    names = (Path("runs", stem + (f"_{n}" if n > 1 else "")) for n in itertools.count(1))
    return next(path for path in names if not path.exists())


def holds_a_run(path: Path, for_many: bool = False) -> bool:
    """Whether the folder holds a run. Refuses one in which a run would overwrite foreign files.

    Unless it is wanted `for_many` runs, it also refuses the folder of a sweep or a study.
    """
    try:
        existing = next(parent for parent in (path, *path.absolute().parents) if parent.exists())
        if not existing.is_dir():
            raise ConfigError(f"--output_dir: {existing} is a file, not a folder.")
        found = [file.name for pattern in _OUR_FILES for file in path.glob(pattern)]
        ours = any(path.glob("checkpoints/epoch-*/checkpoint.json")) or (
            CONFIG_FILE in found
            and (path / CONFIG_FILE).read_bytes().startswith(CONFIG_HEADER.encode())
        )
        if not (ours or for_many) and any(any(path.glob(name)) for name in _EXPERIMENT_FILES):
            raise ConfigError(
                f"--output_dir: {path} is the folder of a sweep or a study. Choose another for a "
                "single run, or use `sweep` or `tune` to go on with it."
            )
    except OSError as error:
        raise ConfigError(f"--output_dir: cannot use {path} ({error.strerror}).") from None
    if found and not ours:
        raise ConfigError(
            f"--output_dir: {path} holds '{found[0]}', which rl-trainer did not write and would "
            "overwrite. Choose another folder."
        )
    return ours


def written_settings(folder: Path) -> dict[str, str]:
    """The `name = value` lines of a run's config.gin, which is read as text and not run."""
    path = folder / CONFIG_FILE
    lines = path.read_text("utf-8-sig", "replace").split("\n") if path.is_file() else []
    pairs = (line.removeprefix(FROM_PYTHON).partition(" = ") for line in lines)
    return {name: value.strip() for name, equals, value in pairs if equals and name[:1] != "#"}


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Create the folder and lock it. The system drops the lock when its holder dies."""
    if (resolved := path.resolve()) in _locked_here:
        raise ConfigError(
            f"--output_dir: another trainer is running in {path}: a trainer.Run of this process "
            "is still open there. Call its close() first."
        )
    lock = filelock.FileLock(path / _LOCK_FILE, timeout=0)
    try:
        os.makedirs(path, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise ConfigError(f"--output_dir: another trainer is running in {path}.") from None
    except OSError as error:
        raise ConfigError(f"--output_dir: cannot write in {path} ({error.strerror}).") from None
    _locked_here.add(resolved)
    try:
        yield
    finally:
        _locked_here.discard(resolved)
        lock.release()
