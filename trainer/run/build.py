"""Build a run from its settings, writing nothing. Whatever is wrong with them shows up here.

Each "is there a …?" is answered once, here, by choosing an object. The order of the steps fixes the
order of random draws, and so the run's results.
"""

import contextlib
import dataclasses
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from absl import logging

from trainer.algorithms.core.clock import Clock
from trainer.algorithms.core.learner import Setup
from trainer.algorithms.core.off_policy import OffPolicy
from trainer.config.imports import extend_import_path
from trainer.envs.completion import warn_of_surprises, with_observed_mask
from trainer.envs.differences import spec_differences
from trainer.envs.games.layout import is_joint
from trainer.envs.spec import EnvSpec, Obs
from trainer.envs.vector.base import VecEnv
from trainer.errors import ConfigError
from trainer.experience.ring import Experience
from trainer.run import environments, generators, hardware
from trainer.run.actor import has_simple_state
from trainer.run.agent import Agent
from trainer.run.agent_building import build_agent
from trainer.run.callbacks import Callbacks
from trainer.run.camera import Camera
from trainer.run.cycle import Cycle, OfflineCycle, OnlineCycle, PipelinedCycle
from trainer.run.evaluators import (
    EpisodeEvaluator,
    Evaluator,
    HeldOutEvaluator,
    VideoEvaluator,
    evaluation_seed,
)
from trainer.run.games.build import check_settings, game_cycle, game_evaluators
from trainer.run.games.game_run import GameRun
from trainer.run.inherited import conventions_of, inherited_policy
from trainer.run.init_from import start_from, wrapper_statistics_to_take
from trainer.run.live_run import LiveRun
from trainer.run.offline import info_keys_of, learns_offline, normalizes_observations
from trainer.run.overlapped_cycle import OverlappedCycle
from trainer.run.player import Player, evaluation_actor, prepare_evaluation
from trainer.run.process_state import ProcessState
from trainer.run.recording import MinariRecorder, Recorder
from trainer.run.settings import Settings
from trainer.run.trained_policy import TrainedPolicy
from trainer.run.training_data import TrainingData
from trainer.run.watched_metric import check_metric
from trainer.storage.checkpoints import Checkpoints
from trainer.system.seeds import TRAINING_ENVS, derive_seed
from trainer.system.shortages import explaining_shortages


@explaining_shortages(ConfigError)
def build_run(settings: Settings, output_dir: Path) -> LiveRun:
    """A run at its first step, which the caller must close. Training, `check` and sweeps use it."""
    extend_import_path(settings.import_paths)
    offline = learns_offline(settings)
    hardware.check_device(settings.device)
    check_metric(settings.best_metric, not settings.has_only_data, "train_rl.best_metric")
    inherited = inherited_policy(settings, output_dir)

    with ProcessState() as process_state, contextlib.ExitStack() as resources:
        torch.set_num_threads(1)
        callbacks = Callbacks(settings)
        generators.seed(derive_seed(settings.seed))
        data = None
        if settings.dataset is not None:
            data = resources.enter_context(TrainingData(settings, inherited))

        # Both sets of environments start before either is waited for.
        envs = None if offline else _start_training_envs(settings, resources)
        eval_envs = (
            _start_evaluation_envs(settings, resources, envs) if settings.evaluates else None
        )
        trained = environments.stored_spec(output_dir)
        obs = _first_observations(settings, envs, trained) if envs else {}
        spec = envs.spec if envs else _offline_spec(settings, data, eval_envs, trained)
        check_settings(settings, has_several_agents=is_joint(spec))

        start = _Start(settings, output_dir, envs, obs, eval_envs, resources)
        if is_joint(spec):
            kind: type[LiveRun] = GameRun
            cycle, evaluators = _for_several_agents(start)
        else:
            kind = LiveRun
            cycle, evaluators = _for_one_agent(start, spec, data, inherited)
        run = kind(
            settings=settings,
            output_dir=output_dir,
            process_state=process_state,
            agent=cycle.agent,
            policy=TrainedPolicy(cycle.agent.algorithm.policy, cycle.agent.critics),
            cycle=cycle,
            evaluators=evaluators,
            eval_envs=eval_envs,
            data=data,
            callbacks=callbacks,
            resources=resources,
        )
        run.clock.epoch_size = math.ceil(settings.steps_per_epoch / cycle.size) * cycle.size
        run.clock.total_steps = settings.last_step(run.clock)
        run.resources = resources.pop_all()
        return run


class _Start(NamedTuple):
    """A run's settings and its environments, before anything that learns is built."""

    settings: Settings
    output_dir: Path
    envs: VecEnv | None  # None offline
    obs: Obs
    eval_envs: VecEnv | None
    resources: contextlib.ExitStack


def _for_one_agent(
    start: _Start, spec: EnvSpec, data: TrainingData | None, inherited: dict[str, Any] | None
) -> tuple[Cycle, list[Evaluator]]:
    settings, output_dir, envs, obs, eval_envs, resources = start
    warn_of_surprises(spec)
    any_envs = envs or eval_envs
    setup = Setup(
        spec=spec,
        n_envs=envs.n_envs if envs else 1,
        normalize_observations=normalizes_observations(settings),
        seed=settings.seed,
        accelerator=hardware.choose_accelerator(settings, spec),
        folder=output_dir,
        with_env=any_envs.with_first if any_envs else None,
        clock=Clock(offline=envs is None),
        info_keys=info_keys_of(settings),
        conventions=conventions_of(settings, inherited),
    )
    agent = build_agent(settings, setup, data)
    cycle = _online_cycle(settings, agent, envs, obs, resources) if envs else OfflineCycle(agent)
    resources.callback(cycle.close)
    evaluators = _episode_evaluators(settings, agent, eval_envs, resources) if eval_envs else []
    if data and len(data.held_out):
        assert isinstance(agent.algorithm, OffPolicy)
        evaluators.append(
            HeldOutEvaluator(settings, agent.algorithm, agent.experience, data.held_out)
        )
    if not Checkpoints(output_dir).names():  # A run that resumes has weights of its own.
        start_from(agent, settings)
    return cycle, evaluators


def _for_several_agents(start: _Start) -> tuple[Cycle, list[Evaluator]]:
    settings, output_dir, envs, obs, eval_envs, resources = start
    assert envs  # An offline run has a dataset, which `check_settings` refuses.
    cycle = game_cycle(settings, output_dir, envs, obs)
    return cycle, game_evaluators(settings, cycle, eval_envs, resources) if eval_envs else []


def _start_training_envs(settings: Settings, resources: contextlib.ExitStack) -> VecEnv:
    factory = environments.training_factory(settings)
    return resources.enter_context(environments.start(settings, factory, settings.n_envs))


def _start_evaluation_envs(
    settings: Settings, resources: contextlib.ExitStack, training: VecEnv | None = None
) -> VecEnv:
    factory = environments.evaluation_factory(settings, first_index=settings.n_envs)
    are_alike = not settings.eval_env_kwargs and settings.eval_wrappers is None
    if training and are_alike and factory.one_per_process is None:  # It need not be tried twice.
        factory = dataclasses.replace(factory, one_per_process=training.one_per_process)
    with generators.seeded(evaluation_seed(settings)):
        envs = environments.start(settings, factory, settings.eval_env_count, for_evaluation=True)
    return resources.enter_context(envs)


def _first_observations(settings: Settings, envs: VecEnv, trained: EnvSpec | None) -> Obs:
    """Reset the training environments. `trained` is the spec of the run that they resume."""
    envs.trained_spec = trained
    if trained is None:
        envs.load_statistics(wrapper_statistics_to_take(settings), frozen=False)
    return envs.reset(derive_seed(settings.seed, TRAINING_ENVS))


def _evaluation_spec(settings: Settings, eval_envs: VecEnv, trained: EnvSpec | None) -> EnvSpec:
    """The environments' spec, which only a reset shows whole."""
    eval_envs.trained_spec = trained
    seed = evaluation_seed(settings)
    with generators.seeded(seed):
        return prepare_evaluation(eval_envs, seed)


def _offline_spec(
    settings: Settings, data: TrainingData | None, eval_envs: VecEnv | None, trained: EnvSpec | None
) -> EnvSpec:
    """The spec of the environment if the run names one, and else of the data."""
    if data and settings.has_only_data:
        return data.spec() if trained and not trained.masked else with_observed_mask(data.spec())
    with contextlib.ExitStack() as briefly:  # if nothing is evaluated
        envs = eval_envs or _start_evaluation_envs(settings, briefly)
        return _evaluation_spec(settings, envs, trained)


def _online_cycle(
    settings: Settings, agent: Agent, envs: VecEnv, obs: Obs, resources: contextlib.ExitStack
) -> Cycle:
    recorder = Recorder()
    if settings.trajectory_dump_dir is not None:
        factory = environments.training_factory(settings)
        recorder = MinariRecorder(settings, envs.spec, factory, agent.algorithm.setup.folder)
    resources.callback(recorder.close)
    if not settings.async_mode:
        kind = PipelinedCycle if _can_learn_during_a_step(agent) else OnlineCycle
        return kind(agent, envs, obs, recorder, settings.restore_envs)
    logging.info(
        "Collecting overlaps learning, with a policy that is one cycle old. Such a run cannot "
        "be repeated exactly."
    )
    return OverlappedCycle(agent, envs, obs, recorder, settings.restore_envs)


def _can_learn_during_a_step(agent: Agent) -> bool:
    """Whether its sampler and its ring are ours, and an episode's start draws no random number."""
    algorithm = agent.algorithm
    if not isinstance(algorithm, OffPolicy) or type(agent.experience) is not Experience:
        return False
    if agent.experience.on_device:  # whose copy reads the newest row
        return False
    is_our_sampler = type(getattr(algorithm, "replay", None)).__module__.startswith("trainer.")
    return is_our_sampler and has_simple_state(algorithm.collecting_policy.head)


def _episode_evaluators(
    settings: Settings, agent: Agent, eval_envs: VecEnv, resources: contextlib.ExitStack
) -> list[Evaluator]:
    policy, accelerator = agent.algorithm.policy, agent.algorithm.setup.accelerator
    if not agent.clock.offline:  # An offline run's spec is that of these very environments.
        found = _evaluation_spec(settings, eval_envs, policy.spec)
        if differences := spec_differences(found, policy.spec):
            raise ConfigError(f"In the evaluation environment, {' and '.join(differences)}.")
    actor = evaluation_actor(policy, eval_envs, accelerator, settings.eval_deterministic)
    player = Player(actor, eval_envs, settings.eval_max_steps)
    evaluators: list[Evaluator] = [EpisodeEvaluator(settings, player, policy)]
    if settings.eval_video:
        with generators.seeded(evaluation_seed(settings)):
            factory = environments.evaluation_factory(settings, settings.camera_index)
            camera = Camera(factory, settings, policy.spec)
        resources.callback(camera.close)
        evaluators.append(VideoEvaluator(settings, camera, policy, accelerator.device))
    return evaluators
