"""Where a command's jobs run."""

import contextlib
import functools
from collections.abc import Sequence

from trainer.experiments.jobs import Pool
from trainer.experiments.local import LocalPool
from trainer.experiments.scheduling import Scheduler
from trainer.experiments.validation import Recipe
from trainer.run.errors import ConfigError
from trainer.run.signals import StopSignal


class Machines(contextlib.ExitStack):
    """Leaving it ends every process that it started. `limit` is the number of jobs at once."""

    def __init__(self, limit: int | None = None) -> None:
        super().__init__()
        if limit is not None and limit < 1:
            raise ConfigError(f"--jobs must be at least 1, not {limit}.")
        self._limit = limit

    @functools.cached_property
    def here(self) -> Scheduler:
        return self._scheduler(LocalPool(self._limit))

    def for_runs(self, recipes: Sequence[Recipe]) -> Scheduler:
        return self.here

    def _scheduler(self, pool: Pool) -> Scheduler:
        self.callback(pool.close)
        scheduler = Scheduler(pool, self._signal)
        self.push(lambda kind, *_: scheduler.stop_all() if kind is ConfigError else None)
        return scheduler

    @functools.cached_property
    def _signal(self) -> StopSignal:
        return self.enter_context(StopSignal())
