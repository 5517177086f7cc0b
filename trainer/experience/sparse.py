"""Values that only a few places of the ring have, such as final observations."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trainer.envs.spec import Obs
from trainer.experience.storage import Layout, allocate


class SparseRows:
    """A pool of values by place, `row * n_envs + env`. It grows, and reuses freed entries."""

    def __init__(self, layout: Layout, rows: int, n_envs: int, folder: Path | None = None) -> None:
        self._n_envs = n_envs
        self._layout = layout
        self._folder = folder
        self.entries = np.zeros(rows * n_envs, np.int32)  # 0 where there is no value
        self.pool = {name: np.zeros((1, *shape), dtype) for name, (shape, dtype) in layout.items()}
        self._free: list[int] = []
        self._unused = 1  # the first entry that has never held a value

    def put(self, places: Sequence[int], values: Obs, sources: Sequence[int]) -> None:
        """Store `values[name][sources[i]]` at `places[i]`."""
        for place, source in zip(places, sources, strict=True):
            entry = self.entries[place] = self.entries[place] or self._new_entry()
            for name, pool in self.pool.items():
                pool[entry] = values[name][source]

    def put_many(self, places: np.ndarray, values: Obs) -> None:
        """Store row i of `values` at `places[i]`, which has no value yet."""
        kept = max(len(self._free) - len(places), 0)
        reused, self._free = self._free[kept:], self._free[:kept]
        first = self._reserve(len(places) - len(reused))
        entries = np.concatenate([np.array(reused, np.int64), np.arange(first, self._unused)])
        self.entries[places] = entries
        for name, pool in self.pool.items():
            pool[entries] = values[name]

    def clear_rows(self, rows: slice) -> None:
        entries = self.entries.reshape(-1, self._n_envs)[rows]
        self._free += entries[entries != 0].tolist()
        entries.fill(0)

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

    def dump(self, places: np.ndarray) -> tuple[np.ndarray, Obs]:
        """The positions in `places` that have a value, and those values."""
        hits = self.entries[places].nonzero()[0]
        return hits, {name: pool[self.entries[places[hits]]] for name, pool in self.pool.items()}

    def load(self, places: np.ndarray, dumped: tuple[np.ndarray, Obs]) -> None:
        """Replace the values of whole rows by what `dump` gave."""
        for row in (places[:: self._n_envs] // self._n_envs).tolist():
            self.clear_row(row)
        self.put(places[dumped[0]].tolist(), dumped[1], range(len(dumped[0])))

    def _new_entry(self) -> int:
        return self._free.pop() if self._free else self._reserve(1)

    def _reserve(self, count: int) -> int:
        first = self._unused
        self._unused += count
        if self._unused > len(next(iter(self.pool.values()))):
            size = self._unused + self._unused // 2 + 8
            layout = {k: ((size, *shape), dtype) for k, (shape, dtype) in self._layout.items()}
            for name, grown in allocate(layout, self._folder).items():
                grown[:first] = self.pool[name][:first]
                self.pool[name] = grown
        return first
