"""A small task with a cost, whose best return under any limit is known."""

from typing import Any

import gin
import gymnasium as gym
import numpy as np

from trainer.config.setting_types import Count, checked


@gin.configurable(module="trainer")
class Offers(gym.Env):
    """An environment of offers to take or leave, a test of learning under a constraint.

    Each step shows a price, drawn uniformly from [0, 1]. Action 1 earns it, and has an
    `info['cost']` of 1. With a mean total cost of at most L in an episode of n offers, it is best
    to take those above 1 − L / n, which returns L (1 − L / 2n).

    Args:
        n_offers: The steps in an episode.
    """

    @checked
    def __init__(self, n_offers: Count = 20) -> None:
        self._n_offers = n_offers
        self.observation_space = gym.spaces.Box(0, 1, (1,), np.float32)
        self.action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._steps = 0
        return self._next_offer(), {}

    def step(self, action: Any) -> Any:
        cost = float(action)
        reward = cost * self._price
        self._steps += 1
        return self._next_offer(), reward, False, self._steps == self._n_offers, {"cost": cost}

    def _next_offer(self) -> np.ndarray:
        self._price = self.np_random.random()
        return np.array([self._price], np.float32)
