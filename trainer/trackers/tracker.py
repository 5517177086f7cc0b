"""What the uploader is told to do, and what it needs of a tracker's client."""

from pathlib import Path
from typing import Any, NamedTuple, Protocol

DEFAULT_PROJECT = "rl-trainer"


class Order(NamedTuple):
    """One run's record in one tracker."""

    package: str  # of the client
    folder: str  # the run's
    record: str  # an id that is the same whenever that run trains
    name: str
    group: str | None
    timeout: float  # seconds, from the end of training
    options: dict[str, Any]  # the tracker's own


class Epoch(NamedTuple):
    """A line of metrics.jsonl, and its videos."""

    number: int
    step: int
    scalars: dict[str, float]
    videos: dict[str, Path]  # GIF files, by tag


class Tracker(Protocol):
    """An open record. It is made as `Tracker(order, settings)`, and any call may raise."""

    last_epoch: int  # that the record held when it was opened

    def add(self, epoch: Epoch) -> None: ...

    def finish(self, policy: Path | None) -> None:
        """Close the record. A run that is finished has a folder that `load_policy` can read."""


def own_file(folder: str | Path, package: str, suffix: str) -> Path:
    """A file that a tracker keeps in the run's folder."""
    return Path(folder, "trackers", f"{package}.{suffix}")
