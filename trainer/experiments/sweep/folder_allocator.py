"""Give each run of a sweep its folder, among those that earlier sweeps have left.

A new folder's name follows from the run's settings alone. So jobs that share the sweep's folder
need no lock between them, and a changed config cannot land in an earlier run's folder.
"""

import collections
import hashlib
import itertools
import json
import math
from collections.abc import Collection, Iterator
from pathlib import Path

from trainer.config.setting_changes import setting_changes, with_later_settings
from trainer.errors import ConfigError
from trainer.experiments.jobs.job import Description
from trainer.experiments.records import LENGTH, SEED, essentials, literal
from trainer.storage.folder import written_settings


class FolderAllocator:
    """Chooses the folders of a sweep's runs.

    `labels` are those of all its runs, and `varied` the settings in its grid.
    """

    def __init__(self, folder: Path, labels: Collection[str], varied: Collection[str]) -> None:
        self._folder = folder
        self._varied = varied
        try:
            found = {path: written_settings(path) for path in sorted(folder.glob("*/"))}
        except OSError as error:
            raise ConfigError(f"Cannot read {error.filename} ({error.strerror}).") from None
        self.stored = {
            path: with_later_settings(settings) for path, settings in found.items() if settings
        }
        self.taken: set[Path] = set()
        self._by_label = collections.defaultdict(list)
        self._of_other_grids = collections.defaultdict(list)  # by digest
        for path, settings in self.stored.items():
            label = path.name.rpartition("_")[0]
            self._by_label[label].append(path)
            if label not in labels:
                self._of_other_grids[self.digest(settings)].append(path)

    def digest(self, settings: dict[str, str]) -> str:
        """A hash of the settings that tell this run from others."""
        text = json.dumps(self._identity(settings), sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()

    def allocate(self, label: str, description: Description, seed: int, may_extend: bool) -> Path:
        """The folder that holds this run, or a shorter form of it, or else a new one."""
        settings = description.settings | {SEED: str(seed)}
        candidates = self._candidates(label, settings, description.users, may_extend)
        chosen = next(path for path in candidates if path not in self.taken)
        self.taken.add(chosen)
        return chosen

    def _candidates(
        self, label: str, settings: dict[str, str], users: list[str], may_extend: bool
    ) -> Iterator[Path]:
        """The folders that would suit a run, best first. There is no end to them."""
        digest = self.digest(settings)
        differences = {
            path: self._differences(settings, users, self.stored[path])
            for path in self._by_label[label]
        }
        yield from (path for path, names in differences.items() if not names)
        yield from self._of_other_grids[digest]
        if may_extend:
            for path, names in differences.items():
                if names <= set(LENGTH) and _is_shorter(self.stored[path], settings):
                    yield path
        for number in itertools.count():
            path = self._folder / f"{label}_{digest[:6]}{number or ''}"
            if path not in self.stored:
                yield path

    def _identity(self, settings: dict[str, str]) -> dict[str, str]:
        return essentials(settings) | {k: v for k, v in settings.items() if k in self._varied}

    def _differences(
        self, settings: dict[str, str], users: list[str], stored: dict[str, str]
    ) -> set[str]:
        """The names of the settings in which a stored run differs.

        One of ours that it lacks does not count: that setting is new in this release.
        """
        new = self._identity(settings)
        old = self._identity(stored)
        return set(setting_changes(old, new, lambda name: name in stored or name in users))


def _is_shorter(stored: dict[str, str], settings: dict[str, str]) -> bool:
    """Whether both runs have an end, and no limit of the stored one is the higher."""
    old = [literal(stored.get(name)) or math.inf for name in LENGTH]
    new = [literal(settings.get(name)) or math.inf for name in LENGTH]
    if math.inf in (min(old), min(new)):
        return False
    return all(before <= now for before, now in zip(old, new, strict=True))
