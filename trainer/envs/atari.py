"""The standard Atari preprocessing of Mnih et al. (2015)."""

from typing import Any

import gin
import gymnasium as gym
import numpy as np

from trainer.config.setting_types import Count, CountOrZero, checked
from trainer.envs.wrappers import FrameCount, FrameStack, ScreenSize
from trainer.errors import ConfigError


@gin.configurable(module="trainer", denylist=["env"])
class Atari(gym.Wrapper):
    """The wrapper for the standard Atari preprocessing of Mnih et al. (2015).

    Add it with `train_rl.wrappers = [@Atari]`. It also presses FIRE in games that wait for it.
    Reported returns stay the scores of whole games.

    Args:
        noop_max: A game starts with up to this many random no-ops.
        frame_skip: The frames for which an action is held.
        frame_stack: The number of recent frames in an observation.
        screen_size: The side of a frame, which is grey and square.
        terminal_on_life_loss: Whether a lost life ends the episode, while the game goes on.
        clip_reward: Whether training sees only a reward's sign.
    """

    @checked
    def __init__(
        self,
        env: Any,
        noop_max: CountOrZero = 30,
        frame_skip: Count = 4,
        frame_stack: FrameCount = 4,
        screen_size: ScreenSize = 84,
        terminal_on_life_loss: bool = True,
        clip_reward: bool = True,
    ) -> None:
        if not hasattr(env.unwrapped, "ale"):
            raise ConfigError("The Atari wrapper needs an Atari game.", "train_rl.wrappers")
        env.unwrapped._frameskip = 1  # ALE/*-v5 skips frames itself, but does not pool them
        env = gym.wrappers.AtariPreprocessing(env, noop_max, frame_skip, screen_size)
        env = _Lives(env, terminal_on_life_loss)
        super().__init__(FrameStack(env, frame_stack))
        self._clip_reward = clip_reward

    def step(self, action: Any) -> Any:
        obs, reward, *rest = self.env.step(action)
        return obs, np.sign(float(reward)) if self._clip_reward else reward, *rest


class _Lives(gym.Wrapper):
    """Presses FIRE to start. A lost life may end the episode while the game goes on."""

    def __init__(self, env: Any, ends_episode: bool) -> None:
        super().__init__(env)
        self._ale = env.unwrapped.ale
        self._ends_episode = ends_episode
        self._needs_fire = env.unwrapped.get_action_meanings()[1] == "FIRE"
        self._lives = 0
        self._mid_game = False  # the last episode ended at a lost life

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        # Some games show no lives for a few frames before they end, which is one end, not two.
        lost = 0 < self._ale.lives() < self._lives
        self._lives = self._ale.lives()
        self._mid_game = self._ends_episode and lost and not (terminated or truncated)
        return obs, reward, terminated or self._mid_game, truncated, info

    def reset(self, **kwargs: Any) -> Any:
        if not self._mid_game:
            obs, info = self.env.reset(**kwargs)
        if self._mid_game or self._needs_fire:  # a game that ends here says so at its next step
            obs, *_, info = self.env.step(int(self._needs_fire))
        self._lives = self._ale.lives()
        self._mid_game = False
        return obs, info
