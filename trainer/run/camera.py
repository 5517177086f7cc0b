"""Film a policy."""

import os
from typing import NamedTuple

import numpy as np

from trainer.accelerate.capture import Accelerator
from trainer.envs import suites
from trainer.envs.factory import EnvFactory
from trainer.envs.games.layout import is_joint
from trainer.envs.spec import EnvSpec
from trainer.envs.statistics import Statistics
from trainer.envs.vector.grouped import DummyVecEnv
from trainer.errors import ConfigError
from trainer.networks.policy import Policy
from trainer.run import generators
from trainer.run.actor import Acting, Actor
from trainer.run.env_hosting import hosted
from trainer.run.settings import Settings
from trainer.system.screen import can_open_a_window

MAX_VIDEO_FRAMES = 1000


class Video(NamedTuple):
    frames: list[np.ndarray]  # each [height, width, colour]
    fps: float


class Camera:
    """Renders episodes, in an environment of its own."""

    def __init__(self, factory: EnvFactory, settings: Settings, trained: EnvSpec) -> None:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
        if not can_open_a_window():
            os.environ["SDL_VIDEODRIVER"] = "dummy"
        self._envs = hosted(DummyVecEnv, factory.rendering(), 1, settings)
        self._envs.trained_spec = trained
        try:
            self._envs.reset(0)
            self._render()
        except BaseException:
            self._envs.close()
            raise
        self._fps = self._envs.call("metadata")[0].get("render_fps") or 30

    @property
    def spec(self) -> EnvSpec:
        return self._envs.spec

    def record(self, policy: Policy, device: str, deterministic: bool, seed: int) -> Video:
        """A video of one episode of a policy."""
        with generators.seeded(seed):
            actor = Actor(policy, 1, Accelerator(False, device=device), deterministic)
            return self.film(actor, policy.wrapper_statistics, seed)

    def film(self, actor: Acting, statistics: Statistics, seed: int) -> Video:
        """A video of one episode, or of its first `MAX_VIDEO_FRAMES` frames."""
        self._envs.load_statistics(statistics, frozen=True)
        obs = self._envs.reset_for_quotas(seed, [1])  # so that its end is not followed by a reset
        frames = [self._render()]
        for number in range(MAX_VIDEO_FRAMES - 1):
            actor.refresh(number)
            step = self._envs.step(actor(obs))
            if not step.episodes or is_joint(self.spec):  # A game's last move is worth seeing.
                frames.append(self._render())
            if step.episodes:
                break
            obs = step.obs
        return Video(frames, self._fps)

    def close(self) -> None:
        self._envs.close()

    def _render(self) -> np.ndarray:
        frame = self._envs.with_first(suites.render)
        if not (isinstance(frame, np.ndarray) and frame.ndim == 3):
            raise ConfigError("A video needs an environment whose render() returns an RGB array.")
        return frame.astype(np.uint8)
