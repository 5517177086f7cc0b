"""Build everything that a run needs, writing nothing: whatever is wrong shows up here."""

import contextlib
import dataclasses
import functools
import inspect
import os
from pathlib import Path
from typing import Any

from absl import logging

from trainer.algorithms.base import Algorithm, Clock, Setup
from trainer.algorithms.state import AlgorithmState
from trainer.envs.vector.base import VecEnv
from trainer.loop import environments, generators, hardware
from trainer.loop.callbacks import EarlyStopping, check_metric, make_callbacks
from trainer.loop.collection import Collector
from trainer.loop.evaluation import Camera, Evaluator
from trainer.loop.normalization import Normalization
from trainer.loop.settings import DEFAULT_TOTAL_STEPS, Settings
from trainer.run.errors import ConfigError
from trainer.run.folder import new_folder_name
from trainer.run.references import extend_import_path
from trainer.run.seeds import EVALUATION_ENVS, NETWORKS, TRAINING_ENVS, derive_seed


def algorithm_class(s: Settings) -> type:
    found = s.algorithm.func if isinstance(s.algorithm, functools.partial) else s.algorithm
    if not (inspect.isclass(found) and issubclass(found, Algorithm)):
        name = getattr(found, "__name__", found)
        message = f"train_rl.algorithm must be an algorithm such as @PPO or @SAC, not {name}."
        raise ConfigError(message, "train_rl.algorithm")
    return found


def choose_folder(s: Settings) -> Path:
    if s.output_dir is None:
        name = f"{algorithm_class(s).__name__}_{environments.training_factory(s).name}"
        return new_folder_name(name.lower())
    if not os.fspath(s.output_dir):
        raise ConfigError("--output_dir is empty. Leave it out to get a new folder under runs/.")
    return Path(s.output_dir).expanduser()


class Parts:
    """`cleanup` closes the environments, also when building fails half way."""

    def __init__(self, s: Settings, folder: Path, cleanup: contextlib.ExitStack) -> None:
        self.settings, self.folder, self.clock = s, folder, Clock()
        self._check_settings()
        cleanup.enter_context(hardware.own_threads())
        cleanup.enter_context(generators.seeded(derive_seed(s.seed)))

        self.factory = environments.training_factory(s)
        self.envs = cleanup.enter_context(environments.start(s, self.factory, s.n_envs))
        eval_envs = self._start_evaluation(cleanup) if s.eval_every else None
        obs = self.envs.reset(derive_seed(s.seed, TRAINING_ENVS))
        spec = self.envs.spec
        if spec.ignored:
            logging.warning("Text is left out of the observation: %s.", ", ".join(spec.ignored))

        self.accelerator = hardware.choose_accelerator(s, spec)
        self.eval_seed = derive_seed(s.seed, EVALUATION_ENVS)
        generators.seed(derive_seed(s.seed, NETWORKS))
        setup = Setup(
            spec, self.envs.n_envs, s.normalize_observations, s.seed, self.accelerator, folder
        )
        setup = dataclasses.replace(setup, with_env=self.envs.with_first, clock=self.clock)
        self.algorithm: Algorithm = s.algorithm(setup)
        self.experience = self.algorithm.make_experience()
        self.algorithm_state = AlgorithmState(self.algorithm)
        hardware.set_eager_threads(s, self.accelerator, self.algorithm.policy)
        self.collector = Collector(self.algorithm, self.envs, self.experience, obs)
        self.normalization = Normalization(self.algorithm, self.experience, s.normalize_rewards)
        self.evaluator = eval_envs and self._make_evaluator(eval_envs)
        self.camera = self._make_camera(cleanup) if s.eval_every and s.eval_video else None

        self.cycle_size = self.algorithm.cycle_steps * self.envs.n_envs
        self.epoch_size = -(-s.steps_per_epoch // self.cycle_size) * self.cycle_size
        self.set_length(0)

    def set_length(self, epoch_start: int) -> None:
        """`epoch_start` is the step at which the current epoch began."""
        s, epochs_left = self.settings, (self.settings.n_epochs or 0) - self.clock.epoch
        limits = [s.total_steps] * bool(s.total_steps)
        limits += [epoch_start + max(epochs_left, 0) * self.epoch_size] * bool(s.n_epochs)
        self.clock.total_steps = min(filter(None, limits), default=DEFAULT_TOTAL_STEPS)

    def _check_settings(self) -> None:
        s = self.settings
        extend_import_path(s.import_paths)
        algorithm_class(s)
        hardware.check_device(s.device)
        check_metric(s.best_metric, True, "train_rl.best_metric")
        self.callbacks: list[Any] = make_callbacks(s.callbacks)
        for callback in self.callbacks:
            if isinstance(callback, EarlyStopping):
                check_metric(callback.metric, bool(s.eval_every), "EarlyStopping.metric")

    def _start_evaluation(self, cleanup: contextlib.ExitStack) -> VecEnv:
        s = self.settings
        factory, count = (
            environments.evaluation_factory(s, s.n_envs),
            environments.evaluation_count(s),
        )
        with generators.seeded(derive_seed(s.seed, EVALUATION_ENVS)):
            return cleanup.enter_context(environments.start(s, factory, count, for_evaluation=True))

    def _make_evaluator(self, envs: VecEnv) -> Evaluator:
        s = self.settings
        with generators.seeded(self.eval_seed):
            envs.reset(self.eval_seed)
        if differences := environments.spec_differences(envs.spec, self.envs.spec):
            raise ConfigError(f"In the evaluation environment, {' and '.join(differences)}.")
        return Evaluator(
            self.algorithm.policy, envs, self.accelerator, s.eval_deterministic, s.eval_max_steps
        )

    def _make_camera(self, cleanup: contextlib.ExitStack) -> Camera:
        index = self.settings.n_envs + environments.evaluation_count(self.settings)
        with generators.seeded(self.eval_seed):
            camera = Camera(environments.evaluation_factory(self.settings, index))
        cleanup.enter_context(camera.envs)
        return camera
