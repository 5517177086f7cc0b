"""A stack of frames, stored one frame a step."""

from pathlib import Path

import numpy as np

from trainer.experience.sparse import SparseRows


class FrameStacks:
    """The ring's column for a stacked leaf, in which each row holds only the newest frame.

    A stack that does not continue the one before it, as at an episode's start, is also kept whole,
    so what is read is always exactly what was written.
    """

    def __init__(self, frames: np.ndarray, depth: int, folder: Path | None = None) -> None:
        self._frames = frames
        self._depth = depth
        rows, self._n_envs, *shape = frames.shape
        layout = {"stack": ((depth, *shape), frames.dtype)}
        self.whole = SparseRows(layout, rows, self._n_envs, folder)
        self._last: np.ndarray | None = None

    def write(self, row: int, stacks: np.ndarray, continues: bool = True) -> None:
        self._frames[row] = stacks[:, -1]
        breaks = list(range(self._n_envs))
        if continues and self._last is not None:
            breaks = [
                env for env in breaks if not np.array_equal(stacks[env, :-1], self._last[env, 1:])
            ]
        self.whole.clear_row(row)
        self.whole.put([row * self._n_envs + env for env in breaks], {"stack": stacks}, breaks)
        self._last = stacks.copy()

    def fill(self, places: np.ndarray, stacks: np.ndarray) -> None:
        """Write many stacks into places that are empty."""
        self._frames.reshape(-1, *self._frames.shape[2:])[places] = stacks[:, -1]
        overlaps = (stacks[1:, :-1] == stacks[:-1, 1:]).all(tuple(range(1, stacks.ndim)))
        breaks = np.append(True, ~overlaps | (np.diff(places) != self._n_envs))
        self.whole.put_many(places[breaks], {"stack": stacks[breaks]})

    def sources(self, places: np.ndarray) -> np.ndarray:
        """The places of each stack's frames, as [stack, frame]."""
        size = len(self._frames) * self._n_envs
        return (places[:, None] - self._n_envs * np.arange(self._depth)[::-1]) % size

    def read(self, places: np.ndarray) -> np.ndarray:
        frames = self._frames.reshape(-1, *self._frames.shape[2:])
        sources = self.sources(places)
        stacks = frames.take(sources, axis=0)
        entries = self.whole.entries.take(sources)
        for i, position in zip(*entries.nonzero(), strict=True):  # the newest whole stack wins
            whole = self.whole.pool["stack"][entries[i, position]]
            stacks[i, : position + 1] = whole[-position - 1 :]
        return stacks
