"""Where a command's jobs run."""

import contextlib
import functools
from collections.abc import Sequence

from trainer.envs.vector import ray_cluster
from trainer.errors import ConfigError
from trainer.experiments.cluster.pool import ClusterPool
from trainer.experiments.jobs.job import Pool
from trainer.experiments.jobs.local_pool import LocalPool
from trainer.experiments.jobs.scheduler import Scheduler
from trainer.experiments.sweep.validation import Recipe
from trainer.system.signals import StopSignal


class Machines(contextlib.ExitStack):
    """The schedulers of a command: this machine's, and a cluster's if there is one.

    Leaving it ends every process that it started. `limit` is the number of jobs at once.
    """

    def __init__(self, limit: int | None = None, ray_address: str | None = None) -> None:
        super().__init__()
        if limit is not None and limit < 1:
            raise ConfigError(f"--jobs must be at least 1, not {limit}.")
        if ray_address is not None:
            ray_cluster.check_reachable(ray_address)
            ray_cluster.import_ray()
        self._limit = limit
        self._address = ray_address

    @functools.cached_property
    def here(self) -> Scheduler:
        """The scheduler of this machine."""
        self._local = LocalPool(None if self._address else self._limit)
        return self._scheduler(self._local)

    def for_runs(self, recipes: Sequence[Recipe]) -> Scheduler:
        """The scheduler that trains these recipes: the cluster's, if there is one."""
        backends = {recipe.description.settings.get("train_rl.vec_env_class") for recipe in recipes}
        if "@RayVecEnv" in backends:  # The cluster is for the environments, and one run fills it.
            self._local.limit = self._limit or 1
            return self.here
        if self._address is None:
            return self.here
        modules = dict.fromkeys(path for recipe in recipes for path in recipe.description.modules)
        ray = self.enter_context(ray_cluster.connected(self._address, modules))
        return self._scheduler(ClusterPool(ray, self._limit))

    def _scheduler(self, pool: Pool) -> Scheduler:
        self.callback(pool.close)
        scheduler = Scheduler(pool, self._signal)
        # A mistake that shows late stops the runs as a signal would, so that they come home saved.
        self.push(lambda kind, *_: scheduler.stop_all() if kind is ConfigError else None)
        return scheduler

    @functools.cached_property
    def _signal(self) -> StopSignal:
        return self.enter_context(StopSignal())
