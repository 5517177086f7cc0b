"""Run a policy on environments and seeds of its own."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator

import numpy as np
from absl import logging

from trainer.accelerate.capture import Accelerator
from trainer.envs import suites
from trainer.envs.factory import EnvFactory
from trainer.envs.vector.base import Episode, VecEnv
from trainer.envs.vector.grouped import DummyVecEnv
from trainer.errors import ConfigError
from trainer.experience.datasets.episodes import EpisodeGatherer, RecordedEpisode
from trainer.loop import generators
from trainer.loop.acting import Actor
from trainer.networks.policy import Policy
from trainer.system.seeds import EVALUATION_ACTIONS, derive_seed
from trainer.system.signals import StopRequested

MAX_VIDEO_FRAMES = 1000


class Evaluator:
    """Works in rounds of one episode for each environment. Taking the first episodes to finish
    would favour short ones.
    """

    def __init__(
        self,
        policy: Policy,
        envs: VecEnv,
        accelerator: Accelerator,
        deterministic: bool,
        max_steps: int,
        record: Callable[[RecordedEpisode], object] | None = None,
    ) -> None:
        self.envs, self._policy, self._max_steps, self._record = envs, policy, max_steps, record
        self._gatherer = EpisodeGatherer(envs.spec)  # which follows no environment unless told to
        with generators.seeded(0):
            self.actor = Actor(policy, envs.n_envs, accelerator, deterministic)

    def run(
        self, count: int, seed: int, each_step: Callable[[], object] = lambda: None
    ) -> list[Episode]:
        episodes: list[Episode] = []
        with generators.seeded(derive_seed(seed, EVALUATION_ACTIONS)), self._undone_if_stopped():
            while len(episodes) < count:
                wanted = min(count - len(episodes), self.envs.n_envs)
                episodes += self._round(wanted, derive_seed(seed, len(episodes)), each_step)
                if self._record:
                    for env in range(wanted):
                        self._gatherer.end(env)
                    for recorded in sorted(self._gatherer.take(), key=lambda one: one.env):
                        self._record(recorded)
        return episodes

    @contextlib.contextmanager
    def _undone_if_stopped(self) -> Iterator[None]:
        """A resumed run evaluates again, from the state that the environments had before."""
        before = self.envs.own_states()
        try:
            yield
        except StopRequested:
            self.envs.load_own_states(before)
            raise

    def _round(self, wanted: int, seed: int, each_step: Callable[[], object]) -> list[Episode]:
        actor, obs = self.actor, self.envs.reset(seed)
        actor.restart(range(self.envs.n_envs))
        if self._record:
            self._gatherer.begin(obs, range(wanted))
        finished: dict[int, Episode] = {}
        for number in range(self._max_steps):
            each_step()
            actor.refresh(number)
            step = self.envs.step(action := actor(obs))
            obs = step.obs
            if self._record:
                self._gatherer.add(action, step)
            actor.restart([*step.ended, *step.skipped])
            for episode in step.episodes:
                if episode.env < wanted:
                    finished.setdefault(episode.env, episode)
                    self._gatherer.end(episode.env)
            if len(finished) == wanted:
                return [finished[env] for env in range(wanted)]
        logging.log_first_n(
            logging.WARNING,
            "An evaluation episode had not ended after %d steps (train_rl.eval_max_steps). It "
            "counts with its return so far.",
            1,
            self._max_steps,
        )
        return [
            finished.get(episode.env, episode) for episode in self.envs.running_episodes()[:wanted]
        ]


class Camera:
    """Films one episode, in an environment of its own."""

    def __init__(self, factory: EnvFactory) -> None:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
        if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & set(os.environ):
            os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        self.envs = DummyVecEnv(factory.rendering(), 1)
        try:
            self.envs.reset(0)
            self._frame()
        except BaseException:
            self.envs.close()
            raise
        self.fps = self.envs.call("metadata")[0].get("render_fps") or 30

    def film(self, policy: Policy, device: str, deterministic: bool, seed: int) -> list[np.ndarray]:
        actor = Actor(policy, 1, Accelerator(False, device=device), deterministic)
        frames: list[np.ndarray] = []
        obs = self.envs.reset(seed)
        while len(frames) < MAX_VIDEO_FRAMES:
            frames.append(self._frame())
            actor.refresh(len(frames) - 1)
            if (step := self.envs.step(actor(obs))).episodes:
                break
            obs = step.obs
        return frames

    def _frame(self) -> np.ndarray:
        frame = self.envs.with_first(suites.render)
        if not (isinstance(frame, np.ndarray) and frame.ndim == 3):
            raise ConfigError("A video needs an environment whose render() returns an RGB array.")
        return frame.astype(np.uint8)
