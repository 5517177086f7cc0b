"""Ask a goal-conditioned environment what other goals would have earned."""

from collections.abc import Callable
from typing import Any

import numpy as np

from trainer.errors import ConfigError


def judge_goals(
    find: Callable[[str], Any], achieved: np.ndarray, desired: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    """The rewards, and the terminations if the environment has `compute_terminated`."""
    compute_reward = find("compute_reward")
    compute_terminated = find("compute_terminated")
    if compute_reward is None:
        raise ConfigError(
            "Hindsight needs the environment's compute_reward(achieved_goal, desired_goal, info)."
        )
    rewards = _for_batch(compute_reward, achieved, desired)
    if compute_terminated is None:
        return rewards, None
    return rewards, _for_batch(compute_terminated, achieved, desired)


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
