"""Recent observations, from which the reachability network gets its pairs."""

from typing import Any, Generic, NamedTuple

import numpy as np

from trainer.curiosity.base import Steps
from trainer.envs.spec import Obs, take
from trainer.experience.batches import Array
from trainer.experience.storage import Layout, allocate
from trainer.system.compiling import compiled

HELD_OUT_EVERY = 10  # episodes
_LONGEST_STRETCH = 40  # in multiples of the distance from which a pair is far


class Pairs(NamedTuple, Generic[Array]):
    """A batch of pairs of observations, and for each whether the two are near."""

    first: Obs
    second: Obs
    near: Array  # 1.0 or 0.0


class History:
    """A [time, env] ring. A pair is near if at most `near` steps apart, and far beyond `far`.

    Every tenth episode is held out. A very long one counts as several, so that a task that never
    ends has held-out data too.
    """

    def __init__(self, layout: Layout, n_envs: int, rows: int, near: int, far: int) -> None:
        self._n_envs = n_envs
        self._size = rows * n_envs
        self._near = near
        self._far = far
        columns = {name: ((self._size, *shape), dtype) for name, (shape, dtype) in layout.items()}
        self._obs = allocate(columns, None)
        self._age = np.zeros(self._size, np.int32)  # earlier observations of the same episode
        self._held_out = np.zeros(self._size, bool)
        self._current = np.zeros((2, n_envs), np.int64)  # steps of this episode, episodes ended
        self.end = 0  # steps added
        self.longest = 0  # the most steps that one episode had

    @property
    def episodes(self) -> int:
        return int(self._current[1].sum())

    def add(self, steps: Steps) -> None:
        flags = (flag.reshape(-1, self._n_envs) for flag in (steps.first, steps.skipped))
        age, held_out = _follow_episodes(self._current, *flags, _LONGEST_STRETCH * self._far)
        places = np.arange(self.end, self.end + len(age))[-self._size :] % self._size
        for name, column in self._obs.items():
            column[places] = steps.obs[name][-self._size :]
        self._age[places] = age[-self._size :]
        self._held_out[places] = held_out[-self._size :]
        self.end += len(age)
        self.longest = max(self.longest, int(age.max()) + 1)

    def draw(
        self, rng: np.random.Generator, batches: int, size: int, held_out: bool = False
    ) -> list[np.ndarray]:
        """For each batch, [2, size] places: near pairs, then as many far. Empty if none is far."""
        indices = np.arange(max(self.end - self._size, 0), self.end)
        places = indices % self._size
        reach = np.minimum(self._age[places], np.arange(len(places)) // self._n_envs)
        reach *= self._held_out[places] == held_out
        if reach.max(initial=0) <= self._far:
            return []
        halves = []
        for least, most in ((1, self._near), (self._far + 1, self._size)):
            later = rng.choice((reach >= least).nonzero()[0], (batches, size // 2))
            apart = rng.integers(least, np.minimum(reach[later], most), endpoint=True)
            halves.append(np.stack([places[later], places[later - apart * self._n_envs]], 1))
        pairs = np.concatenate(halves, 2)
        return list(np.where(rng.random(pairs[:, :1].shape) < 0.5, pairs, pairs[:, ::-1]))

    def read(self, places: np.ndarray) -> Pairs:
        near = np.repeat(np.array([1, 0], np.float32), places.shape[1] // 2)
        return Pairs(take(self._obs, places[0]), take(self._obs, places[1]), near)

    def state_dict(self) -> dict[str, Any]:
        return {
            "columns": [column[: self.end] for column in self._columns()],
            "current": self._current,
            "counts": (self.end, self.longest),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._current = state["current"]
        self.end, self.longest = state["counts"]
        for column, saved in zip(self._columns(), state["columns"], strict=True):
            column[: self.end] = saved

    def _columns(self) -> list[np.ndarray]:
        return [self._age, self._held_out, *self._obs.values()]


@compiled
def _follow_episodes(
    current: np.ndarray, first: np.ndarray, skipped: np.ndarray, longest: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each step's place in its episode, and whether that episode is held out."""
    age, held_out = np.zeros(first.shape, np.int32), np.zeros(first.shape, np.bool_)
    lengths, episodes = current[0], current[1]
    for t in range(first.shape[0]):
        for env in range(first.shape[1]):
            if lengths[env] and (first[t, env] or skipped[t, env] or lengths[env] == longest):
                lengths[env] = 0
                episodes[env] += 1
            age[t, env] = lengths[env]
            held_out[t, env] = (episodes[env] + env) % HELD_OUT_EVERY == 2  # so one comes early
            lengths[env] += not skipped[t, env]
    return age.ravel(), held_out.ravel()
