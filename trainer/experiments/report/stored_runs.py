"""Find the runs under some folders, and read them."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainer.config.setting_changes import with_later_settings
from trainer.errors import ConfigError
from trainer.experiments.jobs.job import LOG_FILE
from trainer.experiments.records import LENGTH, Metrics, is_finished, literal, steps_of
from trainer.experiments.sweep import plans
from trainer.storage.folder import METRICS_FILE, PLANS_FOLDER, written_settings

_TIMES = ("timing/epoch_time", "timing/eval_time", "timing/checkpoint_time")
_MAX_NAMES = 10  # in one note
_STAGE = "tune stage"  # stands as a setting
_STAGES = {"trials": "'search'", "finals": "'fresh seeds'"}


class StoredRun(NamedTuple):
    """What a run's folder holds of its settings and metrics."""

    name: str
    source: str  # the folder on the command line that it is under
    settings: dict[str, str]
    metrics: Metrics
    finished: bool

    def seconds_at(self, steps: np.ndarray | float) -> np.ndarray:
        """Wall time spent training, evaluating and saving. Pauses between resumes do not count."""
        rows = self.metrics.rows
        spent = np.cumsum([sum(row.get(tag, 0) for tag in _TIMES) for row in rows])
        return np.interp(steps, [steps_of(row) for row in rows], spent)


def find_runs(sources: Sequence[str], notes: list[str]) -> list[StoredRun]:
    """Every usable run under these folders. What cannot be used is added to `notes`."""
    runs = []
    seen: set[str] = set()
    for source in sources:
        root = os.path.expanduser(source)
        if not os.path.isdir(root):
            raise ConfigError(f"'{source}' is not a folder. `report` takes folders that hold runs.")
        found_before = len(seen)
        folders = list(_run_folders(root, seen, notes))
        for folder in folders:
            try:
                runs.append(_read(folder, source, notes))
            except (OSError, _UnusableError) as error:
                notes.append(f"Left out {folder}: {getattr(error, 'strerror', None) or error}.")
        if not folders and len(seen) > found_before:
            notes.append(f"There is no run in {source}.")
    return runs


class _UnusableError(Exception):
    """A folder holds too little to report on. The message says what it lacks."""


def _run_folders(root: str, seen: set[str], notes: list[str]) -> Iterator[Path]:
    def tell(error: OSError) -> None:
        notes.append(f"Left out {error.filename}: {error.strerror}.")

    for folder, children, files in os.walk(root, onerror=tell, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen:
            children.clear()
            continue
        seen.add(real)
        if PLANS_FOLDER in children:
            notes += _unstarted(Path(folder))
        children[:] = sorted(name for name in children if name[0] != ".")
        if METRICS_FILE in files or LOG_FILE in files:
            children[:] = [name for name in children if name != "checkpoints"]
            yield Path(folder)


def _unstarted(sweep: Path) -> list[str]:
    """A note on the runs of a sweep that never started, if there are any."""
    try:
        labels = plans.never_started(sweep)
    except ValueError:
        return [f"Cannot read {sweep / PLANS_FOLDER}, so runs that never started are not listed."]
    names = "; ".join(labels[:_MAX_NAMES])
    if len(labels) > _MAX_NAMES:
        names += " and more"
    note = f"Left out {len(labels):,} of the runs planned in {sweep}, which never started: {names}."
    return [note] if labels else []


def _stage(folder: Path) -> dict[str, str]:
    """For a run of a study, its stage, as a setting.

    A finalist was picked for its score in the search, so that seed must not join the others.
    """
    path = folder.resolve()
    stage = _STAGES.get(path.parent.name)
    return {_STAGE: stage} if stage and path.name.startswith(("trial=", "start,")) else {}


def _read(folder: Path, source: str, notes: list[str]) -> StoredRun:
    settings = with_later_settings(written_settings(folder))
    metrics = Metrics(folder).read()
    if not metrics.rows:
        raise _UnusableError("it has not logged an epoch")
    if not settings:
        raise _UnusableError("it has no settings in a config.gin")
    if metrics.unreadable:
        notes.append(f"Left out {metrics.unreadable} unreadable lines of {folder / METRICS_FILE}.")
    by_steps = {steps_of(row): row for row in metrics.rows}  # of a repeated step, the later row
    metrics.rows = [by_steps[steps] for steps in sorted(by_steps)]
    limits = (literal(settings.get(name)) for name in LENGTH)
    steps, epochs = (limit if type(limit) in (int, float) else math.inf for limit in limits)
    # The log alone can say so, because people delete checkpoints to save space.
    reached = metrics.steps >= steps or metrics.rows[-1].get("epoch", 0) >= epochs
    finished = reached or is_finished(folder, settings)
    return StoredRun(str(folder), source, settings | _stage(folder), metrics, finished)
