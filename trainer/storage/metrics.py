"""metrics.jsonl and TensorBoard's event files, which can be wound back to a checkpoint."""

import contextlib
import functools
import itertools
import json
import math
import operator
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from trainer.errors import RunError
from trainer.storage.folder import CONFIG_FILE, METRICS_FILE

_EVENTS = "events.out.tfevents."


def keep_later_logs(folder: Path, sizes: dict[str, int]) -> str | None:
    """Copy what the logs hold beyond `sizes`, which `MetricsLog` cuts off, and config.gin with it.

    Returns the start of the copies' names, or None if no epoch was logged there.
    """
    lines = folder / METRICS_FILE
    later = [path for path in _logs(folder) if path.stat().st_size > sizes.get(path.name, 0)]
    if not later or (lines.exists() and lines not in later):
        return None
    stems = (f"earlier-{number}" for number in itertools.count(1))
    stem = next(stem for stem in stems if not any(folder.glob(f"{stem}.*")))
    with _writing(folder):
        for path in [*later, *folder.glob(CONFIG_FILE)]:
            # Without "tfevents" in its name, TensorBoard does not mix it with the run's curves.
            name = "events" if path.name.startswith(_EVENTS) else path.name
            with path.open("rb") as source, (folder / f"{stem}.{name}").open("ab") as copy:
                source.seek(sizes.get(path.name, 0))
                shutil.copyfileobj(source, copy)
                copy.flush()
                os.fsync(copy.fileno())
    return stem


class MetricsLog:
    """A run's two logs, open for writing.

    `sizes` is what `sync` returned at the checkpoint being resumed; later writes are cut off.
    Only cutting the files themselves gives TensorBoard's two loaders the same history.
    """

    def __init__(self, folder: Path, sizes: dict[str, int], step: int) -> None:
        self._folder = folder
        self._sizes: dict[str, int] = {}
        for path in _logs(folder):
            if size := min(sizes.get(path.name, 0), path.stat().st_size):
                _unshare(path)
                os.truncate(path, size)
                self._sizes[path.name] = size
            else:
                path.unlink()
        # A new file, sorting last: a TensorBoard that is running keeps its place in the old one.
        stamps = [int(name.split(".")[3]) + 1 for name in sizes if name.startswith(_EVENTS)]
        name = f"{_EVENTS}{max([int(time.time()), *stamps])}.rl-trainer"
        self._lines = (folder / METRICS_FILE).open("ab")
        self._events = (folder / name).open("wb")
        self._records = RecordWriter(self._events)
        self._write_event(file_version="brain.Event:2")
        first_step = step + 1 if step else 0
        self._write_event(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def write(
        self, counters: dict[str, int], scalars: dict[str, float], step: int
    ) -> dict[str, Any]:
        """Log an epoch, and return its line of metrics.jsonl."""
        finite = {tag: value if math.isfinite(value) else None for tag, value in scalars.items()}
        with _writing(self._folder):
            self._lines.write(json.dumps(counters | finite).encode() + b"\n")
            self._lines.flush()
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self.write_summary(Summary(value=values), step)
        return counters | finite

    def write_summary(self, summary: Summary, step: int) -> None:
        self._write_event(step=step, summary=summary)

    def sync(self) -> dict[str, int]:
        """Make the logs durable, and return the size of each file."""
        for file in (self._lines, self._events):
            with _writing(self._folder):
                os.fsync(file.fileno())
            self._sizes[Path(file.name).name] = os.fstat(file.fileno()).st_size
        return dict(self._sizes)

    def close(self) -> None:
        for file in (self._lines, self._events):
            with contextlib.suppress(OSError):  # What cannot be flushed has been reported.
                file.close()

    def _write_event(self, **fields: Any) -> None:
        with _writing(self._folder):
            self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
            self._events.flush()


def _logs(folder: Path) -> list[Path]:
    return [*folder.glob(METRICS_FILE), *sorted(folder.glob(f"{_EVENTS}*.rl-trainer"))]


def _unshare(path: Path) -> None:
    """Give a file bytes of its own, if it is a link to another folder's, as `cp -al` makes."""
    if path.is_symlink() or path.stat().st_nlink > 1:
        partial = path.with_name(".log.partial")
        shutil.copyfile(path, partial)
        partial.replace(path)


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write the logs in {folder}: {error.strerror}. The checkpoints are whole; run "
            "the same command again to resume."
        ) from None


class Means:
    """Running means by tag."""

    def __init__(self) -> None:
        self._sums: dict[str, list[float]] = {}

    def add(self, tag: str, value: float) -> None:
        if entry := self._sums.get(tag):
            entry[0] += value
            entry[1] += 1
        else:
            self._sums[tag] = [value, 1]

    def add_all(self, tag: str, values: np.ndarray) -> None:
        """`add` each in turn. The sum is rounded as it would be then."""
        if len(values):
            entry = self._sums.setdefault(tag, [0, 0])
            entry[0] = functools.reduce(operator.add, values.tolist(), entry[0])
            entry[1] += len(values)

    def take(self) -> dict[str, float]:
        """The means so far, after which counting starts again."""
        means = {tag: total / count for tag, (total, count) in self._sums.items()}
        self._sums.clear()
        return means

    def state_dict(self) -> dict[str, list[float]]:
        return self._sums

    def load_state_dict(self, state: dict[str, list[float]]) -> None:
        self._sums = state
