"""Ways to choose transitions for a batch."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import gin
import numpy as np

from trainer.config.setting_types import Count, checked
from trainer.envs.spec import EnvSpec
from trainer.errors import ConfigError, RunError
from trainer.experience.batches import Batch
from trainer.experience.returns import steps_to_episode_end
from trainer.experience.ring import Experience


class _RunAccess(Protocol):
    with_env: Callable[..., Any] | None


class Replaying(Protocol):
    """What a sampler may read of the algorithm that uses it."""

    rng: np.random.Generator
    spec: EnvSpec
    gamma: float
    return_steps: int
    batch_size: int

    @property
    def setup(self) -> _RunAccess: ...


@gin.configurable(module="trainer")
class Uniform:
    """The sampler that draws every stored transition equally, with replacement.

    It is the base of the other samplers, which override `choose` or `sample`.
    """

    depends_on_length = False  # whether `sample` reads `progress`

    def prepare(self, algorithm: Replaying) -> None:
        """Take what it needs from the algorithm. Called once, before training."""
        self.rng = algorithm.rng
        self.set_horizon(algorithm.gamma, algorithm.return_steps)

    def set_horizon(self, gamma: float, return_steps: int) -> None:
        """Take the discount, and the number of steps whose rewards a transition sums."""
        self.gamma = gamma
        self.return_steps = return_steps

    def sample(self, experience: Experience, size: int, progress: float = 0.0) -> Batch:
        """A batch of `size` transitions. `progress` is the share of the run that is done."""
        return experience.batch(self.choose(experience, size), self.gamma, self.return_steps)

    def choose(self, experience: Experience, size: int) -> np.ndarray:
        """The indices of `size` transitions, none of them skipped."""
        indices = (self.rng.random(size) * len(experience)).astype(np.int64) + experience.start
        while experience.any_skipped and (bad := experience.column("skipped", indices)).any():
            indices[bad] = self.rng.integers(experience.start, experience.end, bad.sum())
        return indices

    def report(self, indices: np.ndarray, errors: np.ndarray) -> None:
        """Take note of each transition's absolute TD error, after its update."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class Batches(Iterator[Any]):
    """An iterator of batches, which can give several at once to a compiled loop of updates.

    `read(first, count)` is so many of them as one batch, and the first `equal` have one size.
    """

    def __init__(self, read: Callable[[int, int], Any], count: int, equal: int) -> None:
        self._read = read
        self._count = count
        self._equal = equal
        self._taken = 0

    def __next__(self) -> Any:
        if self._taken == self._count:
            raise StopIteration
        return self.take(1)

    @property
    def alike(self) -> int:
        """How many of the next batches have the size of the latest."""
        return max(self._equal - self._taken, 0)

    def take(self, count: int) -> Any:
        """The next batches, one after another in a single one."""
        self._taken += count
        return self._read(self._taken - count, count)


def shuffled(
    rows: np.ndarray, size: int, rng: np.random.Generator, read: Callable[[np.ndarray], Any]
) -> Batches:
    """Each row once, in batches. A single row left over has no spread, so it joins the last."""
    if size < len(rows):
        rows = rng.permutation(rows)
    equal, left_over = divmod(len(rows), size)
    if left_over == 1 and equal:
        equal -= 1
    total = equal + (left_over > 0)

    def read_batches(first: int, count: int) -> Any:
        end = (first + count) * size if first < equal else len(rows)
        return read(rows[first * size : end])

    return Batches(read_batches, total, equal)


@gin.configurable(module="trainer")
class WithoutReplacement(Uniform):
    """A sampler that draws each stored transition once, in random order, before any twice."""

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
    """A sampler of runs of `length` consecutive steps, each inside one episode.

    A batch reshapes to [slice, length], so `length` must divide `batch_size`.
    """

    _ATTEMPTS = 1000

    @checked
    def __init__(self, length: Count = 8) -> None:
        self.length = length

    def prepare(self, algorithm: Replaying) -> None:
        super().prepare(algorithm)
        if algorithm.batch_size % self.length:
            raise ConfigError(
                f"batch_size ({algorithm.batch_size}) must be a multiple of Slices.length "
                f"({self.length}).",
                "Slices.length",
            )

    def choose(self, experience: Experience, size: int) -> np.ndarray:
        starts = np.zeros(0, np.int64)
        flags = experience.terminated, experience.truncated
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


class Windows(Uniform):
    """A sampler of runs of `length` consecutive steps of one environment, for a policy's memory.

    A batch reshapes to [length, window]. A window goes on past the end of an episode, so that
    short episodes, and the last steps of any, are drawn as often as the rest. A row that is no
    transition, or would lie beyond the newest one, has a weight of 0.
    """

    def __init__(self, length: int) -> None:
        self.length = length

    def sample(self, experience: Experience, size: int, progress: float = 0.0) -> Batch:
        n_envs = experience.n_envs
        starts = self.choose(experience, size // self.length)
        indices = starts + n_envs * np.arange(self.length)[:, None]
        is_real = (indices < experience.end).ravel()
        indices = np.minimum(indices, experience.end - n_envs + starts % n_envs).ravel()
        if experience.any_skipped:
            is_real &= ~experience.column("skipped", indices)
        return experience.batch(indices, self.gamma, self.return_steps, is_real.astype(np.float32))
