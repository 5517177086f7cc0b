"""Ways to choose transitions for a batch."""

from collections.abc import Iterator
from typing import Any

import gin
import numpy as np

from trainer.config.setting_types import Count, checked
from trainer.errors import ConfigError, RunError
from trainer.experience.returns import steps_to_episode_end
from trainer.experience.ring import Batch, Experience


@gin.configurable(module="trainer")
class Uniform:
    """Every stored transition equally, with replacement. The base of the other samplers."""

    depends_on_length = False  # whether `sample` reads `progress`

    def prepare(self, algorithm: Any) -> None:
        """Called once, before training, with the algorithm that will use it."""
        self.rng: np.random.Generator = algorithm.rng
        self.gamma, self.return_steps = algorithm.gamma, algorithm.return_steps

    def sample(self, experience: Experience, size: int, progress: float = 0.0) -> Batch:
        """`progress` is the share of the run that is done."""
        return experience.batch(self.choose(experience, size), self.gamma, self.return_steps)

    def choose(self, experience: Experience, size: int) -> np.ndarray:
        indices = (self.rng.random(size) * len(experience)).astype(np.int64) + experience.start
        while experience.any_skipped and (bad := experience.column("skipped", indices)).any():
            indices[bad] = self.rng.integers(experience.start, experience.end, bad.sum())
        return indices

    def report(self, indices: np.ndarray, errors: np.ndarray) -> None:
        """Told each transition's absolute TD error after its update."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def shuffled(rows: np.ndarray, size: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Each row once, in batches. A single row left over has no spread, so it joins the last."""
    rows = rng.permutation(rows) if size < len(rows) else rows
    for start in range(0, max(len(rows) - (size > 1), 1), size):
        yield rows[start : start + size + (size > 1 and start + size + 1 == len(rows))]


@gin.configurable(module="trainer")
class WithoutReplacement(Uniform):
    """Each stored transition once, in random order, before any is repeated."""

    def __init__(self) -> None:
        self._queue = np.zeros(0, np.int64)

    def choose(self, experience: Experience, size: int) -> np.ndarray:
        chosen = self._queue[:0]
        while len(chosen) < size:
            if not len(self._queue):
                self._queue = experience.start + self.rng.permutation(len(experience))
            taken, self._queue = np.split(self._queue, [size - len(chosen)])
            usable = (taken >= experience.start) & ~experience.column("skipped", taken)
            chosen = np.concatenate([chosen, taken[usable]])
        return chosen

    def state_dict(self) -> dict[str, Any]:
        return {"_queue": self._queue}


@gin.configurable(module="trainer")
class Slices(Uniform):
    """Runs of `length` consecutive steps of one episode. A batch reshapes to [slices, length]."""

    _ATTEMPTS = 1000

    @checked
    def __init__(self, length: Count = 8) -> None:
        self.length = length

    def prepare(self, algorithm: Any) -> None:
        super().prepare(algorithm)
        if algorithm.batch_size % self.length:
            raise ConfigError(
                f"batch_size ({algorithm.batch_size}) must be a multiple of Slices.length "
                f"({self.length}).",
                "Slices.length",
            )

    def choose(self, experience: Experience, size: int) -> np.ndarray:
        starts, flags = np.zeros(0, np.int64), (experience.terminated, experience.truncated)
        for _ in range(self._ATTEMPTS):
            drawn = super().choose(experience, size)
            room = steps_to_episode_end(drawn, experience.end, *flags, self.length - 1)
            starts = np.concatenate([starts, drawn[room == self.length - 1]])[: size // self.length]
            if len(starts) * self.length == size:
                return (starts[:, None] + np.arange(self.length) * experience.n_envs).ravel()
        raise RunError(
            f"Hardly any stored episode has Slices.length = {self.length} steps. Lower it, or "
            "raise learning_starts."
        )
