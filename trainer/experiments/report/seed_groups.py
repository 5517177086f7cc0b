"""Put together the runs that differ only in their seed, and find what tells the groups apart."""

import collections
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from trainer.experiments.records import SEED, essentials
from trainer.experiments.report.stored_runs import StoredRun

FOLDER = "folder"  # stands as a setting, for runs that nothing else tells apart


class Seeds(NamedTuple):
    """Runs with the same `settings`, one for each seed."""

    settings: dict[str, str]
    runs: list[StoredRun]


def split(runs: Iterable[StoredRun], key: Callable[[StoredRun], Hashable]) -> list[list[StoredRun]]:
    """The runs, in lists that share a key."""
    parts = collections.defaultdict(list)
    for run in runs:
        parts[key(run)].append(run)
    return list(parts.values())


def group(runs: Sequence[StoredRun], notes: list[str]) -> list[Seeds]:
    """Group the runs by their settings.

    A backend or a folder divides them only where a seed would otherwise count twice.
    """
    folders: dict[str, str] = {}
    views: list[Callable[[StoredRun], dict[str, str]]] = [
        lambda run: essentials(run.settings),
        lambda run: {k: v for k, v in run.settings.items() if k != "train_rl.import_paths"},
        lambda run: run.settings | {FOLDER: folders[run.name], "train_rl.import_paths": "[]"},
    ]

    def divide(some: Sequence[StoredRun], depth: int) -> list[Seeds]:
        def settings(run: StoredRun) -> dict[str, str]:
            return {name: value for name, value in views[depth](run).items() if name != SEED}

        found = []
        for part in split(some, lambda run: frozenset(settings(run).items())):
            by_seed = split(part, _seed)
            if len(by_seed) < len(part) and depth + 1 < len(views):
                folders.update(_folders(part))
                pieces = divide(part, depth + 1)
                found += pieces
                if depth == 0 and any(len(piece.runs) < len(by_seed) for piece in pieces):
                    first, second, *_ = max(by_seed, key=len)
                    notes.append(
                        f"{first.name} and {second.name} have the same seed, so their group is "
                        f"divided by {', '.join(differing([p.settings for p in pieces]))}."
                    )
            else:
                found.append(Seeds(settings(part[0]), [_one_of(same, notes) for same in by_seed]))
        return found

    return divide(runs, 0)


def _seed(run: StoredRun) -> str:
    return run.settings.get(SEED, run.name)


def _folders(runs: list[StoredRun]) -> dict[str, str]:
    """Each run's source. Siblings named one by one, as by `sweep/*`, count as their parent."""
    folders = {run.name: run.source for run in runs}
    named = (run for run in runs if Path(run.source).expanduser() == Path(run.name))
    for siblings in split(named, lambda run: Path(run.name).parent):
        by_seed = split(siblings, _seed)
        if len(by_seed) > 1:
            folders |= {first.name: str(Path(first.name).parent) for first, *_ in by_seed}
    return folders


def _one_of(copies: list[StoredRun], notes: list[str]) -> StoredRun:
    """The furthest of several runs with the same settings and seed."""
    kept = max(copies, key=lambda run: (run.finished, run.metrics.steps))
    notes += [
        f"Left out {run.name}: it has the same settings and seed as {kept.name}."
        for run in copies
        if run is not kept
    ]
    return kept


def differing(settings: Sequence[dict[str, str]]) -> list[str]:
    """The names of the settings that tell the groups apart.

    Those are the ones with two values. One that only some groups have is added if it is needed.
    """
    names = list(dict.fromkeys(name for each in settings for name in each))
    chosen = [name for name in names if len({s[name] for s in settings if name in s}) > 1]

    def distinct(columns: list[str]) -> int:
        return len({tuple(each.get(name) for name in columns) for each in settings})

    for name in names:
        count = distinct(chosen)
        if count == len(settings):
            break
        if distinct([*chosen, name]) > count:
            chosen.append(name)
    return chosen
