"""Watch an environment from under its wrappers, without standing between it and them.

A wrapper of ours would be what the user's first wrapper is given: `self.env.x` and `isinstance`
would then miss the environment. So the object stays itself, and only its methods are watched.
"""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from trainer.envs.vector.tensors import as_arrays


class Tap:
    """A method that hands each result to `watch`, and returns what that returns.

    It is an object and not a closure, so a deep copy of an environment steps itself.
    """

    def __init__(self, method: Callable[..., Any], watch: Callable[[Any], Any], taps: "Taps"):
        self.__wrapped__ = method  # which gives `inspect` its signature
        self._watch = watch
        self._taps = taps

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        taps = self._taps
        if taps.is_inside:  # The environment calls itself, as when its reset takes a step.
            return self.__wrapped__(*args, **kwargs)
        taps.is_inside = True
        try:
            return self._watch(self.__wrapped__(*args, **kwargs))
        finally:
            taps.is_inside = False


class Taps:
    """The watched methods of one environment. One that it lacks, or cannot hold, goes unwatched."""

    def __init__(self, env: Any, **watchers: Callable[[Any], Any]) -> None:
        self.is_inside = False
        self._attributes = getattr(env, "__dict__", {})
        self._own = {name: self._attributes[name] for name in watchers if name in self._attributes}
        self._taps = {
            name: Tap(getattr(env, name), watch, self)
            for name, watch in watchers.items()
            if hasattr(env, name)
        }
        self._attributes.update(self._taps)

    def remove(self) -> list[str]:
        """Leave the environment as it was, but for methods that a wrapper has since replaced."""
        names = [name for name, tap in self._taps.items() if self._attributes.get(name) is tap]
        for name in names:
            del self._attributes[name]
            if name in self._own:
                self._attributes[name] = self._own[name]
        return names

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """A block without the taps, for a `state_dict` that reads `vars(self)`."""
        names = self.remove()
        try:
            yield
        finally:
            self._attributes.update({name: self._taps[name] for name in names})


class RawEpisode(Taps):
    """The reward and steps of an environment's own episode, counted under the user's wrappers.

    It asks nothing of what the environment returns, since a wrapper may be there to repair that.
    Wrappers get copies of an observation's arrays: an environment that reuses its array would
    otherwise fill a frame stack with one frame.
    """

    def __init__(self, env: Any) -> None:
        super().__init__(env, reset=self._after_reset, step=self._after_step)
        self.reward = 0.0
        self.length = 0
        self.resets = 0
        self.is_over = False

    @property
    def is_counted(self) -> bool:
        """Whether wrappers have used `reset` and `step`, and each reward was a finite number."""
        return self.resets > 0 and self.length > 0 and math.isfinite(self.reward)

    def _after_reset(self, result: Any) -> Any:
        self.reward = 0.0
        self.length = 0
        self.resets += 1
        self.is_over = False
        return _with_own_observation(result)

    def _after_step(self, result: Any) -> Any:
        self.length += 1
        try:
            self.reward += as_reward(result[1])
            self.is_over = len(result) == 5 and bool(result[2] or result[3])
        except (TypeError, ValueError, LookupError, RuntimeError):  # the last is torch's
            self.reward = math.nan
        return _with_own_observation(result)


class RawRewards(Taps):
    """The rewards of a vector environment's latest step, from under the user's wrappers."""

    def __init__(self, env: Any) -> None:
        super().__init__(env, step=self._after_step)
        self._rewards = np.zeros(0)

    def take(self, wrapped: np.ndarray) -> np.ndarray:
        """The step's rewards. The `wrapped` ones stand in for any that are not finite numbers."""
        rewards, self._rewards = self._rewards, self._rewards[:0]
        if rewards.shape != wrapped.shape:
            return wrapped
        return np.where(np.isfinite(rewards), rewards, wrapped)

    def _after_step(self, result: Any) -> Any:
        with contextlib.suppress(TypeError, ValueError, LookupError, RuntimeError):
            self._rewards = np.asarray(as_arrays(result[1])).astype(np.float64).ravel()
        return result


def as_reward(reward: Any) -> float:
    """A number, a NumPy scalar, or an array or tensor of one element, as a float."""
    return float(reward.item() if hasattr(reward, "item") else reward)


def _with_own_observation(result: Any) -> Any:
    if type(result) is not tuple or not result:
        return result
    return with_own_arrays(result[0]), *result[1:]


def with_own_arrays(value: Any) -> Any:
    """A nest with copies of its arrays. Any other object in it, such as a simulator's, is kept."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, dict):
        own = copy.copy(value)
        own.update({key: with_own_arrays(item) for key, item in value.items()})
        return own
    if type(value) in (list, tuple):
        return type(value)(map(with_own_arrays, value))
    return value.clone() if hasattr(value, "__torch_function__") else value
