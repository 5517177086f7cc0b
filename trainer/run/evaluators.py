"""What measures a run at the end of an epoch. None of it changes the training."""

import dataclasses
import math
from collections.abc import Callable
from typing import Protocol

import numpy as np

from trainer.algorithms.core.off_policy import OffPolicy
from trainer.experience.ring import Experience
from trainer.networks.policy import Policy
from trainer.run import generators
from trainer.run.camera import Camera, Video
from trainer.run.collector import add_episodes
from trainer.run.player import Player
from trainer.run.settings import Settings
from trainer.storage.metrics import Means
from trainer.system.seeds import EVALUATION_ENVS, derive_seed

_MOST_HELD_OUT_ROWS = 50_000  # that are measured, spread evenly
_ROWS_AT_ONCE = 2048


@dataclasses.dataclass
class EpochReport:
    """What there is to log of one epoch, by tag."""

    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    videos: dict[str, Video] = dataclasses.field(default_factory=dict)


class Evaluator(Protocol):
    every: int  # epochs; a run's last epoch is always measured

    def measure(self, report: EpochReport, each_step: Callable[[], object]) -> None:
        """Add to the report. `each_step` is called in long work, and may raise to stop it."""


def evaluation_seed(settings: Settings) -> int:
    """The seed that every evaluation during a run starts from."""
    return derive_seed(settings.seed, EVALUATION_ENVS)


class EpisodeEvaluator:
    """Scores the policy on episodes in the evaluation environments."""

    def __init__(self, settings: Settings, player: Player, policy: Policy) -> None:
        self.every = settings.eval_every
        self._settings = settings
        self._player = player
        self._policy = policy

    def measure(self, report: EpochReport, each_step: Callable[[], object]) -> None:
        count, seed = self._settings.eval_episodes, evaluation_seed(self._settings)
        self._player.envs.load_statistics(self._policy.wrapper_statistics, frozen=True)
        means = Means()
        add_episodes(means, "eval", self._player.play(count, seed, each_step))
        report.metrics |= means.take()


class VideoEvaluator:
    """Films one episode."""

    def __init__(self, settings: Settings, camera: Camera, policy: Policy, device: str) -> None:
        self.every = settings.eval_every
        self._settings = settings
        self._camera = camera
        self._policy = policy
        self._device = device

    def measure(self, report: EpochReport, each_step: Callable[[], object]) -> None:
        deterministic, seed = self._settings.eval_deterministic, evaluation_seed(self._settings)
        video = self._camera.record(self._policy, self._device, deterministic, seed)
        report.videos["eval/video"] = video


class HeldOutEvaluator:
    """Measures an offline algorithm's losses on the rows that it does not train on."""

    every = 1

    def __init__(
        self, settings: Settings, algorithm: OffPolicy, experience: Experience, rows: np.ndarray
    ) -> None:
        self._seed = evaluation_seed(settings)
        self._algorithm = algorithm
        self._experience = experience
        self._rows = rows[:: math.ceil(len(rows) / _MOST_HELD_OUT_ROWS)]

    def measure(self, report: EpochReport, each_step: Callable[[], object]) -> None:
        algorithm = self._algorithm
        sums: dict[str, float] = {}
        with generators.seeded(self._seed):
            for first in range(0, len(self._rows), _ROWS_AT_ONCE):
                indices = self._rows[first : first + _ROWS_AT_ONCE]
                batch = self._experience.batch(indices, algorithm.gamma, algorithm.return_steps)
                for tag, losses in algorithm.infer(algorithm.held_out_losses, batch).items():
                    sums[tag] = sums.get(tag, 0) + float(losses.sum(dtype=np.float64))
        report.metrics |= {tag: total / len(self._rows) for tag, total in sums.items()}
