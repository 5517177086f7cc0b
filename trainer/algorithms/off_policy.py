"""What the replay-based algorithms share: the buffer, its sampler, and when to update."""

import math
from typing import Annotated, Any, ClassVar, Literal

from trainer.algorithms.base import Algorithm, Clock, Metrics, Sizes
from trainer.experience.ring import Batch, Experience
from trainer.experience.samplers import Uniform
from trainer.networks.actions import MAX_JOINT_ACTIONS, is_continuous, is_enumerable
from trainer.networks.layers import Activation
from trainer.run.settings import (
    FIXED,
    Count,
    CountOrZero,
    Fraction,
    Reference,
    convert,
)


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

    @property
    def cycle_steps(self) -> int:
        return self.train_freq

    @property
    def random_steps(self) -> int:
        return self.learning_starts if hasattr(self.policy.head.packed, "random") else 0

    @property
    def depends_on_length(self) -> bool:
        return super().depends_on_length or self.replay.depends_on_length

    def make_experience(self) -> Experience:
        name, steps = type(self).__name__, self.buffer_size // self.n_envs
        if self.buffer_size < self.batch_size or steps < self.train_freq:
            self.refuse(
                f"needs a buffer_size ({self.buffer_size}) of at least batch_size "
                f"({self.batch_size}) and train_freq * n_envs ({self.train_freq * self.n_envs})",
                "buffer_size",
            )
        sampler = self.sampler or Uniform
        if not isinstance(sampler, Uniform):
            sampler = convert(sampler, Reference, f"{name}.sampler")()
        if not isinstance(sampler, Uniform):
            self.refuse("takes a sampler such as @Prioritized, or a subclass of Uniform", "sampler")
        sampler.prepare(self)
        self.replay = sampler
        return self._experience(steps, on_disk=self.storage == "disk")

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

    def _updates_due(self, clock: Clock) -> int:
        if clock.env_steps <= self.learning_starts:
            return 0
        if self.gradient_steps not in (None, -1):
            return self.gradient_steps or 0
        rate = 1.0 if self.gradient_steps else self.updates_per_step
        before = clock.env_steps - self.train_freq * self.n_envs
        return math.floor(rate * clock.env_steps) - math.floor(rate * before)
