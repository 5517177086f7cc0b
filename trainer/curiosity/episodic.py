"""Episodic curiosity through reachability (Savinov et al., 2019)."""

import math
from typing import Annotated, Literal

import numpy as np
import torch
import torch.nn.functional as F
from absl import logging
from torch import Tensor, nn

from trainer.algorithms.core.learner import Metrics, configurable
from trainer.config.setting_types import FIXED, Count, CountOrZero, Fraction, Range, Scheduled
from trainer.curiosity.base import Curiosity, Steps
from trainer.curiosity.comparators import Concatenated, Distance
from trainer.curiosity.memory import EpisodicMemory
from trainer.curiosity.pairs import History, Pairs
from trainer.envs.spec import Obs
from trainer.envs.suites import step_limit
from trainer.experience.storage import Layout

_HISTORY_STEPS = 163_840
_HISTORY_BYTES = 256 << 20
_LONGEST_BLOCK = 32  # steps that are compared with the memory at once
_BLOCK_FLOATS = 1 << 23
_EPISODES_TO_JUDGE = 100  # before episodes are found to be too short
_HELD_OUT_PAIRS = 512


@configurable()
class EpisodicCuriosity(Curiosity):
    """Episodic curiosity (Savinov et al., 2019), a bonus for getting far from where one has been.

    A network learns whether two observations are at most `k` steps apart. An observation earns a
    bonus if it is far from those in the episode's memory, which noise on a screen does not make it.
    Choose it with `train_rl.curiosity = @EpisodicCuriosity`. docs/curiosity.md lists its settings.
    """

    scale: Scheduled = 0.03
    offset: float = 0.5
    k: Count = 5  # steps within which an observation is reachable
    gap: Annotated[float, Range(1)] = 5.0  # and beyond gap × k, it is not
    comparator: Annotated[Literal["distance", "mlp"], FIXED] = "distance"
    memory_size: Annotated[int, Range(1, 10_000)] = 200
    percentile: Annotated[float, Range(0, 100)] = 90.0
    similarity_threshold: Fraction = 0.5  # below it, an observation is stored
    warmup_steps: CountOrZero = 16_384
    history_size: Count | None = None  # environment steps
    train_every: Count = 8192  # environment steps
    gradient_steps: Count = 16
    batch_size: Annotated[int, Range(2)] = 512  # pairs

    def build(self) -> None:
        self.embedding = self.make_embedding()
        self.compare: Distance | Concatenated = (
            Distance()
            if self.comparator == "distance"
            else Concatenated(self.make_mlp(2 * self.embedding_size, 1))
        )
        networks = nn.ModuleList([self.embedding, self.compare])
        # A distance gives the last bias no gradient but rounding, which a tiny eps would magnify.
        self.default_eps = 1e-5
        self.optimizer = self.make_optimizer(networks.parameters())

        layout = {name: self.spec.observation_layout()[name] for name in self.reader.names}
        shape = self.n_envs, self.memory_size, self.embedding_size
        block = _BLOCK_FLOATS // (self.n_envs * self.memory_size * self.compare.width)
        block = min(max(block, 1), _LONGEST_BLOCK)
        self.memory = EpisodicMemory(
            layout, shape, self.percentile, self.similarity_threshold, block
        )
        self._far = math.floor(self.gap * self.k)
        self._trained_at = 0
        self._has_warned = False
        if self.load_from is None:
            self.history = History(layout, self.n_envs, self._rows(layout), self.k, self._far)
            limit = self.setup.with_env and self.setup.with_env(step_limit)
            if limit and limit < self._far + 2:
                self._refuse_episodes(f"this environment's end after {limit}")

    def bonus(self, steps: Steps) -> np.ndarray:
        """β − C(M, e), where C is a percentile of the comparator's scores over the memory M."""
        similarity, sizes = self.memory.visit(steps, self._embed, self._compare, self.rng)
        self.log("memory_size", sizes.mean())
        is_trained = self.setup.clock.gradient_steps > 0
        return (self.offset - similarity) * is_trained

    def learn(self, steps: Steps) -> None:
        history = self.history
        history.add(steps)
        self._check_episodes()
        if history.end - self._trained_at < self.train_every:
            return
        self._trained_at = history.end
        batches = history.draw(self.rng, self.gradient_steps, self.batch_size)
        if not batches and history.episodes >= _EPISODES_TO_JUDGE and not self._has_warned:
            logging.warning(
                "The latest episodes are too short to hold a negative pair. Until they are longer, "
                "the reachability network %s.",
                "stays as it is" if self.setup.clock.gradient_steps else "gives no bonus",
            )
            self._has_warned = True
        for places in batches:
            self.update(history.read(places))
        self.memory.embed_again(self._embed)
        for places in history.draw(self.rng, 1, _HELD_OUT_PAIRS, held_out=True):
            pairs = history.read(places)
            self.log("accuracy", np.mean((self.infer(self._logits, pairs) > 0) == pairs.near))

    def update(self, pairs: Pairs) -> Metrics:
        """Logistic regression: are the two observations at most k steps apart?"""
        logits = self._logits(pairs)
        loss = (F.softplus(logits) - pairs.near * logits).mean()
        self.optimizer.step(loss)
        return {"curiosity/loss": loss}

    def _logits(self, pairs: Pairs) -> Tensor:
        both = {name: torch.cat([leaf, pairs.second[name]]) for name, leaf in pairs.first.items()}
        return self.compare(*self.embedding(both).chunk(2))

    def _embed(self, obs: Obs) -> np.ndarray:
        return self.infer(self.embedding.forward, {name: obs[name] for name in self.reader.names})

    def _compare(self, stored: np.ndarray, current: np.ndarray) -> np.ndarray:
        return self.infer(self.compare.table, stored, current)

    def _rows(self, layout: Layout) -> int:
        """The vector steps in the history. Left to choose, it keeps less of large observations."""
        size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout.values())
        needed = self._far + 2
        if self.history_size is None:
            return max(min(_HISTORY_STEPS, _HISTORY_BYTES // size) // self.n_envs, 2 * needed)
        if self.history_size < needed * self.n_envs:
            self.refuse(
                f"needs a history_size of at least {needed * self.n_envs:,}, for {self.n_envs} "
                "environments to hold two observations more than gap * k steps apart",
                "history_size",
            )
        return self.history_size // self.n_envs

    def _check_episodes(self) -> None:
        history, needed = self.history, self._far + 2
        # The shortest episodes are the first to end, so the others are given time.
        can_judge = (
            history.episodes >= _EPISODES_TO_JUDGE and history.end >= 4 * needed * self.n_envs
        )
        if can_judge and history.longest < needed:
            self._refuse_episodes(f"the longest of {history.episodes:,} had {history.longest}")

    def _refuse_episodes(self, found: str) -> None:
        self.refuse(
            f"finds the episodes too short. A negative pair is more than gap * k = {self._far} "
            f"steps apart, which takes an episode of {self._far + 2} steps, and {found}. Lower k "
            "or gap, or use @RND or @ICM",
            "k",
        )
