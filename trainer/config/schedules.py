"""Values that change over a run. A schedule is any callable of (steps so far, total steps)."""

import dataclasses

import gin

from trainer.config.setting_types import Count, NonNegative, Positive, checked


@dataclasses.dataclass(frozen=True)
class Ramp:
    """What `linear` and `exponential` return; `shape` is the name of the one that made it."""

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
    """From `start` to `end` over `steps` environment steps (default: the whole run), then `end`."""
    return Ramp("linear", start, end, steps)


@gin.configurable(module="trainer")
@checked
def exponential(start: Positive, end: Positive, steps: Count | None = None) -> Ramp:
    """As `linear`, by a constant factor for each step."""
    return Ramp("exponential", start, end, steps)
