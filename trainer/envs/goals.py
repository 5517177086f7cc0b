"""Ask a goal-conditioned environment what other goals would have earned."""

from collections.abc import Callable
from typing import Any

import numpy as np

from trainer.errors import ConfigError


def judge_goals(
    find: Callable[[str], Any], achieved: np.ndarray, desired: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    """The rewards, and the terminations if the environment has `compute_terminated`."""
    reward, terminated = find("compute_reward"), find("compute_terminated")
    if reward is None:
        raise ConfigError(
            "Hindsight needs the environment's compute_reward(achieved_goal, desired_goal, info)."
        )
    return _for_batch(reward, achieved, desired), terminated and _for_batch(
        terminated, achieved, desired
    )


def _for_batch(fn: Callable[..., Any], achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
    """The convention is that `fn` takes batches. Many take only one pair."""
    infos = np.array([{}] * len(achieved))
    try:
        together = np.asarray(fn(achieved, desired, infos))
    except (TypeError, ValueError, IndexError, AttributeError):
        together = np.zeros(0)
    if together.shape in ((len(achieved),), (len(achieved), 1)):
        return together.ravel()
    return np.ravel([fn(*row) for row in zip(achieved, desired, infos, strict=True)])
