"""What a callback is given after each epoch, and the one that we ship."""

import dataclasses
import inspect
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import gin
from absl import logging

from trainer.config.setting_types import Count, NonNegative, Reference, checked, convert
from trainer.envs.vector.base import VecEnv
from trainer.errors import ConfigError, nearest, suggestion


@dataclasses.dataclass
class Run:
    """A run at the end of an epoch. `metrics` holds that epoch's scalars by tag."""

    epoch: int
    env_steps: int
    metrics: dict[str, float]
    output_dir: Path
    envs: VecEnv | None  # None offline
    eval_envs: VecEnv | None
    gradient_steps: int = 0
    stopped: bool = False

    def log(self, tag: str, value: float) -> None:
        """Add a scalar to this epoch's, in TensorBoard and metrics.jsonl."""
        if tag in ("epoch", "env_steps", "gradient_steps"):
            raise ConfigError(f"A callback cannot log '{tag}', which is one of the run's counters.")
        self.metrics[tag] = float(value)

    def stop(self) -> None:
        """Make this epoch the last."""
        self.stopped = True


def make_callbacks(items: Sequence[Any]) -> list[Any]:
    found: Any = (convert(item, Reference, "train_rl.callbacks") for item in items)
    return [item() if inspect.isclass(item) else item for item in found]


_TAGS = ["timing/fps"] + [
    f"{part}/episode_{name}" for part in ("train", "eval") for name in ("return", "length")
]


def check_metric(tag: str, evaluates: bool, setting: str) -> None:
    """Refuse a tag that can never appear. Those of `info`, losses and callbacks are unknown."""
    ours = tag.startswith(("train/", "eval/")) and tag.split("/")[1] != "info"
    if tag not in _TAGS and (ours or "/" not in tag) and (meant := nearest(tag, _TAGS, 0.7)):
        raise ConfigError(
            f"{setting}: there is no metric '{tag}'. Did you mean '{meant}'?", setting
        )
    if tag.startswith("eval/") and not evaluates:
        raise ConfigError(
            f"{setting} is '{tag}', but nothing is evaluated: train_rl.eval_every = 0 turns "
            "evaluation off, and so does having no environment.",
            setting,
        )


class WantedMetric:
    """A tag that something waits for. Warns once if an evaluated epoch has passed without it."""

    def __init__(self, tag: str, setting: str) -> None:
        self._tag, self._setting, self._settled = tag, setting, False

    def is_in(self, metrics: dict[str, float]) -> bool:
        if self._tag not in metrics and not self._settled and "eval/episode_return" in metrics:
            hint = suggestion(self._tag, metrics)
            logging.warning("%s: there is no metric '%s' so far.%s", self._setting, self._tag, hint)
        self._settled |= self._tag in metrics or "eval/episode_return" in metrics
        return self._tag in metrics


@gin.configurable(module="trainer")
class EarlyStopping:
    """Stops when `metric` reaches `threshold`, or has not improved in `patience` measurements."""

    @checked
    def __init__(
        self,
        metric: str = "eval/episode_return",
        mode: Literal["max", "min"] = "max",
        threshold: float | None = None,
        patience: Count | None = None,
        min_delta: NonNegative = 0.0,
    ) -> None:
        if threshold is None and patience is None:
            raise ConfigError("EarlyStopping needs a threshold, a patience or both.")
        self.metric, self._sign = metric, 1 if mode == "max" else -1
        self._threshold, self._patience, self._min_delta = threshold, patience, min_delta
        self._wanted = WantedMetric(metric, "EarlyStopping.metric")
        self._best, self._waited = -math.inf, 0

    def __call__(self, run: Run) -> None:
        if not self._wanted.is_in(run.metrics):
            return
        score = self._sign * run.metrics[self.metric]
        improved = score > self._best + self._min_delta
        self._best, self._waited = (score, 0) if improved else (self._best, self._waited + 1)
        reached = self._threshold is not None and score >= self._sign * self._threshold
        if reached or self._waited >= (self._patience or math.inf):
            run.stop()

    def state_dict(self) -> dict[str, float]:
        return {"best": self._best, "waited": self._waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best, self._waited = state["best"], state["waited"]
