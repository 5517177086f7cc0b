"""The bit-flipping task of Andrychowicz et al. (2017): a goal too rare to reach by chance."""

from typing import Any

import gin
import gymnasium as gym
import numpy as np

from trainer.config.setting_types import Count, checked


@gin.configurable(module="trainer")
class BitFlip(gym.Env):
    """The bit-flipping environment, a test of hindsight replay.

    Each action flips one bit, and a step costs 1 until the bits equal the goal's. The observation
    is a Dict of `achieved_goal` and `desired_goal`.

    Args:
        n_bits: The number of bits, which is also the most steps in an episode.
    """

    @checked
    def __init__(self, n_bits: Count = 15) -> None:
        self._n_bits = n_bits
        bits = gym.spaces.MultiBinary(n_bits)
        self.observation_space = gym.spaces.Dict({"achieved_goal": bits, "desired_goal": bits})
        self.action_space = gym.spaces.Discrete(n_bits)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._bits, self._goal = self.np_random.integers(2, size=(2, self._n_bits), dtype=np.int8)
        self._steps = 0
        return self._observe(), {}

    def step(self, action: Any) -> Any:
        self._bits[action] ^= 1
        self._steps += 1
        reached = bool(self.compute_terminated(self._bits, self._goal, {}))
        reward = 0.0 if reached else -1.0
        truncated = self._steps == self._n_bits
        return self._observe(), reward, reached, truncated, {"is_success": reached}

    def compute_terminated(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        """Whether the bits equal the goal's, for one pair or a batch."""
        return (achieved_goal == desired_goal).all(-1)

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        """0 where the bits equal the goal's, and otherwise -1."""
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def _observe(self) -> dict[str, np.ndarray]:
        return {"achieved_goal": self._bits.copy(), "desired_goal": self._goal.copy()}
