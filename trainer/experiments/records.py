"""What a run's folder says about it. Only text and JSON are read, and nothing is run."""

import ast
import contextlib
import json
import math
from pathlib import Path
from typing import Any

from trainer.errors import ConfigError
from trainer.storage.archives import DamagedError
from trainer.storage.checkpoints import Checkpoint, Checkpoints
from trainer.storage.folder import METRICS_FILE, written_settings

Row = dict[str, float]
SEED = "train_rl.seed"
LENGTH = ("train_rl.total_steps", "train_rl.n_epochs")
_BACKEND = "train_rl.vec_env_class"
_EQUAL_BACKENDS = ("SubprocVecEnv", "ThreadedVecEnv", "DummyVecEnv", "RayVecEnv")
_CIRCUMSTANCES = (
    "trajectory_dump_dir",
    "device",
    "num_threads",
    "import_paths",
    "checkpoint_every",
    "keep_checkpoints",
)


def essentials(settings: dict[str, str]) -> dict[str, str]:
    """The settings that decide what a run learns, without those for where it trains and saves."""
    return {name: value for name, value in settings.items() if not _is_circumstance(name, value)}


def _is_circumstance(name: str, value: str) -> bool:
    if name == _BACKEND:
        return value.lstrip("@") in _EQUAL_BACKENDS
    owner = name.partition(".")[0]
    return owner in _EQUAL_BACKENDS or name.removeprefix("train_rl.") in _CIRCUMSTANCES


def literal(text: str | None) -> Any:
    """A setting's value, or None where it is no plain literal."""
    with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return ast.literal_eval(text or "")
    return None


def steps_of(row: Row) -> float:
    """A row's steps: environment steps, or offline its gradient steps."""
    return row.get("env_steps") or row.get("gradient_steps", 0)


class Metrics:
    """The rows of metrics.jsonl, which may still be growing. Only finite numbers are kept."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / METRICS_FILE
        self._start_over()

    def _start_over(self) -> None:
        self._offset = 0
        self._last_line = b""
        self.rows: list[Row] = []
        self.unreadable = 0  # lines
        self.diverged: dict[str, float] = {}  # the step since which a tag has not been finite

    def read(self) -> "Metrics":
        """Take in the lines that are new since the last call. Returns itself."""
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:  # A resumed run cut it back.
                self._start_over()
                file.seek(0)
            for line in file:
                row = _row(line)
                if row is not None:
                    self._add(row)
                elif not line.endswith(b"\n"):  # It is being written.
                    break
                elif line.strip():
                    self.unreadable += 1
                self._offset += len(line)
                self._last_line = line
        return self

    def _add(self, row: Row) -> None:
        finite = _finite(row)
        self.rows.append(finite)
        for tag in row:
            if tag in finite:
                self.diverged.pop(tag, None)
            else:
                self.diverged.setdefault(tag, steps_of(finite))

    @property
    def steps(self) -> float:
        return steps_of(self.rows[-1]) if self.rows else 0

    def series(self, tag: str) -> list[tuple[float, float]]:
        """The (steps, value) of each row that has this tag."""
        return [(steps_of(row), row[tag]) for row in self.rows if tag in row]


def _row(line: bytes) -> Row | None:
    """The numbers of a line, or None if it is no row of metrics."""
    try:
        found = json.loads(line)
        row = {k: float(v) for k, v in found.items() if type(v) in (int, float)}
        row |= {k: math.nan for k, v in found.items() if v is None}
    except (ValueError, AttributeError, OverflowError, RecursionError):
        return None
    return row if steps_of(_finite(row)) > 0 else None


def _finite(row: Row) -> Row:
    return {tag: value for tag, value in row.items() if math.isfinite(value)}


def is_finished(folder: Path, settings: dict[str, str] | None = None) -> bool:
    """Whether its last checkpoint ends a run as long as `settings`, or else its own, say."""
    checkpoints = Checkpoints(folder)
    settings = settings or written_settings(folder)
    try:
        facts = Checkpoint(checkpoints.path / checkpoints.names()[0]).facts
        if any(facts["settings"].get(name) != settings.get(name) for name in LENGTH):
            return False
        return facts["stopped"] or facts["epoch_start"] >= facts["clock"]["total_steps"]
    except (IndexError, KeyError, TypeError, DamagedError, ConfigError):
        return False
