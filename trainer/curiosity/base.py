"""What every bonus is, and all that the trainer does for one."""

import dataclasses
import math
import os
from collections.abc import Sequence
from typing import Annotated, ClassVar, Generic, NamedTuple, SupportsFloat

import numpy as np
from torch import nn

from trainer.accelerate.nests import map_nest
from trainer.algorithms.core.learner import Learner, Metrics, Setup, Sizes
from trainer.config.setting_types import FIXED, Count, CountOrZero, Reference, Scheduled
from trainer.envs.spec import Obs
from trainer.errors import ConfigError
from trainer.experience.batches import Array
from trainer.networks.encoders import Features
from trainer.networks.layers import Activation, mlp
from trainer.networks.observations import Normalizer, Reader


class Steps(NamedTuple, Generic[Array]):
    """Steps of a rollout, each [time * env, ...]: arrays, or in `update` a batch of tensors."""

    obs: Obs
    action: Array
    next_obs: Obs  # where an episode ended, its final observation
    first: Array  # of an episode
    last: Array  # terminated, truncated or skipped
    skipped: Array  # not a transition: the environment was resetting

    def take(self, rows: np.ndarray) -> "Steps[Array]":
        """These rows of every field."""
        return map_nest(lambda array: array.take(rows, 0), self)


class Curiosity(Learner):
    """The base of reward bonuses, which `train_rl.curiosity` adds to an on-policy run.

    A subclass defines `bonus`, and if it has networks `build` and `update`. It learns beside the
    agent, and like an algorithm has checked settings, a captured `update` and `infer`, and state
    that is found by attribute. Its clock counts its own gradient steps. docs/extending.md has an
    example.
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
        """Train on the rollout, after `bonus`. By default that is one pass of `update`."""
        rows = (~steps.skipped).nonzero()[0]
        if not len(rows) or type(self).update is Learner.update:
            return None
        size = min(self.batch_size, len(steps.skipped))
        count = math.ceil(len(rows) / size)  # The last batch is filled up from the first.
        for batch in np.resize(self.rng.permutation(rows), (count, size)):
            self.update(steps.take(batch))
        return None

    def make_embedding(self) -> nn.Sequential:
        """A new network from observations to [batch, embedding_size]."""
        features = Features(self.reader, self.encoder)
        return nn.Sequential(features, *self.make_mlp(features.size, self.embedding_size))

    def make_mlp(self, inputs: int, outputs: int) -> nn.Sequential:
        """A new perceptron, with the hidden layers of `hidden_sizes` and `activation`."""
        sizes = [inputs, *self.hidden_sizes]
        return nn.Sequential(*mlp(sizes, self.activation), nn.Linear(sizes[-1], outputs))

    def log(self, name: str, value: SupportsFloat) -> None:
        """Add a value to the epoch's mean under `curiosity/<name>`."""
        self.setup.means.add(f"curiosity/{name}", float(value))

    @property
    def reader(self) -> Reader:
        """The module that turns observations into floats, normalised as the policy's are."""
        if "_reader" not in self._modules:
            normalizer = Normalizer(self.spec, self.setup.normalize_observations)
            try:
                planes = self.setup.conventions.convolves_planes
                self._reader = Reader(self.spec, normalizer, self.keys, planes)
            except ConfigError as error:
                problem = error.message.removeprefix("actor_keys or critic_keys: ")
                self.refuse(f"cannot read the observation: {problem.rstrip('.')}", "keys")
        return self._reader
