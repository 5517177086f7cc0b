"""The environments that every side steps. Workers import this, so it imports no torch."""

from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.components.cases import FRAMES

_EPISODE = 200


class Screen(gym.Env):
    """Pixels that cost nothing to draw, which leaves only the cost of moving them."""

    observation_space = gym.spaces.Box(0, 255, (3, 84, 84), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def __init__(self) -> None:
        self._frame = np.random.default_rng(0).integers(256, size=(3, 84, 84), dtype=np.uint8)
        self._steps = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._steps = 0
        return self._frame, {}

    def step(self, action: Any) -> Any:
        self._steps += 1
        return self._frame, 1.0, self._steps == _EPISODE, False, {}


def make(pixels: bool, clipped: bool = False, stacked: bool = False) -> gym.Env:
    env = Screen() if pixels else gym.make("CartPole-v1", disable_env_checker=True)
    env = gym.wrappers.ClipReward(env, -1, 1) if clipped else env
    return gym.wrappers.FrameStackObservation(env, FRAMES) if stacked else env
