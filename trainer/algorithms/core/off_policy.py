"""What the replay-based algorithms share: the buffer, its sampler, and when to update."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from torch import Tensor

from trainer.algorithms.core.algorithm import Algorithm
from trainer.algorithms.core.clock import Clock
from trainer.algorithms.core.device_replay import DeviceObservations
from trainer.algorithms.core.learner import Metrics, Sizes
from trainer.config.setting_types import FIXED, Count, CountOrZero, Fraction, Reference, convert
from trainer.experience.batches import Batch
from trainer.experience.hindsight import Hindsight
from trainer.experience.ring import Experience
from trainer.experience.samplers import Batches, Uniform
from trainer.experience.storage import is_large
from trainer.networks.critics import RecurrentFeatures
from trainer.networks.layers import Activation

# What gin may not bind in an algorithm that never collects.
NOT_OFFLINE = ["buffer_size", "learning_starts", "train_freq", "gradient_steps"]


def critic_metrics(loss: Tensor, q: Tensor, y: Tensor) -> Metrics:
    """What an update returns about its critics: the loss, the mean value and each row's TD error.

    `q` is [critic, batch], and its target `y` is [batch].
    """
    return {"loss/critic": loss, "diagnostics/q": q.mean(), "td_error": (q - y).abs().mean(0)}


class OffPolicy(Algorithm):
    """The base of algorithms that learn from replay or from a dataset.

    A subclass defines `build`, which makes `self.policy`, any critics and the optimisers, and
    `update(batch)`, which takes one gradient step on a `Batch` and returns what is logged. If that
    includes a 'td_error' for each row, a prioritised sampler learns of it. Annotated attributes of
    the subclass are settings, as those below are. docs/extending.md has an example.
    """

    hidden_sizes: Sizes = (256, 256)
    activation: Annotated[Activation, FIXED] = "relu"
    buffer_size: Annotated[Count, FIXED] = 1_000_000
    batch_size: Count = 256
    learning_starts: CountOrZero = 100  # environment steps of random actions
    train_freq: Annotated[Count, FIXED] = 1  # vector steps
    gradient_steps: CountOrZero | Literal[-1] | None = None  # after each; -1 is one for each step
    tau: Fraction = 0.005
    return_steps: Count = 1
    sampler: Annotated[Any, FIXED] = None
    storage: Literal["memory", "disk"] = "memory"

    updates_per_step: ClassVar[float] = 1.0  # as published; used where gradient_steps is None
    offline: ClassVar[bool] = False
    needs_box_actions: ClassVar[bool] = False  # so a dataset's floats are never read as choices

    @classmethod
    def is_offline(cls, settings: Mapping[str, Any]) -> bool:
        """Whether it learns from a dataset alone, when it is built with these settings."""
        return cls.offline

    def __setattr__(self, name: str, value: Any) -> None:
        """A new `gamma` or `return_steps` reaches the sampler."""
        super().__setattr__(name, value)
        if name in ("gamma", "return_steps") and hasattr(self, "replay"):
            self.replay.set_horizon(self.gamma, self.return_steps)

    @property
    def cycle_steps(self) -> int:
        return self.train_freq

    @property
    def random_steps(self) -> int:
        head = self.policy.head
        # A random action would have no extras, so a head that stores any acts from the start.
        return self.learning_starts if head.packed.can_draw and not head.extras else 0

    @property
    def depends_on_length(self) -> bool:
        return super().depends_on_length or self.replay.depends_on_length

    def make_experience(self, dataset_rows: int = 0) -> Experience:
        """The replay buffer, with room for a dataset's rows. It also sets `self.replay`."""
        if dataset_rows and self.policy.memory is not None:
            self.refuse("is recurrent, and a dataset holds no memory. Leave out train_rl.dataset")
        steps = dataset_rows if self.setup.clock.offline else self._buffer_steps(dataset_rows)
        self.replay = self._make_sampler()
        layout = self.spec.observation_layout() | {"action": self.spec.action_layout()}
        too_large = dataset_rows > 0 and is_large(layout, steps * self.n_envs)
        ring = self.make_ring(steps, "buffer_size", on_disk=self.storage == "disk" or too_large)
        if self.storage == "memory" and self._needs_no_arrays():
            ring.on_device = DeviceObservations.if_they_fit(ring, self.setup.accelerator.device)
        return ring

    def learn(self, experience: Experience, clock: Clock) -> Metrics | None:
        due = self.updates_due(experience, clock)
        if due > 1 and self._only_updates(experience):
            size, sample = self.batch_size, self.replay.sample
            self.update_each(Batches(lambda _, count: sample(experience, count * size), due, due))
            return None
        for _ in range(due):
            batch = self.replay.sample(experience, self.batch_size, clock.progress)
            errors = self.learn_from(batch, clock).get("td_error")
            if errors is not None:
                self.replay.report(batch.indices, errors)
        return None

    def updates_due(self, experience: Experience, clock: Clock) -> int:
        """The number of updates that this cycle's `learn` makes."""
        if clock.offline:
            return 1
        if clock.env_steps <= self.learning_starts:
            return 0
        if self.gradient_steps is not None and self.gradient_steps >= 0:
            return self.gradient_steps
        rate = self.updates_per_step if self.gradient_steps is None else 1.0
        before = clock.env_steps - self.train_freq * self.n_envs
        return math.floor(rate * clock.env_steps) - math.floor(rate * before)

    def learn_from(self, batch: Batch, clock: Clock) -> Metrics:
        """Call `update`. Override this to pass it a flag, such as whether a delayed step is due."""
        return self.update(batch)

    def default_sampler(self) -> Uniform:
        """The sampler where the setting `sampler` is None."""
        return Uniform()

    def recurrent_critic_features(self) -> RecurrentFeatures:
        """`critic_features`, joined with the policy's memory, which the critic then trains."""
        features = RecurrentFeatures(self.critic_features(), self.policy)
        self.policy.trains_encoder = self.policy.trains_memory = False
        return features

    def held_out_losses(self, batch: Batch) -> dict[str, Tensor]:
        """By tag, a loss for each row of data that an offline run does not train on."""
        return {}

    def _needs_no_arrays(self) -> bool:
        """Whether a batch's observations go straight to `update`, and so may be tensors already."""
        kind = type(self)
        parts: list[Any] = [kind.learn, kind.learn_from, type(self.replay)]
        are_ours = all(part.__module__.startswith("trainer.") for part in parts)
        return are_ours and not isinstance(self.replay, Hindsight)

    def _only_updates(self, experience: Experience) -> bool:
        """Whether nothing happens between updates, so that their batches can be drawn together."""
        is_plain = getattr(self.learn_from, "__func__", None) is OffPolicy.learn_from
        are_ours = type(self.replay) is Uniform and type(experience) is Experience
        return is_plain and are_ours and not experience.any_skipped and not experience.on_device

    def _make_sampler(self) -> Uniform:
        sampler = self.sampler or self.default_sampler()
        if not isinstance(sampler, Uniform):
            sampler = convert(sampler, Reference, f"{type(self).__name__}.sampler")()
        if not isinstance(sampler, Uniform):
            self.refuse("takes a sampler such as @Prioritized, or a subclass of Uniform", "sampler")
        sampler.prepare(self)
        return sampler

    def _buffer_steps(self, dataset_rows: int) -> int:
        """The vector steps that the buffer of an online run holds."""
        steps = self.buffer_size // self.n_envs
        stored = [*self.setup.info_keys, *self.policy.head.extras]
        if dataset_rows and stored:
            self.refuse(
                f"stores '{stored[0]}' with each step, and a dataset has none, so they cannot "
                "share a buffer. Leave out train_rl.dataset, or the info_keys and extras"
            )
        if self.buffer_size < self.batch_size or steps < self.train_freq:
            self.refuse(
                f"needs a buffer_size ({self.buffer_size}) of at least batch_size "
                f"({self.batch_size}) and train_freq * n_envs ({self.train_freq * self.n_envs})",
                "buffer_size",
            )
        if self.buffer_size < dataset_rows:
            self.refuse(
                f"has a buffer_size of {self.buffer_size:,}, too small for the dataset's "
                f"{dataset_rows:,} rows. Raise it",
                "buffer_size",
            )
        return max(steps, math.ceil(dataset_rows / self.n_envs))
