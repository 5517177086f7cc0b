"""Ask a goal-conditioned environment what other goals would have earned."""

import collections
import copy
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from trainer.envs.layers import Layers
from trainer.envs.statistics import is_moments
from trainer.errors import ConfigError


def judge_goals(
    find: Callable[[str], Any], achieved: np.ndarray, desired: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    """The rewards as reward wrappers pass them on, and any `compute_terminated`'s terminations."""
    compute_reward = find("compute_reward")
    compute_terminated = find("compute_terminated")
    if compute_reward is None:
        raise ConfigError(
            "Hindsight needs the environment's compute_reward(achieved_goal, desired_goal, info)."
        )
    rewards = _for_batch(compute_reward, achieved, desired)
    if isinstance(find, Layers):
        for wrapper in reversed(find[: find.index(find.owner("compute_reward"))]):
            rewards = _as_passed_on(rewards, wrapper)
    if compute_terminated is None:
        return rewards, None
    return rewards, _for_batch(compute_terminated, achieved, desired)


def _as_passed_on(rewards: np.ndarray, wrapper: Any) -> np.ndarray:
    """What a wrapper makes of these rewards, if it is of a kind that can be asked."""
    if isinstance(wrapper, gym.wrappers.NormalizeReward | gym.wrappers.vector.NormalizeReward):
        return rewards / np.sqrt(wrapper.return_rms.var + wrapper.epsilon)
    if isinstance(wrapper, gym.RewardWrapper):
        twin = _twin_of(wrapper)
        values, places = np.unique(rewards, return_inverse=True)
        return np.ravel([twin.reward(value) for value in values.tolist()])[places]
    return rewards


def _twin_of(wrapper: Any) -> Any:
    """A copy of a wrapper, around the same environment, whose totals and statistics may move."""
    twin = object.__new__(type(wrapper))
    for name, value in vars(wrapper).items():
        is_mutable = isinstance(value, list | dict | collections.deque | np.ndarray)
        vars(twin)[name] = copy.copy(value) if is_mutable or is_moments(value) else value
    return twin


def _for_batch(fn: Callable[..., Any], achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
    """Call `fn` on a batch, as is the convention, or else on one pair at a time."""
    infos = np.array([{}] * len(achieved))
    try:
        together = np.asarray(fn(achieved, desired, infos))
    except (TypeError, ValueError, IndexError, AttributeError):
        together = np.zeros(0)
    if together.shape in ((len(achieved),), (len(achieved), 1)):
        return together.ravel()
    return np.ravel([fn(*row) for row in zip(achieved, desired, infos, strict=True)])
