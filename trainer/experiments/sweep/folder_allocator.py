"""Give each run of a sweep its folder, among those that earlier sweeps have left.

A new folder's name follows from the run's settings alone. So jobs that share the sweep's folder
need no lock between them, and a changed config cannot land in an earlier run's folder.
"""

import collections
import hashlib
import itertools
import json
import math
from collections.abc import Collection
from pathlib import Path

from trainer.errors import ConfigError
from trainer.experiments.jobs.job import Description
from trainer.experiments.records import LENGTH, SEED, essentials, literal
from trainer.storage.folder import written_settings


class FolderAllocator:
    """`labels` are those of all the sweep's runs, and `varied` the settings in its grid."""

    def __init__(self, folder: Path, labels: Collection[str], varied: Collection[str]) -> None:
        self._folder, self._varied = folder, varied
        try:
            found = {path: written_settings(path) for path in sorted(folder.glob("*/"))}
        except OSError as error:
            raise ConfigError(f"Cannot read {error.filename} ({error.strerror}).") from None
        self.stored = {path: settings for path, settings in found.items() if settings}
        self.taken: set[Path] = set()
        self._by_label = collections.defaultdict(list)
        self._of_other_grids = collections.defaultdict(list)  # by digest
        for path, settings in self.stored.items():
            self._by_label[label := path.name.rpartition("_")[0]].append(path)
            if label not in labels:
                self._of_other_grids[self.digest(settings)].append(path)

    def digest(self, settings: dict[str, str]) -> str:
        text = json.dumps(self._identity(settings), sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()

    def place(self, label: str, description: Description, seed: int, may_extend: bool) -> Path:
        """The folder that holds this run, or a shorter form of it, or else a new one."""
        settings = description.settings | {SEED: str(seed)}
        differing = {
            path: self._differences(settings, description.users, self.stored[path])
            for path in self._by_label[label]
        }
        names = (f"{label}_{self.digest(settings)[:6]}{n or ''}" for n in itertools.count())
        choices = itertools.chain(
            (path for path, names in differing.items() if not names),
            self._of_other_grids[self.digest(settings)],
            (
                path
                for path, names in differing.items()
                if may_extend and names <= set(LENGTH) and _is_shorter(self.stored[path], settings)
            ),
            (path for name in names if (path := self._folder / name) not in self.stored),
        )
        self.taken.add(chosen := next(path for path in choices if path not in self.taken))
        return chosen

    def _identity(self, settings: dict[str, str]) -> dict[str, str]:
        return essentials(settings) | {k: v for k, v in settings.items() if k in self._varied}

    def _differences(
        self, settings: dict[str, str], users: list[str], stored: dict[str, str]
    ) -> set[str]:
        """One of our settings is missing from a stored run only if it is new in this release."""
        new, old = self._identity(settings), self._identity(stored)
        return {
            name
            for name in new | old
            if new.get(name) != old.get(name) and (name in stored or name in users)
        }


def _is_shorter(stored: dict[str, str], settings: dict[str, str]) -> bool:
    old, new = ([literal(s.get(name)) or math.inf for name in LENGTH] for s in (stored, settings))
    return min(old) < math.inf and min(new) < math.inf and all(map(lambda a, b: a <= b, old, new))
