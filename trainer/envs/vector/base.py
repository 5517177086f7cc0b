"""The interface of every vector backend."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from trainer.envs.spec import EnvSpec, Obs


class Episode(NamedTuple):
    """A finished episode, in the environment's own reward and steps."""

    env: int
    reward: float
    length: int
    info: dict[str, float]  # the numbers in its last `info`


class Step(NamedTuple):
    """Arrays are [env, ...], and are the backend's own: the next call overwrites them."""

    obs: Obs  # where an episode ended, the first observation of the next
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray  # never set together with `terminated`
    final_obs: Obs  # the true last observation, where an episode ended
    ended: Sequence[int] = ()  # the environments that were terminated or truncated
    episodes: Sequence[Episode] = ()
    skipped: Sequence[int] = ()  # these made no transition, and `obs` starts a new episode


class VecEnv(abc.ABC):
    """Built as `Backend(factory, n_envs)`. Episode k of environment i has seed f(seed, i, k)."""

    n_envs: int
    spec: EnvSpec  # known after the first reset, which shows whether there are action masks

    @abc.abstractmethod
    def reset(self, seed: int) -> Obs:
        """Start every environment's first episode. The next call may overwrite the arrays."""

    @abc.abstractmethod
    def step(self, action: np.ndarray) -> Step:
        """Take packed actions. An environment whose episode ends is reset in the same step."""

    @abc.abstractmethod
    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every environment, or read an attribute."""

    def with_first(self, fn: Callable[..., Any], *args: Any) -> Any:
        """`fn(find, *args)`, run beside environment 0. `find(name)` gives its attribute or None."""
        return fn(lambda name: None, *args)

    @abc.abstractmethod
    def running_episodes(self) -> list[Episode]:
        """The totals so far of every environment's unfinished episode."""

    @abc.abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """What `restore` needs."""

    def own_states(self) -> list[Any]:
        """Only what environments keep from episode to episode, by their `state_dict`."""
        return []

    def load_own_states(self, states: list[Any]) -> None:
        return None

    @abc.abstractmethod
    def restore(self, state: dict[str, Any], replay: bool) -> tuple[Obs, dict[int, str]]:
        """Continue from `state`. Also returns those that start a new episode instead, and why."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
