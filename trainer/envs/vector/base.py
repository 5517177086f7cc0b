"""The interface of every vector backend."""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from trainer.envs.spec import EnvSpec, Obs
from trainer.envs.statistics import Statistics
from trainer.envs.vector.stretch import PortablePolicy, Stretch


class Episode(NamedTuple):
    """A finished episode, in the environment's own reward and steps."""

    env: int
    reward: float
    length: int
    info: dict[str, float]  # the numbers in its last `info`
    info_totals: Mapping[str, float] = {}  # for each tracked key, the sum over its steps


class Step(NamedTuple):
    """The result of one step of every environment.

    Arrays are [env, ...], and are the backend's own: the next call overwrites them.
    """

    obs: Obs  # where an episode ended, the first observation of the next
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray  # never set together with `terminated`
    final_obs: Obs  # the true last observation, where an episode ended
    ended: Sequence[int] = ()  # the environments that were terminated or truncated
    episodes: Sequence[Episode] = ()
    skipped: Sequence[int] = ()  # these made no transition, and `obs` starts a new episode
    info: dict[str, np.ndarray] = {}  # float32, for each tracked key; 0 where skipped  # noqa: RUF012


class VecEnv(abc.ABC):
    """A vector backend: several environments that are stepped together.

    It is built as `Backend(factory, n_envs)`. Episode k of environment i has a seed that follows
    from the run's seed, i and k.
    """

    n_envs: int
    spec: EnvSpec  # known after the first reset, which shows whether there are action masks
    info_keys: tuple[str, ...] = ()
    # Set before the first reset, for a policy that has been trained: `spec` then keeps its view.
    trained_spec: EnvSpec | None = None
    one_per_process: bool | None = None  # whether each environment needs a process, if it is known

    def track_info(self, keys: Sequence[str]) -> None:
        """Carry these numbers from every step's `info`. Call it before the first reset.

        They arrive in `Step.info`, and their sums in `Episode.info_totals`. A key such as 'a/b'
        also finds `info['a']['b']`.
        """
        self.info_keys = tuple(dict.fromkeys(keys))

    @abc.abstractmethod
    def reset(self, seed: int) -> Obs:
        """Start every environment's first episode. The next call may overwrite the arrays."""

    def reset_for_quotas(self, seed: int, quotas: Sequence[int]) -> Obs:
        """As `reset`, for an evaluation that wants `quotas[i]` episodes of environment i.

        Where the backend can, an environment rests once it has played them, and the same call
        twice in a row resets only once. Each episode then costs one reset.
        """
        return self.reset(seed)

    @abc.abstractmethod
    def step(self, action: np.ndarray) -> Step:
        """Take packed actions. An environment whose episode ends is reset in the same step."""

    @property
    def steps_meanwhile(self) -> bool:
        """Whether `start_step` returns at once, and `finish_step` will skip no environment."""
        return False

    def start_step(self, action: np.ndarray) -> None:
        """The first half of `step`, in a backend that `steps_meanwhile`."""
        raise NotImplementedError

    def finish_step(self) -> Step:
        """The second half. Any other call between the two waits for the step."""
        raise NotImplementedError

    def shortest_stretch(self, policy: PortablePolicy) -> float:
        """The vector steps from which `act` beats `step` now. Infinite where there is no `act`."""
        return math.inf

    def act(self, stretch: Stretch) -> None:
        """Take a stretch of steps, choosing the actions with its policy."""
        raise NotImplementedError

    def run_python(self, work: Callable[[], Any]) -> Any:
        """Return `work()`. A compiled `step` runs the user's Python only through this method."""
        return work()

    @abc.abstractmethod
    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every environment, or read an attribute."""

    def with_first(self, fn: Callable[..., Any], *args: Any) -> Any:
        """Run `fn(find, *args)` in the process of environment 0.

        `find(name)` gives that environment's attribute, or None. Where the environment is a Python
        object, `find` is its `Layers`.
        """
        return fn(lambda name: None, *args)

    @abc.abstractmethod
    def running_episodes(self) -> list[Episode]:
        """The totals so far of every environment's unfinished episode."""

    @abc.abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """The state from which `restore` continues, in mid-episode."""

    def own_states(self) -> list[Any]:
        """The state that environments keep from episode to episode, by their own `state_dict`."""
        return []

    def load_own_states(self, states: list[Any]) -> None:
        """Give the environments what `own_states` returned."""
        return None

    def statistics(self) -> Statistics:
        """The running statistics that wrappers keep, over all the environments."""
        return {}

    def load_statistics(self, statistics: Statistics, frozen: bool) -> None:
        """Give every environment's wrappers these statistics. Call it before a reset."""
        return None

    @abc.abstractmethod
    def restore(self, state: dict[str, Any], replay: bool) -> tuple[Obs, dict[int, str]]:
        """Continue from `state`, and return the observations.

        Also returns the environments that start a new episode instead, each with the reason.
        """

    @abc.abstractmethod
    def close(self) -> None:
        """Close the environments, and end any workers."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
