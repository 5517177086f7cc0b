"""Where a command's jobs run."""

import contextlib
import functools
from collections.abc import Sequence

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
        pool = self.enter_context(contextlib.closing(LocalPool(self._limit)))
        return Scheduler(pool, self._signal)

    def for_runs(self, recipes: Sequence[Recipe]) -> Scheduler:
        return self.here

    @functools.cached_property
    def _signal(self) -> StopSignal:
        return self.enter_context(StopSignal())
