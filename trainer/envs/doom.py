"""ViZDoom from pixels, and with its engine's files out of the way."""

import contextlib
import os
import tempfile
import threading
from typing import Any

import gin
import gymnasium as gym
import numpy as np

from trainer.config.setting_types import checked
from trainer.envs.wrappers import FrameCount, ScreenSize
from trainer.errors import ConfigError

_WORKING_FOLDER = threading.Lock()


def is_doom(env: Any) -> bool:
    """Whether an environment is ViZDoom's, decided without importing ViZDoom."""
    bases = type(getattr(env, "unwrapped", env)).__mro__
    return any(base.__name__ == "VizdoomEnv" for base in bases)


@gin.configurable(module="trainer", denylist=["env"])
@checked
def Doom(env: Any, screen_size: ScreenSize = 84, frame_stack: FrameCount = 4) -> gym.Env:
    """The wrapper that gives ViZDoom's screen alone, as a stack of grey, square frames.

    Add it with `train_rl.wrappers = [@Doom]`. A timeout is reported as a truncation only.

    Args:
        screen_size: The side of a frame.
        frame_stack: The number of recent frames in an observation.
    """
    if not is_doom(env):
        raise ConfigError("The Doom wrapper needs a ViZDoom environment.", "train_rl.wrappers")
    return gym.wrappers.FrameStackObservation(_Screen(env, screen_size), frame_stack)


class _Screen(gym.Wrapper):
    """The screen, grey and shrunk.

    ViZDoom reports a timeout as a termination too, and ends on a black frame. Here it is only a
    truncation, on the last real frame, so that its value can be bootstrapped.
    """

    def __init__(self, env: Any, size: int) -> None:
        import cv2

        super().__init__(env)
        self.observation_space = gym.spaces.Box(0, 255, (size, size), np.uint8)
        self._cv2 = cv2
        self._frame = np.zeros((size, size), np.uint8)

    def reset(self, **kwargs: Any) -> Any:
        obs, info = self.env.reset(**kwargs)
        return self._shrink(obs["screen"]), info

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        frame = self._frame if terminated else self._shrink(obs["screen"])
        return frame, reward, terminated and not truncated, truncated, info

    def _shrink(self, screen: np.ndarray) -> np.ndarray:
        cv2 = self._cv2
        grey = cv2.cvtColor(screen, cv2.COLOR_RGB2GRAY) if screen.shape[2] == 3 else screen
        self._frame = cv2.resize(grey, self._frame.shape, interpolation=cv2.INTER_AREA)
        return self._frame


class OwnFolder(gym.Wrapper):
    """The wrapper that starts the engine in a temporary folder.

    It writes _vizdoom/ and _vizdoom.ini wherever it starts, and no setting moves the first.
    """

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._game = env.unwrapped.game
        self._folder = tempfile.TemporaryDirectory(prefix="vizdoom-", ignore_cleanup_errors=True)
        with _WORKING_FOLDER:
            for name in ("doom_scenario_path", "doom_game_path", "doom_config_path"):
                path = getattr(self._game, f"get_{name}")()
                if os.path.isfile(path):
                    getattr(self._game, f"set_{name}")(os.path.abspath(path))

    def reset(self, **kwargs: Any) -> Any:
        if not self._game.is_running():
            with _WORKING_FOLDER, contextlib.chdir(self._folder.name):
                self._game.init()
        return self.env.reset(**kwargs)

    def close(self) -> None:
        super().close()
        self._folder.cleanup()
