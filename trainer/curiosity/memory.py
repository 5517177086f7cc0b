"""Each environment's episodic memory, and a rollout's similarity to it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from trainer.curiosity.base import Steps
from trainer.envs.spec import Obs, take
from trainer.experience.storage import Layout, allocate
from trainer.system.compiling import compiled

Embed = Callable[[Obs], np.ndarray]
Compare = Callable[[np.ndarray, np.ndarray], np.ndarray]  # [env, m, e], [env, t, e] to [env, t, m]


class EpisodicMemory:
    """Up to `capacity` embeddings for each environment, beside the observations that gave them.

    What a step is compared with depends on the steps before it. So a `block` of steps is compared,
    in one batch, with the memory and with itself, and a scan then reads the scores that count.
    """

    def __init__(
        self,
        layout: Layout,
        shape: tuple[int, int, int],  # environments, capacity, embedding size
        percentile: float,
        threshold: float,
        block: int,
    ) -> None:
        self._n_envs, self._capacity, _ = shape
        self._quantile = percentile / 100
        self._threshold = threshold
        self._block = block
        slots = self._n_envs * self._capacity
        self._obs = allocate({k: ((slots, *s), dtype) for k, (s, dtype) in layout.items()}, None)
        self.embeddings = np.zeros(shape, np.float32)
        self.sizes = np.zeros(self._n_envs, np.int64)

    def visit(
        self, steps: Steps, embed: Embed, compare: Compare, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each step, the similarity of what it reached, and the memory's size at the time."""
        first, last = (flag.reshape(-1, self._n_envs) for flag in (steps.first, steps.last))
        self.sizes[first[0]] = 0  # a resumed run may have cut an episode short
        reached = embed(steps.next_obs).reshape(*last.shape, -1).swapaxes(0, 1)
        victims = rng.integers(self._capacity, size=last.shape)
        origins = np.full(self.embeddings.shape[:2], -1)  # the time of each slot's new entry
        results = np.zeros((2, *last.shape), np.float32)
        memory = self.embeddings, self.sizes, origins
        for start in range(0, len(last), self._block):
            times = slice(start, start + self._block)
            width = max(1 << int(self.sizes.max()).bit_length(), 16)  # so that few graphs serve
            block = np.ascontiguousarray(reached[:, times])
            logits = compare(np.concatenate([self.embeddings[:, :width], block], 1), block)
            rule = victims, self._quantile, self._threshold
            _scan(logits, block, start, last, *memory, *rule, results)
        envs, slots = (origins >= 0).nonzero()
        rows = origins[envs, slots] * self._n_envs + envs
        for name, column in self._obs.items():
            column[envs * self._capacity + slots] = steps.next_obs[name][rows]
        return results[0].ravel(), results[1].ravel()

    def embed_again(self, embed: Embed) -> None:
        """Embed the stored observations anew, after the network has changed."""
        if self.sizes.any():
            self.embeddings[self._filled()] = embed(self._stored())

    def state_dict(self) -> dict[str, Any]:
        embeddings = self.embeddings[self._filled()]
        return {"sizes": self.sizes, "embeddings": embeddings, "obs": self._stored()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sizes = state["sizes"]
        self.embeddings[self._filled()] = state["embeddings"]
        for name, column in self._obs.items():
            column[self._filled().ravel()] = state["obs"][name]

    def _filled(self) -> np.ndarray:
        return np.arange(self._capacity) < self.sizes[:, None]

    def _stored(self) -> Obs:
        return take(self._obs, self._filled().ravel().nonzero()[0])


@compiled
def _scan(
    logits: np.ndarray,
    block: np.ndarray,
    start: int,
    last: np.ndarray,
    embeddings: np.ndarray,
    sizes: np.ndarray,
    origins: np.ndarray,
    victims: np.ndarray,
    quantile: float,
    threshold: float,
    results: np.ndarray,
) -> None:
    """Go through a block's steps in order: score each, and store it if it is new.

    `logits` is [env, step, candidate]: the memory's first slots, and then the block's steps.
    """
    n_envs, length, candidates = logits.shape
    capacity = embeddings.shape[1]
    highest = np.empty(capacity, np.float32)
    for env in range(n_envs):
        columns = np.arange(capacity)  # of `logits`, for each slot
        for step in range(length):
            t, size = start + step, sizes[env]
            results[1, t, env] = size
            if last[t, env]:
                sizes[env] = 0
                continue
            similarity = _quantile(logits[env, step], columns[:size], quantile, highest)
            results[0, t, env] = similarity
            if similarity < threshold:
                slot = size if size < capacity else victims[t, env]
                sizes[env] = min(size + 1, capacity)
                embeddings[env, slot], origins[env, slot] = block[env, step], t
                columns[slot] = candidates - length + step


@compiled
def _quantile(logits: np.ndarray, columns: np.ndarray, q: float, highest: np.ndarray) -> float:
    """`np.quantile(sigmoid(logits[columns]), q)`, or 0 of nothing. It sorts only what is above."""
    if not len(columns):
        return 0.0
    position = q * (len(columns) - 1)
    kept = len(columns) - int(position)
    highest[:kept] = -np.inf
    for column in columns:
        value, place = logits[column], kept - 1
        if value > highest[place]:
            while place and value > highest[place - 1]:
                highest[place] = highest[place - 1]
                place -= 1
            highest[place] = value
    below = 1 / (1 + np.exp(-highest[kept - 1]))
    above = 1 / (1 + np.exp(-highest[max(kept - 2, 0)]))
    return below + (position - int(position)) * (above - below)
