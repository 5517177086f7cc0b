"""What the backends that run ordinary Gymnasium environments share, and the two in-process ones."""

import abc
import concurrent.futures
from collections.abc import Callable
from typing import Any

import gin
import numpy as np

from trainer.envs.factory import EnvFactory
from trainer.envs.spec import EnvSpec, Obs
from trainer.envs.vector.base import Episode, Step, VecEnv
from trainer.envs.vector.buffers import Buffers
from trainer.envs.vector.group import Group, Infos
from trainer.errors import ConfigError
from trainer.system.threads import JobThread

CLOSE_SECONDS = 5.0  # that environments get to close


class GroupedVecEnv(VecEnv):
    """A backend says only where its `Group`s run, which is why all give the same results."""

    def __init__(self, factory: EnvFactory, n_envs: int) -> None:
        self.n_envs, self._factory, self._seed = n_envs, factory, 0

    @abc.abstractmethod
    def _on_groups(self, method: str, *args: Any) -> list[Any]:
        """Call a method of every group, and return the results in order."""

    @abc.abstractmethod
    def _attach(self) -> Buffers:
        """Make buffers for `self.spec`, and attach every group to them."""

    def reset(self, seed: int) -> Obs:
        self._seed = seed
        first, *others = self._on_envs("begin", seed, [0] * self.n_envs)
        for index, other in enumerate(others, 1):
            if other != first:
                raise ConfigError(f"Environments 0 and {index} differ in their spaces or masks.")
        self.spec = EnvSpec(first)
        self._buffers = self._attach()
        return self._buffers.obs

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return self._on_envs("call", name, args, kwargs)

    def with_first(self, fn: Callable[..., Any], *args: Any) -> Any:
        return self._on_groups("with_first", fn, args)[0]

    def running_episodes(self) -> list[Episode]:
        return self._on_envs("running_episodes")

    def state_dict(self) -> dict[str, Any]:
        return {"envs": self._on_envs("state_dict")}

    def own_states(self) -> list[Any]:
        return self._on_envs("own_states")

    def load_own_states(self, states: list[Any]) -> None:
        if states:
            self._on_groups("load_own_states", states)

    def restore(self, state: dict[str, Any], replay: bool) -> tuple[Obs, dict[int, str]]:
        causes = self._on_envs("restore", state["envs"], replay)
        return self._buffers.obs, {index: cause for index, cause in enumerate(causes) if cause}

    def _on_envs(self, method: str, *args: Any) -> list[Any]:
        return [result for results in self._on_groups(method, *args) for result in results]


@gin.configurable(module="trainer", denylist=["factory", "n_envs"])
class DummyVecEnv(GroupedVecEnv):
    """Steps the environments one after another in the trainer's thread, where a debugger works."""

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
        return self._buffers.step_with_ends(infos) if infos else self._buffers.plain

    def close(self) -> None:
        self._group.close()

    def _on_groups(self, method: str, *args: Any) -> list[Any]:
        return [getattr(self._group, method)(*args)]

    def _attach(self) -> Buffers:
        self._group.attach(buffers := Buffers(self.spec, self.n_envs))
        return buffers


@gin.configurable(module="trainer", denylist=["factory", "n_envs"])
class ThreadedVecEnv(GroupedVecEnv):
    """Gives each environment a thread of its own: for those that wait, or release the GIL."""

    def __init__(self, factory: EnvFactory, n_envs: int) -> None:
        super().__init__(factory, n_envs)
        self._groups = [Group(factory) for _ in range(n_envs)]
        self._threads = [JobThread() for _ in range(n_envs)]
        try:
            factory.load()
            _results([t.submit(g.build, range(i, i + 1)) for i, (t, g) in enumerate(self._pairs())])
        except BaseException:
            self.close()
            raise

    def step(self, action: np.ndarray) -> Step:
        self._buffers.action[...] = action
        infos: Infos = {}
        for ended in self._on_groups("step"):
            infos |= ended
        return self._buffers.step_with_ends(infos) if infos else self._buffers.plain

    def close(self) -> None:
        closing = [thread.submit(group.close) for thread, group in self._pairs()]
        while self._threads:
            self._threads.pop().close()
        concurrent.futures.wait(closing, CLOSE_SECONDS)

    def _pairs(self) -> list[tuple[JobThread, Group]]:
        return list(zip(self._threads, self._groups, strict=False))

    def _on_groups(self, method: str, *args: Any) -> list[Any]:
        return _results([t.submit(getattr(group, method), *args) for t, group in self._pairs()])

    def _attach(self) -> Buffers:
        self._on_groups("attach", buffers := Buffers(self.spec, self.n_envs))
        return buffers


def _results(futures: list[concurrent.futures.Future]) -> list[Any]:
    return [future.result() for future in futures]
