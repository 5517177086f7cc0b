"""Score a policy on fresh episodes, and film it: what `evaluate` does."""

import contextlib
import os
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np
from absl import logging

from trainer.accelerate.capture import Accelerator
from trainer.envs.statistics import of_observations
from trainer.envs.suites import explaining_missing_extras
from trainer.envs.vector.base import Episode, VecEnv
from trainer.networks.policy import Policy
from trainer.run import environments, generators
from trainer.run.camera import Camera, Video
from trainer.run.player import Player, evaluation_actor, prepare_evaluation
from trainer.run.recording import recorded_once
from trainer.run.settings import Settings
from trainer.storage.dashboards import gif
from trainer.storage.metrics import Means
from trainer.storage.outputs import VIDEO_SUFFIXES, output_path, write_output
from trainer.system.seeds import EVALUATION_ENVS, derive_seed


class Score(TypedDict):
    """The result of an evaluation."""

    mean_return: float
    std_return: float
    mean_length: float
    returns: list[float]  # of each episode
    info: dict[str, float]  # the means of the numbers in each episode's last `info`
    info_total: NotRequired[dict[str, float]]  # with `info_keys`, the means of their sums
    teams: NotRequired[dict[str, float]]  # with several agents, each team's mean return


def video_path(name: str | os.PathLike | None) -> Path | None:
    """The file that a `video` argument names, if any, checked before the work is done."""
    return None if name is None else output_path(name, "video", VIDEO_SUFFIXES)


def scoring_seed(settings: Settings) -> int:
    """The seed of the episodes. It is not that of training's evaluations, which chose `best`."""
    return derive_seed(settings.seed, EVALUATION_ENVS, 1)


def score_policy(
    policy: Policy,
    settings: Settings,
    accelerator: Accelerator,
    first_index: int,
    video: Path | None = None,
) -> Score:
    """Play `settings.eval_episodes` in new environments, which are numbered from `first_index`."""
    if settings.has_only_data:
        environments.no_environment()
    factory = environments.evaluation_factory(settings, first_index)
    deterministic = settings.eval_deterministic
    seed = scoring_seed(settings)
    with (
        generators.seeded(seed),
        environments.start(settings, factory, settings.eval_env_count, for_evaluation=True) as envs,
    ):
        envs.trained_spec = policy.spec
        _freeze_wrappers(envs, policy)
        policy.spec = environments.spec_for_acting(prepare_evaluation(envs, seed), policy.spec)
        with recorded_once(settings, envs.spec, factory) as record:
            actor = evaluation_actor(policy, envs, accelerator, deterministic)
            player = Player(actor, envs, settings.eval_max_steps, record)
            episodes = player.play(settings.eval_episodes, seed)
    if video:
        with (
            generators.seeded(seed),
            contextlib.closing(Camera(factory, settings, policy.spec)) as camera,
        ):
            recorded = camera.record(
                policy, accelerator.device, deterministic, derive_seed(seed, 0)
            )
        write_video(video, recorded)
    return score_of(episodes)


def _freeze_wrappers(envs: VecEnv, policy: Policy) -> None:
    envs.load_statistics(policy.wrapper_statistics, frozen=True)
    if unknown := sorted(of_observations(envs.statistics()) - policy.wrapper_statistics.keys()):
        logging.warning(
            "The run holds no statistics for its wrappers' %s, so they start afresh. The policy "
            "may score less than it did in training.",
            " and ".join(unknown),
        )


def score_of(episodes: list[Episode]) -> Score:
    returns = [episode.reward for episode in episodes]
    info, totals = Means(), Means()
    for episode in episodes:
        for key, value in episode.info.items():
            info.add(key, value)
        for key, value in episode.info_totals.items():
            totals.add(key, value)
    score: Score = {
        "mean_return": float(np.mean(returns)),
        "std_return": float(np.std(returns)),
        "mean_length": float(np.mean([episode.length for episode in episodes])),
        "returns": returns,
        "info": info.take(),
    }
    if info_total := totals.take():
        score["info_total"] = info_total
    return score


def write_video(path: Path, video: Video) -> None:
    write_output(path, _encode(video, path.suffix.lower()))


def _encode(video: Video, suffix: str) -> bytes:
    if suffix == ".gif":
        return gif(video.frames, video.fps)
    with explaining_missing_extras():
        import imageio.v3 as imageio
        import imageio_ffmpeg  # noqa: F401

    return imageio.imwrite(
        "<bytes>", video.frames, extension=".mp4", fps=video.fps, macro_block_size=2
    )
