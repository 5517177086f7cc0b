"""A run's counters."""

import dataclasses


@dataclasses.dataclass
class Clock:
    """The totals so far, and the lengths of an epoch and of the run.

    Lengths are counted in `steps`: environment steps, or gradient steps in an offline run.
    """

    total_steps: int = 1  # where the run will end
    epoch: int = 0  # finished epochs
    env_steps: int = 0
    gradient_steps: int = 0
    offline: bool = False
    epoch_size: int = 1
    epoch_start: int = 0  # the step at which the current epoch began

    @property
    def steps(self) -> int:
        """The counter in which the run's length is measured."""
        return self.gradient_steps if self.offline else self.env_steps

    @property
    def progress(self) -> float:
        """The share of the run that is done."""
        return self.steps / self.total_steps

    @property
    def epoch_end(self) -> int:
        """The step at which the current epoch will end."""
        return min(self.epoch_start + self.epoch_size, self.total_steps)

    def ramp(self, first: float, last: float, share: float) -> float:
        """A value that goes from `first` to `last` over this share of the run, and stays there."""
        done = min(self.progress / share, 1) if share else 1.0
        return first + done * (last - first)

    def end_epoch(self) -> None:
        self.epoch += 1
        self.epoch_start = self.steps
