"""A run, as a callback sees it."""

import dataclasses
from pathlib import Path

from trainer.algorithms.core.algorithm import Algorithm
from trainer.envs.vector.base import VecEnv
from trainer.errors import ConfigError
from trainer.run.settings import Settings
from trainer.run.trained_policy import TrainedPolicy

COUNTERS = ("epoch", "env_steps", "gradient_steps")  # which begin each line of metrics.jsonl


@dataclasses.dataclass
class RunView:
    """What a callback is given, after each epoch and in `on_start` and `on_end`."""

    epoch: int  # finished epochs
    env_steps: int
    gradient_steps: int
    metrics: dict[str, float]  # the latest epoch's scalars, by tag
    output_dir: Path
    settings: Settings
    algorithm: Algorithm
    policy: TrainedPolicy
    envs: VecEnv | None  # None offline
    eval_envs: VecEnv | None
    # With several agents: by team, and by agent. `algorithm` and `policy` are the first of each.
    algorithms: dict[str, Algorithm] = dataclasses.field(default_factory=dict)
    policies: dict[str, TrainedPolicy] = dataclasses.field(default_factory=dict)
    ends_an_epoch: bool = False
    stopped: bool = False

    def log(self, tag: str, value: float) -> None:
        """Add a scalar to this epoch's, in TensorBoard and metrics.jsonl."""
        self._require_an_epoch("log")
        if tag in COUNTERS:
            raise ConfigError(f"A callback cannot log '{tag}', which is one of the run's counters.")
        self.metrics[tag] = float(value)

    def stop(self) -> None:
        """Make this epoch the last."""
        self._require_an_epoch("stop")
        self.stopped = True

    def _require_an_epoch(self, method: str) -> None:
        if not self.ends_an_epoch:
            raise ConfigError(
                f"run.{method} is about the epoch that has just ended, so a callback cannot use "
                "it in on_start or on_end. Use it in __call__.",
                "train_rl.callbacks",
            )
