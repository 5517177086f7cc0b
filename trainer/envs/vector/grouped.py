"""What the backends that run ordinary Gymnasium environments share, and the two in-process ones."""

import abc
import concurrent.futures
from collections.abc import Callable, Sequence
from typing import Any

import gin
import numpy as np

from trainer.envs.completion import agreed
from trainer.envs.factory import EnvFactory
from trainer.envs.spec import Obs
from trainer.envs.statistics import Statistics, pooled
from trainer.envs.vector.base import Episode, Step, VecEnv
from trainer.envs.vector.buffers import Buffers, LastInfos
from trainer.envs.vector.group import Group, GroupTask
from trainer.system.threads import JobThread

CLOSE_SECONDS = 5.0  # that environments get to close


class GroupedVecEnv(VecEnv):
    """A backend that steps ordinary environments in `Group`s.

    A subclass says only where its groups run, which is why all give the same results.
    """

    def __init__(self, factory: EnvFactory, n_envs: int) -> None:
        self.n_envs = n_envs
        self._factory = factory
        self.one_per_process = factory.one_per_process
        self._seed = 0

    @abc.abstractmethod
    def _on_groups(self, task: GroupTask, *args: Any) -> list[Any]:
        """Perform a task on every group, and return the results in order."""

    @abc.abstractmethod
    def _attach(self) -> Buffers:
        """Make buffers for `self.spec`, and attach every group to them."""

    def reset(self, seed: int) -> Obs:
        return self._begin(seed, None)

    def reset_for_quotas(self, seed: int, quotas: Sequence[int]) -> Obs:
        return self._begin(seed, quotas)

    def _begin(self, seed: int, quotas: Sequence[int] | None) -> Obs:
        self._seed = seed
        descriptions = self._on_envs(Group.begin, seed, [0] * self.n_envs, quotas)
        self.spec = agreed(descriptions, self.trained_spec)
        self._buffers = self._attach()
        return self._buffers.obs

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return self._on_envs(Group.call, name, args, kwargs)

    def with_first(self, fn: Callable[..., Any], *args: Any) -> Any:
        return self._on_groups(Group.with_first, fn, args)[0]

    def running_episodes(self) -> list[Episode]:
        return self._on_envs(Group.running_episodes)

    def state_dict(self) -> dict[str, Any]:
        return {"envs": self._on_envs(Group.state_dict)}

    def own_states(self) -> list[Any]:
        return self._on_envs(Group.own_states)

    def load_own_states(self, states: list[Any]) -> None:
        if states:
            self._on_groups(Group.load_own_states, states)

    def statistics(self) -> Statistics:
        return pooled(self._on_envs(Group.statistics))

    def load_statistics(self, statistics: Statistics, frozen: bool) -> None:
        if statistics:
            self._on_groups(Group.load_statistics, statistics, frozen)

    def restore(self, state: dict[str, Any], replay: bool) -> tuple[Obs, dict[int, str]]:
        causes = self._on_envs(Group.restore, state["envs"], replay)
        return self._buffers.obs, {index: cause for index, cause in enumerate(causes) if cause}

    def _on_envs(self, task: GroupTask, *args: Any) -> list[Any]:
        """Perform a task that returns a result for each environment, and join the results."""
        return [result for results in self._on_groups(task, *args) for result in results]


@gin.configurable(module="trainer", denylist=["factory", "n_envs"])
class DummyVecEnv(GroupedVecEnv):
    """The vector backend that steps environments one after another, in the trainer's thread.

    A debugger works inside them, and they need not be picklable. Choose it with
    `train_rl.vec_env_class = @DummyVecEnv`.
    """

    def __init__(self, factory: EnvFactory, n_envs: int) -> None:
        super().__init__(factory, n_envs)
        self._group = Group(factory)
        try:
            self._group.build(range(n_envs))
        except BaseException:
            self.close()
            raise

    def step(self, action: np.ndarray) -> Step:
        self._buffers.action[...] = action
        infos = self._group.step()
        return self._buffers.step_with_ends(infos) if infos else self._buffers.plain_step

    def close(self) -> None:
        self._group.close()

    def _on_groups(self, task: GroupTask, *args: Any) -> list[Any]:
        return [task(self._group, *args)]

    def _attach(self) -> Buffers:
        buffers = Buffers(self.spec, self.n_envs, self.info_keys)
        self._group.attach(buffers)
        return buffers


@gin.configurable(module="trainer", denylist=["factory", "n_envs"])
class ThreadedVecEnv(GroupedVecEnv):
    """The vector backend that gives each environment a thread of its own.

    It suits environments that cannot be sent to another process, and that wait or release the GIL.
    Choose it with `train_rl.vec_env_class = @ThreadedVecEnv`.
    """

    def __init__(self, factory: EnvFactory, n_envs: int) -> None:
        super().__init__(factory, n_envs)
        self._groups = [Group(factory) for _ in range(n_envs)]
        self._threads = [JobThread() for _ in range(n_envs)]
        try:
            factory.load()
            building = [
                thread.submit(group.build, range(index, index + 1))
                for index, (thread, group) in enumerate(self._pairs())
            ]
            _results(building)
        except BaseException:
            self.close()
            raise

    def step(self, action: np.ndarray) -> Step:
        self._buffers.action[...] = action
        infos: LastInfos = {}
        for ended in self._on_groups(Group.step):
            infos |= ended
        return self._buffers.step_with_ends(infos) if infos else self._buffers.plain_step

    def close(self) -> None:
        closing = [thread.submit(group.close) for thread, group in self._pairs()]
        while self._threads:
            self._threads.pop().close()
        concurrent.futures.wait(closing, CLOSE_SECONDS)

    def _pairs(self) -> list[tuple[JobThread, Group]]:
        return list(zip(self._threads, self._groups, strict=False))

    def _on_groups(self, task: GroupTask, *args: Any) -> list[Any]:
        return _results([thread.submit(task, group, *args) for thread, group in self._pairs()])

    def _attach(self) -> Buffers:
        buffers = Buffers(self.spec, self.n_envs, self.info_keys)
        self._on_groups(Group.attach, buffers)
        return buffers


def _results(futures: list[concurrent.futures.Future]) -> list[Any]:
    return [future.result() for future in futures]
