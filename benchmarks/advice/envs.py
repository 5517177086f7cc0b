"""Environments with one flaw each."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

Step = tuple[np.ndarray, SupportsFloat, bool, bool, dict[str, Any]]


class OtherUnits(gym.Wrapper):
    """Gives observations × `scale` + `offset`, and rewards × `reward_scale`."""

    def __init__(
        self, env: gym.Env, scale: float = 1, offset: float = 0, reward_scale: float = 1
    ) -> None:
        super().__init__(env)
        self.scale = scale
        self.offset = offset
        self.reward_scale = reward_scale
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape)

    def reset(self, **kwargs: Any) -> tuple[np.ndarray, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        return obs * self.scale + self.offset, info

    def step(self, action: Any) -> Step:
        obs, reward, terminated, truncated, info = self.env.step(action)
        obs = obs * self.scale + self.offset
        return obs, float(reward) * self.reward_scale, terminated, truncated, info


class Dial(gym.Env):
    """One step, which pays most four fifths of the way up a range of actions."""

    observation_space = gym.spaces.Box(0, 1, (1,))

    def __init__(self, low: float = 40, high: float = 80) -> None:
        self.low = low
        self.high = high
        self.action_space = gym.spaces.Box(low, high, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action: Any) -> Step:
        return np.ones(1, np.float32), -abs(self.share(action) - 0.8), True, False, {}

    def share(self, action: Any) -> float:
        """How far up the range an action is."""
        return (float(action[0]) - self.low) / (self.high - self.low)


class Ledge(gym.Env):
    """Pays 1 for each step on a windy ledge. It never ends, and whoever falls off stays down."""

    observation_space = gym.spaces.Box(-2, 2, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.place = 0.0
        return np.zeros(1, np.float32), {}

    def step(self, action: Any) -> Step:
        if abs(self.place) < 1:
            self.place += 0.2 * (2 * int(action) - 1) + self.np_random.uniform(-0.05, 0.05)
            self.place += 0.05  # the wind
        return np.array([self.place], np.float32), float(abs(self.place) < 1), False, False, {}


class Recall(gym.Env):
    """Shows a sign, then nothing, and then pays 1 for naming the sign and −1 for the other."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.sign = int(self.np_random.choice([-1, 1]))
        self.is_hidden = False
        return np.array([self.sign], np.float32), {}

    def step(self, action: Any) -> Step:
        ends, self.is_hidden = self.is_hidden, True
        reward = float(self.sign * (2 * int(action) - 1)) if ends else 0.0
        return np.zeros(1, np.float32), reward, ends, False, {}
