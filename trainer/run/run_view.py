"""A run, as a callback sees it."""

import dataclasses
from pathlib import Path

from trainer.envs.vector.base import VecEnv
from trainer.errors import ConfigError

COUNTERS = ("epoch", "env_steps", "gradient_steps")  # which begin each line of metrics.jsonl


@dataclasses.dataclass
class RunView:
    """What a callback is given. `metrics` holds the latest epoch's scalars by tag."""

    epoch: int
    env_steps: int
    gradient_steps: int
    metrics: dict[str, float]
    output_dir: Path
    envs: VecEnv | None  # None offline
    eval_envs: VecEnv | None
    stopped: bool = False

    def log(self, tag: str, value: float) -> None:
        """Add a scalar to this epoch's, in TensorBoard and metrics.jsonl."""
        if tag in COUNTERS:
            raise ConfigError(f"A callback cannot log '{tag}', which is one of the run's counters.")
        self.metrics[tag] = float(value)

    def stop(self) -> None:
        """Make this epoch the last."""
        self.stopped = True
