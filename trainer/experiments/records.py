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
    """Without the settings that say where a run trains and saves, and not what it learns."""
    return {
        name: value
        for name, value in settings.items()
        if name.removeprefix("train_rl.") not in _CIRCUMSTANCES
        and name.partition(".")[0] not in _EQUAL_BACKENDS
        and not (name == _BACKEND and value.lstrip("@") in _EQUAL_BACKENDS)
    }


def literal(text: str | None) -> Any:
    """A setting's value, or None where it is no plain literal."""
    with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return ast.literal_eval(text or "")
    return None


def steps_of(row: Row) -> float:
    """Offline, a run's steps are gradient steps."""
    return row.get("env_steps") or row.get("gradient_steps", 0)


class Metrics:
    """The rows of metrics.jsonl, which may still be growing. Only finite numbers are kept."""

    def __init__(self, folder: Path) -> None:
        self._path, self._offset, self._last_line = folder / METRICS_FILE, 0, b""
        self.rows: list[Row] = []
        self.unreadable = 0  # lines
        self.diverged: dict[str, float] = {}  # the step since which a tag has not been finite

    def read(self) -> "Metrics":
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:  # A resumed run cut it back.
                self._offset, self._last_line, self.rows, self.unreadable = 0, b"", [], 0
                self.diverged = {}
                file.seek(0)
            for line in file:
                if (row := _row(line)) is not None:
                    self._add(row)
                elif not line.endswith(b"\n"):  # It is being written.
                    break
                else:
                    self.unreadable += bool(line.strip())
                self._offset, self._last_line = self._offset + len(line), line
        return self

    def _add(self, row: Row) -> None:
        self.rows.append(finite := _finite(row))
        for tag in row:
            if tag in finite:
                self.diverged.pop(tag, None)
            else:
                self.diverged.setdefault(tag, steps_of(finite))

    @property
    def steps(self) -> float:
        return steps_of(self.rows[-1]) if self.rows else 0

    def series(self, tag: str) -> list[tuple[float, float]]:
        return [(steps_of(row), row[tag]) for row in self.rows if tag in row]


def _row(line: bytes) -> Row | None:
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
    checkpoints, settings = Checkpoints(folder), settings or written_settings(folder)
    try:
        facts = Checkpoint(checkpoints.path / checkpoints.names()[0]).facts
        return all(facts["settings"].get(name) == settings.get(name) for name in LENGTH) and (
            facts["stopped"] or facts["epoch_start"] >= facts["clock"]["total_steps"]
        )
    except (IndexError, KeyError, TypeError, DamagedError, ConfigError):
        return False
