"""What the backends whose groups run in other processes share: local workers, and Ray's."""

import functools
import traceback
from collections.abc import Sequence
from typing import Any

from absl import logging

from trainer.config.parcels import Parcel
from trainer.envs.factory import EnvFactory
from trainer.envs.vector import isolation
from trainer.envs.vector.group import EnvError, Group, GroupTask
from trainer.errors import ConfigError, RunError


class GroupHost:
    """A worker's end: it builds a `Group` from the parcel, and performs tasks on it."""

    def __init__(self, parcel: Parcel) -> None:
        self._parcel = parcel

    @functools.cached_property
    def group(self) -> Group:
        """Made by the first task, so that a failed import is that task's error."""
        return Group(self._parcel.open(), owns_process=True)

    def perform(self, task: GroupTask, args: tuple[Any, ...]) -> Any:
        return task(self.group, *args)

    def close(self) -> None:
        if "group" in vars(self):
            self.group.close()


def portable_error(error: Exception) -> Exception:
    """An error that says the same and can be pickled, which gin's and the user's may not be."""
    if isinstance(error, ConfigError):
        return ConfigError(error.message, error.setting)
    if isinstance(error, RunError):
        return EnvError(error.message)
    return EnvError("A worker failed:\n" + "".join(traceback.format_exception(error)))


def split_envs(n_envs: int, n_workers: int) -> list[range]:
    """Each worker's environments: neighbours, in shares that differ by at most one."""
    return [
        range(worker * n_envs // n_workers, (worker + 1) * n_envs // n_workers)
        for worker in range(n_workers)
    ]


def require_one_each(factory: EnvFactory, n_envs: int, n_workers: int | None, backend: str) -> int:
    """The workers for environments that each need a process, unless the user has set fewer."""
    if n_workers is not None:
        problem = f"{backend}.n_workers is {n_workers}, for {n_envs} environments"
        raise isolation.refusal(factory, problem, "Leave n_workers out, and each gets a worker.")
    if not factory.one_per_process:
        logging.info(
            "%s environments in one process disturb each other, so each gets a worker.",
            factory.name,
        )
    return n_envs


def time_allowed(task: GroupTask, timeout: float | None) -> float | None:
    """The seconds to wait for a task. Restoring replays whole episodes, so it has no limit."""
    return None if task is Group.restore else timeout


def name_suspects(indices: Sequence[int]) -> str:
    """The start of a sentence about a lost worker that was running one of these environments."""
    if len(indices) == 1:
        return f"Environment {indices[0]}"
    return f"One of environments {indices[0]} to {indices[-1]}"
