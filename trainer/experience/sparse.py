"""Values that only a few places of the ring have, such as final observations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer.envs.spec import Obs
from trainer.experience.storage import Layout


class SparseRows:
    """A place is `row * n_envs + env`. The pool grows as needed and reuses freed entries."""

    def __init__(self, layout: Layout, rows: int, n_envs: int) -> None:
        self._n_envs = n_envs
        self.entries = np.zeros(rows * n_envs, np.int32)  # 0 where there is no value
        self.pool = {name: np.zeros((1, *shape), dtype) for name, (shape, dtype) in layout.items()}
        self._free: list[int] = []

    def put(self, places: Sequence[int], values: Obs, sources: Sequence[int]) -> None:
        """Store `values[name][sources[i]]` at `places[i]`."""
        for place, source in zip(places, sources, strict=True):
            entry = self.entries[place] = self.entries[place] or self._new_entry()
            for name, pool in self.pool.items():
                pool[entry] = values[name][source]

    def clear_row(self, row: int) -> None:
        entries = self.entries[row * self._n_envs : (row + 1) * self._n_envs]
        self._free += filter(None, entries.tolist())
        entries.fill(0)

    def overlay(self, places: np.ndarray, target: Obs) -> None:
        """Overwrite the rows of `target` whose places have a value."""
        entries = self.entries.take(places)
        if len(hits := entries.nonzero()[0]):
            for name, pool in self.pool.items():
                target[name][hits] = pool.take(entries[hits], axis=0)

    def dump(self, places: np.ndarray) -> Any:
        hits = self.entries[places].nonzero()[0]
        return hits, {name: pool[self.entries[places[hits]]] for name, pool in self.pool.items()}

    def load(self, places: np.ndarray, dumped: Any) -> None:
        for row in (places[:: self._n_envs] // self._n_envs).tolist():
            self.clear_row(row)
        self.put(places[dumped[0]].tolist(), dumped[1], range(len(dumped[0])))

    def _new_entry(self) -> int:
        if not self._free:
            size = len(next(iter(self.pool.values())))
            grown = size + size // 2 + 8
            for name, old in self.pool.items():
                self.pool[name] = np.zeros((grown, *old.shape[1:]), old.dtype)
                self.pool[name][:size] = old
            self._free += range(grown - 1, size - 1, -1)
        return self._free.pop()
