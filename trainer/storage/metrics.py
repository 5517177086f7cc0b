"""metrics.jsonl and TensorBoard's event files, which can be wound back to a checkpoint."""

import json
import math
import os
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

_LINES = "metrics.jsonl"
_EVENTS = "events.out.tfevents."


class MetricsLog:
    """A run's two logs, open for writing.

    `sizes` is what `sync` returned at the checkpoint being resumed; later writes are cut off.
    Only cutting the files themselves gives TensorBoard's two loaders the same history.
    """

    def __init__(self, folder: Path, sizes: dict[str, int], step: int) -> None:
        self._sizes: dict[str, int] = {}
        for path in [*folder.glob(_LINES), *folder.glob(f"{_EVENTS}*.rl-trainer")]:
            if size := min(sizes.get(path.name, 0), path.stat().st_size):
                os.truncate(path, size)
                self._sizes[path.name] = size
            else:
                path.unlink()
        # A new file, sorting last: a TensorBoard that is running keeps its place in the old one.
        stamps = [int(name.split(".")[3]) + 1 for name in sizes if name.startswith(_EVENTS)]
        name = f"{_EVENTS}{max([int(time.time()), *stamps])}.rl-trainer"
        self._lines = (folder / _LINES).open("ab", buffering=0)
        self._events = (folder / name).open("wb", buffering=0)
        self._records = RecordWriter(self._events)
        self._write_event(file_version="brain.Event:2")
        first_step = step + 1 if step else 0
        self._write_event(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def write(
        self, counters: dict[str, int], scalars: dict[str, float], step: int
    ) -> dict[str, Any]:
        """Log an epoch, and return its line of metrics.jsonl."""
        finite = {tag: value if math.isfinite(value) else None for tag, value in scalars.items()}
        self._lines.write(json.dumps(counters | finite).encode() + b"\n")
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self.write_summary(Summary(value=values), step)
        return counters | finite

    def write_summary(self, summary: Summary, step: int) -> None:
        self._write_event(step=step, summary=summary)

    def sync(self) -> dict[str, int]:
        """Make the logs durable, and return the size of each file."""
        for file in (self._lines, self._events):
            os.fsync(file.fileno())
            self._sizes[Path(file.name).name] = os.fstat(file.fileno()).st_size
        return dict(self._sizes)

    def close(self) -> None:
        self._lines.close()
        self._events.close()

    def _write_event(self, **fields: Any) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())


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

    def take(self) -> dict[str, float]:
        """The means so far, after which counting starts again."""
        means = {tag: total / count for tag, (total, count) in self._sums.items()}
        self._sums.clear()
        return means

    def state_dict(self) -> dict[str, list[float]]:
        return self._sums

    def load_state_dict(self, state: dict[str, list[float]]) -> None:
        self._sums = state
