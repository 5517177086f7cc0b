"""What the replay-based algorithms share: the buffer, its sampler, and when to update."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from torch import Tensor

from trainer.algorithms.core.algorithm import Algorithm, Clock, Metrics, Sizes
from trainer.config.setting_types import FIXED, Count, CountOrZero, Fraction, Reference, convert
from trainer.experience.ring import Batch, Experience
from trainer.experience.samplers import Uniform
from trainer.experience.storage import is_large
from trainer.networks.actions import MAX_JOINT_ACTIONS, is_continuous, is_enumerable
from trainer.networks.layers import Activation

# What gin may not bind in an algorithm that never collects.
NOT_OFFLINE = ["setup", "buffer_size", "learning_starts", "train_freq", "gradient_steps"]


def critic_metrics(loss: Tensor, q: Tensor, y: Tensor) -> Metrics:
    """What is logged, and what a sampler is told, of [critic, batch] values and their targets."""
    return {"loss/critic": loss, "diagnostics/q": q.mean(), "td_error": (q - y).abs().mean(0)}


class OffPolicy(Algorithm):
    """`update` gets a `Batch`. If it returns 'td_error', a prioritised sampler learns of it."""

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

    @classmethod
    def is_offline(cls, settings: Mapping[str, Any]) -> bool:
        """Whether it learns from a dataset alone, when it is built with these settings."""
        return cls.offline

    @property
    def cycle_steps(self) -> int:
        return self.train_freq

    @property
    def random_steps(self) -> int:
        return self.learning_starts if hasattr(self.policy.head.packed, "random") else 0

    @property
    def depends_on_length(self) -> bool:
        return super().depends_on_length or self.replay.depends_on_length

    def make_experience(self, dataset_rows: int = 0) -> Experience:
        name = type(self).__name__
        steps = dataset_rows if self.setup.clock.offline else self._buffer_steps(dataset_rows)
        sampler = self.sampler or Uniform
        if not isinstance(sampler, Uniform):
            sampler = convert(sampler, Reference, f"{name}.sampler")()
        if not isinstance(sampler, Uniform):
            self.refuse("takes a sampler such as @Prioritized, or a subclass of Uniform", "sampler")
        sampler.prepare(self)
        self.replay = sampler
        too_large = dataset_rows > 0 and is_large(
            self.spec.observation_layout() | {"action": self.spec.action_layout()},
            steps * self.n_envs,
        )
        return self.make_ring(steps, "buffer_size", on_disk=self.storage == "disk" or too_large)

    def learn(self, experience: Experience, clock: Clock) -> Metrics | None:
        for _ in range(self._updates_due(clock)):
            batch = self.replay.sample(experience, self.batch_size, clock.progress)
            errors = self.learn_from(batch, clock).get("td_error")
            if errors is not None:
                self.replay.report(batch.indices, errors)
        return None

    def learn_from(self, batch: Batch, clock: Clock) -> Metrics:
        """Override this to pass `update` a flag, such as whether a delayed step is due."""
        return self.update(batch)

    def held_out_losses(self, batch: Batch) -> dict[str, Tensor]:
        """By tag, a loss for each row of data that an offline run does not train on."""
        return {}

    def require_actions(self, continuous: bool = False, discrete: bool = False) -> None:
        spec = self.spec
        if (continuous and is_continuous(spec)) or (discrete and is_enumerable(spec)):
            return
        kinds = ["Box actions"] * continuous
        kinds += [f"discrete actions (up to {MAX_JOINT_ACTIONS} combinations)"] * discrete
        others = "@SAC, @TD3 or @PPO" if is_continuous(spec) else "@DQN, @SAC or @PPO"
        others = others if is_continuous(spec) or is_enumerable(spec) else "@PPO or @A2C"
        self.refuse(
            f"needs {' or '.join(kinds)}, and this environment has {spec.action_space}. "
            f"Use {others}"
        )

    def _buffer_steps(self, dataset_rows: int) -> int:
        steps, filled = self.buffer_size // self.n_envs, -(-dataset_rows // self.n_envs)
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
        return max(steps, filled)

    def _updates_due(self, clock: Clock) -> int:
        if clock.offline:
            return 1
        if clock.env_steps <= self.learning_starts:
            return 0
        if self.gradient_steps not in (None, -1):
            return self.gradient_steps or 0
        rate = 1.0 if self.gradient_steps else self.updates_per_step
        before = clock.env_steps - self.train_freq * self.n_envs
        return math.floor(rate * clock.env_steps) - math.floor(rate * before)
