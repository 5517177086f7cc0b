"""What sweeps meant to run, so that a report can name the runs that never started.

A plan's folder is named after its content. The jobs of an array all write the same list of labels,
and each its own file of places, so they need no lock.
"""

import collections
import hashlib
import json
import uuid
from pathlib import Path
from typing import Any

from trainer.errors import ConfigError
from trainer.experiments.jobs.job import LOG_FILE
from trainer.storage.folder import METRICS_FILE, PLANS_FOLDER

FORMAT_VERSION = 1
_LABELS = "labels.json"


def record(folder: Path, labels: list[str], names: list[str], index: int | None) -> None:
    """Write a sweep's plan. `names` are the folders of all its runs, or of the one at `index`."""
    plan = folder / PLANS_FOLDER / hashlib.sha256(json.dumps(labels).encode()).hexdigest()[:12]
    try:
        plan.mkdir(parents=True, exist_ok=True)
        _write(plan / _LABELS, labels)
        part = "all" if index is None else index
        _write(plan / f"places-{part}.json", dict(enumerate(names, index or 0)))
    except OSError as error:
        raise ConfigError(f"--output_dir: cannot write in {folder} ({error.strerror}).") from None


def never_started(folder: Path) -> list[str]:
    """The labels of planned runs that never started. An unreadable plan is a ValueError."""
    started = {
        path.parent.name for file in (LOG_FILE, METRICS_FILE) for path in folder.glob(f"*/{file}")
    }
    missing = collections.Counter[str]()
    try:
        for path in sorted(folder.glob(f"{PLANS_FOLDER}/*/{_LABELS}")):
            missing |= _missing_from(path.parent, started)
    except (OSError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(error) from None
    return list(missing.elements())


def _missing_from(plan: Path, started: set[str]) -> collections.Counter[str]:
    """The labels of one plan's runs that have no folder among those `started`."""
    folders = {}  # by the run's number, as text
    for part in sorted(plan.glob("places-*.json"), key=lambda path: path.stat().st_mtime):
        folders.update(_read(part))
    unplaced = collections.Counter[str]()
    absent = collections.Counter[str]()
    for number, label in enumerate(_read(plan / _LABELS)):
        name = folders.get(str(number))
        if not name:
            unplaced[str(label)] += 1
        elif name not in started:
            absent[str(label)] += 1
    # A job that never ran chose no folder, but an earlier sweep may have trained its run.
    spare = collections.Counter(name.rpartition("_")[0] for name in started - {*folders.values()})
    return unplaced - spare + absent


def _write(path: Path, runs: Any) -> None:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")  # Other jobs may write `path` too.
    try:
        partial.write_text(json.dumps({"format_version": FORMAT_VERSION, "runs": runs}))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _read(path: Path) -> Any:
    stored = json.loads(path.read_bytes())
    if stored["format_version"] != FORMAT_VERSION:
        raise ValueError("another format")
    return stored["runs"]
