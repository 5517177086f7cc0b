"""A run's counters."""

import dataclasses


@dataclasses.dataclass
class Clock:
    """Totals so far. `total_steps` is where the run will end."""

    total_steps: int = 1
    epoch: int = 0
    env_steps: int = 0
    gradient_steps: int = 0
    offline: bool = False

    @property
    def steps(self) -> int:
        """What the run's length is counted in."""
        return self.gradient_steps if self.offline else self.env_steps

    @property
    def progress(self) -> float:
        return self.steps / self.total_steps
