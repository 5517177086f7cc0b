"""Build everything that a run needs, writing nothing: whatever is wrong shows up here."""

import contextlib
import functools
import inspect
import os
from pathlib import Path
from typing import Any

from absl import logging

from trainer.algorithms.core.algorithm import Algorithm, Clock, Setup
from trainer.algorithms.core.state import AlgorithmState
from trainer.config.imports import extend_import_path
from trainer.curiosity.base import Curiosity
from trainer.envs.differences import spec_differences
from trainer.envs.spec import EnvSpec
from trainer.envs.vector.base import VecEnv
from trainer.errors import ConfigError
from trainer.loop import environments, generators, hardware
from trainer.loop.callbacks import EarlyStopping, check_metric, make_callbacks
from trainer.loop.collection import Collector
from trainer.loop.data import Data, learns_offline
from trainer.loop.evaluation import Camera, Evaluator
from trainer.loop.exploration import make_exploration
from trainer.loop.normalization import Normalization
from trainer.loop.overlap import Overlap
from trainer.loop.recording import Recording
from trainer.loop.settings import DEFAULT_TOTAL_STEPS, Settings
from trainer.storage.folder import new_folder_name
from trainer.system.seeds import EVALUATION_ENVS, NETWORKS, TRAINING_ENVS, derive_seed


def algorithm_class(s: Settings) -> type:
    found = s.algorithm.func if isinstance(s.algorithm, functools.partial) else s.algorithm
    if not (inspect.isclass(found) and issubclass(found, Algorithm)):
        name = getattr(found, "__name__", found)
        message = f"train_rl.algorithm must be an algorithm such as @PPO or @SAC, not {name}."
        if inspect.isclass(found) and issubclass(found, Curiosity):
            message = f"{name} is a bonus, not an algorithm. Write train_rl.curiosity = @{name}."
        raise ConfigError(message, "train_rl.algorithm")
    return found


def normalizes_observations(s: Settings) -> bool:
    """By default only offline, as the published offline methods do."""
    if s.normalize_observations is None:
        return learns_offline(s, algorithm_class(s))
    return s.normalize_observations


def subject_of(s: Settings) -> str:
    """The name of the environment, or else of the dataset."""
    return Path(s.dataset or "").name if s.has_only_data else environments.training_factory(s).name


def choose_folder(s: Settings) -> Path:
    if s.output_dir is None:
        return new_folder_name(f"{algorithm_class(s).__name__}_{subject_of(s)}".lower())
    if not os.fspath(s.output_dir):
        raise ConfigError("--output_dir is empty. Leave it out to get a new folder under runs/.")
    return Path(s.output_dir).expanduser()


class Parts:
    """`cleanup` closes the environments, also when building fails half way.

    An offline run has no training `envs` and no `collector`.
    """

    def __init__(self, s: Settings, folder: Path, cleanup: contextlib.ExitStack) -> None:
        self.settings, self.folder, self.clock = s, folder, Clock()
        self._check_settings()
        cleanup.enter_context(hardware.own_threads())
        cleanup.enter_context(generators.seeded(derive_seed(s.seed)))

        self.factory = environments.training_factory(s)
        self.data = None if s.dataset is None else cleanup.enter_context(Data(s))
        self.envs: VecEnv | None = None
        if not self.clock.offline:
            self.envs = cleanup.enter_context(environments.start(s, self.factory, s.n_envs))
        eval_envs = self._start_evaluation(cleanup) if self._evaluates else None
        obs = self.envs.reset(derive_seed(s.seed, TRAINING_ENVS)) if self.envs else {}
        self.eval_seed = derive_seed(s.seed, EVALUATION_ENVS)
        self.spec = spec = self.envs.spec if self.envs else self._offline_spec(eval_envs)
        if spec.ignored:
            logging.warning("Text is left out of the observation: %s.", ", ".join(spec.ignored))

        self.accelerator = hardware.choose_accelerator(s, spec)
        generators.seed(derive_seed(s.seed, NETWORKS))
        n_envs, any_envs = self.envs.n_envs if self.envs else 1, self.envs or eval_envs
        setup = Setup(spec, n_envs, normalizes_observations(s), s.seed, self.accelerator, folder)
        setup.with_env, setup.clock = any_envs.with_first if any_envs else None, self.clock
        self.algorithm: Algorithm = s.algorithm(setup)
        self.recording = self._make_recording(cleanup)
        self.experience = (
            self.data.load(self.algorithm) if self.data else self.algorithm.make_experience()
        )
        self.algorithm_state = AlgorithmState(self.algorithm)
        hardware.set_eager_threads(s, self.accelerator, self.algorithm.policy)
        self.collector: Collector | None = None
        self.overlap = self._make_overlap(cleanup) if s.async_mode else None
        if envs := self.envs:
            policy = self.overlap.policy if self.overlap else None
            self.collector = Collector(
                self.algorithm, envs, self.experience, obs, self.recording, policy
            )
        self.normalization = Normalization(self.algorithm, self.experience, s.normalize_rewards)
        self.exploration = make_exploration(s, self.algorithm, self.experience)
        self.evaluator = self._make_evaluator(eval_envs) if eval_envs else None
        self.camera = self._make_camera(cleanup) if eval_envs and s.eval_video else None

        self.cycle_size = self.algorithm.cycle_steps * n_envs if self.envs else 1
        self.epoch_size = -(-s.steps_per_epoch // self.cycle_size) * self.cycle_size
        self.set_length(0)

    @property
    def steps_taken(self) -> int:
        """Unlike the clock's, with those of a cycle that is under way."""
        return self.experience.collected if self.collector else self.clock.steps

    @property
    def cycle_position(self) -> int:
        return self.collector.position if self.collector else 0

    def set_length(self, epoch_start: int) -> None:
        """`epoch_start` is the step at which the current epoch began."""
        s, epochs_left = self.settings, (self.settings.n_epochs or 0) - self.clock.epoch
        limits = [s.total_steps] * bool(s.total_steps)
        limits += [epoch_start + max(epochs_left, 0) * self.epoch_size] * bool(s.n_epochs)
        self.clock.total_steps = min(filter(None, limits), default=DEFAULT_TOTAL_STEPS)

    def _check_settings(self) -> None:
        s = self.settings
        extend_import_path(s.import_paths)
        self.clock.offline = learns_offline(s, algorithm_class(s))
        self._evaluates = bool(s.eval_every) and not s.has_only_data
        hardware.check_device(s.device)
        check_metric(s.best_metric, not s.has_only_data, "train_rl.best_metric")
        self.callbacks: list[Any] = make_callbacks(s.callbacks)
        for callback in self.callbacks:
            if isinstance(callback, EarlyStopping):
                check_metric(callback.metric, self._evaluates, "EarlyStopping.metric")

    def _start_evaluation(self, cleanup: contextlib.ExitStack) -> VecEnv:
        s = self.settings
        factory, count = (
            environments.evaluation_factory(s, s.n_envs),
            environments.evaluation_count(s),
        )
        with generators.seeded(derive_seed(s.seed, EVALUATION_ENVS)):
            return cleanup.enter_context(environments.start(s, factory, count, for_evaluation=True))

    def _spec_of(self, eval_envs: VecEnv) -> EnvSpec:
        with generators.seeded(self.eval_seed):
            eval_envs.reset(self.eval_seed)
        return eval_envs.spec

    def _offline_spec(self, eval_envs: VecEnv | None) -> EnvSpec:
        if self.data and self.settings.has_only_data:
            return self.data.spec()
        with contextlib.ExitStack() as briefly:  # if nothing is evaluated
            return self._spec_of(eval_envs or self._start_evaluation(briefly))

    def _make_recording(self, cleanup: contextlib.ExitStack) -> Recording | None:
        if self.settings.trajectory_dump_dir is None:
            return None
        name = type(self.algorithm).__name__
        recording = Recording(self.settings, self.spec, self.factory, name, self.folder)
        return cleanup.enter_context(contextlib.closing(recording))

    def _make_overlap(self, cleanup: contextlib.ExitStack) -> Overlap:
        if self.clock.offline:
            message = "An offline run collects nothing, so --async_mode has nothing to overlap."
            raise ConfigError(message, "train_rl.async_mode")
        logging.info(
            "Collecting overlaps learning, with a policy that is one cycle old. Such a run cannot "
            "be repeated exactly."
        )
        return cleanup.enter_context(contextlib.closing(Overlap(self.algorithm)))

    def _make_evaluator(self, envs: VecEnv) -> Evaluator:
        s, spec = self.settings, self._spec_of(envs) if self.envs else envs.spec
        if differences := spec_differences(spec, self.spec):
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
