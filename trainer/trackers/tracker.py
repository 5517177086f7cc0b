"""What the uploader is told to do, and what it needs of a tracker's client."""

from collections.abc import Mapping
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

    step: int
    scalars: dict[str, float]
    videos: dict[str, Path]  # GIF files, by tag


class Tracker(Protocol):
    """An open record. It is made as `Tracker(order, settings)`, and any call may raise."""

    last_step: int  # of the epochs that the record held when it was opened

    def add(self, epoch: Epoch) -> None: ...

    def finish(self, policy: Path | None) -> None:
        """Close the record. A run that is finished has a folder that `load_policy` can read."""


def step_of(scalars: Mapping[str, Any]) -> int:
    """The step at which these are charted: the environments', or offline the gradients'."""
    return int(scalars.get("env_steps") or scalars.get("gradient_steps") or 0)


def own_file(folder: str | Path, package: str, suffix: str) -> Path:
    """A file that a tracker keeps in the run's folder."""
    return Path(folder, "trackers", f"{package}.{suffix}")


def incomplete_records(folder: Path) -> list[str]:
    """The clients that have begun a record of this run, and have not sent its end."""
    packages = sorted(path.stem for path in folder.glob("trackers/*.id"))
    return [package for package in packages if not own_file(folder, package, "complete").exists()]
