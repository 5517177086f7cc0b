"""What every bonus is, and all that the trainer does for one."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
from torch import nn

from trainer.algorithms.core.learner import Learner, Metrics, Setup, Sizes
from trainer.config.setting_types import FIXED, Count, CountOrZero, Reference, Scheduled
from trainer.envs.spec import Obs, take
from trainer.errors import ConfigError
from trainer.networks.encoders import Features
from trainer.networks.layers import Activation, mlp
from trainer.networks.observations import Normalizer, Reader


class Steps(NamedTuple):
    """Steps of a rollout, each [time * env, ...]: arrays, or in `update` a batch of tensors."""

    obs: Obs
    action: Any
    next_obs: Obs  # where an episode ended, its final observation
    first: Any  # of an episode
    last: Any  # terminated, truncated or skipped
    skipped: Any  # not a transition: the environment was resetting

    def take(self, rows: np.ndarray) -> "Steps":
        obs, next_obs = take(self.obs, rows), take(self.next_obs, rows)
        return Steps(obs, self.action[rows], next_obs, *[flag[rows] for flag in self[3:]])


class Curiosity(Learner):
    """Subclasses define `bonus`, and if they have networks `build` and `update`.

    It learns beside the agent, and like an algorithm has checked settings, a captured `update` and
    `infer`, and state that is found by attribute. Its clock counts its own gradient steps.
    """

    chosen_by: ClassVar[str] = "train_rl.curiosity"

    setup: Setup = dataclasses.field(kw_only=False)
    scale: Scheduled = 1.0
    warmup_steps: CountOrZero = 0  # environment steps with no bonus
    load_from: str | os.PathLike | None = None  # a run whose networks are taken, and frozen
    learning_rate: Scheduled = 1e-3
    optimizer_class: Annotated[Reference | None, FIXED] = None  # None is trainer.Optimizer
    optimizer_kwargs: Annotated[dict | None, FIXED] = None
    batch_size: Count = 512
    hidden_sizes: Sizes = (64,)
    embedding_size: Annotated[Count, FIXED] = 32
    activation: Annotated[Activation, FIXED] = "relu"
    encoder: Annotated[Reference | None, FIXED] = None
    keys: Annotated[Sequence[str | int] | None, FIXED] = None

    def build(self) -> None:
        """Make any networks and optimisers."""

    def bonus(self, steps: Steps) -> np.ndarray:
        """A number for each step, which the trainer scales. Called once for each rollout."""
        raise NotImplementedError

    def learn(self, steps: Steps) -> Metrics | None:
        """Called after `bonus`. By default, one pass of `update` over the rollout."""
        rows = (~steps.skipped).nonzero()[0]
        if len(rows) and type(self).update is not Learner.update:
            size = min(self.batch_size, len(steps.skipped))
            for batch in np.resize(self.rng.permutation(rows), (-(-len(rows) // size), size)):
                self.update(steps.take(batch))
        return None

    def make_embedding(self) -> nn.Sequential:
        """A new network from observations to [batch, embedding_size]."""
        features = Features(self.reader, self.encoder)
        return nn.Sequential(features, *self.make_mlp(features.size, self.embedding_size))

    def make_mlp(self, inputs: int, outputs: int) -> nn.Sequential:
        sizes = [inputs, *self.hidden_sizes]
        return nn.Sequential(*mlp(sizes, self.activation), nn.Linear(sizes[-1], outputs))

    def log(self, name: str, value: Any) -> None:
        self.setup.means.add(f"curiosity/{name}", float(value))

    @property
    def reader(self) -> Reader:
        """Turns raw observations into floats. Its statistics follow the policy's until frozen."""
        if "_reader" not in self._modules:
            normalizer = Normalizer(self.spec, self.setup.normalize_observations)
            try:
                self._reader = Reader(self.spec, normalizer, self.keys)
            except ConfigError as error:
                problem = error.message.removeprefix("actor_keys or critic_keys: ")
                self.refuse(f"cannot read the observation: {problem.rstrip('.')}", "keys")
        return self._reader
