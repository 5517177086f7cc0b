"""Which of a run's checkpoints is the best."""

from typing import Any

from trainer.run.settings import Settings
from trainer.run.watched_metric import WatchedMetric


class BestCheckpoint:
    """Follows `train_rl.best_metric`, and remembers the checkpoint at which it was best."""

    def __init__(self, settings: Settings) -> None:
        self.name: str | None = None
        self._tag = settings.best_metric
        self._sign = 1 if settings.best_mode == "max" else -1
        self._watched = WatchedMetric(settings.best_metric, "train_rl.best_metric")
        self._criterion = f"{settings.best_mode} {settings.best_metric}"
        self._score: float | None = None  # higher is better
        self._scored_by = ""  # the criterion of `_score`, which a resumed run may have changed

    def consider(self, name: str, metrics: dict[str, float]) -> bool:
        """Make the checkpoint of that name the best if these metrics are, and say whether."""
        if not self._watched.is_in(metrics):
            return False
        score = self._sign * metrics[self._tag]
        if self._score is None or self._scored_by != self._criterion or score > self._score:
            self.name = name
            self._score = score
            self._scored_by = self._criterion
        return self.name == name

    def facts(self) -> dict[str, Any]:
        return {"best": self.name, "best_score": self._score, "best_by": self._scored_by}

    def load_facts(self, facts: dict[str, Any]) -> None:
        self.name = facts["best"]
        self._score = facts["best_score"]
        self._scored_by = facts["best_by"]
