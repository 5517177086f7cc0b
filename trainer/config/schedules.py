"""Values that change over a run. A schedule is any callable of (steps so far, total steps)."""

import dataclasses

import gin

from trainer.config.setting_types import Count, NonNegative, Positive, checked


@dataclasses.dataclass(frozen=True)
class Ramp:
    """The schedule that `linear` or `exponential` returns. `shape` is that function's name."""

    shape: str
    start: float
    end: float
    steps: int | None

    def __call__(self, step: int, total_steps: int) -> float:
        progress = min(step / (self.steps or total_steps), 1.0)
        if self.shape == "exponential":
            return self.start * (self.end / self.start) ** progress
        return self.start + (self.end - self.start) * progress


@gin.configurable(module="trainer")
@checked
def linear(start: NonNegative, end: NonNegative = 0.0, steps: Count | None = None) -> Ramp:
    """A schedule that moves in a straight line from `start` to `end`, and then stays there.

    In gin, write `PPO.learning_rate = @linear()` and `linear.start = 3e-4`.

    Args:
        start: The value at step 0.
        end: The value from step `steps` on.
        steps: The length of the ramp, in the steps that the run counts. None is the whole run.
    """
    return Ramp("linear", start, end, steps)


@gin.configurable(module="trainer")
@checked
def exponential(start: Positive, end: Positive, steps: Count | None = None) -> Ramp:
    """A schedule that moves from `start` to `end` by a constant factor a step, and then stays.

    In gin, write `PPO.ent_coef = @exponential()`, and bind `exponential.start` and `.end`.

    Args:
        start: The value at step 0, above 0.
        end: The value from step `steps` on, above 0.
        steps: The length of the ramp, in the steps that the run counts. None is the whole run.
    """
    return Ramp("exponential", start, end, steps)
