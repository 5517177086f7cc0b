"""The callback that ends a run which is good enough, or no longer improves."""

import math
from typing import Literal

import gin

from trainer.config.setting_types import Count, NonNegative, checked
from trainer.errors import ConfigError
from trainer.run.run_view import RunView
from trainer.run.watched_metric import WatchedMetric


@gin.configurable(module="trainer")
class EarlyStopping:
    """A callback that ends the run when a metric is good enough, or has stopped improving.

    Args:
        metric: The tag to watch.
        mode: Whether a higher value ('max') or a lower one ('min') is better.
        threshold: The run ends when the metric reaches this.
        patience: The run ends after so many measurements in a row that are no improvement.
        min_delta: By how much a measurement must beat the best, to count as an improvement.
    """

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
        self.metric = metric
        self._sign = 1 if mode == "max" else -1
        self._threshold = threshold
        self._patience = patience
        self._min_delta = min_delta
        self._watched = WatchedMetric(metric, "EarlyStopping.metric")
        self._best = -math.inf
        self._waited = 0

    def __call__(self, run: RunView) -> None:
        if not self._watched.is_in(run.metrics):
            return
        score = self._sign * run.metrics[self.metric]
        if score > self._best + self._min_delta:
            self._best = score
            self._waited = 0
        else:
            self._waited += 1
        is_good_enough = self._threshold is not None and score >= self._sign * self._threshold
        has_stalled = self._patience is not None and self._waited >= self._patience
        if is_good_enough or has_stalled:
            run.stop()

    def state_dict(self) -> dict[str, float]:
        return {"best": self._best, "waited": self._waited}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self._best = state["best"]
        self._waited = int(state["waited"])
